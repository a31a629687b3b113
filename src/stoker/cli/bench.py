"""`stoker bench`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Annotated

import typer

from stoker.cli.opening import Data
from stoker.cli.snippet import applied, calls_for
from stoker.cli.survey import source_of, survey
from stoker.cli.terminal import Json, counted, print_facts, print_json, progress, say
from stoker.dataset import node_of
from stoker.executors.cores import share_of_cores
from stoker.loader import Loader
from stoker.reporting import Report


def bench(
    data: Data,
    seconds: Annotated[float, typer.Option(min=0, metavar="S", help="How long to run.")] = 5,
    batch_size: Annotated[
        int | None,
        typer.Option("--batch-size", "-b", metavar="N", help="By default 32 images, or 1,024 other rows."),
    ] = None,
    size: Annotated[int, typer.Option(metavar="N", help="The side that images are cropped to.")] = 224,
    step_ms: Annotated[
        float, typer.Option(min=0, metavar="MS", help="Your training step's time: would the loader keep up?")
    ] = 0,
    in_order: Annotated[bool, typer.Option("--in-order", help="Do not shuffle.")] = False,
    workers: Annotated[int | None, typer.Option(min=0, metavar="N", help="By default, one a core.")] = None,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="For the rows in flight.")] = "1GiB",
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Write a timeline for Perfetto.")] = None,
    as_json: Json = False,
) -> None:
    """Measure how fast some data loads, and say what limits it.

    It runs the pipeline that [bold]stoker inspect[/] prints, epoch after epoch, and skips bad rows. Data \
that fits in memory comes from the page cache after the first epoch, which is therefore given apart.

    [dim]$ stoker bench photos/train
    $ stoker bench s3://bucket/shards --seconds 30 --step-ms 80[/]
    """
    kind, dataset = data.open()
    calls = calls_for(survey(kind, source_of(dataset)), size)
    dataset = applied(dataset, calls)
    if batch_size is None:
        large = (
            any(call.method.startswith("map_") for call in calls) or source_of(dataset).row_bytes > 32 << 10
        )
        batch_size = 32 if large else 1024
    loader = Loader(
        dataset,
        batch_size,
        shuffle=not in_order,
        on_error="skip",
        memory=memory,
        num_workers=workers,
        output="numpy",
        rank=0,
        world_size=1,
    )
    with loader, progress("Seconds", max(round(seconds), 1)) as advance:
        first, latest, later_rate = _measure(loader, seconds, step_ms / 1000, advance)
    if trace:
        latest.save_trace(trace)

    pipeline, cores = node_of(dataset, "bench").describe(), share_of_cores()
    if as_json:
        print_json(
            {
                "pipeline": pipeline,
                "batch_size": batch_size,
                "cores": cores,
                "first_batch_seconds": first.first_batch_seconds,
                "first_epoch_rows_per_second": first.rows_per_second,
                "later_epochs_rows_per_second": later_rate,
                "report": latest.to_dict(),
            }
        )
        return
    whole = first.rows + first.skipped >= len(dataset)
    part = "" if whole else f", over {first.rows:,} of its {len(dataset):,} rows"
    order = "in order" if in_order else "shuffled"
    facts = {
        "Pipeline": pipeline.replace(").", ") ."),
        "Batches": f"of {batch_size:,}, {order}, on {counted(cores, 'core')}",
        "First epoch": f"{first.rows_per_second:,.0f} rows/s{part}",
    }
    print_facts(facts | ({"Later epochs": f"{later_rate:,.0f} rows/s"} if later_rate else {}))
    print(f"\n{latest}")
    if trace:
        say(f"Wrote {trace}, which ui.perfetto.dev opens.")


def _measure(
    loader: Loader, seconds: float, step: float, advance: Callable[[int, int], None]
) -> tuple[Report, Report, float | None]:
    """Returns the reports of the first and the last whole epoch, and the rows a second after the first."""
    started, rows = time.perf_counter(), 0
    reports: list[Report] = []
    later_rows, later_seconds, is_over = 0, 0.0, False
    while not is_over:
        steps = 0
        for steps, _ in enumerate(loader, 1):
            if step:
                time.sleep(step)
            elapsed = time.perf_counter() - started
            advance(int(min(elapsed, seconds)), rows + steps * loader.batch_size)
            # A few batches at least, or there would be only start-up to report.
            if elapsed >= seconds and (reports or steps >= 4):
                break
        report = loader.report()
        rows += report.rows
        is_over = not steps or time.perf_counter() - started >= seconds
        if reports:
            later_rows, later_seconds = later_rows + report.rows, later_seconds + report.seconds
        if not reports or not is_over:
            reports[1:] = [report]
    return reports[0], reports[-1], later_rows / later_seconds if len(reports) > 1 else None
