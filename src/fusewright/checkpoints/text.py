"""A checkpoint's tokenizer, end tokens and chat template."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.files import MAX_TOKENIZER, read_json, read_text
from fusewright.checkpoints.tokenizer_config import TokenizerConfig, source_in
from fusewright.concurrency import cached_property
from fusewright.errors import Error
from fusewright.ir.index import LARGEST_SIZE
from fusewright.shortage import require_room_for_tokenizer

TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
PROCESSOR_FILES = "chat_template.json", "processor_config.json"
"""Where a multimodal model may keep its template, if its tokenizer has none."""


@contextmanager
def tokenizing(problem: str) -> Iterator[None]:
    """Turns a failure in `tokenizers`, a bare `Exception` or a Rust panic, into an `Error`."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise Error(f"{problem}: {str(error)[:300]}") from None


class ChatTemplate(NamedTuple):
    """A Jinja template, the variables that it reads beside the messages, and its file."""

    source: str
    variables: dict[str, Any]
    origin: Path
    stops: Sequence[str] = ()
    """The strings that end a reply, beside the model's end tokens."""
    tool_use: ChatTemplate | None = None
    """The template for conversations with tools, if the checkpoint has a second one."""


class TextFiles:
    """Reads Hugging Face's files. Other containers override what they store in their own way."""

    def __init__(self, path: Path, config: Settings):
        self.path, self.config = path, config

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if (source := source_in(self.path)) not in (None, "tokenizer.json"):
            with tokenizing(f"cannot read {self.path / str(source)}"):
                return self._settings.from_older_files()
        stored = read_tokenizer(self.path)
        with tokenizing(f"cannot apply {self._settings.path}"):
            return self._settings.applied(stored)

    @cached_property
    def _settings(self) -> TokenizerConfig:
        return TokenizerConfig(self.path, self.config)

    @property
    def special_tokens(self) -> dict[str, str]:
        """By role, such as `bos_token`, the tokens that a folder's files name."""
        return self._settings.special_tokens(self.tokenizer)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        generation = read_json(self.path / "generation_config.json", optional=True)
        return token_ids_in(generation.get("eos_token_id", self.config.values.get("eos_token_id")))

    @property
    def generation(self) -> Settings:
        """As in transformers, config.json stands in for a missing file, and the presence and
        frequency penalties are no settings of either.
        """
        if not (path := self.path / "generation_config.json").exists():
            path = self.path / "config.json"
        unknown = dict.fromkeys(["presence_penalty", "frequency_penalty"])
        return Settings(read_json(path, optional=True) | unknown, path)

    @cached_property
    def template(self) -> ChatTemplate | None:
        return self._jinja_template()

    def _jinja_template(self) -> ChatTemplate | None:
        """Files of templates take the place of all those in the tokenizer's settings."""
        listed, place = self._settings.settings.values.get("chat_template"), self._settings.path
        for name in PROCESSOR_FILES:
            if not listed and not (self.path / "chat_template.jinja").exists():
                place = self.path / name
                listed = read_json(place, optional=True).get("chat_template")
        if isinstance(listed, list):
            listed = {str(x.get("name")): x.get("template") for x in listed if isinstance(x, dict)}
        named = listed if isinstance(listed, dict) else {"default": listed}
        files = {
            use: self.path / x for x, use in TEMPLATE_FILES.items() if (self.path / x).exists()
        }
        found = {} if "default" in files else {x: (named[x], place) for x in named}
        found |= {use: (read_text(path), path) for use, path in files.items()}

        def template(use: str) -> ChatTemplate | None:
            source, origin = found.get(use, (None, self.path))
            if not source or not isinstance(source, str):
                return None
            return ChatTemplate(source, self.special_tokens, origin)

        default = template("default")
        return default and default._replace(tool_use=template("tool_use"))


def read_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer as tokenizer.json alone describes it, with no truncation or padding."""
    if not (path := folder / "tokenizer.json").exists():
        hint = "save the model's tokenizer there; model.logits works without one"
        raise Error(f"{folder} has no tokenizer.json, tokenizer.model or vocab.json", hint=hint)
    text = read_text(path, MAX_TOKENIZER)
    require_room_for_tokenizer(text.count(","))
    with tokenizing(f"cannot read {path}"):
        tokenizer = Tokenizer.from_str(text)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def token_ids_in(value: Any) -> frozenset[int]:
    """The valid token ids in a setting that may be one id, a list, or anything else."""
    values = value if isinstance(value, list) else [value]
    return frozenset(x for x in values if type(x) is int and 0 <= x <= LARGEST_SIZE)
