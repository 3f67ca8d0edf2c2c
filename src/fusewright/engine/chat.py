"""From messages to token ids, through a checkpoint's template. It runs in Jinja's sandbox."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from fusewright.checkpoints.checkpoint import Template, integers_in, tokenizing
from fusewright.concurrency import cached_property
from fusewright.engine.text import checked, encoded
from fusewright.errors import Error

LONGEST_TEMPLATE = 1 << 18
_BREAK = "\U0010fffe"
"""A noncharacter. Inside a special token's name, it marks that name as a message's own text."""
_TRAINING = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
"""These tags only mark the assistant's text for training."""


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _as_json(
    value: Any, indent: int | None = None, ensure_ascii: bool = False, **options: Any
) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=ensure_ascii, **options)


def _compiled(template: Template) -> jinja2.Template:
    if len(template.source) > LONGEST_TEMPLATE:
        problem = f"the chat template is over the limit of {LONGEST_TEMPLATE:,} characters"
        raise Error(f"{template.origin}: {problem}")
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _as_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    source = _TRAINING.sub(
        lambda x: x[1] + ("endif" if x[2] else "if true") + x[3], template.source
    )
    try:
        return sandbox.from_string(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", 1)
        raise Error(f"{template.origin}: line {line} of the chat template: {error}") from None


class Chat:
    def __init__(self, template: Template, tokenizer: Tokenizer):
        self._template, self._tokenizer, self._compiled = template, tokenizer, _compiled(template)
        added = tokenizer.get_added_tokens_decoder()
        names = [x.content for x in added.values() if x.special and len(x.content) > 1]
        longest_first = map(re.escape, sorted(names, key=len, reverse=True))
        self._special = re.compile(f"({'|'.join(longest_first) or '(?!)'})")
        ends = (template.variables.get("eos_token"), *template.stops)
        spelled = (checked(f"an end token in {template.origin}", x) for x in ends if x)
        self.end_tokens = integers_in([*map(tokenizer.token_to_id, spelled)])
        self.stops = template.stops

    def ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        # Templates test these with `is none`, as transformers always defines them.
        variables = {"tools": None, "documents": None, **self._template.variables}
        marked = self._marked(messages)
        try:
            text = self._compiled.render(messages=marked, add_generation_prompt=True, **variables)
        except Exception as error:  # A template is a program, and fails as programs do.
            origin = self._template.origin
            raise Error(f"the chat template in {origin} refuses these messages: {error}") from None
        if _BREAK not in checked(f"what the template in {self._template.origin} writes", text):
            return encoded(self._tokenizer, text, special=False)
        ids: list[int] = []
        for i, piece in enumerate(self._special.split(text)):
            tokenizer = self._tokenizer if i % 2 else self._plain
            ids += encoded(tokenizer, piece.replace(_BREAK, ""), special=False)
        return ids

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda x: x[0][0] + _BREAK + x[0][1:], value)
        if isinstance(value, Mapping):
            return {key: self._marked(x) for key, x in value.items()}
        return [*map(self._marked, value)] if isinstance(value, list | tuple) else value

    @cached_property
    def _plain(self) -> Tokenizer:
        """It spells out the names of special tokens."""
        with tokenizing("the model's tokenizer cannot be copied"):
            plain = Tokenizer.from_str(self._tokenizer.to_str())
        plain.encode_special_tokens = True
        return plain
