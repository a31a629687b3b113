"""Uses libraries that have threads of their own, then has workers use them too. Prints which were forks."""

import functools
import json
import sys
import threading
import warnings
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import lance
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch
from obstore.store import HTTPStore

import stoker


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


folder = sys.argv[1]
table = pa.table({"x": np.arange(100_000), "group": np.arange(100_000) % 7})
pq.write_table(table, f"{folder}/t.parquet", row_group_size=10_000)
lance.write_dataset(table, f"{folder}/t.lance")
server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder))
threading.Thread(target=server.serve_forever, daemon=True).start()
store = HTTPStore(f"http://127.0.0.1:{server.server_port}", client_options={"allow_http": True})
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
torch.set_num_threads(2)

USES = {
    "nothing": lambda: 0,
    "openmp": lambda: int(torch.ones(1 << 20).exp().log().sum()),
    "blas": lambda: int((np.ones((400, 400)) @ np.ones((400, 400))).sum()),
    "pyarrow": lambda: len(pq.read_table(f"{folder}/t.parquet").group_by("group").aggregate([])),
    "tokenizers": lambda: sum(each.ids[0] for each in tokenizer.encode_batch(["b"] * 500)),
    "lance": lambda: lance.dataset(f"{folder}/t.lance").take([5])["x"][0].as_py(),
    "obstore": lambda: len(store.get("t.parquet").bytes()),
    "polars": lambda: len(polars.DataFrame({"x": np.arange(100_000) % 7}).group_by("x").len()),
}
expected = {name: use() for name, use in USES.items()}
sys.is_the_script = True
warnings.simplefilter("always")
forked = {}
for name, use in USES.items():
    data = stoker.from_table({"n": [0, 1]})
    data = data.map(lambda row, use=use: {"x": use(), "forked": hasattr(sys, "is_the_script")})
    with warnings.catch_warnings(record=True) as caught, stoker.Loader(data, 2, num_workers=1) as loader:
        (batch,) = loader
    assert batch["x"].tolist() == [expected[name]] * 2, name
    assert use() == expected[name], name
    forked[name] = bool(batch["forked"].all())
    assert ["new Python processes" in str(each.message) for each in caught] == [True] * (not forked[name]), (
        name
    )
print(json.dumps(forked))
