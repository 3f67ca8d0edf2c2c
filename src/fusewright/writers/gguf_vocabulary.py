"""A Hugging Face tokenizer, its chat templates and its sampling settings, as GGUF's keys."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Regex, Tokenizer, models
from tokenizers import pre_tokenizers as splitters

from fusewright.checkpoints import gguf_roles as roles
from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from fusewright.checkpoints.text import token_ids_in
from fusewright.errors import Error, SourceWarning, quoted, warn

PROBES = (
    "Hello, world! It's 3.14159 o'clock; they'LL say I'VE won't've. 'Tis 'quoted' \"text\".",
    "1 22 333 4444 55555 666666 1234567890 x1y22 1,000.50 1st \u0663\u0664\u0665\u0666 \xbd\xb2",
    "a  b   c    d\te\t\tf \n g\n\nh\n\n\n  i\r\nj \r\n\r\n        k" + " " * 37 + "l   ",
    "def camelCase(XMLHttp, snake_case):\n    return a/b//c  # ok?!\n};\n/x `y` $z <a href=|^~>",
    "Caf\xe9 na\xefve \xdcber stra\xdfe, cafe\u0301 \u041f\u0440\u0438\u0432\u0435\u0442"
    " \u043c\u0438\u0440 \u03ba\u03cc\u03c3\u03bc\u03b5",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002abc\u65e5\u672c\u8a9e\u306e\u30c6\u30b9\u30c8123"
    " \ud55c\uad6d\uc5b4 \u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35",
    "\U0001f642\U0001f680 x\u2026 \u2014 \u201cso\u201d\xa0\u20ac5 \u2192 ... -- !!\n\n?",
    "\nThe quick brown fox jumps over the lazy dog, and internationalization is a long word.",
)
"""Texts on which the ways of splitting differ. None starts with a space, which SentencePiece
doubles and transformers does not."""
_WELL_KNOWN = "gpt-2 olmo smollm llama-bpe dbrx qwen2 stablelm2 qwen35 tekken gpt-4o deepseek-v3"
"""Of several names for one way of splitting, older releases of llama.cpp know these."""
_IN_REPLIES = """
    <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>
