"""A report as a few plain lines that fit a terminal."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from stoker.core.errors import printable
from stoker.core.sizes import format_bytes

if TYPE_CHECKING:
    from stoker.reporting.report import Report

WIDTH = 79
_NAME_WIDTH = 61
_MOST_STEPS, _MOST_ERRORS = 8, 3


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)):
        if seconds >= size:
            return (
                f"{seconds / size:.1f} {unit}" if seconds < 9.95 * size else f"{seconds / size:,.0f} {unit}"
            )
    return "0 ns"


def shortened(text: str, width: int) -> str:
    """Shortens text to `width` by cutting out its middle, since both ends of a name matter."""
    tail = (width - 3) // 2
    return text if len(text) <= width else f"{text[: width - 3 - tail]}...{text[-tail:]}"


def one_line(message: str) -> str:
    """Joins a message's lines. Line ends inside file names were escaped earlier, and so stay visible."""
    return printable(message.replace("\n", " "))


def _paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        one_line(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def text_of(report: Report) -> str:
    if not report.seconds and not report.skipped:
        return report.advice
    lines = [
        _paragraph(
            f"Epoch {report.epoch}: {report.rows:,} rows in {format_seconds(report.seconds)}, "
            f"{report.rows_per_second:,.0f} rows/s, at most {format_bytes(report.peak_bytes)} in flight."
        ),
        f"The loop waited {report.wait_fraction:.0%} of its time, "
        f"{format_seconds(report.first_batch_seconds)} of that for the first batch.",
        *_table(report),
    ]
    if report.repeated:
        lines.append(f"Repeated to fill batches: {_rows(report.repeated)}.")
    if report.skipped:
        more = " (see report.errors)" if report.skipped > _MOST_ERRORS else ""
        lines.append(f"Skipped: {_rows(report.skipped)}{more}.")
        lines += [_paragraph(str(error), "  ") for error in report.errors[:_MOST_ERRORS]]
    lines += [_paragraph(f"Warning: {warning}") for warning in report.warnings]
    if report.bottleneck:
        lines.append(f"Bottleneck: {report.bottleneck}.")
    return "\n".join([*lines, _paragraph(f"Advice: {report.advice}")])


def _rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def _table(report: Report) -> list[str]:
    work = report.work_per_row
    total = sum(work.values())
    if not total:
        return []
    kept = sorted(work, key=work.__getitem__)[-_MOST_STEPS:]
    rows = [(shortened(printable(name), _NAME_WIDTH), work[name]) for name in work if name in kept]
    if len(work) > len(kept):
        rows.append(("the other steps", total - sum(seconds for _, seconds in rows)))
    width = max(len(name) for name, _ in rows)
    lines = [f"  {name:<{width}}  {format_seconds(cost):>8} {cost / total:>5.0%}" for name, cost in rows]
    return [f"  {'':<{width}}  work/row share", *lines]
