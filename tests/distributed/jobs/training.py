"""A plain DDP script. Its second argument says what to do; the data is in the parent of its folder."""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from reports import FOLDER, refusal, report, rows_of, warnings_of

import stoker

CHECKPOINT, JOURNAL = FOLDER.parent / "checkpoint.pt", FOLDER.parent / "journal"
RANK = int(os.environ["RANK"])


def table():
    return stoker.read(FOLDER.parent / "table.parquet")


def noisy(row):
    return {"row": row["row"], "x": [row["x"] + stoker.rng().normal(), 1.0]}


def train(epochs, *, resume=False, killed_at=None):
    """Saves every third step, and returns the weights. The journal has each step's rows on all ranks."""
    loader = stoker.Loader(table().map(noisy), 4, shuffle=True, shuffle_window=40, executor="threads")
    torch.manual_seed(0)
    # Otherwise DDP regroups gradients after its first step, and a resumed run sums in another order.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    parts, step, first = {"model": model, "optimizer": optimizer, "loader": loader}, 0, 0
    if resume:
        saved = torch.load(CHECKPOINT)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step, first = saved["step"], saved["loader"]["epoch"]
    for epoch in range(first, epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            (model(batch["x"])[:, 0] - batch["row"] / 100).square().mean().backward()
            optimizer.step()
            step += 1
            everyone = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, (batch["row"].tolist(), loader.state_dict()))
            assert all(state == loader.state_dict() for _, state in everyone)
            if RANK == 0 and (killed_at or resume):
                with JOURNAL.open("a") as journal:
                    print(json.dumps([step, [rows for rows, _ in everyone]]), file=journal)
                if step % 3 == 0:
                    torch.save(
                        {"step": step, **{n: part.state_dict() for n, part in parts.items()}}, CHECKPOINT
                    )
            dist.barrier()
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return [value.hex() for weights in model.parameters() for value in weights.flatten().tolist()]


def skipping(loader):
    batches = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        batches.append(batch["row"].tolist())
    told = loader.report()
    return {"batches": batches, "steps": len(loader), "skipped": told.skipped, "repeated": told.repeated}


def bad_rows():
    # Rows 1 and 2 shrink a batch, and 8 to 11 are a whole one.
    def check(row):
        return row if row["row"] not in (1, 2, 8, 9, 10, 11) else 1 / 0

    return stoker.Loader(table().map(check), 4, on_error="skip", max_error_rate=1, executor="threads")


def disagreements():
    def loader(dataset=None, batch_size=4, **options):
        return stoker.Loader(dataset or table(), batch_size, **options)

    def restored_on_one_rank():
        ahead, own = loader(rank=0, world_size=1), loader()
        next(iter(ahead))
        if RANK == 0:
            own.load_state_dict(ahead.state_dict())
        return rows_of(own)

    def looked_at_on_one_rank(then_set_epoch):
        own = loader(shuffle=True)
        if RANK == 0:
            next(iter(own))
        dist.barrier()
        if then_set_epoch:
            own.set_epoch(0)
        # As with a progress bar on one rank.
        return rows_of((batch for batch in own) if RANK == 0 else own)

    def late(own):
        time.sleep(0 if RANK == 0 else 0.6)
        return rows_of(own)

    # On a busy machine, ranks may be further apart than they usually wait for each other.
    stoker.distributed.agreement._PATIENCE = 120
    refused = {
        "files": refusal(lambda: rows_of(loader(stoker.read(FOLDER.parent / f"copy-{RANK}.parquet")))),
        "rows": refusal(lambda: rows_of(loader(table().take(100 + RANK)))),
        "seed": refusal(lambda: rows_of(loader(shuffle=True, seed=RANK))),
        "batch_size": refusal(lambda: rows_of(loader(batch_size=4 + RANK))),
        "state": refusal(restored_on_one_rank),
        "explicit": refusal(lambda: rows_of(loader(seed=RANK, rank=0, world_size=1))),
    }
    dist.barrier()
    stoker.distributed.agreement._PATIENCE = 0.2
    refused["late"] = refusal(lambda: late(loader(seed=RANK)))
    refused["look"] = refusal(lambda: looked_at_on_one_rank(False))
    rows = looked_at_on_one_rank(True)
    alone = warnings_of(lambda: rows_of(loader(table().take(50)))) if RANK == 0 else None
    dist.barrier()
    return {"refused": refused, "after_look": rows, "alone": alone}


def join():
    # The store outlives a restart, and gloo would find the dead ranks' addresses in it.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


early = bad_rows()
join()
match sys.argv[2], os.environ["TORCHELASTIC_RESTART_COUNT"]:
    case "restart", "0":
        report(f"{RANK}-first", skipping=skipping(early), weights=train(2))
        train(2, killed_at=28)
    case "restart", _:
        report(f"{RANK}-second", weights=train(2, resume=True))
        # A new run, for the jobs that follow.
        dist.barrier()
        if RANK == 0:
            JOURNAL.unlink()
        train(1, killed_at=7)
    case "shrink", _:
        report(RANK, skipping=skipping(early), **disagreements())
        train(1, resume=True, killed_at=14)
    case "grow", _:
        train(1, resume=True)
dist.destroy_process_group()
