"""Writes the saved results into docs/performance.md, draws its chart, and writes the README's table."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

from benchmarks.catalogue import BENCHMARKS
from benchmarks.harness.process import ROOT
from benchmarks.harness.workload import WORK
from benchmarks.report import chart, tables
from benchmarks.report.headlines import headlines
from benchmarks.report.tables import Result, Table

START, END = "<!-- figures: written by `python -m benchmarks.publish` -->", "<!-- end of figures -->"
_BETWEEN_MACHINES = "; and on "


def _section(result: Result) -> list[str]:
    heading, job = f"### {result['name']}", f"{result['job']}."
    if "contenders" in result:
        return [heading, f"{job} Data: {result['data']}.", tables.markdown(tables.contenders(result))]
    if "figures" in result:
        return [heading, job, tables.markdown(tables.figures(result))]
    return [heading, f"{job} Not run: {result['skipped']}." if "skipped" in result else f"{job} It failed."]


def _kept(figures: str) -> tuple[dict[str, str], Table, list[str]]:
    """Returns what the page holds now: each benchmark's section, the targets' rows, and the machines."""
    opening, *sections = re.split(r"^(?=### )", figures, flags=re.M)
    machines = re.search(r"^Measured on (.*)\.$", opening, re.M)
    return (
        {section.split()[1]: section.strip() for section in sections},
        tables.from_markdown(opening)[1:],
        machines[1].split(_BETWEEN_MACHINES) if machines else [],
    )


def publish(results: list[Result], page: Path) -> None:
    """Writes the results into the page. A benchmark without a result keeps the figures that it has there."""
    text = page.read_text()
    start, end = text.index(START), text.index(END)
    sections, old_targets, machines = _kept(text[start:end])
    fresh = {result["name"]: "\n\n".join(_section(result)) for result in results}
    kept = {name: section for name, section in sections.items() if name in BENCHMARKS and name not in fresh}
    order = [name for name in dict.fromkeys([*BENCHMARKS, *fresh]) if name in fresh or name in kept]
    sections = {name: (fresh | kept)[name] for name in order}

    head, *targets = tables.targets([result for result in results if "targets" in result])
    targets += [row for row in old_targets if row[0].split(",")[0] in kept]
    targets.sort(key=lambda row: order.index(row[0].split(",")[0]))
    machines = dict.fromkeys([*(machines if kept else []), *(result["machine"] for result in results)])

    picture = page.with_suffix(".svg")
    chart.draw({name: tables.from_markdown(section) for name, section in sections.items()}, picture)
    parts = [
        START,
        f"![Stoker's rate beside the fastest peer's, on each workload]({picture.name})",
        f"Measured on {_BETWEEN_MACHINES.join(machines)}.",
        "## Targets",
        tables.markdown([head, *targets]),
        "## Figures",
        *sections.values(),
        text[end:],
    ]
    page.write_text(text[:start] + "\n\n".join(parts))


def write_headlines(page: Path, readme: Path) -> None:
    figures, text = page.read_text(), readme.read_text()
    sections, _, _ = _kept(figures[figures.index(START) : figures.index(END)])
    table = headlines({name: tables.from_markdown(section) for name, section in sections.items()})
    parts = [text[: text.index(START)] + START, tables.markdown(table), text[text.index(END) :]]
    readme.write_text("\n\n".join(parts))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("names", nargs="*", help="the benchmarks to write (default: all that have a result)")
    parser.add_argument("--work", type=Path, default=WORK, help="as for the run (default: %(default)s)")
    given = parser.parse_args()
    folder = given.work / "results"
    files = [file for name in given.names or BENCHMARKS if (file := folder / f"{name}.json").exists()]
    if len(files) < max(len(given.names), 1):
        parser.error(f"{folder} lacks results. Run `python -m benchmarks`, without options that shorten it.")
    page = ROOT / "docs" / "performance.md"
    publish([json.loads(file.read_text()) for file in files], page)
    write_headlines(page, ROOT / "README.md")
    print(f"Wrote {len(files)} results into {page}.")


if __name__ == "__main__":
    main()
