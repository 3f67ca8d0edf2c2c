"""From messages to token ids, through a checkpoint's template. It runs in Jinja's sandbox."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from fusewright.checkpoints.checkpoint import Template
from fusewright.errors import Error

_BREAK = "\U0010fffe"
"""A noncharacter. Inside a special token's name, it marks that name as a message's own text."""


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _as_json(
    value: Any, indent: int | None = None, ensure_ascii: bool = False, **options: Any
) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=ensure_ascii, **options)


class Chat:
    def __init__(self, template: Template, tokenizer: Tokenizer):
        self._template, self._tokenizer = template, tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        names = sorted(
            (x.content for x in added if x.special and len(x.content) > 1), key=len, reverse=True
        )
        self._special = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _as_json
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda x: datetime.now().strftime(x),
        }
        # These tags only mark the assistant's text for training.
        source = re.sub(
            r"(\{%-?\s*)(end)?generation(\s*-?%\})",
            lambda x: f"{x[1]}{'endif' if x[2] else 'if true'}{x[3]}",
            template.source,
        )
        try:
            self._compiled = sandbox.from_string(source)
        except (TemplateError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            raise Error(f"{template.origin}: line {line} of the chat template: {error}") from None

    @property
    def end_token(self) -> int | None:
        number: int | None = self._tokenizer.token_to_id(
            self._template.variables.get("eos_token", "")
        )
        return number

    def ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        marked = [
            {**x, "content": self._special.sub(lambda x: x[0][0] + _BREAK + x[0][1:], x["content"])}
            for x in messages
        ]
        try:
            text = self._compiled.render(
                messages=marked, add_generation_prompt=True, **self._template.variables
            )
        except Exception as error:  # A template is a program, and fails as programs do.
            raise Error(
                f"the chat template in {self._template.origin} refuses these messages: {error}"
            ) from None
        if _BREAK not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        plain = Tokenizer.from_str(self._tokenizer.to_str())
        plain.encode_special_tokens = True
        pieces = enumerate(self._special.split(text))
        encoded = (
            (self._tokenizer if i % 2 else plain).encode(
                x.replace(_BREAK, ""), add_special_tokens=False
            )
            for i, x in pieces
        )
        return [token for piece in encoded for token in piece.ids]
