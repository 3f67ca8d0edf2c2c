"""Folders with no tokenizer.json, beside transformers, and the class that each model gets."""

import io
import json
import random
from functools import cache

import pytest
import sentencepiece
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.models.auto import modeling_auto, tokenization_auto

import fusewright as fw
from fusewright.checkpoints import layout
from fusewright.checkpoints.tokenizer_classes import CLASSES, class_name
from tests.checkpoints.test_tokenizer_config import NAMES, WORDS, random_text, trained, write

MORE_WORDS = ["\uff21\ufb01", "\U0001f600", "\t", "<ctl>", "<own>", "   ", "<unk>"]
PLAIN = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
SYMBOLS = {"user_defined_symbols": ["<own>", "[tool]"], "control_symbols": ["<ctl>"]}
MODELS = {
    "llama": {"model_type": "bpe", "byte_fallback": True, **PLAIN},
    "gemma": {"model_type": "bpe", "byte_fallback": True, "add_dummy_prefix": False, **SYMBOLS},
    "no bytes": {"model_type": "bpe", **SYMBOLS},
    "unigram": {"model_type": "unigram", **SYMBOLS},
    "unigram with bytes": {"model_type": "unigram", "byte_fallback": True, "bos_id": -1, **PLAIN},
    "characters": {"model_type": "char"},
}


@cache
def pieces(name):
    source, file = random.Random(0), io.BytesIO()
    lines = ("".join(source.choices(WORDS, k=9)) for _ in range(200))
    options = {"vocab_size": 380, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=file, **options, **MODELS[name]
    )
    return file.getvalue()


def with_pieces(folder, data, **files):
    text = write(folder, {"config": {"model_type": "llama"}, **files})
    (folder / "tokenizer.model").write_bytes(data)
    return text


def assert_same_ids(folder, ours, source):
    peer = AutoTokenizer.from_pretrained(folder)
    again = Tokenizer.from_str(ours.tokenizer.to_str())  # As a built folder holds it.
    for _ in range(20):
        text = random_text(source, WORDS + NAMES + MORE_WORDS)
        assert ours.tokenizer.encode(text).ids == (ids := peer.encode(text)), text
        assert again.encode(text).ids == ids, text
        assert ours.tokenizer.decode(ids) == peer.backend_tokenizer.decode(ids), text


def random_settings(source, size):
    flags = "legacy", "add_prefix_space", "add_bos_token", "add_eos_token"
    listed = {1: "<s>", 2: source.choice(["</s>", "<|over|>"]), size: "<|turn|>", size + 1: "<new>"}
    settings = {flag: source.random() < 0.5 for flag in flags} | {
        "added_tokens_decoder": {
            number: {"content": x, "special": True, "normalized": source.random() < 0.3}
            for number, x in listed.items()
        },
        "eos_token": source.choice(NAMES),
        "additional_special_tokens": ["<|turn|>"],
    }
    return {key: x for key, x in settings.items() if source.random() < 0.5}


@pytest.mark.parametrize("seed", range(30))
def test_sentencepiece(seed, tmp_path):
    source, name = random.Random(seed), [*MODELS][seed % 5]
    size = len(sentencepiece.SentencePieceProcessor(model_proto=pieces(name)))
    classes = ["LlamaTokenizer", "GemmaTokenizer", "LlamaTokenizer"] * ("unigram" not in name)
    settings = random_settings(source, size) | {"tokenizer_class": source.choice([None, *classes])}
    files = {"config": {"model_type": source.choice(["llama", "llama", "mistral"])}}
    if source.random() < 0.5:
        files["added_tokens"] = {"<|turn|>": size, "<new>": size + 1}
        files["special_tokens_map"] = {
            "pad_token": "<new>",
            "additional_special_tokens": NAMES[2:3],
        }
    ours = with_pieces(tmp_path, pieces(name), tokenizer_config=settings, **files)
    assert_same_ids(tmp_path, ours, source)


@pytest.mark.parametrize("name", [*MODELS][:5])
def test_plain_text_gets_sentencepieces_own_ids(name, tmp_path):
    """A unigram model stays one, though transformers' Llama class would take it for BPE."""
    settings = {"tokenizer_class": "LlamaTokenizer"} if "unigram" in name else {}
    ours, source = with_pieces(tmp_path, pieces(name), tokenizer_config=settings), random.Random(0)
    peer = sentencepiece.SentencePieceProcessor(model_proto=pieces(name))
    for text in (random_text(source, WORDS + MORE_WORDS[:2]) for _ in range(50)):
        assert ours.tokenizer.encode(text).ids == peer.encode(text), text


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "gpt_neox"])
def test_a_vocabulary_and_merges(kind, tmp_path):
    model, source = json.loads(trained(True))["model"], random.Random(kind)
    settings = random_settings(source, len(model["vocab"]))
    files = {"vocab": model["vocab"], "config": {"model_type": kind}, "tokenizer_config": settings}
    ours, lines = write(tmp_path, files), ["#version: 0.2", *map(" ".join, model["merges"])]
    (tmp_path / "merges.txt").write_text("\n".join(lines) + "\n")
    assert_same_ids(tmp_path, ours, source)
    (tmp_path / "merges.txt").write_bytes(" \r".join(lines).encode())
    assert write(tmp_path, files).tokenizer.to_str() == ours.tokenizer.to_str()
    (tmp_path / "merges.txt").write_bytes("\r\n".join([*lines[:2], "no such"]).encode())
    with pytest.raises(fw.Error, match=r"merges\.txt: line 3 is no merge"):
        _ = write(tmp_path, files).tokenizer


def test_bad_files_are_explained(tmp_path):
    whole = pieces("llama")
    for data in b"", b"IQ== 0\nIg== 1\n", b"\x08\x01\x10\x01\x18\x01", whole[:14], whole[:-3]:
        with pytest.raises(fw.Error, match=r"tokenizer\.model is damaged, or is no SentencePiece"):
            _ = with_pieces(tmp_path, data).tokenizer
    with pytest.raises(fw.Error, match="only BPE and unigram"):
        _ = with_pieces(tmp_path, pieces("characters")).tokenizer


def test_only_the_vocabulary_that_is_read_is_downloaded():
    names = ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"]
    assert [layout.settings_among(names[i:]) for i in range(3)] == [
        names[:1],
        names[1:2],
        names[2:],
    ]


@pytest.mark.parametrize("file", ["chat_template", "processor_config"])
def test_a_processors_template_is_the_last_resort(file, tmp_path):
    files = {file: {"chat_template": "processor"}}
    assert with_pieces(tmp_path, pieces("llama"), **files).template.source == "processor"
    files["tokenizer_config"] = {"chat_template": "tokenizer"}
    assert with_pieces(tmp_path, pieces("llama"), **files).template.source == "tokenizer"


def test_each_language_model_gets_the_class_that_transformers_registers():
    for kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        theirs = tokenization_auto.TOKENIZER_MAPPING_NAMES.get(kind)
        is_forced = kind in tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
        if theirs in (*CLASSES, "TokenizersBackend"):
            assert class_name(kind, None, False) == theirs
            named = theirs if is_forced or theirs == "TokenizersBackend" else "Other"
            assert class_name(kind, "OtherFast", False) == named
