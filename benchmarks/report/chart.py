"""One chart: on each workload, Stoker's rate as a multiple of the fastest peer's."""

from __future__ import annotations

from pathlib import Path

from benchmarks.report.tables import Table, fastest_peer

_OURS, _THEIRS, _INK = "#d9480f", "#adb5bd", "#212529"


def _bars(table: Table) -> tuple[float, str, str] | None:
    """Returns Stoker's ratio to the fastest peer, and a label for each, from a table of contenders."""
    if not (theirs := fastest_peer(table)):
        return None
    ratio, ours, unit = float(theirs[3][:-1]), table[1], table[0][1].lower()
    return ratio, f"{theirs[3]}   Stoker, {ours[1]} {unit}", f"{theirs[0]}, {theirs[1]} {unit}"


def draw(tables: dict[str, Table], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = {name: bar for name, table in tables.items() if (bar := _bars(table))}
    figure = Figure((9, 0.7 + 0.5 * len(bars)), layout="constrained")
    axes = figure.subplots()
    text = {"va": "center", "xytext": (4, 0), "textcoords": "offset points", "color": _INK}
    for row, (ratio, ours, theirs) in enumerate(bars.values()):
        axes.barh([row - 0.2, row + 0.2], [ratio, 1], 0.36, color=[_OURS, _THEIRS])
        axes.annotate(ours, (ratio, row - 0.2), fontsize=9, fontweight="bold", **text)
        axes.annotate(theirs, (1, row + 0.2), fontsize=8.5, **text)
    longest = max([1, *(ratio for ratio, _, _ in bars.values())])
    axes.set(xlim=(0, longest * 1.6), ylim=(len(bars) - 0.5, -0.6), xticks=[])
    axes.set_yticks(range(len(bars)), list(bars), fontsize=10)
    axes.tick_params(length=0, pad=6)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title("Stoker with default options, beside the fastest peer on each job", loc="left")
    # Without a date or random ids, the same figures give the same file.
    with rc_context({"svg.hashsalt": "stoker"}):
        figure.savefig(path, facecolor="white", metadata={"Date": None} if path.suffix == ".svg" else None)