""".split()
"""Gemma 4's special tokens that llama.cpp must leave in a reply's text, to parse it."""
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_PHI_3 = re.compile("phi-?3", re.I)
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {x: x for x in ("top_k", "top_p", "min_p")}


def text_keys(source: Checkpoint, size: int, architecture: str, title: str) -> dict[str, Any]:
    """The keys for a model with `size` logits. `title` is its name."""
    tokenizer = source.tokenizer
    own = _vocabulary(source, size, architecture)
    own |= _special_ids(source, own)
    # llama.cpp lets special tokens swallow the spaces after them if the model's name says Phi-3.
    strips = any(x.rstrip for x in tokenizer.get_added_tokens_decoder().values())
    if not (strips and {"</s>", "<|endoftext|>"} <= {*own["tokens"]}):
        title = _PHI_3.sub("Phi 3", title)
    elif not _PHI_3.search(title):
        title += " (Phi-3)"
    keys: dict[str, Any] = {"general.name": title}
    for name, key in _SAMPLING.items():
        value = source.generation.get(name)
        if name == "temperature" and value is None and source.generation.get("do_sample"):
            value = 1  # In GGUF, only a setting says that the model is to be sampled.
        keys[f"general.sampling.{key}"] = value if value is None or key == "top_k" else float(value)
    keys |= {f"tokenizer.ggml.{name}": x for name, x in own.items()}
    if template := source.template:
        keys["tokenizer.chat_template"] = template.source
    if template and template.tool_use:
        keys["tokenizer.chat_template.tool_use"] = template.tool_use.source
        keys["tokenizer.chat_templates"] = ["tool_use"]
    return {name: x for name, x in keys.items() if x is not None}


def _refusal(source: Checkpoint, problem: str) -> Error:
    hint = "write compressed-tensors, or quantize a float GGUF file from llama.cpp's converter"
    return Error(f"{source.path}: GGUF cannot hold its tokenizer, {problem}", hint=hint)


def _vocabulary(source: Checkpoint, size: int, architecture: str) -> dict[str, Any]:
    tokenizer = source.tokenizer
    if not isinstance(tokenizer.model, models.BPE):
        raise _refusal(source, f"which is {type(tokenizer.model).__name__} and not BPE")
    model = json.loads(tokenizer.to_str())["model"]
    is_byte_level = bool(tokenizer.decoder) and tokenizer.decoder.decode(["\xc3\xa9"]) == "\xe9"
    tokens, kinds = _tokens(source, model, size, is_byte_level)
    keys = {"tokens": tokens, "token_type": kinds}
    merges = [*map(" ".join, model["merges"])]
    if is_byte_level:
        # llama.cpp would otherwise drop spaces before punctuation, for some values of `pre`.
        options = {"merges": merges, "clean_spaces": False}
        return {"model": "gpt2"} | _splitting(source, model) | keys | options
    has_prefix = _pieces(tokenizer, "a")[0].startswith("▁")
    if architecture == "gemma4" and not has_prefix:
        return {"model": "gemma4"} | keys | {"merges": merges, "add_space_prefix": False}
    # SentencePiece joins the pair that makes the best token, so a token's first merge is its rank.
    ranks = {"".join(pair): i for i, pair in reversed([*enumerate(model["merges"])])}
    scores = [-float(ranks.get(x, len(merges))) for x in tokens]
    return {"model": "llama"} | keys | {"scores": scores, "add_space_prefix": has_prefix}


def _tokens(
    source: Checkpoint, model: dict[str, Any], size: int, is_byte_level: bool
) -> tuple[list[str], list[int]]:
    """Padded to the model's size. An added token beyond that has no embedding, and is dropped."""
    tokens, kinds = [f"[PAD{i}]" for i in range(size)], [roles.UNUSED] * size
    added = source.tokenizer.get_added_tokens_decoder()
    for token, number in model["vocab"].items():
        if number < size:
            is_byte = not is_byte_level and _BYTE.fullmatch(token)
            tokens[number], kinds[number] = token, roles.BYTE if is_byte else roles.NORMAL
        elif number not in added:
            raise _refusal(source, f"which has the id {number}, although vocab_size is {size}")
    for number, token in (x for x in added.items() if x[0] < size):
        is_hidden = token.special and token.content not in _IN_REPLIES
        # llama.cpp prints a user's token as it is spelled, so a run of ▁ stays a plain piece.
        is_piece = "▁" in token.content and kinds[number] == roles.NORMAL and not is_byte_level
        if is_hidden or not (is_piece or kinds[number] == roles.BYTE):
            tokens[number] = token.content
            kinds[number] = roles.CONTROL if is_hidden else roles.USER_DEFINED
    named = model["unk_token"] or source.text.special_tokens.get("unk_token")
    if not is_byte_level and (unknown := model["vocab"].get(named, size)) < size:
        kinds[unknown] = roles.UNKNOWN
    if not is_byte_level and kinds.count(roles.BYTE) < 255:  # Gemma spells the tab as itself.
        raise _refusal(source, "which lacks tokens for single bytes")
    return tokens, kinds


def _pieces(tokenizer: Tokenizer, text: str) -> list[str]:
    """The words that BPE is applied to."""
    text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    splitter = tokenizer.pre_tokenizer
    return [x for x, _ in splitter.pre_tokenize_str(text)] if splitter else [text]


