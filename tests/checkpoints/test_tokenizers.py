"""A GGUF file's vocabulary gives the ids of the tokenizer that it was made from."""

import inspect
import io
import json
import random
import re
import struct

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, pre_tokenizers

import fusewright as fw
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.find import find
from fusewright.checkpoints.gguf_text import GgufText
from fusewright.checkpoints.pre_tokenizers import PRE_TOKENIZERS
from fusewright.checkpoints.text import read_tokenizer
from tests.support import containers, tiny
from tests.support.engines import text_pieces

TEXTS = [
    "Héllo, wörld! Ça coûte 1234567,89 €; nai\u0308ve cafe\u0301.",
    "日本語のテキスト、中文和한국어。Привет, мир",
    "emoji 🙂👩‍👩‍👧‍👦🇫🇷 and ٣٤٥ ½ x²",
    "  two,   three    four" + " " * 37 + "many\t\ttabs \n\n  lines\r\n ",
    "I'M sure they'll've 2024-01-02 3.14159 a1b22c333 ...!!! ====== aaaaa",
]
_random = random.Random(0)
TEXTS += ["".join(_random.choices("".join(TEXTS), k=40)) for _ in range(200)]
CORPUS = [*inspect.getsource(json.decoder).splitlines(), *TEXTS[:5] * 9]


def vocabulary_file(path, model, tokens, kinds, architecture="llama", **keys):
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    writer.add_embedding_length(2)
    writer.add_head_count(1)
    writer.add_block_count(1)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_logit_scale(1.0)
    writer.add_tensor("token_embd.weight", np.zeros((1, 2), "float32"))
    keys |= {"tokenizer_model": model, "token_list": tokens, "token_types": kinds}
    for name, value in keys.items():
        getattr(writer, f"add_{name}")(value)
    containers.finish(writer)
    return find(path)


def from_merges(path, tokenizer, pre, **keys):
    added = tokenizer.get_added_tokens_decoder()
    tokens = [tokenizer.id_to_token(i) for i in range(tokenizer.get_vocab_size())]
    kinds = [1 if i not in added else 3 if added[i].special else 4 for i in range(len(tokens))]
    merges = [" ".join(x) for x in json.loads(tokenizer.to_str())["model"]["merges"]]
    return vocabulary_file(
        path, "gpt2", tokens, kinds, tokenizer_pre=pre, token_merges=merges, **keys
    )


def assert_same(made, original):
    for each in TEXTS:
        ids = original.encode(each).ids
        assert made.encode(each).ids == ids, each
        assert made.decode(ids) == original.decode(ids)


@pytest.mark.parametrize(
    ("name", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("EleutherAI/pythia-70m", "olmo")],
)
def test_real_vocabularies(name, pre, tmp_path):
    original = read_tokenizer(find(name).path)
    assert_same(from_merges(tmp_path / "m.gguf", original, pre).tokenizer, original)


def trained(kind):
    """It splits as transformers' class does."""
    from tokenizers.trainers import BpeTrainer

    tokenizer = Tokenizer.from_str(kind().backend_tokenizer.to_str())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<|endoftext|>"], "show_progress": False}
    tokenizer.train_from_iterator(
        CORPUS, BpeTrainer(vocab_size=900, initial_alphabet=alphabet, **options)
    )
    return tokenizer


@pytest.mark.parametrize(("kind", "pre"), [("GPT2Tokenizer", "gpt-2"), ("Qwen2Tokenizer", "qwen2")])
def test_trained_vocabularies(kind, pre, tmp_path):
    original = trained(getattr(transformers, kind))
    assert_same(from_merges(tmp_path / "m.gguf", original, pre).tokenizer, original)


def test_llama_3_takes_three_digits_and_whole_words_and_starts_with_a_token(tmp_path):
    tokens = ["<s>", *"1234abc", "12", "123", "1234", "abc"]
    keys = {"token_merges": ["1 2", "12 3", "123 4"], "bos_token_id": 0}
    made = vocabulary_file(
        tmp_path / "m.gguf", "gpt2", tokens, [3] + [1] * 11, tokenizer_pre="llama-bpe", **keys
    )
    assert made.tokenizer.encode("1234abc").tokens == ["<s>", "123", "4", "abc"]


