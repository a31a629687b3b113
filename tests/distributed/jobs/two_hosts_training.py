"""One epoch of a DDP job with a rank on each host. Unless it is resuming, rank 0 cuts links as it goes."""

import json
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from links import LINKS, make_loader, rows_in, set_links, stored_rows
from reports import FOLDER

#: By step: the links to cut, and for how many seconds.
CUTS = {2: (["store"], 1), 9: (LINKS, 1), 16: (["store"], None)}

dist.init_process_group("gloo", timeout=timedelta(seconds=200))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
loader, step, repair = make_loader(stored_rows()), 0, None
resuming = sys.argv[2] == "resume"
if resuming:
    saved = json.loads((FOLDER / "checkpoint.json").read_text())
    loader.load_state_dict(saved["loader"])
    step = saved["step"]

for batch in loader:
    rows, everyone = rows_in(batch), [None, None]
    model(torch.tensor(rows, dtype=torch.float32)[:, None]).sum().backward()
    dist.all_gather_object(everyone, rows)
    step += 1
    if dist.get_rank():
        continue
    with (FOLDER / "journal").open("a") as journal:
        print(json.dumps([step, everyone]), file=journal)
    if step % 4 == 0:
        (FOLDER / "checkpoint.json").write_text(json.dumps({"step": step, "loader": loader.state_dict()}))
    if step in CUTS and not resuming:
        if repair:
            repair.join()
        links, seconds = CUTS[step]
        set_links("down", links)
        if seconds:
            repair = threading.Timer(seconds, set_links, ["up", links])
            repair.start()
dist.destroy_process_group()
