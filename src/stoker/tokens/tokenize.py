"""`tokenize`: a column of texts or of chats as lists of ids."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.buffers import read_buffers
from stoker.core.errors import ConfigError, DataError, is_shortage, quoted
from stoker.core.keys import Ints, KeyParts
from stoker.core.ranges import bounds_of
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.protocols.transform import Context, Names, Transform, Types, Wanted
from stoker.table.columns import Column, Columns, get_column, pruned, require_column, with_column
from stoker.table.flat import Flat, is_list, simplify, unpacked, validity, widened
from stoker.table.values import python_values
from stoker.tokens import packing
from stoker.tokens.accelerator import Accelerator
from stoker.tokens.chat import ChatTemplate
from stoker.tokens.encoders import NAME, encoder_of
from stoker.tokens.options import INPUT_IDS, LABELS

#: The column in which a chat's tools are described, as TRL and the datasets of the Hub name it.
_TOOLS = "tools"
_TEXT = (pa.large_string(), pa.large_binary())


class Tokenize(Transform):
    stage = "decode"
    column: str
    writes: tuple[str, ...]

    def __init__(self, node: Node, tokenizer: Any, column: str, bos: bool | int, eos: bool | int) -> None:
        """`node` gives the rows that it will get."""
        if not isinstance(column, str):
            raise ConfigError(f'{NAME}: column={column!r} must be the name of one column, such as "text".')
        self.name, self.column = f"tokenize({quoted([column])})", column
        self._encoder = encoder_of(tokenizer)
        self._accelerator = Accelerator(self._encoder)
        #: Whether the column holds chats or texts. It is None where only the rows will tell.
        self._is_chat = _is_known_as_chat(node, column, tokenizer)
        #: What texts need: the ids that go before and after each. And what chats need.
        self._ends: tuple[list[int], ...] = ()
        self._template: ChatTemplate | None = None
        #: Why these arguments cannot take texts, or chats. It is raised if such a row comes.
        self._text_refusal = self._chat_refusal = ""
        if not self._is_chat:
            self._prepare_for_texts(tokenizer, bos, eos)
        if self._is_chat is not False:
            self._prepare_for_chats(tokenizer, bos, eos)
        if not self._ends and self._template is None:
            raise ConfigError(self._chat_refusal if self._is_chat else self._text_refusal)
        if self._template is None:
            self._is_chat = False
        self.writes = (INPUT_IDS,) if self._is_chat is False else (INPUT_IDS, LABELS)
        self.user_code = self._encoder.is_python or bool(self._is_chat)

    def _prepare_for_texts(self, tokenizer: Any, bos: Any, eos: Any) -> None:
        try:
            self._ends = (self._end(tokenizer, "bos", bos), self._end(tokenizer, "eos", eos))
        except ConfigError as error:
            self._text_refusal = str(error)

    def _prepare_for_chats(self, tokenizer: Any, bos: Any, eos: Any) -> None:
        try:
            self._template = self._chat_template(tokenizer, bos, eos)
        except ConfigError as error:
            self._chat_refusal = str(error)

    def _end(self, tokenizer: Any, option: str, value: Any) -> list[int]:
        """Returns the id that `bos` or `eos` stands for, or none."""
        if value is None or value is False:
            return []
        if value is not True:
            if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 1 << 32:
                raise ConfigError(f"{NAME}: {option}={value!r} must be True, False or the id of a token.")
            return [int(value)]
        added = self._encoder.added
        is_tiktoken = option == "eos" and hasattr(type(tokenizer), "eot_token")
        own = added.get("<|endoftext|>") if is_tiktoken else getattr(tokenizer, f"{option}_token_id", None)
        if own is None:
            known = ", ".join(f"{quoted([text])} is {number}" for text, number in list(added.items())[:6])
            raise ConfigError(
                f"{NAME}: this tokenizer names no {option} token. Pass {option}=False, or the id of a token"
                + (f": {known}." if known else ".")
            )
        return [own]

    def _chat_template(self, tokenizer: Any, bos: Any, eos: Any) -> ChatTemplate:
        if not getattr(tokenizer, "chat_template", None):
            raise ConfigError(
                f"{NAME}: column {quoted([self.column])} holds chats, but the tokenizer has no chat "
                "template. Pass a tokenizer of Transformers whose chat_template is set."
            )
        if bos is not False or not isinstance(eos, bool):
            raise ConfigError(f"{NAME}: a chat's template writes its special tokens. Leave out bos and eos.")
        return ChatTemplate(tokenizer, self._encoder)

    def __call__(self, columns: Columns, context: Context) -> Columns:
        column = unpacked(get_column(columns, self.column, self.name))
        if context.untyped and isinstance(column, dict | np.ndarray):
            # A function may return the wrong thing for some rows only, and these may be just those.
            column = python_values(column)
        if isinstance(column, list):
            is_chat = self._is_chat or any(isinstance(value, list | tuple) for value in column)
        elif isinstance(column, pa.Array):
            is_chat = (
                bool(self._is_chat) if column.type == pa.null() else _holds_chats(self.column, column.type)
            )
        else:
            raise _not_text(self.column, "structs" if isinstance(column, dict) else "numbers")
        if refusal := self._chat_refusal if is_chat else self._text_refusal:
            raise ConfigError(refusal)
        made = self._chats(column, columns.get(_TOOLS), context) if is_chat else self._texts(column, context)
        context.formats.pop(self.column, None)
        return context.survivors(pruned(with_column(columns, self.column, None))) | made

    def _texts(self, column: Column, context: Context) -> Columns:
        texts = column if isinstance(column, pa.Array) else self._as_arrow(python_values(column))
        for row in () if (valid := validity(texts)) is None else np.flatnonzero(~valid).tolist():
            error = DataError(
                f"column {quoted([self.column])} is null here, so there is nothing to tokenize. Use "
                f'.fill_null({{{quoted([self.column])}: ""}}), or filter such rows out.'
            )
            context.fail(row, error)
        if len(context.lost) == len(context):
            return {INPUT_IDS: _lists([])}
        try:
            texts = (texts.drop_null() if context.lost else texts).cast(pa.large_string(), safe=False)
            texts.validate(full=True)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"column {quoted([self.column])} is not UTF-8 here. Decode it with .map() first."
            ) from error
        ids, offsets = self._accelerator.encode(texts) or self._encoder.encode(texts.to_pylist())
        first, last = self._ends
        bounds = offsets + np.arange(len(offsets)) * len(first + last)
        out = read_buffers.empty((int(bounds[-1]),), np.int64)
        packing.kernel.enclose(ids, offsets, np.array(first, np.int64), np.array(last, np.int64), out)
        return {INPUT_IDS: Flat(out, bounds).arrow()}

    def _as_arrow(self, values: list[Any]) -> pa.Array:
        if others := [value for value in values if not isinstance(value, str | bytes | None)]:
            raise DataError(
                f"column {quoted([self.column])} holds {type(others[0]).__name__} here, not text or a chat."
            )
        # A lone surrogate is let through, to be refused with all else that is not UTF-8.
        rows = [v.encode(errors="surrogatepass") if isinstance(v, str) else v or b"" for v in values]
        valid = np.array([value is not None for value in values])
        offsets = bounds_of(np.fromiter(map(len, rows), np.int64))
        data = np.frombuffer(b"".join(rows), np.uint8)
        return Flat(data, offsets, None if valid.all() else valid, pa.large_binary()).arrow()

    def _chats(self, column: Column, tools: Column | None, context: Context) -> Columns:
        assert self._template is not None
        made, schemas = [], None if tools is None else python_values(tools)
        for row, chat in enumerate(python_values(column)):
            try:
                made.append(self._template.encode(chat, schemas and schemas[row]))
            except Exception as error:
                if is_shortage(error):
                    raise
                context.fail(row, error)
        return {INPUT_IDS: _lists([ids for ids, _ in made]), LABELS: _lists([labels for _, labels in made])}

    def names_after(self, before: Names) -> Names:
        require_column(before, self.column, self.name)
        others = [name for name in before or () if name != self.column]
        if taken := [name for name in (self.writes if self._is_chat else [INPUT_IDS]) if name in others]:
            raise ConfigError(f"{self.name} would replace {quoted(taken)}. Use .rename() or .drop() first.")
        return None if before is None or self._is_chat is None else (*others, *self.writes)

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {self.column, *([_TOOLS] if self._template else [])}

    def renamed(self, name: str) -> str | None:
        return None if name == self.column else name

    def types_after(self, before: Types) -> Types:
        kept = {name: kind for name, kind in super().types_after(before).items() if name != self.column}
        return kept | dict.fromkeys(self.writes if self._is_chat else [INPUT_IDS], pa.large_list(pa.int64()))

    def key_parts(self) -> KeyParts:
        template = self._template and self._template.key
        settings = {"column": self.column, "tokenizer": self._encoder.key, "ends": self._ends}
        return "Tokenize", settings | {"template": template}


def _is_known_as_chat(node: Node, column: str, tokenizer: Any) -> bool | None:
    """Returns True for a column of chats, False for one of texts, and None if its type is not known yet."""
    if column in node.types:
        return _holds_chats(column, node.types[column])
    return True if getattr(tokenizer, "chat_template", None) and _holds_objects(node, column) else None


def _holds_chats(column: str, stored: pa.DataType) -> bool:
    kind = simplify(pa.nulls(0, stored)).type
    if widened(kind) in _TEXT:
        return False
    if is_list(kind) and (pa.types.is_struct(kind.value_type) or pa.types.is_null(kind.value_type)):
        return True
    raise _not_text(column, stored)


def _holds_objects(node: Node, column: str) -> bool:
    """Whether the column is stored as Python objects, as JSON's messages are where their keys differ."""
    nodes = list(node.walk())
    is_stored = not any(isinstance(each, Step) and each.step.user_code for each in nodes)
    leaves = (each for each in nodes if not each.children)
    return is_stored and any(column in (leaf.names or ()) and column not in leaf.types for leaf in leaves)


def _not_text(column: str, found: object) -> ConfigError:
    return ConfigError(
        f"{NAME}: column {quoted([column])} holds {found}, but needs a text in each row, or a list of "
        'messages such as {"role": "user", "content": "Hello"}. Name another with column=.'
    )


def _lists(rows: list[Ints]) -> pa.Array:
    offsets = bounds_of(np.fromiter(map(len, rows), np.int64))
    return Flat(np.concatenate([np.zeros(0, np.int64), *rows]), offsets).arrow()
