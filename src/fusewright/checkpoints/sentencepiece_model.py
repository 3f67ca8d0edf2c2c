"""SentencePiece's tokenizer.model, as the `tokenizers.Tokenizer` that transformers 5 makes of it.

The file is one protocol buffer. Only a dozen of its fields matter here, so they are read by their
numbers, and neither `protobuf` nor `sentencepiece` is needed.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers
from tokenizers import pre_tokenizers as splitters

from fusewright.checkpoints.files import MAX_TABLE
from fusewright.checkpoints.gguf_roles import CONTROL, NORMAL, USER_DEFINED
from fusewright.checkpoints.pre_tokenizers import MAX_TOKEN, byte_fallback_decoder, cuts
from fusewright.errors import Error
from fusewright.files.bounded import read_bytes
from fusewright.shortage import require_room_for_tokenizer

MAX_PIECES = 1 << 20
_UNIGRAM, _BPE = 1, 2
# The fields of each message, by their numbers, with their names and defaults.
_PIECE = {1: ("text", b""), 2: ("score", 0.0), 3: ("kind", NORMAL)}
_TRAINER = {
    3: ("model_type", _UNIGRAM),
    24: ("treat_whitespace_as_suffix", 0),
    35: ("byte_fallback", 0),
    **{40 + i: (f"{role}_id", i) for i, role in enumerate(["unk", "bos", "eos"])},
}
_NORMALIZER = {
    2: ("charsmap", b""),
    3: ("add_dummy_prefix", 1),
    4: ("remove_extra_whitespaces", 1),
    5: ("escape_whitespaces", 1),
}


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for i in range(10):
        value |= (data[at + i] & 127) << 7 * i
        if data[at + i] < 128:
            return value, at + i + 1
    raise ValueError


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its integer, float or bytes."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        value: Any
        if tag & 7 == 5:
            (value,), at = struct.unpack_from("<f", data, at), at + 4
        elif tag & 7 in (0, 2):
            value, at = _varint(data, at)
            if tag & 7 == 2:
                value, at = data[at : at + value], at + value
        else:
            raise ValueError
        if at > len(data):
            raise ValueError
        yield tag >> 3, value


def _message(data: bytes, known: Mapping[int, tuple[str, Any]]) -> dict[str, Any]:
    values = dict(known.values())
    for number, value in _fields(data):
        if number in known:
            if type(value) is not type(known[number][1]):
                raise ValueError
            values[known[number][0]] = value
    return values


class SentencePieceModel:
    def __init__(self, path: Path):
        self.path, parts = path, {number: list[bytes]() for number in (1, 2, 3)}
        try:
            for number, value in _fields(read_bytes(path, MAX_TABLE)):
                if len(parts[1]) > MAX_PIECES:
                    raise Error(f"{path} has over {MAX_PIECES:,} pieces, which is the limit")
                parts.get(number, []).append(value)
            pieces = [_message(x, _PIECE) for x in parts[1]]
            self._texts = [x["text"].decode() for x in pieces]
            # A file that is cut short between two pieces lacks these.
            self._trainer = _message(parts[2][-1], _TRAINER)
            self._normalizer = _message(parts[3][-1], _NORMALIZER)
        except (ValueError, IndexError, TypeError, struct.error):
            hint = "if it is tiktoken's, as Llama 3's is, add the model's tokenizer.json"
            raise Error(f"{path} is damaged, or is no SentencePiece model", hint=hint) from None
        self._scores, self._kinds = ([x[name] for x in pieces] for name in ("score", "kind"))
        if (longest := max(map(len, self._texts), default=0)) > MAX_TOKEN:
            raise Error(f"{path} has a piece of {longest} characters; the limit is {MAX_TOKEN}")
        if self._trainer["model_type"] not in (_UNIGRAM, _BPE):
            raise Error(f"{path} splits into words or characters; only BPE and unigram are read")
        if self._trainer["treat_whitespace_as_suffix"]:
            raise Error(f"{path}: treat_whitespace_as_suffix is not supported")
        self.is_bpe = self._trainer["model_type"] == _BPE
        self.adds_prefix = bool(self._normalizer["add_dummy_prefix"])

    @property
    def roles(self) -> dict[str, str]:
        """Its special tokens, under transformers' names such as `bos_token`."""
        ids = {role: self._trainer[f"{role}_id"] for role in ("bos", "eos", "unk")}
        return {f"{x}_token": self._texts[i] for x, i in ids.items() if i < len(self._texts)}

    def added(self, with_user_defined: bool) -> list[AddedToken]:
        """The pieces that are cut out of a text before all else."""
        return [
            AddedToken(text, normalized=False, special=kind == CONTROL)
            for text, kind in zip(self._texts, self._kinds, strict=True)
            if kind == CONTROL or (kind == USER_DEFINED and with_user_defined)
        ]

    def bare(self) -> Tokenizer:
        """Only the pieces and their merges, for a class that brings its own rules."""
        ids = {text: number for number, text in enumerate(self._texts)}
        merges = [pair for text in ids for pair in cuts(text, ids)]
        require_room_for_tokenizer(len(ids) + 2 * len(merges))
        tokenizer = Tokenizer(models.BPE(ids, merges))
        tokenizer.decoder = byte_fallback_decoder(self.adds_prefix)
        return tokenizer

    def tokenizer(self, legacy: bool, renamed: Mapping[int, str]) -> Tokenizer:
        """With the file's own rules. `legacy` also puts a space after each special token."""
        kept = {text for number, text in enumerate(self._texts) if number not in renamed}
        names = {i: x for i, x in renamed.items() if x not in kept and self.is_bpe}
        texts = [names.get(number, text) for number, text in enumerate(self._texts)]
        whole = [x for x, kind in zip(texts, self._kinds, strict=True) if kind == USER_DEFINED]
        tokenizer = Tokenizer(self._model(texts, bool(whole)))
        tokenizer.normalizer = normalizers.Sequence([*self._normalizing(legacy)])
        splits: list[Any] = []
        if self.adds_prefix:
            scheme = "always" if legacy else "first"
            splits.append(splitters.Metaspace(prepend_scheme=scheme, split=False))
        if whole:
            pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
            splits.append(splitters.Split(Regex(pattern), "isolated"))
        tokenizer.pre_tokenizer = splitters.Sequence(splits)
        tokenizer.decoder = byte_fallback_decoder(self.adds_prefix)
        return tokenizer

    def _model(self, texts: list[str], takes_words_whole: bool) -> Any:
        has_bytes = bool(self._trainer["byte_fallback"])
        if not self.is_bpe:
            require_room_for_tokenizer(2 * len(texts))
            scored = list(zip(texts, self._scores, strict=True))
            return models.Unigram(scored, self._trainer["unk_id"], has_bytes)
        plain = {x: i for i, x in enumerate(texts) if self._kinds[i] == NORMAL}
        best_first = sorted(plain, key=lambda x: -self._scores[plain[x]])
        merges = [pair for text in best_first for pair in cuts(text, plain)]
        require_room_for_tokenizer(len(texts) + 2 * len(merges))
        return models.BPE(
            {text: number for number, text in enumerate(texts)},
            merges,
            unk_token=self.roles.get("unk_token"),
            fuse_unk=True,
            byte_fallback=has_bytes,
            ignore_merges=takes_words_whole,
        )

    def _normalizing(self, legacy: bool) -> Iterator[Any]:
        rules = self._normalizer
        if rules["charsmap"]:
            yield normalizers.Precompiled(rules["charsmap"])
        if rules["remove_extra_whitespaces"]:
            yield normalizers.Replace(Regex(r"\A +| +\z| (?= )"), "")
        if rules["escape_whitespaces"]:
            yield normalizers.Replace(" ", "▁")
        if self.adds_prefix and legacy:  # Metaspace adds no mark where there is one already.
            yield normalizers.Replace(Regex(r"\A▁"), "▁▁")
