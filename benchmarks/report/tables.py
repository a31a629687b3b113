"""Results as rows of text, for the terminal and for Markdown."""

from __future__ import annotations

from statistics import median
from typing import Any

from benchmarks.harness.workload import MOST_MEGABYTES

Result = dict[str, Any]
Table = list[list[str]]


def number(value: float) -> str:
    if abs(value) >= 1e6:
        return f"{value / 1e6:.2f}M"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}x"


def _beside(reached: float, target: float) -> str:
    """A near miss gets another digit, so that it does not look like its target."""
    return f"{reached:.3f}x" if reached < target and times(reached) == times(target) else times(reached)


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def contenders(result: Result, cpu: bool = False) -> Table:
    unit, first = result["unit"].capitalize(), result["contenders"][0]
    head = ["", f"{unit}/s", "Range", "Stoker's ratio", "First batch", "Memory"]
    table = [[*head, f"{unit}/CPU s"] if cpu else head]
    for one in result["contenders"]:
        if not (rates := one["rates"]):
            reason = f"not run: {one['skipped']}" if one["skipped"] else "FAILED"
            table.append([one["name"], reason, *[""] * (len(table[0]) - 2)])
            continue
        compared = first["rates"] and first["role"] == "stoker" != one["role"]
        row = [
            f"Limit: {one['name']}" if one["role"] == "limit" else one["name"],
            number(median(rates)),
            f"{number(min(rates))} to {number(max(rates))}",
            times(median(first["rates"]) / median(rates)) if compared else "",
            _first_batch(one, result),
            _memory(one),
        ]
        table.append([*row, number(median(one["cpu_rates"]))] if cpu else row)
    return table


def fastest_peer(table: Table) -> list[str] | None:
    """Returns that peer's row from a table that `contenders` made, and None for any other table."""
    if not table or "Stoker's ratio" not in table[0]:
        return None
    peers = [row for row in table[2:] if row[3] and not row[0].startswith("Limit: ")]
    return min(peers, key=lambda row: float(row[3][:-1]), default=None)


def _first_batch(one: Result, result: Result) -> str:
    if (seconds := one["first_batch"]) is None:
        return ""
    if one["role"] != "stoker":
        return f"{seconds:.2f} s"
    scan = one["opened"] if result["scans"] else 0
    text = f"{seconds - scan:.2f} s" + (f" after a scan of {scan:.2f} s" if scan else "")
    return text if seconds - scan <= result["first_batch"] else f"{text} (MISSED {result['first_batch']:g} s)"


def _memory(one: Result) -> str:
    if (megabytes := one["megabytes"]) is None:
        return ""
    over = one["role"] == "stoker" and megabytes > MOST_MEGABYTES
    return f"{megabytes:,.0f} MB" + (f" (MISSED {MOST_MEGABYTES:,.0f} MB)" if over else "")


def targets(results: list[Result]) -> Table:
    table = [["Workload", "Compared with", "Ratio", "Target", ""]]
    for result in results:
        for target in result["targets"]:
            reached = target["reached"]
            table.append(
                [
                    result["name"] + target["contender"].removeprefix("Stoker"),
                    target["against"],
                    "" if reached is None else _beside(reached, target["ratio"]),
                    f"{target['ratio']:g}x" + (" (aim)" if target["aim"] else ""),
                    "not run" if reached is None else _verdict(reached >= target["ratio"]),
                ]
            )
    return table


def figures(result: Result) -> Table:
    table = [["", "Measured", "At most", ""]]
    for figure in result["figures"]:
        value, most, unit = figure["value"], figure["most"], figure["unit"]
        unit = unit if unit in ("%", "x") else f" {unit}"
        limit = ["", ""] if most is None else [f"{number(most)}{unit}", _verdict(value <= most)]
        table.append([figure["name"], f"{number(value)}{unit}", *limit])
    return table


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def markdown(table: Table) -> str:
    head, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def from_markdown(text: str) -> Table:
    """Returns the rows of the table that `markdown` wrote somewhere in the text."""
    rows = [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return [row for row in rows if row[0] != "---"]
