"""The network of `two_hosts.py`: one link carries the job's own traffic, and the other leads to the store."""

import subprocess

import stoker

LINKS = ("work", "store")
NEAR, FAR = 1, 2
ROWS = 200


def address(link, host):
    return f"10.77.{LINKS.index(link)}.{host}"


def set_links(state, links=LINKS):
    """To be called on the near host. The far one gets no word of it, as if a cable were pulled."""
    for link in links:
        subprocess.run(["ip", "link", "set", link, state], check=True)


def stored_rows():
    impatient = {"read_timeout": 1, "connect_timeout": 1, "max_retries": 3}
    return stoker.read_files("s3://data/rows", storage_options=impatient)


def make_loader(dataset, **options):
    """It holds only a few batches, so that it needs the store all through an epoch. It may skip any row."""
    return stoker.Loader(
        dataset, 4, shuffle=True, memory="2MiB", on_error="skip", max_error_rate=1, **options
    )


def rows_in(batch):
    rows = [int(path[:3]) for path in batch["path"]]
    assert [set(data) for data in batch["bytes"]] == [{row} for row in rows]
    return rows
