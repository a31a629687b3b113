"""An epoch's timeline in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stoker.core.clock import Timing


@dataclass(frozen=True)
class Timeline:
    events: tuple[Timing, ...] = ()
    waits: tuple[tuple[float, float], ...] = ()
    #: By node, where two steps share a name.
    names: tuple[tuple[int, str], ...] = ()

    def to_json(self) -> dict[str, Any]:
        # Work done ahead precedes the epoch's start, and viewers drop events at negative times.
        zero = min([event.start for event in self.events] + [start for start, _ in self.waits], default=0.0)
        names = dict(self.names)

        def span(name: str, stage: str, thread: int, start: float, seconds: float) -> dict[str, Any]:
            times = {"ts": round((start - zero) * 1e6, 3), "dur": round(seconds * 1e6, 3)}
            return {"name": name, "cat": stage, "ph": "X", "pid": 1, "tid": thread, **times}

        def about(what: str, thread: int, name: str) -> dict[str, Any]:
            return {"name": what, "ph": "M", "pid": 1, "tid": thread, "args": {"name": name}}

        makers = {event.thread for event in self.events if event.stage != "storage" and event.node >= 0}
        threads = {event.thread: "worker" if event.thread in makers else "reader" for event in self.events}
        numbers = {
            thread: number for number, thread in enumerate(sorted(threads, key=threads.__getitem__), 2)
        }
        records = [about("process_name", 1, "stoker"), about("thread_name", 1, "training loop")]
        records += [about("thread_name", numbers[one], f"{role} {one}") for one, role in threads.items()]
        records += [span("waiting for a batch", "loop", 1, *wait) for wait in self.waits]
        for event in self.events:
            name = names.get(event.node, event.name)
            record = span(name, event.stage, numbers[event.thread], event.start, event.seconds)
            records.append({**record, "args": {"rows": event.rows, "cpu_ms": event.cpu_seconds * 1e3}})
        return {"traceEvents": records, "displayTimeUnit": "ms"}