@pytest.mark.parametrize(
    ("architecture", "pre", "want"),
    [
        ("llama", "refact", ["ĠĠ", "1"]),
        ("granitemoe", "refact", [*"ĠĠ1"]),
        ("gptneox", "", [*"ĠĠ1"]),
    ],
)
def test_an_architecture_may_settle_the_splitting(architecture, pre, want, tmp_path):
    keys = {"token_merges": ["Ġ Ġ"]} | ({"tokenizer_pre": pre} if pre else {})
    made = vocabulary_file(
        tmp_path / "m.gguf", "gpt2", ["Ġ", "1", "ĠĠ"], [1] * 3, architecture, **keys
    )
    assert made.tokenizer.encode("  1").tokens == want


def test_an_unknown_way_of_splitting_is_refused(tmp_path):
    made = vocabulary_file(tmp_path / "m.gguf", "gpt2", ["a"], [1], tokenizer_pre="mmbert")
    with pytest.raises(fw.Error, match=r"m\.gguf: tokenizer\.ggml\.pre is 'mmbert'"):
        made.tokenizer.encode("a")


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("dbrx", "I|'LL| camelCase|123|4|!\n|/"),
        ("tekken", "I|'LL| camel|Case|1|2|3|4|!\n/"),
        ("tekken-num3", "a|1|234|567"),
        ("gpt-4o", "I'LL| camel|Case|123|4"),
        ("default", "a|.|123|4| b"),
        ("falcon", "a| |`|b|123|4"),
        ("deepseek-coder", "a| b|\n|\n|1|2"),
        ("deepseek-llm", "éж|海| b|1234|  "),
        ("deepseek-v3", "a|.b|海の|123|4"),
        ("kimi-k2", "camelCase's|海|の"),
        ("qwen35", "cafe\u0301s|1|2"),
        ("superbpe", "a b |1|234|567| c"),
        ("viking", "it's| a|.|1|2"),
        ("jais-2", "    |  | a"),
    ],
)
def test_ways_of_splitting(pre, words, tmp_path):
    """The words are llama.cpp's."""
    made = vocabulary_file(tmp_path / "m.gguf", "gpt2", ["a"], [1], tokenizer_pre=pre).tokenizer
    found = made.pre_tokenizer.pre_tokenize_str(words.replace("|", ""))
    assert "|".join(made.decoder.decode([x]) for x, _ in found) == words


def test_no_way_of_splitting_loses_text(tmp_path):
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), "▁", *(f"<0x{x:02X}>" for x in range(256))]
    for way, pre in {way: pre for pre, way in PRE_TOKENIZERS.items()}.items():
        own = tokens[:256] if way.is_byte_level else tokens[256:]
        made = vocabulary_file(
            tmp_path / f"{pre}.gguf", "gpt2", own, [1] * len(own), tokenizer_pre=pre
        )
        for each in TEXTS[1:5]:
            assert made.tokenizer.decode(made.tokenizer.encode(each).ids) == each, pre


def test_a_file_with_no_way_of_splitting_gets_the_default_and_a_warning(tmp_path):
    keys = {"token_merges": ["1 1", "11 11"]}
    made = vocabulary_file(tmp_path / "m.gguf", "gpt2", ["1", "11", "1111"], [1] * 3, **keys)
    with pytest.warns(fw.SourceWarning, match=r"m\.gguf: tokenizer\.ggml\.pre is missing"):
        assert made.tokenizer.encode("1111").tokens == ["11", "1", "1"]


