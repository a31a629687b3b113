"""The nodes that only a stream's tree has. They have no length, so no row number passes through them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from stoker.graph.node import Node
from stoker.graph.union import Union
from stoker.plan.interleave import Interleave
from stoker.protocols.inputs import Inputs
from stoker.protocols.transform import Wanted, is_wanted
from stoker.tabular.notes import notes_of


class _Uncounted(Node):
    scans = True

    def key_parts(self) -> tuple[str, object]:
        raise NotImplementedError("A stream has no cache.")


class InputNode(_Uncounted):
    """Where rows enter a stream."""

    def __init__(self, inputs: Inputs, like: Node | None) -> None:
        """The rows have the columns of the node `like`, or unknown ones."""
        super().__init__()
        self.inputs, self.redraws = inputs, True
        self.names, self.types, self.classes = None, {}, None
        if like is not None:
            self.names, self.types, self.classes = like.names, like.types, like.classes
            self.foreign, self._known["notes"] = like.foreign, notes_of(like)
        #: The columns to read.
        self.columns = self.names or ()

    def _describe(self, *children: str) -> str:
        return self.inputs.name

    def _fingerprint(self) -> str:
        return self.inputs.fingerprint

    def bind(self, wanted: Wanted) -> None:
        self.reads = True
        self.columns = tuple(name for name in self.columns if is_wanted(name, wanted))


class Taken(_Uncounted):
    """The first rows of a stream, in its stored order. They are the inputs of whatever follows."""

    def __init__(self, child: Node, count: int) -> None:
        super().__init__(child)
        self.count = count

    def _describe(self, *children: str) -> str:
        return f"{children[0]}.take({self.count})"


class Joined(_Uncounted, Union):
    """A mix of streams, or without weights a concat."""

    interleave: Interleave | None

    def __init__(self, parts: Sequence[Node], weights: Sequence[float] | None) -> None:
        if weights is None:
            # A concat that is built in a loop would otherwise be thousands of nodes deep.
            inner = (
                part.children if isinstance(part, Joined) and not part.interleave else [part]
                for part in parts
            )
            parts = list(chain.from_iterable(inner))
        Union.__init__(self, "concat" if weights is None else "mix", parts)
        self.interleave = None if weights is None else Interleave(weights)

    def _describe(self, *children: str) -> str:
        if self.interleave is None:
            return f"concat([{', '.join(children)}])"
        return f"mix([{', '.join(children)}], [{', '.join(f'{w:.3g}' for w in self.interleave.weights)}])"
