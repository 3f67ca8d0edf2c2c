"""From messages to token ids, through a checkpoint's template.

A special token's name inside a message must stay text, and all else must be split as ever. Pieces
cannot be encoded apart, as a tokenizer treats the start of a text and the spaces around a special
token differently. So such names get a mark before the template runs: `<s>` becomes `<·s>`. In what
it writes, the marks then change sides: the real special tokens get them, and the messages lose
them. A copy of the tokenizer that knows only the marked names encodes the whole.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from fusewright.checkpoints.text import Template, integers_in, tokenizing
from fusewright.concurrency import cached_property
from fusewright.engine.templates import render
from fusewright.engine.text import BYTE_ORDER_MARK, checked, encoded, serialized

_MARK = "\U0010fffe"
"""A noncharacter."""
_REASONING = "reasoning_content", "thinking", "reasoning"
"""What a message may call its reasoning. Templates read one of the first two."""


class Chat:
    def __init__(self, template: Template, tokenizer: Tokenizer):
        self._template, self._tokenizer = template, tokenizer
        added = tokenizer.get_added_tokens_decoder().items()
        self._special = {i: x.content for i, x in added if x.special and len(x.content) > 1}
        names = "|".join(map(re.escape, self._special.values())) or "(?!)"
        # Most characters start no name, and the first test spares them a search of all.
        firsts = "|".join(sorted({re.escape(x[0]) for x in self._special.values()}))
        self._starts = re.compile(f"(?={firsts})(?={names}).", re.DOTALL)
        ends = (template.variables.get("eos_token"), *template.stops)
        spelled = (checked(f"an end token in {template.origin}", x) for x in ends if x)
        self.end_tokens = integers_in([*map(tokenizer.token_to_id, spelled)])
        self.stops = template.stops

    def ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        # Templates test these with `is none`, as transformers always defines them.
        variables = {"tools": None, "documents": None, **self._template.variables}
        variables["messages"] = self._marked([*map(_normalized, messages)])
        role = f"what the template in {self._template.origin} writes"
        text = checked(role, render(self._template, variables | {"add_generation_prompt": True}))
        text = text.replace(json.dumps(_MARK).strip('"'), _MARK)  # As `tojson` may spell it.
        if _MARK not in text:
            return encoded(self._tokenizer, text, special=False)
        renamed, originals = self._renamed
        return [originals.get(x, x) for x in encoded(renamed, self._swapped(text), special=False)]

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._starts.sub(lambda x: x[0] + _MARK, value.removeprefix(BYTE_ORDER_MARK))
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(x) for key, x in value.items()}
        return [*map(self._marked, value)] if isinstance(value, list | tuple) else value

    def _swapped(self, text: str) -> str:
        """With a mark in each special token that the tokenizer finds, and no other."""
        with tokenizing("the model's tokenizer cannot encode this text"):
            found = self._tokenizer.encode(text, add_special_tokens=False)
        cuts = [0]
        for token, (start, end) in zip(found.ids, found.offsets, strict=True):
            # A token's span may include the spaces that it strips.
            if token in self._special and (at := text.find(self._special[token], start, end)) >= 0:
                cuts.append(at + 1)
        parts = (text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True))
        return _MARK.join(x.replace(_MARK, "") for x in parts)

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """The copy with marked names, and the real id for each of its added tokens."""
        whole, numbers = json.loads(serialized(self._tokenizer)), {}
        for token in whole["added_tokens"]:
            if name := self._special.get(token["id"]):
                token["content"] = name[0] + _MARK + name[1:]
            numbers[token["content"]] = token["id"]
        with tokenizing("the model's tokenizer cannot be copied"):
            renamed = Tokenizer.from_str(json.dumps(whole))
        return renamed, {renamed.token_to_id(name): x for name, x in numbers.items()}


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers hands a message to a template."""
    given = {key: x for key, x in message.items() if x is not None}
    if reasoning := [given[key] for key in _REASONING if key in given]:
        return {"thinking": reasoning[0], **given, "reasoning_content": reasoning[0]}
    return given