def test_a_file_may_ask_for_tokens_around_a_text(tmp_path):
    keys = {"tokenizer_pre": "gpt-2", "bos_token_id": 0, "eos_token_id": 1}
    keys |= {"add_bos_token": True, "add_eos_token": True}
    made = vocabulary_file(tmp_path / "m.gguf", "gpt2", ["[", "]", "a"], [3, 3, 1], **keys)
    assert made.tokenizer.encode("a").ids == [0, 2, 1]


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        ("<|end|> <|eom_id|> <end_of_turn> </s> <EOT>", "<|im_start|> <|user|>"),
        ("<|fim_pad|> <|repo_name|> <|file_sep|>", "<|fim_prefix|>"),
        ("<|return|> <|call|>", "<|end|>"),
        ("<|tool_response> <eos>", "</s>"),
    ],
)
def test_end_tokens_are_known_by_name_whatever_their_type(ends, others, tmp_path):
    tokens = [*ends.split(), *others.split()]
    made = vocabulary_file(tmp_path / "m.gguf", "gpt2", tokens, [1] * len(tokens))
    assert made.end_tokens == set(range(len(ends.split())))


def test_a_text_ends_at_such_a_token(tmp_path):
    tokenizer = tiny.byte_level(["<|end|>"], [*tiny.SPECIAL, "<|end|>"])
    net = tiny.scripted(tokenizer, "Go:", [*"ok", "<|end|>", *"XY"])
    model = tiny.load(tiny.save_gguf(tmp_path / "m.gguf", net, tokenizer))
    assert tiny.texts(model, "Go:") == {"ok"}


def test_phi_3s_special_tokens_swallow_the_spaces_after_them(tmp_path):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["<|user|>", *"Ċa"], "token_type": [3, 1, 1]}
    settings = Settings({f"ggml.{key}": x for key, x in keys.items()}, tmp_path)
    made = GgufText(tmp_path, settings, "llama", "Phi-3 mini")
    assert made.tokenizer.encode("<|user|>\na").ids == [0, 2]


def sentence_pieces(path, spaced=True, ties=False):
    """Trained with Llama 2's settings."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            [*CORPUS, *["<< s> s> a<s x<s", *(" " * i for i in range(17))] * 50]
        ),
        model_writer=(saved := io.BytesIO()),
        model_type="bpe",
        vocab_size=800,
        character_coverage=0.99,
        byte_fallback=True,
        split_digits=True,
        split_by_unicode_script=False,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        add_dummy_prefix=spaced,
        num_threads=1,
        minloglevel=2,
    )
    # Llama gives all runs of spaces one score, so that they join from the left.
    runs, score = rb"(\n.(?:\xe2\x96\x81){2,}\x15).{4}", struct.pack("<f", -1e9)
    proto = re.sub(b"(?s)" + runs, lambda x: x[1] + score, saved.getvalue())
    original = sentencepiece.SentencePieceProcessor(model_proto=proto if ties else saved.getvalue())
    ids = range(original.vocab_size())
    tests = {2: original.is_unknown, 3: original.is_control, 6: original.is_byte, 1: lambda _: True}
    kinds = [next(kind for kind, holds in tests.items() if holds(i)) for i in ids]
    keys = {"token_scores": [*map(original.get_score, ids)], "bos_token_id": 1, "unk_token_id": 0}
    tokens = [*map(original.id_to_piece, ids)]
    made = vocabulary_file(path, "llama", tokens, kinds, add_space_prefix=spaced, **keys)
    return made.tokenizer, original


@pytest.mark.parametrize(("spaced", "ties"), [(True, False), (False, False), (True, True)])
def test_sentencepiece(spaced, ties, tmp_path):
    made, original = sentence_pieces(tmp_path / "m.gguf", spaced, ties)
    for each in [*TEXTS, *CORPUS, *(f"a{' ' * count}b" for count in range(70))]:
        ids = original.encode(each, add_bos=True)
        assert made.encode(each).ids == ids, each
        assert made.decode(ids) == each
    made.encode_special_tokens = True
    assert made.encode("<s>").ids == original.encode("<s>", add_bos=True)


def test_a_continuation_after_characters_that_lie_in_bytes(tmp_path):
    made, _ = sentence_pieces(tmp_path / "m.gguf")
    prompt, whole = made.encode("a 東京都").ids, made.encode("a 東京都 the 猫").ids
    assert "".join(text_pieces(made, prompt, whole[len(prompt) :])) == " the 猫"
