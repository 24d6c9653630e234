"""Encodes conversations with a model's chat template, and finds the tokens that the assistant generates.

The template is rendered by transformers, in its Jinja sandbox. A reply is whatever the template adds to the prompt from
which that reply would be generated:

    prompt = render(messages[:i], add_generation_prompt=True)     <|user|> Hi <|end|> <|assistant|>
    text = render(messages[:i + 1])                               <|user|> Hi <|end|> <|assistant|> Hello <|end|>

So every template works without annotations, and each reply is trained in the context that it has at inference.

Only the template can produce a special token. One that a message spells out is encoded as ordinary text.
"""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from lexkiln.data.tokenization.tokenizer import SPECIAL_TOKEN_SENTINEL, Tokenizer
from lexkiln.errors import UserError

type Message = Mapping[str, Any]  # `role` and `content`, and any other keys that the template reads
type Tool = Mapping[str, Any]  # the JSON schema of a function

_ESCAPE_PATTERN = re.compile(f"{SPECIAL_TOKEN_SENTINEL}text(\\d+);")
_PROBE_REPLY = {"role": "assistant", "content": f"{SPECIAL_TOKEN_SENTINEL}reply"}
_DATE_CALL_PATTERN = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# It needs no new tokens, whose embeddings would be untrained. $BOS and $EOS become Jinja string literals.
_DEFAULT_TEMPLATE = r"""{{- $BOS }}
{%- for message in messages %}
    {{- '### ' + message['role'] | capitalize + ':\n' + message['content'] }}
    {{- $EOS if message['role'] == 'assistant' else '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '### Assistant:\n' }}
{%- endif %}"""


class ChatSequence(NamedTuple):
    input_ids: np.ndarray  # [token_count]
    assistant_mask: np.ndarray  # [token_count]: True for the tokens of the replies that are trained on


@dataclass
class _RenderedSequence:
    text: str
    reply_spans: list[tuple[int, int]] = field(default_factory=list)  # character offsets into `text`


def add_default_chat_template(tokenizer: Tokenizer) -> Tokenizer:
    """Return `tokenizer` if it has a chat template, and otherwise a copy with a plain-text one."""
    if tokenizer.chat_template:
        return tokenizer
    bos_token = (
        "" if tokenizer.bos_token_id == tokenizer.eod_token_id else _get_token(tokenizer, tokenizer.bos_token_id)
    )
    eos_token = _get_token(tokenizer, tokenizer.eod_token_id)
    template = _DEFAULT_TEMPLATE.replace("$BOS", _format_literal(bos_token))
    return replace_chat_template(tokenizer, template.replace("$EOS", _format_literal(eos_token)))


def replace_chat_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    """Return a copy of `tokenizer` whose chat template is the Jinja source `template`."""
    updated = copy.copy(tokenizer)
    updated.chat_template = template
    return updated


