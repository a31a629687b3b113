"""Rows from `pack_tokens`, in the form in which Transformers' causal models keep documents apart.

Transformers' own collators would train on the padding, and add a mask under which documents see each other.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import transformers

from stoker.core.errors import ConfigError, warn
from stoker.graph.chain import Step
from stoker.rows import Rows
from stoker.tokens.options import IGNORED, INPUT_IDS, LABELS, POSITION_IDS, POSITIONS, SEGMENT_IDS
from stoker.tokens.segments import CausalInputs, Segments

#: All that these would do to rows of one length is to add a mask, and perhaps make the labels anew.
_PADDING_COLLATORS = (transformers.DataCollatorWithPadding, transformers.DataCollatorForSeq2Seq)


def is_packed(dataset: Rows) -> bool:
    """Whether the rows come from `pack_tokens`, or have its columns, as they do when saved and read back."""
    return {SEGMENT_IDS, POSITIONS} <= set(dataset.columns or ()) or _has_step(
        dataset, Segments, CausalInputs
    )


def _has_step(dataset: Rows, *kinds: type) -> bool:
    nodes = dataset._node.walk()
    return any(isinstance(node, Step) and isinstance(node.step, kinds) for node in nodes)


def needs_packed_inputs(dataset: Rows, collator: Any, accepted: Collection[str], *, applies: bool) -> bool:
    """Whether `packed_inputs` is to take the collator's place. If it cannot, one that `applies` is refused.

    `accepted` are the names of the model's arguments.
    """
    columns = set(dataset.columns or ())
    makes_labels = isinstance(collator, transformers.DataCollatorForLanguageModeling)
    is_causal = makes_labels and not collator.mlm
    # After a function the columns are not known, and `packed_inputs` checks them.
    is_styled = _has_step(dataset, CausalInputs) and (not columns or set(CausalInputs.writes) <= columns)
    if is_styled and (collator is None or is_causal or type(collator) in _PADDING_COLLATORS):
        if POSITION_IDS not in accepted:
            raise ConfigError(
                "The model takes no position_ids, so the documents in a packed row would see each other. Use "
                'pad() instead, or if that is meant, .select("input_ids", "labels") after pack_tokens.'
            )
        return True
    if not makes_labels or not is_packed(dataset):
        return False
    is_as_packed = {INPUT_IDS, SEGMENT_IDS, POSITIONS} <= columns and LABELS not in columns
    if is_as_packed and is_causal and POSITION_IDS in accepted:
        return True
    if applies:
        raise ConfigError(
            "DataCollatorForLanguageModeling would train on the padding of packed rows, and let their "
            "documents see each other. For a causal model that takes position_ids, pass the rows of "
            'pack_tokens(..., style="transformers") with no collator. Otherwise leave out the style, and '
            f'write a collator that makes the mask and the labels from "{SEGMENT_IDS}".'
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
        'each other. Pass the rows of pack_tokens(..., style="transformers") with no collator. Or set '
        f'remove_unused_columns=False, and have your collator return "{POSITIONS}" as position_ids, with no '
        "attention_mask."
    )


def packed_inputs(batch: Mapping[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """Padding has position 0, like a document's first token, and neither is to be predicted."""
    if POSITIONS in batch:
        tokens, positions = batch[INPUT_IDS].long(), batch[POSITIONS].long()
        inputs = {
            INPUT_IDS: tokens,
            POSITION_IDS: positions,
            LABELS: tokens.masked_fill(positions == 0, IGNORED),
        }
    else:
        inputs = {name: v for name, v in batch.items() if name in accepted or name in CausalInputs.writes}
        warn_if_documents_mix(inputs, accepted)
    # A model looks for the documents' edges in the positions only if it has no mask and no cache.
    return {**inputs, "use_cache": False} if "use_cache" in accepted else inputs
