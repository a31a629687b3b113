"""The README's table: the jobs that people really run, each beside its fastest peer."""

from __future__ import annotations

from benchmarks.report.tables import Table, fastest_peer

#: What the README calls each of its workloads.
_JOBS = {
    "recipe": "The recipe above, with RandAugment",
    "timm": "timm's training recipe",
    "views": "DINO's ten crops",
    "detection": "COCO detection, with boxes",
    "augment": "Random crops of photos in class folders",
    "clips": "Clips of 16 frames from H.264",
    "speech": "FLAC speech to log-mel",
    "corpus": "Compressed text to packed GPT-2 tokens",
    "wide-shuffled": "Parquet of 100 columns, shuffled",
    "vectors": "Lance vectors",
    "molecules": "Molecules through RDKit",
}


def headlines(contenders: dict[str, Table]) -> Table:
    """Takes each workload's table of contenders, as the performance page has it."""
    table = [["Job", "Stoker", "Fastest peer", "Ratio"]]
    for name, job in _JOBS.items():
        if peer := fastest_peer(contenders.get(name, [])):
            head, ours, *others = contenders[name]
            first = [f" ({row[1]} in a first epoch)" for row in others if row[0] == "Stoker, first epoch"]
            table.append(
                [job, f"{ours[1]} {head[1].lower()}{''.join(first)}", f"{peer[0]}: {peer[1]}", peer[3]]
            )
    return table
