"""From messages to token ids, through a checkpoint's template."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from fusewright.checkpoints.text import Template, integers_in, tokenizing
from fusewright.concurrency import cached_property
from fusewright.engine.templates import render
from fusewright.engine.text import BYTE_ORDER_MARK, checked, encoded, serialized

_BREAK = "\U0010fffe"
"""A noncharacter. Inside a special token's name, it marks that name as a message's own text."""


class Chat:
    def __init__(self, template: Template, tokenizer: Tokenizer):
        self._template, self._tokenizer = template, tokenizer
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
        variables |= {"messages": self._marked(messages), "add_generation_prompt": True}
        role = f"what the template in {self._template.origin} writes"
        if _BREAK not in (text := checked(role, render(self._template, variables))):
            return encoded(self._tokenizer, text, special=False)
        ids: list[int] = []
        for i, piece in enumerate(self._special.split(text)):
            tokenizer = self._tokenizer if i % 2 else self._plain
            ids += encoded(tokenizer, piece.replace(_BREAK, ""), special=False)
        return ids

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            text = value.removeprefix(BYTE_ORDER_MARK)
            return self._special.sub(lambda x: x[0][0] + _BREAK + x[0][1:], text)
        if isinstance(value, Mapping):
            return {key: self._marked(x) for key, x in value.items()}
        return [*map(self._marked, value)] if isinstance(value, list | tuple) else value

    @cached_property
    def _plain(self) -> Tokenizer:
        """It spells out the names of special tokens."""
        text = serialized(self._tokenizer)
        with tokenizing("the model's tokenizer cannot be copied"):
            plain = Tokenizer.from_str(text)
        plain.encode_special_tokens = True
        return plain
