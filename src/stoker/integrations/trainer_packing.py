"""Rows from `pack_tokens`, in the form in which Transformers' causal models keep documents apart.

Transformers' own collators would train on the padding, and add a mask under which documents see each other.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import transformers

from stoker.core.errors import ConfigError, warn
from stoker.dataset import Dataset, node_of
from stoker.graph.chain import Step
from stoker.tokens.options import POSITIONS, SEGMENT_IDS
from stoker.tokens.segments import Segments

_IGNORED_LABEL = -100


def is_packed(dataset: Dataset) -> bool:
    """Whether the rows come from `pack_tokens`, or have its columns, as they do when saved and read back."""
    nodes = node_of(dataset, "Trainer").walk()
    return {SEGMENT_IDS, POSITIONS} <= set(dataset.columns or ()) or any(
        isinstance(node, Step) and isinstance(node.step, Segments) for node in nodes
    )


def needs_packed_inputs(dataset: Dataset, collator: Any, accepted: Collection[str], *, applies: bool) -> bool:
    """Whether `packed_inputs` is to take the collator's place. If it cannot, one that `applies` is refused.

    `accepted` are the names of the model's arguments.
    """
    if not isinstance(collator, transformers.DataCollatorForLanguageModeling) or not is_packed(dataset):
        return False
    columns = set(dataset.columns or ())
    is_as_packed = {"input_ids", SEGMENT_IDS, POSITIONS} <= columns and "labels" not in columns
    if is_as_packed and not collator.mlm and "position_ids" in accepted:
        return True
    if applies:
        raise ConfigError(
            "DataCollatorForLanguageModeling would train on the padding of packed rows, and let their "
            "documents see each other. For a causal model that takes position_ids, pass the rows of "
            'pack_tokens("input_ids", ...) as they are, with mlm=False. Otherwise write a collator that '
            f'makes the mask and the labels from "{SEGMENT_IDS}".'
        )
    return False


def warn_if_documents_mix(inputs: Mapping[str, Any], accepted: Collection[str]) -> None:
    """Warns unless something in a batch of packed rows tells the model where their documents end."""
    mask = inputs.get("attention_mask")
    if (
        getattr(mask, "ndim", 0) > 2
        or ("position_ids" in inputs and mask is None)
        or "cu_seq_lens_q" in inputs
        or any(name in inputs and name in accepted for name in (SEGMENT_IDS, POSITIONS))
    ):
        return
    warn(
        "the rows are packed, but nothing in the model's inputs keeps their documents apart, so they see "
        "each other. Pass DataCollatorForLanguageModeling(mlm=False) itself, not wrapped in a function. Or "
        f'set remove_unused_columns=False, and have your collator return "{POSITIONS}" as position_ids, with '
        "no attention_mask."
    )


def packed_inputs(batch: Mapping[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """Padding has position 0, like a document's first token, and neither is to be predicted."""
    tokens, positions = batch["input_ids"].long(), batch[POSITIONS].long()
    labels = tokens.masked_fill(positions == 0, _IGNORED_LABEL)
    inputs = {"input_ids": tokens, "position_ids": positions, "labels": labels}
    # A model looks for the documents' edges in the positions only if it has no mask and no cache.
    return {**inputs, "use_cache": False} if "use_cache" in accepted else inputs
