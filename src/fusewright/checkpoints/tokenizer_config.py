"""What tokenizer_config.json and its older companions change in a folder's stored tokenizer.

The rules are those of transformers 5's `AutoTokenizer`. First the tokenizer's class may replace the
way of splitting text. Then every class adds the tokens that the settings name.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, processors

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.files import MAX_TOKENIZER, read_json, read_text
from fusewright.checkpoints.sentencepiece_model import SentencePieceModel
from fusewright.checkpoints.tokenizer_classes import CLASSES, TokenizerClass, class_name
from fusewright.concurrency import cached_property
from fusewright.errors import Error, quoted
from fusewright.shortage import require_room_for_tokenizer

SOURCES = {
    "tokenizer.json": ("tokenizer.json",),
    "tokenizer.model": ("tokenizer.model",),
    "vocab.json": ("vocab.json", "merges.txt"),
}
"""The files that may hold a vocabulary, best first, and all that is read with each."""
_ROLES = [f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
"""The roles of special tokens, in the order in which new ones get their ids."""
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"


class TokenizerConfig:
    def __init__(self, folder: Path, model: Settings):
        self._folder, self.path = folder, folder / "tokenizer_config.json"
        self.settings = Settings(read_json(self.path, optional=True), self.path)
        # A multimodal model's own type counts, and not that of its text tower.
        outer = {**model.values, **read_json(folder / "config.json", optional=True)}
        values = self.settings.values
        named = values.get("tokenizer_class") or outer.get("tokenizer_class")
        self._class = class_name(str(outer.get("model_type")), named, "auto_map" in values)
        # The older files count only where this key, which replaced them, is missing.
        self._is_legacy = "added_tokens_decoder" not in values
        path = folder / "special_tokens_map.json"
        self._map = Settings(read_json(path, optional=True) if self._is_legacy else {}, path)

    @cached_property
    def _pieces(self) -> SentencePieceModel | None:
        is_read = source_in(self._folder) == "tokenizer.model"
        return SentencePieceModel(self._folder / "tokenizer.model") if is_read else None

    def from_older_files(self) -> Tokenizer:
        """For a folder with no tokenizer.json. Only then do its settings frame a text."""
        kind = CLASSES.get(self._class)
        if not (pieces := self._pieces):
            if not kind or not kind.is_byte_level:
                hint = "add the model's tokenizer.json"
                problem = "must name a class such as GPT2Tokenizer, to read vocab.json with"
                raise self.settings.error("tokenizer_class", problem, hint)
            stored = _from_merges(self._folder)
        elif kind and pieces.is_bpe and not kind.is_byte_level:
            stored = pieces.bare()
        else:
            renamed = {number: x.content for number, x in self._listed_by_id().items()}
            stored = pieces.tokenizer(self.settings.flag("legacy", True), renamed)
        tokenizer = self.applied(stored)
        if self._class != "CodeLlamaTokenizer":
            tokens, roles = self.special_tokens(tokenizer), ("bos_token", "eos_token")
            ends = (tokens.get(x) if self.settings.flag(f"add_{x}") else None for x in roles)
            tokenizer.post_processor = framing(tokenizer, *ends)
        return tokenizer

    def applied(self, stored: Tokenizer) -> Tokenizer:
        """The tokenizer that transformers would make of the one in the folder's files."""
        kind, added = self._class_for(stored), self._added(stored)
        tokenizer = _rebuilt(stored, kind, self.settings) if kind else stored
        named, extra = self._named(stored), self._extra()
        if pieces := self._pieces:
            extra = self._own_extra() + _listed(self._map, _EXTRA) or pieces.added(bool(kind))
            if pieces.adds_prefix and not kind:
                added = [*map(_unnormalized, added)]
        names = {x.content for x in named.values()}
        known = {x.content for x in [*added, *tokenizer.get_added_tokens_decoder().values()]}
        added += {repr(x): x for x in [*named.values(), *extra] if x.content not in known}.values()
        for token in added:
            if token.content in names:
                token.special = True
        tokenizer.add_tokens(added)
        if kind and self._class == "Qwen2Tokenizer":  # It resets their flags, such as lstrip.
            tokenizer.add_special_tokens([x.content for x in [*named.values(), *extra]])
        if kind and self._class == "CodeLlamaTokenizer":
            start = named["bos_token"].content if "bos_token" in named else None
            tokenizer.post_processor = framing(tokenizer, start, None)
        tokenizer.encode_special_tokens = self.settings.flag("split_special_tokens")
        return tokenizer

    def special_tokens(self, tokenizer: Tokenizer) -> dict[str, str]:
        """The variables for a chat template, such as `bos_token`."""
        return {role: x.content for role, x in self._named(tokenizer).items()}

    def _class_for(self, tokenizer: Tokenizer) -> TokenizerClass | None:
        """The class to apply, or None if it is unknown or is for another kind of vocabulary."""
        if not (kind := CLASSES.get(self._class)) or not isinstance(tokenizer.model, models.BPE):
            return None
        is_byte_level = bool(tokenizer.decoder) and tokenizer.decoder.decode(["Ã©"]) == "é"
        return kind if kind.is_byte_level == is_byte_level else None

    def _given(self) -> dict[str, AddedToken | None]:
        """The special tokens that the files give a role. A null takes the role's token away."""
        found: dict[str, AddedToken | None] = {}
        for file in self.settings, self._map:
            for key, value in file.values.items():
                is_token = isinstance(value, str) or (
                    isinstance(value, dict) and "content" in value
                )
                if key in _ROLES or (key.endswith("_token") and is_token):
                    if file is self._map and isinstance(value, dict):
                        value = value | {"special": True}
                    found[key] = _token(file, key, value) if value else None
            if isinstance(roles := file.values.get(_EXTRA), dict):
                found |= {key: _token(file, _EXTRA, x) for key, x in roles.items()}
        return found

    def _named(self, tokenizer: Tokenizer) -> dict[str, AddedToken]:
        """Each role's token: the one that the files give, or else the class's default."""
        kind = self._class_for(tokenizer)
        usual = kind.tokens if kind else self._pieces.roles if self._pieces else {}
        tokens = dict.fromkeys(_ROLES) | {k: AddedToken(x, special=True) for k, x in usual.items()}
        return {role: x for role, x in (tokens | self._given()).items() if x is not None}

    def _extra(self) -> list[AddedToken]:
        """The special tokens with no role."""
        own, older = self._own_extra(), _listed(self._map, _ADDITIONAL)
        return own + _listed(self._map, _EXTRA) or older or _listed(self.settings, _ADDITIONAL)

    def _own_extra(self) -> list[AddedToken]:
        return _listed(self.settings, _EXTRA if self.settings.values.get(_EXTRA) else _ADDITIONAL)

    def _added(self, stored: Tokenizer) -> list[AddedToken]:
        """The added tokens that the files list, in the order of their ids."""
        tokens: dict[int, AddedToken] = {}
        if self._is_legacy:
            values = self.settings.values
            roles = [x for x in _ROLES if x in self._map.values or isinstance(values.get(x), str)]
            special = {x.content for role, x in self._given().items() if x and role in roles}
            special |= {x.content for x in self._own_extra() + _listed(self._map, _EXTRA)}
            path = self._folder / "added_tokens.json"
            for name, number in (older := read_json(path, optional=True)).items():
                if type(number) is not int:
                    raise Settings(older, path).error(quoted(name), "must have an integer id")
                tokens[number] = AddedToken(
                    name, special=name in special, normalized=name not in special
                )
            tokens |= stored.get_added_tokens_decoder()
        tokens |= self._listed_by_id()
        return [tokens[number] for number in sorted(tokens)]

    def _listed_by_id(self) -> dict[int, AddedToken]:
        listed, tokens = self.settings.section("added_tokens_decoder"), {}
        for key, value in listed.values.items():
            if not key.isdecimal() or len(key) > 10:
                raise listed.error(quoted(key), "is no token id")
            tokens[int(key)] = _token(listed, key, value)
        return tokens


