"""A `tokenizers.Tokenizer` from a GGUF file's vocabulary."""

from __future__ import annotations

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as splitters

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_roles import CONTROL, NORMAL, UNKNOWN, USER_DEFINED, TokenRoles
from fusewright.checkpoints.pre_tokenizers import (
    MAX_TOKEN,
    PRE_TOKENIZERS,
    PreTokenizer,
    byte_fallback_decoder,
    cuts,
)
from fusewright.checkpoints.tokenizer_config import framing
from fusewright.errors import SourceWarning, warn
from fusewright.shortage import require_room_for_tokenizer

_IMPLIED = {"gptneox": "olmo", "qwen2": "qwen2"}
"""For files from before the key `pre`, the architectures that have one way of splitting."""


def build(keys: Settings, roles: TokenRoles, architecture: str, title: str) -> Tokenizer:
    """`keys` are those under `tokenizer.ggml.`, and `title` is `general.name`."""
    model = keys.choice("model", ["gpt2", "llama", "gemma4"])
    if (longest := max(map(len, roles.tokens), default=0)) > MAX_TOKEN:
        raise keys.error("tokens", f"has one of {longest} characters; the limit is {MAX_TOKEN}")
    if model == "llama":
        tokenizer, adds_bos = _from_scores(keys, roles), keys.flag("add_bos_token", True)
    else:
        pre = PRE_TOKENIZERS[model if model == "gemma4" else _pre_name(keys, architecture)]
        tokenizer = _from_merges(keys, roles, pre)
        # Gemma 4's vocabulary needs its BOS token, and its first files deny that.
        adds_bos = pre is PRE_TOKENIZERS["gemma4"] or keys.flag("add_bos_token", pre.adds_bos)
    # Phi-3's special tokens swallow the spaces after them, and only its name tells.
    is_phi_3 = any(x in title.lower() for x in ("phi-3", "phi3"))
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != USER_DEFINED,
                normalized=False,
                rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(roles.tokens, roles.kinds, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    start = roles.name("bos") if adds_bos else None
    end = roles.name("eos") if keys.flag("add_eos_token") else None
    if start or end:
        tokenizer.post_processor = framing(tokenizer, start, end)
    return tokenizer


def _pre_name(keys: Settings, architecture: str) -> str:
    if not keys.values.get("pre"):
        if architecture not in _IMPLIED:
            problem = "is missing, so text may not be split as in training; convert the model again"
            warn(SourceWarning(keys.error("pre", problem).problem))
        return _IMPLIED.get(architecture, "default")
    pre = keys.choice("pre", sorted(PRE_TOKENIZERS))
    # Converters take Granite's vocabulary for Refact's, but its tokenizer does not isolate digits.
    return "gpt-2" if pre == "refact" and architecture.startswith("granite") else pre


def _from_merges(keys: Settings, roles: TokenRoles, pre: PreTokenizer) -> Tokenizer:
    """BPE with the merges that the file lists."""
    # The first of two equal merges counts, and a merge's first part may be a space.
    listed = dict.fromkeys(keys.listed("merges", str, []))
    merges = [(x[:cut], x[cut + 1 :]) for x in listed for cut in [x.find(" ", 1)]]
    options = {"ignore_merges": pre.ignore_merges, "byte_fallback": not pre.is_byte_level}
    require_room_for_tokenizer(len(roles.ids) + 2 * len(merges))
    try:
        tokenizer = Tokenizer(models.BPE(roles.ids, merges, **options))
    except Exception as error:  # The library raises nothing narrower.
        raise keys.error("merges", f"do not fit the tokens: {error}") from None
    steps: list[Any] = [normalizers.Replace(Regex(x), by) for x, by in pre.replaced]
    if steps := steps + [normalizers.NFC()] * (pre.has_nfc or keys.flag("normalizer.nfc")):
        tokenizer.normalizer = normalizers.Sequence(steps)
    splits: list[Any] = [splitters.Split(Regex(x), "isolated") for x in pre.patterns]
    schemes = ["never"] if pre.is_byte_level else ["never", "first"]
    scheme = keys.choice("metaspace.prepend_scheme", schemes, "never")
    if pre.is_byte_level:
        splits.append(splitters.ByteLevel(add_prefix_space=False, use_regex=False))
        tokenizer.decoder = decoders.ByteLevel()
    else:
        splits.insert(0, splitters.Metaspace(prepend_scheme=scheme, split=False))
        tokenizer.decoder = byte_fallback_decoder(scheme == "first")
    tokenizer.pre_tokenizer = splitters.Sequence(splits)
    return tokenizer


def _from_scores(keys: Settings, roles: TokenRoles) -> Tokenizer:
    """SentencePiece as BPE. It joins the pair that makes the token with the best score.

    So every way to cut a token into two others is a merge, ranked by that token's score.
    """
    ids, kinds = roles.ids, roles.kinds
    scores = keys.listed("scores", float, None, len(kinds))
    plain = (token for token, number in ids.items() if kinds[number] == NORMAL)
    merges = [pair for token in plain for pair in cuts(token, ids)]
    # Among equals it joins the leftmost pair, so a run of spaces grows from its start.
    merges.sort(key=lambda pair: (-scores[ids["".join(pair)]], -len(pair[0])))
    unknown = roles.name("unknown")
    require_room_for_tokenizer(len(ids) + 2 * len(merges))
    model = models.BPE(ids, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True)
    tokenizer = Tokenizer(model)
    spaced = keys.flag("add_space_prefix", True)
    marks = [normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(marks)
    tokenizer.decoder = byte_fallback_decoder(spaced)
    return tokenizer