def _splitting(source: Checkpoint, model: dict[str, Any]) -> dict[str, Any]:
    """The value of `pre` that cuts the probes into the same words as the tokenizer does."""
    tokenizer = source.tokenizer
    normalized = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    has_nfc, wanted = normalized("e\u0301") == "\xe9", [_pieces(tokenizer, x) for x in PROBES]

    def fits(pre: PreTokenizer) -> bool:
        if not pre.is_byte_level or pre.replaced or pre.has_nfc > has_nfc:
            return False
        steps: list[Any] = [splitters.Split(Regex(x), "isolated") for x in pre.patterns]
        splitter = splitters.Sequence([*steps, splitters.ByteLevel(False, use_regex=False)])
        each = (splitter.pre_tokenize_str(normalized(x)) for x in PROBES)
        return all([x for x, _ in cut] == words for cut, words in zip(each, wanted, strict=True))

    def distance(name: str) -> tuple[bool, bool]:
        pre = PRE_TOKENIZERS[name]
        return pre.has_nfc != has_nfc, pre.ignore_merges != model["ignore_merges"]

    names = dict.fromkeys([*sorted(_WELL_KNOWN.split(), key=distance), *PRE_TOKENIZERS])
    for name in (x for x in names if fits(PRE_TOKENIZERS[x])):
        is_alike = PRE_TOKENIZERS[name].ignore_merges == model["ignore_merges"]
        if is_alike or _merges_make_every_token(model):
            return {"pre": name, "normalizer.nfc": has_nfc or None}
    raise _refusal(source, "which splits text in a way that llama.cpp has no name for")


def _merges_make_every_token(model: dict[str, Any]) -> bool:
    """If so, it makes no difference whether a word that is a token skips the merges."""
    plain = models.BPE(model["vocab"], [*map(tuple, model["merges"])])
    words = (x for x in model["vocab"] if not re.fullmatch(r"<.+>|\[.+\]", x))
    return all(len(plain.tokenize(x)) == 1 for x in words)


def _special_ids(source: Checkpoint, vocabulary: dict[str, Any]) -> dict[str, Any]:
    tokenizer, named, size = source.tokenizer, source.text.special_tokens, len(vocabulary["tokens"])

    def number(role: str) -> int | None:
        own = tokenizer.token_to_id(named.get(f"{role}_token", ""))
        stated = sorted(token_ids_in(source.text.config.values.get(f"{role}_token_id")))
        return next((x for x in (own, *stated) if x is not None and x < size), None)

    framed = tokenizer.encode("a")
    marks = [i for i, x in enumerate(framed.special_tokens_mask) if x]
    start = framed.ids[0] if 0 in marks else None
    end = framed.ids[-1] if marks and marks[-1] == len(framed.ids) - 1 > 0 else None
    keys = {
        "bos_token_id": number("bos") if start is None else start,
        "eos_token_id": number("eos") if end is None else end,
        "unknown_token_id": number("unk"),
        "padding_token_id": number("pad"),
        "add_bos_token": start is not None or vocabulary["model"] == "gemma4",
        "add_eos_token": end is not None or None,
    }
    known = roles.TokenRoles(Settings(vocabulary | keys, source.path)).ends
    others = sorted(x for x in source.end_tokens - known if x < size)
    for key in "eos_token_id", "eot_token_id", "eom_token_id":
        if others and keys.get(key) is None:
            keys[key] = others.pop(0)
    if others:
        lost = ", ".join(quoted(vocabulary["tokens"][x]) for x in others)
        problem = f"GGUF has keys for three end tokens, so {lost} will not end a reply"
        warn(SourceWarning(f"{source.path}: {problem}"))
    return keys


def require_same_tokens(source: Checkpoint, written: Checkpoint, size: int) -> None:
    """Refuses a file whose tokenizer, as it reads back, gives other ids than the source's."""
    ours, theirs = source.tokenizer, written.tokenizer
    for text in _probes(ours, size):
        a, b = (x.encode(text, add_special_tokens=False).ids for x in (ours, theirs))
        if a != b:
            raise _refusal(source, f"which gives other ids for {quoted(text)}")
    framed = ours.encode("a").ids
    if framed not in ((other := theirs.encode("a").ids), other[1:]):  # Gemma 4 always gets a BOS.
        raise _refusal(source, "which puts more than one token before or after a text")


def _probes(tokenizer: Tokenizer, size: int) -> Iterator[str]:
    yield from PROBES
    added = tokenizer.get_added_tokens_decoder()
    for first in range(0, size, max(size // 50, 8)):  # Rare words use the later merges.
        yield "x" + tokenizer.decode([x for x in range(first, first + 8) if x not in added])
    for number in sorted(x for x in added if x < size)[:256]:
        if added[number].special:
            yield f"x{added[number].content}"
