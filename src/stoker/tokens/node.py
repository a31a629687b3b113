"""The nodes behind `Dataset.pack_tokens`: a source of packed rows, and a step that finishes them."""

from __future__ import annotations

from stoker.caching.node import Cache
from stoker.core.errors import ConfigError
from stoker.graph.chain import Leaf, Step, refuse_random
from stoker.graph.node import Node
from stoker.tokens.options import NAME, PackOptions
from stoker.tokens.own_labels import watched_for_labels
from stoker.tokens.segments import finishing_step
from stoker.tokens.source import PackedSource
from stoker.tokens.tokenize import Tokenize
from stoker.transforms.names import Select


def pack_tokens(node: Node, options: PackOptions) -> Node:
    refuse_random(node, NAME)
    for step in (each.step for each in node.walk(lambda n: isinstance(n, Cache)) if isinstance(each, Step)):
        # Unlike a function, a tokenizer is sure to give the same ids again.
        if step.user_code and not isinstance(step, Tokenize):
            raise ConfigError(
                f"{NAME} needs every document's length before the first batch, so {step.name} would run "
                f"twice. Keep its results: .cache().{options.name}."
            )
        options.refuse_padding(step)
    source = PackedSource(Step(watched_for_labels(node, options), Select(options.columns)), options)
    return Step(_Packed(source), finishing_step(options))


class _Packed(Leaf):
    """A leaf whose length takes a pass over the documents."""

    scans = True

    def key_parts(self) -> tuple[str, object]:
        return "_Packed", super().key_parts()[1]
