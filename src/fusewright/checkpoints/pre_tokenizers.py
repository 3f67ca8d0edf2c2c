"""How each value of GGUF's `tokenizer.ggml.pre` splits text into words before BPE.

Each pattern in turn cuts every piece into its matches and the text between them. Where llama.cpp
departs from a model's own pattern, as in telling only ASCII letters apart by case, these follow it.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from tokenizers import decoders

MAX_TOKEN = 4096
"""The most characters in a token. The time to find its merges grows with the square of that."""


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """A word that is a token is taken as it is, with no merges."""
    adds_bos: bool = False
    """A text starts with the BOS token, unless the file says otherwise."""
    is_byte_level: bool = True
    """If not, tokens are spelled in characters, and byte tokens stand in for unknown ones."""
    replaced: tuple[tuple[str, str], ...] = ()
    """Pairs of a pattern and its replacement, which apply before any splitting."""
    has_nfc: bool = False
    """The model's own tokenizer brings accents to NFC first, though the file does not say so."""


def _any(*patterns: str) -> str:
    return "|".join(patterns)


_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD, _SIGN = r"[^\r\n\p{L}\p{N}]?", r"[^\s\p{L}\p{N}]"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_THOUSANDS = _DIGITS + r"(?=(?:\p{N}{3})*(?!\p{N}))"
"""Groups of three digits, counted from the right."""
_SPACES, _BREAKS = r"\s+(?!\S)|\s+", r"\s*[\r\n]+"
_ASCII_SIGN = r"[!-/:-@\[-`{-~]"
_JAPANESE = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_LINES = r"[^\n]+|\n+"
_GPT_2 = _any("'(?:[stmd]|[rv]e|ll)", r" ?\p{L}+", f" ?{_NUMBER}", f" ?{_SIGN}+", _SPACES)


def _words(
    digits: str,
    word: str = _any(_SUFFIX, _LEAD + r"\p{L}+"),
    signs: str = _SIGN + r"+[\r\n]*",
    breaks: str = _BREAKS,
    spaces: str = _SPACES,
) -> str:
    """GPT-4's pattern, of which most are variants."""
    return _any(word, digits, f" ?{signs}", breaks, spaces)


def _cased(upper: str, lower: str, suffix: str = f"(?:{_SUFFIX})?") -> str:
    """A word that ends where capitals start again, as in camelCase."""
    return _any(f"{_LEAD}{upper}*{lower}+{suffix}", f"{_LEAD}{upper}+{lower}*{suffix}")


