"""Turns a chat into the ids of its template, and labels that leave out all but the assistant's turns.

A turn is all that the template writes for a message of the role `assistant`, from the end of the generation
prompt to its end marker and any line break after that. If the template has `{% generation %}` tags, they
decide instead.
"""

from __future__ import annotations

import bisect
import copy
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError, DataError, quoted, warn
from stoker.core.keys import Ints
from stoker.tokens.encoders import NAME, Encoder, RustEncoder
from stoker.tokens.options import IGNORED

Messages = list[dict[str, Any]]
#: The tokenizer's `apply_chat_template`, with a chat's tools filled in.
Render = Callable[..., Any]
_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_MARKS_TURNS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
#: Stands in for a message's content, to show where the template puts that.
_STAND_IN = "\ue000stoker\ue001"


class ChatTemplate:
    def __init__(self, tokenizer: Any, encoder: Encoder) -> None:
        if not isinstance(encoder, RustEncoder):
            raise ConfigError(
                f"{NAME}: {type(tokenizer).__name__} does not tell where its tokens lie in the text, so the "
                "assistant's turns cannot be labelled. Call apply_chat_template in .map() instead."
            )
        self._tokenizer, self._encoder = copy.deepcopy(tokenizer), encoder
        template = tokenizer.get_chat_template()
        self._marks_turns = bool(_MARKS_TURNS.search(template))
        self._sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        self.key = (template, sorted(map(repr, tokenizer.special_tokens_map.items())), self._sanitizes)

    def encode(self, chat: Any, tools: Any = None) -> tuple[Ints, Ints]:
        """Returns the ids and the labels of one chat. `tools` is a list of schemas, or that list as JSON."""
        messages, tools = _messages(chat), json.loads(tools or "[]") if isinstance(tools, str) else tools
        render = partial(self._tokenizer.apply_chat_template, tools=tools or None)
        # Copying and pickling may have changed the model's scores. The encoder's are exact.
        self._tokenizer.backend_tokenizer.model = self._encoder.tokenizer.model
        if self._marks_turns:
            made = render(messages, return_dict=True, return_assistant_tokens_mask=True)
            ids, trained = np.array(made["input_ids"], np.int64), np.array(made["assistant_masks"], bool)
        else:
            text = _text(render, messages)
            encoding = self._encoder.tokenizer.encode_batch([text], add_special_tokens=False)[0]
            ids, trained = np.array(encoding.ids, np.int64), np.zeros(len(encoding), bool)
            for turn, message in enumerate(messages):
                if message["role"] == "assistant":
                    trained[self._tokens_of_turn(render, messages, turn, text, encoding)] = True
        if self._sanitizes and ids.tolist() != render(messages)["input_ids"]:
            raise DataError(
                "a message holds the text of a control token. The tokenizer has sanitize_control_tokens set, "
                "and cannot then tell where the turns lie. Filter such chats out."
            )
        if not trained.any() and (others := sorted({str(one["role"]) for one in messages} - _ROLES)):
            warn(
                f"{NAME}: a chat with the roles {quoted(others)} has no token to train on, since only the "
                'role "assistant" is labelled. Rename the roles with .map() first.'
            )
        return ids, np.where(trained, ids, IGNORED)

    def _tokens_of_turn(
        self, render: Render, messages: Messages, turn: int, text: str, encoding: Any
    ) -> slice:
        """A turn is what the model would write: all that it adds to the chat before it and the prompt."""

        def tokens_up_to(place: int, edge: int) -> int:
            """Counts the tokens that start (`edge` 0) or end (1) at or before a place in the text."""
            return bisect.bisect(
                range(len(encoding)), place, key=lambda at: encoding.token_to_chars(at)[edge]
            )

        before = _text(render, messages[:turn], prompt=True) if turn else None
        after = text if turn + 1 == len(messages) else _text(render, messages[: turn + 1])
        if before is not None and after.startswith(before) and text.startswith(after):
            return slice(tokens_up_to(len(before), 1), tokens_up_to(len(after) - 1, 0))
        # Some templates write the last turn unlike earlier ones, so the turn is found by replacing it.
        stand_in = [*messages[:turn], {**messages[turn], "content": _STAND_IN}]
        head, found, tail = _text(render, stand_in + messages[turn + 1 :]).partition(_STAND_IN)
        if not found or not text.endswith(tail):
            raise DataError(
                f"the chat template does not show where message {turn} lies. Put {{% generation %}} and "
                "{% endgeneration %} around what it writes for the assistant."
            )
        is_prompted = before is not None and text.startswith(before) and head.startswith(before)
        start = len(before or "") if is_prompted else _shared_start(head, text)
        closing = _shared_start(tail, _text(render, stand_in).partition(_STAND_IN)[2])
        return slice(tokens_up_to(start, 1), tokens_up_to(len(text) - len(tail) + closing, 1))


def _text(render: Render, messages: Messages, *, prompt: bool = False) -> str:
    return render(messages, tokenize=False, add_generation_prompt=prompt)


def _shared_start(one: str, other: str) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, one, other)))


def _messages(chat: Any) -> Messages:
    """A table gives each message the keys of all others, with None, which a template would take for given."""
    if not isinstance(chat, list | tuple) or not chat:
        raise DataError("this row has no messages. Filter it out.")
    if not all(isinstance(message, Mapping) and message.get("role") for message in chat):
        raise DataError('a message has no "role". Use .map() to make each one {"role": ..., "content": ...}.')
    return [{key: value for key, value in message.items() if value is not None} for message in chat]
