"""A `tokenizers.Tokenizer` from a GGUF file's vocabulary."""

from __future__ import annotations

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from fusewright.checkpoints.config import Settings

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
LONGEST_TOKEN = 4096
"""In characters. Finding merges takes time with its square."""

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LINES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3")
_COMPOSED = ("olmo", "mpt", "qwen2", "deepseek-r1-qwen")
"""Their original tokenizers bring accents to one form first, though the file does not say so."""
_IMPLIED = {"gptneox": "olmo", "qwen2": "qwen2"}
"""For files from before the key `pre`, the architectures that have one way of splitting."""
_PATTERNS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["gpt-2", "olmo", "mpt"], (_WORDS,)),
    **dict.fromkeys(["smollm", "refact", "starcoder"], (r"\p{N}", _WORDS)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], (_LINES.replace("DIGITS", r"\p{N}"),)),
    **dict.fromkeys(_LLAMA_3, (_LINES.replace("DIGITS", r"\p{N}{1,3}"),)),
}


def build(keys: Settings, architecture: str) -> Tokenizer:
    """`keys` are those under `tokenizer.ggml.`."""
    pieces = keys.choice("model", ["gpt2", "llama"]) == "llama"
    tokens = keys.listed("tokens", str)
    if (longest := max(map(len, tokens), default=0)) > LONGEST_TOKEN:
        raise keys.error("tokens", f"has one of {longest} characters; the limit is {LONGEST_TOKEN}")
    kinds = keys.listed("token_type", int, [NORMAL] * len(tokens), len(tokens))
    numbers = {token: number for number, token in enumerate(tokens)}
    pre = None if pieces else _splitting(keys, architecture)
    tokenizer = _by_merges(keys, numbers, pre) if pre else _by_scores(keys, numbers, kinds)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    starts = pieces or pre in _LLAMA_3
    if keys.flag("add_bos_token", starts) and (start := special(keys, "bos")):
        first = {"id": "first", "ids": [numbers[start]], "tokens": [start]}
        one, two = "first $A", "first $A $B:1"
        tokenizer.post_processor = processors.TemplateProcessing(one, two, [first])
    return tokenizer


def special(keys: Settings, role: str) -> str | None:
    number, tokens = keys.values.get(f"{role}_token_id"), keys.listed("tokens", str, [])
    return tokens[number] if type(number) is int and 0 <= number < len(tokens) else None


def _splitting(keys: Settings, architecture: str) -> str:
    pre = keys.choice("pre", list(_PATTERNS), _IMPLIED.get(architecture))
    # Converters take Granite's vocabulary for Refact's, but its tokenizer does not isolate digits.
    return "gpt-2" if pre == "refact" and architecture.startswith("granite") else pre


def _by_merges(keys: Settings, numbers: dict[str, int], pre: str) -> Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in keys.listed("merges", str, [])]
    try:
        tokenizer = Tokenizer(models.BPE(numbers, merges, ignore_merges=pre in _LLAMA_3))
    except Exception as error:  # The library raises nothing narrower.
        raise keys.error("merges", f"do not fit the tokens: {error}") from None
    splits: list[Any] = [splitters.Split(Regex(x), "isolated") for x in _PATTERNS[pre]]
    to_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = splitters.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if pre in _COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _by_scores(keys: Settings, numbers: dict[str, int], kinds: list[int]) -> Tokenizer:
    """SentencePiece joins the pair that makes the best piece, so each cut of one is a merge."""
    scores = keys.listed("scores", float, None, len(keys.values["tokens"]))
    plain = (token for token, number in numbers.items() if kinds[number] == NORMAL)
    cuts = ((token[:i], token[i:]) for token in plain for i in range(1, len(token)))
    merges = [(a, b) for a, b in cuts if a in numbers and b in numbers]
    # Among equals it joins the leftmost pair, so a run of spaces grows from its start.
    merges.sort(key=lambda pair: (-scores[numbers["".join(pair)]], -len(pair[0])))
    unknown = special(keys, "unknown")
    model = models.BPE(numbers, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True)
    tokenizer = Tokenizer(model)
    spaced = keys.flag("add_space_prefix", True)
    marks = [normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(marks)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * spaced)
    return tokenizer
