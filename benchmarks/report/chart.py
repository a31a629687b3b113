"""One chart: on each workload, Stoker's rate as a multiple of the fastest peer's."""

from __future__ import annotations

from pathlib import Path
from statistics import median

from benchmarks.report.tables import Result, number, times

_OURS, _THEIRS, _INK = "#d9480f", "#adb5bd", "#212529"


def _bars(result: Result) -> tuple[str, float, str, float] | None:
    """The unit, Stoker's rate, and the fastest peer's name and rate."""
    contenders = result.get("contenders", [])
    peers = {
        one["name"]: median(one["rates"]) for one in contenders if one["role"] == "peer" and one["rates"]
    }
    if not peers or not contenders[0]["rates"]:
        return None
    fastest = max(peers, key=peers.__getitem__)
    return result["unit"], median(contenders[0]["rates"]), fastest, peers[fastest]


def draw(results: list[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = {result["name"]: bar for result in results if (bar := _bars(result))}
    figure = Figure((9, 0.7 + 0.5 * len(bars)), layout="constrained")
    axes = figure.subplots()
    text = {"va": "center", "xytext": (4, 0), "textcoords": "offset points", "color": _INK}
    for row, (unit, ours, peer, theirs) in enumerate(bars.values()):
        ratio = ours / theirs
        axes.barh([row - 0.2, row + 0.2], [ratio, 1], 0.36, color=[_OURS, _THEIRS])
        label = f"{times(ratio)}   Stoker, {number(ours)} {unit}/s"
        axes.annotate(label, (ratio, row - 0.2), fontsize=9, fontweight="bold", **text)
        axes.annotate(f"{peer}, {number(theirs)} {unit}/s", (1, row + 0.2), fontsize=8.5, **text)
    longest = max([1, *(ours / theirs for _, ours, _, theirs in bars.values())])
    axes.set(xlim=(0, longest * 1.6), ylim=(len(bars) - 0.5, -0.6), xticks=[])
    axes.set_yticks(range(len(bars)), list(bars), fontsize=10)
    axes.tick_params(length=0, pad=6)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title("Stoker with default options, beside the fastest peer on each job", loc="left")
    # Without a date or random ids, the same figures give the same file.
    with rc_context({"svg.hashsalt": "stoker"}):
        figure.savefig(path, facecolor="white", metadata={"Date": None} if path.suffix == ".svg" else None)
