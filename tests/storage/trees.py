import numpy as np


def make_tree(root, names):
    """Each file holds its own name. A name that ends in a slash is an empty folder."""
    for name in names.split() if isinstance(names, str) else names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir() if name.endswith("/") else path.write_bytes(name.encode(errors="surrogateescape"))
    return root


def noise(path, size, seed=0):
    data = np.random.default_rng(seed).bytes(size)
    path.write_bytes(data)
    return data
