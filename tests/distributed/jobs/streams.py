"""One leg of a job that trains on two corpora. Unless it is the last, every rank is killed with kill -9."""

import json
import os
import signal
import sys
from itertools import islice

import torch.distributed as dist
from reports import FOLDER, refusal

import stoker
from stoker.distributed import agreement

LEG, CHECKPOINT = sys.argv[2], FOLDER / "checkpoint.json"
dist.init_process_group("gloo")
rank = dist.get_rank()
saved = json.loads(CHECKPOINT.read_text()) if CHECKPOINT.exists() else {}
results, loops = {}, []
for name in ("many", "one"):
    rows = stoker.stream(FOLDER / name).pack_tokens("tokens", 16)
    # The last leg has no `steps`, and so ends with the pass.
    options = {"equal_steps": False} if LEG == "last" else {"steps": 1000}
    loader = stoker.Loader(rows, 4, shuffle=True, shuffle_window=60, num_workers=1, **options)
    if name in saved:
        loader.load_state_dict(saved[name])
    loops.append(loop := iter(loader))
    results[name] = [batch["tokens"].tolist() for batch in islice(loop, None if LEG == "last" else 13)]
    saved[name] = results[f"state of {name}"] = loader.state_dict()
if LEG == "last" and rank == 0:
    agreement._STATE_PATIENCE = 0.2
    results["alone"] = refusal(loader.state_dict)
(FOLDER / f"{LEG}-{rank}.json").write_text(json.dumps(results))
if rank == 0:
    CHECKPOINT.write_text(json.dumps(saved))
dist.barrier()
if LEG != "last":
    # These batches are lost with the job, and must come again.
    list(islice(loops[0], 3))
    os.kill(os.getpid(), signal.SIGKILL)
