"""transformers 5's tokenizer classes that bring their own rules, and which one a model gets.

Such a class keeps only the vocabulary, the merges and the post-processor of a folder's files.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers
from tokenizers import pre_tokenizers as splitters

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.pre_tokenizers import QWEN_2, QWEN_3_5, byte_fallback_decoder


def _llama(tokenizer: Tokenizer, settings: Settings) -> None:
    spaced = settings.flag("add_prefix_space", True)
    scheme = "never" if not spaced else "always" if settings.flag("legacy") else "first"
    tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = byte_fallback_decoder(spaced)


def _code_llama(tokenizer: Tokenizer, settings: Settings) -> None:
    scheme = "first" if settings.flag("add_prefix_space", True) else "never"
    tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = byte_fallback_decoder(True)


def _gpt_2(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.pre_tokenizer = splitters.ByteLevel(settings.flag("add_prefix_space"))
    tokenizer.decoder = decoders.ByteLevel()


def _neox(tokenizer: Tokenizer, settings: Settings) -> None:
    _gpt_2(tokenizer, settings)
    tokenizer.normalizer, tokenizer.post_processor = normalizers.NFC(), None


def _gemma(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = byte_fallback_decoder(False)
    if tokenizer.model.token_to_id("<unk>") is not None:
        tokenizer.model.unk_token = "<unk>"


def _qwen(pattern: str, tokenizer: Tokenizer, settings: Settings) -> None:
    to_bytes = splitters.ByteLevel(settings.flag("add_prefix_space"), use_regex=False)
    words = splitters.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = splitters.Sequence([words, to_bytes])
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()


class TokenizerClass(NamedTuple):
    configure: Callable[[Tokenizer, Settings], None]
    is_byte_level: bool
    tokens: dict[str, str]
    """Its special tokens, unless the settings name others."""


_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILL = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>"}
_INFILL |= {"eot_token": "▁<EOT>", "fill_token": "<FILL_ME>"}
_GPT = dict.fromkeys(_LLAMA, "<|endoftext|>")
_QWEN = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")
_GEMMA = {f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad", "mask")}
CLASSES = {
    "LlamaTokenizer": TokenizerClass(_llama, False, _LLAMA),
    "CodeLlamaTokenizer": TokenizerClass(_code_llama, False, _LLAMA | _INFILL),
    "GPT2Tokenizer": TokenizerClass(_gpt_2, True, _GPT),
    "CodeGenTokenizer": TokenizerClass(_gpt_2, True, _GPT),
    "GPTNeoXTokenizer": TokenizerClass(_neox, True, _GPT | {"pad_token": "<|padding|>"}),
    "Qwen2Tokenizer": TokenizerClass(partial(_qwen, QWEN_2), True, _QWEN),
    "Qwen3_5Tokenizer": TokenizerClass(partial(_qwen, QWEN_3_5), True, _QWEN),
    "GemmaTokenizer": TokenizerClass(_gemma, False, _GEMMA),
}
_FORCED = {
    "TokenizersBackend": """
        aria beam bigbird_pegasus ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe
        glm4_moe_lite glm4v glm4v_moe got_ocr2 gpt_bigcode granite granitemoe granitemoehybrid
        granitemoeshared hyperclovax internlm3 iquestcoder jamba kimi_k25 kimi_linear kosmos-2 llava
        llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 ministral
        ministral3 mistral mistral3 mistral_large4 mixtral modernbert-decoder molmo2 nemotron olmo2
        olmo3 olmo_hybrid paddleocr_vl persimmon phi3 phimoe pix2struct smolvlm stablelm vipllava
        xlm-roberta-xl
    """,
    "GPT2Tokenizer": "hyperclovax_vision_v2",
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp",
}
"""The model types that get each class, whatever their files say."""
_DEFAULT = {
    "LlamaTokenizer": "idefics idefics2",
    "GPT2Tokenizer": """
        blip-2 codegen dbrx emu3 gpt2 gpt_neo gptj instructblip instructblipvideo jais2 opt phi
        starcoder2
    """,
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
    "Qwen2Tokenizer": """
        cosmos3_omni dots3_note hunyuan_vl internvl lighton_ocr llava_onevision1_5
        moss_transcribe_diarize ovis2 qianfan_ocr qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe
        qwen3_next qwen3_vl qwen3_vl_moe
    """,
    "Qwen3_5Tokenizer": "qwen3_5_text qwen4 qwen4_moe qwen4_moe_text qwen4_text",
    "GemmaTokenizer": """
        diffusion_gemma gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma
        shieldgemma2 zaya
    """,
}
"""The model types that get each class if their files name none."""


def class_name(model_type: str, named: object, has_own_code: bool) -> str:
    """A folder that names code of its own is taken at its word, though that code is never run."""
    forced, default = (
        next((name for name, kinds in table.items() if model_type in kinds.split()), None)
        for table in (_FORCED, _DEFAULT)
    )
    order = (named, forced) if has_own_code else (forced, named)
    return str(next(filter(None, order), default)).removesuffix("Fast")