def source_in(folder: Path) -> str | None:
    """The file that holds the folder's vocabulary."""
    return next((name for name in SOURCES if (folder / name).exists()), None)


def _from_merges(folder: Path) -> Tokenizer:
    vocabulary, path = read_json(folder / "vocab.json"), folder / "merges.txt"
    merges, lines = [], read_text(path, MAX_TOKENIZER).splitlines()
    if not lines:
        raise Error(f"{path} is empty", hint="download or save it again")
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith("#version"):
            first, _, second = line.strip().partition(" ")
            if not {first, second, first + second} <= vocabulary.keys():
                raise Error(f"{path}: line {number} is no merge of two tokens in vocab.json")
            merges.append((first, second))
    require_room_for_tokenizer(len(vocabulary) + 2 * len(merges))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _token(file: Settings, key: str, value: Any) -> AddedToken:
    if isinstance(value, str):
        return AddedToken(value, special=True)
    if isinstance(value, dict) and isinstance(value.get("content"), str):
        flags = {x: value[x] for x in _FLAGS if value.get(x) is not None}
        if all(isinstance(x, bool) for x in flags.values()):
            return AddedToken(value["content"], **flags)
    raise file.error(key, f"holds {quoted(value)}, which is no token")


def _unnormalized(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, **{x: x != "normalized" and getattr(token, x) for x in _FLAGS})


def _listed(file: Settings, key: str) -> list[AddedToken]:
    values = file.values.get(key)
    return [_token(file, key, x) for x in values] if isinstance(values, list) else []


def _rebuilt(stored: Tokenizer, kind: TokenizerClass, settings: Settings) -> Tokenizer:
    model = stored.model
    model.byte_fallback = model.fuse_unk = not kind.is_byte_level
    model.dropout, model.ignore_merges = None, False
    tokenizer = Tokenizer(model)
    tokenizer.post_processor = stored.post_processor
    kind.configure(tokenizer, settings)
    return tokenizer


def framing(tokenizer: Tokenizer, start: str | None, end: str | None) -> Any:
    """A post-processor that puts these tokens, if any, around a text."""
    given = {role: x for role, x in {"start": start, "end": end}.items() if x}
    tokens = [{"id": k, "ids": [tokenizer.token_to_id(x)], "tokens": [x]} for k, x in given.items()]
    one = ["start"] * bool(start) + ["$A"] + ["end"] * bool(end)
    return processors.TemplateProcessing(one, [*one, "$B:1"], tokens)