class ChatEncoder:
    """Applies the chat template of `tokenizer`, or the default one if it has none.

    `date` replaces the current time in a template that prints it, so that a resumed run gets the same tokens. The
    methods raise UserError if the template rejects a conversation.
    """

    def __init__(self, tokenizer: Tokenizer, date: datetime | None = None) -> None:
        self._tokenizer = tokenizer
        self._templates = _get_templates_by_name(add_default_chat_template(tokenizer).chat_template, date)
        options = {key: value for key, value in tokenizer.options.items() if key.endswith("_token")}
        self._variables = options | {f"{role}_token": token for role, token in tokenizer.special_tokens_map.items()}
        # `document_tokenizer` knows each special token only by a spelling that no real text contains.
        added_tokens = from_json(tokenizer.document_tokenizer_json)["added_tokens"]
        self._sentinels = {token["id"]: token["content"] for token in added_tokens}
        self._special_ids = {
            _get_token(tokenizer, token_id): token_id for token_id in tokenizer.special_ids & self._sentinels.keys()
        }
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode_prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """Return the ids from which the model generates the assistant's reply to `messages`."""
        text = self._render(self._escape(messages), self._escape(tools), add_generation_prompt=True)
        return self._tokenizer.encode_with_offsets([text])[0].ids

    def encode_conversation(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[ChatSequence]:
        """Return the sequences that train on each assistant message, except those whose `weight` is 0.

        That is one sequence, unless the template rewrites earlier turns, as Qwen3's does when it removes their
        reasoning. A turn that is later rewritten ends its sequence.
        """
        rendered_sequences = self._render_replies(self._escape(messages), self._escape(tools))
        encodings = self._tokenizer.encode_with_offsets([rendered.text for rendered in rendered_sequences])
        sequences = []
        for rendered, encoding in zip(rendered_sequences, encodings, strict=True):
            token_starts, token_stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            assistant_mask = np.zeros(len(encoding.ids), bool)
            for start, stop in rendered.reply_spans:
                assistant_mask |= (token_stops > start) & (token_starts < stop)
            sequences.append(ChatSequence(np.array(encoding.ids, np.int32), assistant_mask))
        return sequences

    @cached_property
    def end_of_turn_token_id(self) -> int | None:
        """The special token with which the template ends a reply, at which generation must stop. It may not be EOS."""
        text = self._render([{"role": "user", "content": "Hello"}, _PROBE_REPLY], [])
        _, reply, ending = text.rpartition(_PROBE_REPLY["content"])
        if not reply:
            raise UserError("the chat template leaves out the content of an assistant message that is a string")
        ending_ids = self._tokenizer.encode_with_offsets([ending])[0].ids
        return next((token_id for token_id in ending_ids if token_id in self._tokenizer.special_ids), None)

    def _render_replies(self, messages: list[Message], tools: list[Tool]) -> list[_RenderedSequence]:
        sequences: list[_RenderedSequence] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            text, reply_start = self._render_reply(messages[:index], message, tools)
            if not sequences or not text.startswith(sequences[-1].text):
                sequences.append(_RenderedSequence(text))
            sequences[-1].text = text
            sequences[-1].reply_spans.append((reply_start, len(text)))
        return sequences

    def _render_reply(self, history: list[Message], reply: Message, tools: list[Tool]) -> tuple[str, int]:
        """Return the text of `history` followed by `reply`, and the offset in it at which the reply starts."""
        prompt = self._render(history, tools, add_generation_prompt=True)
        text = self._render([*history, reply], tools)
        if text.startswith(prompt):
            return text, len(prompt)
        # The reply starts where the text depends on it.
        probe_text = self._render([*history, _PROBE_REPLY], tools)
        differences = (index for index, character in enumerate(text) if character != probe_text[index : index + 1])
        context = text[: next(differences, len(text))].rstrip(" ")
        if prompt.startswith(context):  # The prompt has a suffix of its own, such as an opening <think>.
            return text, len(context)
        # Some of Mistral's templates include the system message only while the last message is the user's.
        return prompt + text[len(context) :], len(prompt)

    def _render(self, messages: list[Message], tools: list[Tool], add_generation_prompt: bool = False) -> str:
        """Return the text for `document_tokenizer`. `messages` and `tools` must have passed through `_escape`."""
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._templates.get("tool_use" if tools else "default") or self._templates["default"]
        uses_tool_calls = any(message.get("tool_calls") for message in messages)
        for key, is_used in (("tools", tools), ("tool_calls", uses_tool_calls)):
            if is_used and key not in template:
                raise UserError(f"the conversation has `{key}`, which the model's chat template would leave out")
        render: Any = render_jinja_template  # Its annotations do not describe its result.
        try:
            (text,), _ = render(
                [messages],
                tools=tools or None,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                **self._variables,
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can raise any exception.
            raise UserError(f"the chat template cannot render the conversation: {error}") from None
        text = self._special_pattern.sub(lambda match: self._sentinels[self._special_ids[match[0]]], text)
        return _ESCAPE_PATTERN.sub(lambda match: _get_token(self._tokenizer, int(match[1])), text)

    def _escape(self, value: Any) -> Any:
        """Return the JSON `value` with a placeholder for each special token in it."""
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._escape, value))
        if not isinstance(value, str):
            return value
        if SPECIAL_TOKEN_SENTINEL in value:
            raise UserError("the conversation contains U+10FFFF U+FFFE, which Unicode reserves for internal use")
        return self._special_pattern.sub(
            lambda match: f"{SPECIAL_TOKEN_SENTINEL}text{self._special_ids[match[0]]};", value
        )


def _get_templates_by_name(chat_template: Any, date: datetime | None) -> dict[str, str]:
    """Return the templates in any of the three forms of tokenizer_config.json, with `date` filled in."""
    if isinstance(chat_template, list):
        chat_template = {entry["name"]: entry["template"] for entry in chat_template}
    templates = chat_template if isinstance(chat_template, dict) else {"default": chat_template}
    if "default" not in templates:
        raise UserError(f"the tokenizer has the chat templates {', '.join(templates)}, but none named default")
    if date is None:
        return templates
    return {
        name: _DATE_CALL_PATTERN.sub(lambda match: _format_literal(date.strftime(match[2])), template)
        for name, template in templates.items()
    }


def _get_token(tokenizer: Tokenizer, token_id: int) -> str:
    token = tokenizer.backend_tokenizer.id_to_token(token_id)
    assert token is not None
    return token


def _format_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