_ANY_CASE_SUFFIX = "(?i:'(?:[stmd]|[rv]e|ll))"
QWEN_2 = _words(_DIGIT, _any(_ANY_CASE_SUFFIX, _LEAD + r"\p{L}+"))
_LLAMA_3, _ONE_DIGIT = _words(_DIGITS), _words(_DIGIT)
_MARKED = r"[\p{L}\p{M}]"
_UNMARKED_SIGNS = r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
QWEN_3_5 = _words(_DIGIT, _any(_ANY_CASE_SUFFIX, f"{_LEAD}{_MARKED}+"), _UNMARKED_SIGNS)
_CASES = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASELESS = f"{_LEAD}{_MARKED}+(?:{_SUFFIX})?"
_PATHS, _SYMBOLS = _SIGN + r"+[\r\n/]*", r" ?[\p{P}\p{S}]+"
_GPT_4O = _words(_DIGITS, _cased(*_CASES), _PATHS)
_TEKKEN = _words(_DIGIT, _cased(*_CASES, ""), _PATHS)
_NAMES = _any(_ASCII_SIGN + "[A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?" + _MARKED + "+")
_DEEPSEEK_3 = _any(_NAMES, _SYMBOLS + r"[\r\n]*", _BREAKS, _SPACES)
_AFTER_THOUSANDS = _any(r"\P{N}*" + _THOUSANDS, r"\P{N}+")
_TRIPLE = "[0-9]{3}(?=(?:[0-9]{3})*(?![0-9]))"
_BLOOM = " ?[^\\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_ALPHABETS = (
    "[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a]]"
)
"""DeepSeek's choice of the letters that have a case."""
_HAN = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef"
    "\U0002f800-\U0002fa1f"
)
_SCRIPTS = (
    "[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf"
    "\u4e00-\u9fff\ua9e0-\ua9ff\uaa60-\uaa7f\uac00-\ud7af\uf900-\ufaff\uff65-\uff9f]+"
)
_YOUTU = _any(
    "[\u3131-\u318e\uac00-\ud7a3]+",
    "[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a\uff1b]+",
    "[\u3105-\u312f]+",
    _JAPANESE,
)
_HALVED_SPACES = _any(*(rf"\s{{{1 << i}}}(?!\S)" for i in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s")


def _by(*patterns: str, **options: Any) -> PreTokenizer:
    return PreTokenizer(patterns, **options)


_PIECES = _by(_LINES, is_byte_level=False, replaced=((" ", "▁"),))
_FAMILIES = {
    "default": _by(r"[\p{P}$+<=>^~|]+", _GPT_2, _NUMBER, "[0-9]{3}"),
    "falcon": _by(r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}"),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum modern-bert roberta-bpe exaone4 jais trillion": _by(
        _GPT_2
    ),
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code granite-docling": _by(_GPT_2),
    "olmo mpt": _by(_GPT_2, has_nfc=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _by(_DIGIT, _GPT_2),
    "chameleon": _by(
        *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT),
        *(rf"\p{{P}}|{_ASCII_SIGN}", _GPT_2),
        adds_bos=True,
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": _by(
        _LLAMA_3, ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _by(_LLAMA_3),
    "glm4 glm5": _by(_LLAMA_3, ignore_merges=True),
    "jais-2": _by(_words(_DIGITS, spaces=_HALVED_SPACES)),
    "minicpm5": _by(_DIGITS, _words(_NUMBER), ignore_merges=True),
    "k2-horizon": _by(_words(_DIGITS, _any(_SUFFIX, _LEAD + "[\\p{L}\\p{M}\u200c\u200d]+"))),
    "kimi-k2": _by(
        _words(_DIGITS, _any(f"[{_HAN}]+", rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_SUFFIX})?"))
    ),
    "qwen2 deepseek-r1-qwen": _by(_ONE_DIGIT, has_nfc=True),
    "kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": _by(_ONE_DIGIT),
    "qwen35": _by(
        _words(_DIGIT, _any(_SUFFIX, f"{_LEAD}{_MARKED}+"), _UNMARKED_SIGNS), has_nfc=True
    ),
    "laguna": _by(_LINES, _ONE_DIGIT),
    "ufakzeka": _by(_words(_DIGIT, _LEAD + r"\p{L}+")),
    "seed-coder": _by(_words(_DIGIT, signs=_SIGN + "+")),
    "bailingmoe bailingmoe2 llada-moe": _by(_ONE_DIGIT),
    "exaone-moe": _by(
        _words(_DIGIT, _any(_SUFFIX, _LEAD + r"\p{L}(?: ?\p{L}|\p{M})*"), _SIGN + r"+[\r\n/]?")
    ),
    "tekken pixtral": _by(_TEKKEN, ignore_merges=True, adds_bos=True),
    "nemotron-3.5-embed": _by(
        _TEKKEN, ignore_merges=True, adds_bos=True, replaced=(("(?<=[\\[<])\u200c", ""),)
    ),
    "tekken-num3": _by(
        _words(_THOUSANDS, _cased(*_CASES, ""), _PATHS), ignore_merges=True, adds_bos=True
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _by(_GPT_4O),
    "inkling2 granite-embed-multi-97m": _by(_GPT_4O, ignore_merges=True),
    "tiny_aya cohere2moe": _by(_AFTER_THOUSANDS, _words(_DIGITS, _CASELESS, _PATHS)),
    "youtu": _by(_YOUTU, _words(_DIGIT, _CASELESS, _PATHS), ignore_merges=True),
    "flint": _by(_DIGITS, _JAPANESE, _any(_CASELESS, _SYMBOLS + r"[\r\n]*", _BREAKS, _SPACES)),
    "deepseek-llm": _by(
        *(r"[\r\n]", rf"\s?{_ALPHABETS}+"),
        "\\s?[!-/:-~\u2018-\u201f\u3001\u3002\uff01-\uff0f\uff1a-\uff5e]+",
        *(r"\s+\z", _ASIAN, _NUMBER),
    ),
    "deepseek-coder": _by(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": _by(_DIGITS, _JAPANESE, _DEEPSEEK_3),
    "spark2_5": _by(_DIGITS, _JAPANESE, _any(_NAMES, _SYMBOLS, r"[\r\n]", _SPACES), _DIGIT),
    "afmoe": _by(_AFTER_THOUSANDS, _SCRIPTS, _DEEPSEEK_3),
    "bloom poro-chat gpt3-finnish": _by(_BLOOM),
    "viking": _by(_BLOOM, _DIGIT),
    "superbpe": _by(_NUMBER, f"{_TRIPLE}(?:(?!{_TRIPLE}).)*"),
    "zonos3": _by(_any(_DIGITS, rf" ?{_SIGN}{{2,}}[\r\n/]*", r" +(?!\S)")),
    "sarvam-moe domyn-small": _PIECES,
    "gemma4 granite-embed-multi-311m": _PIECES._replace(adds_bos=True),
}
PRE_TOKENIZERS = {name: x for names, x in _FAMILIES.items() for name in names.split()}


def byte_fallback_decoder(strips: bool) -> Any:
    """SentencePiece's decoder. `strips` drops the space that its encoder puts before a text."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strips)


def cuts(token: str, known: Container[str]) -> list[tuple[str, str]]:
    """Every way to make a token of two known ones, which are its merges in SentencePiece's BPE."""
    pairs = ((token[:i], token[i:]) for i in range(1, len(token)))
    return [(a, b) for a, b in pairs if a in known and b in known]
