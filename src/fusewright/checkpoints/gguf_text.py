"""The tokenizer, the end tokens and the chat template among a GGUF file's keys."""

from __future__ import annotations

from pathlib import Path

from tokenizers import Tokenizer

from fusewright.checkpoints import gguf_tokenizer
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.text import Template, TextFiles, integers_in
from fusewright.concurrency import cached_property

_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<|endoftext|>")


class GgufText(TextFiles):
    def __init__(self, path: Path, keys: Settings, architecture: str):
        """`keys` are those under `tokenizer.`."""
        super().__init__(path, keys)
        own = {x.removeprefix("ggml."): y for x, y in keys.values.items() if x.startswith("ggml.")}
        self._vocabulary = Settings(own, path, "tokenizer.ggml.")
        self._architecture = architecture

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return gguf_tokenizer.build(self._vocabulary, self._architecture)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        ends = [self._vocabulary.values.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
        return integers_in([*ends, *map(self.tokenizer.token_to_id, _TURN_ENDS)])

    @cached_property
    def template(self) -> Template | None:
        source = self.config.values.get("chat_template")
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        spelled = {x: gguf_tokenizer.special(self._vocabulary, role) for x, role in roles.items()}
        tokens = {f"{name}_token": token for name, token in spelled.items() if token}
        return Template(source, tokens, self.path) if source and isinstance(source, str) else None
