"""Writes the saved results into docs/performance.md, and draws its chart."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from benchmarks.catalogue import BENCHMARKS
from benchmarks.harness.process import ROOT
from benchmarks.harness.workload import WORK
from benchmarks.report import chart, tables
from benchmarks.report.tables import Result

START, END = "<!-- figures: written by `python -m benchmarks.publish` -->", "<!-- end of figures -->"


def _section(result: Result) -> list[str]:
    heading, job = f"### {result['name']}", f"{result['job']}."
    if "contenders" in result:
        return [heading, f"{job} Data: {result['data']}.", tables.markdown(tables.contenders(result))]
    if "figures" in result:
        return [heading, job, tables.markdown(tables.figures(result))]
    return [heading, f"{job} Not run: {result['skipped']}." if "skipped" in result else f"{job} It failed."]


def publish(results: list[Result], page: Path) -> None:
    text = page.read_text()
    before, after = text[: text.index(START)], text[text.index(END) :]
    picture = page.with_suffix(".svg")
    chart.draw(results, picture)
    machines = "; and on ".join(dict.fromkeys(result["machine"] for result in results))
    parts = [
        START,
        f"![Stoker's rate beside the fastest peer's, on each workload]({picture.name})",
        f"Measured on {machines}.",
        "## Targets",
        tables.markdown(tables.targets([result for result in results if "targets" in result])),
        "## Figures",
        *(part for result in results for part in _section(result)),
        after,
    ]
    page.write_text(before + "\n\n".join(parts))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK, help="as for the run (default: %(default)s)")
    folder = parser.parse_args().work / "results"
    files = [file for name in BENCHMARKS if (file := folder / f"{name}.json").exists()]
    if not files:
        parser.error(f"{folder} has no results. Run `python -m benchmarks`, without options that shorten it.")
    page = ROOT / "docs" / "performance.md"
    publish([json.loads(file.read_text()) for file in files], page)
    print(f"Wrote {len(files)} results into {page}.")


if __name__ == "__main__":
    main()
