"""The tokenizer in a written GGUF file, against the source's own."""

import json

import pytest
import sentencepiece
import transformers
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.writers.gguf import GgufOutput
from tests.checkpoints.test_older_tokenizers import pieces
from tests.checkpoints.test_tokenizers import CORPUS, TEXTS, trained
from tests.support import checkpoints, writing

pytestmark = pytest.mark.filterwarnings("error::fusewright.SourceWarning")
WORDS = r"[^\r\n\p{L}\p{N}]?"
LLAMA_3 = (
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{WORDS}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SUFFIX, REST = (
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
TEKKEN = rf"{WORDS}{UPPER}*{LOWER}+|{WORDS}{UPPER}+{LOWER}*|\p{{N}}|{REST}"
GPT_4O = rf"{WORDS}{UPPER}*{LOWER}+{SUFFIX}|{WORDS}{UPPER}+{LOWER}*{SUFFIX}|\p{{N}}{{1,3}}|{REST}"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    checkpoints.network(vocab_size=1000, num_hidden_layers=1).save_pretrained(folder)
    return folder


@pytest.fixture
def convert(weights, tmp_path):
    """Gives the written file, and its keys. Each of `files` is the content of a JSON file."""

    def convert(tokenizer=None, **files):
        for name in "config.json", "model.safetensors":
            (tmp_path / name).write_bytes((weights / name).read_bytes())
        if tokenizer:
            tokenizer.save(str(tmp_path / "tokenizer.json"))
        for name, values in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(values))
        output = GgufOutput(find(tmp_path), "F16", False)
        writing.write(output, tmp_path / "m.gguf")
        keys = {x.removeprefix("tokenizer.ggml."): y for x, y in output.checkpoint.keys.items()}
        return find(tmp_path / "m.gguf"), keys

    return convert


@pytest.fixture(scope="module")
def trained_text():
    return trained(transformers.GPT2Tokenizer).to_str()


@pytest.fixture
def tokenizer(trained_text):
    return Tokenizer.from_str(trained_text)


def split_by(pattern):
    steps = (
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    )
    return pre_tokenizers.Sequence([*steps])


DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])


@pytest.mark.parametrize(
    ("pre", "splitter", "has_nfc", "ignores_merges"),
    [
        ("gpt-2", pre_tokenizers.ByteLevel(False), False, False),
        ("olmo", pre_tokenizers.ByteLevel(False), True, False),
        ("smollm", DIGITS, False, False),
        ("smollm", DIGITS, True, False),
        ("llama-bpe", split_by(LLAMA_3), False, True),
        ("dbrx", split_by(LLAMA_3), False, False),
        ("qwen2", transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer, True, False),
        ("qwen35", transformers.Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer, True, False),
        ("tekken", split_by(TEKKEN), False, True),
        ("gpt-4o", split_by(GPT_4O), False, True),
    ],
)
def test_the_way_of_splitting_is_named(pre, splitter, has_nfc, ignores_merges, tokenizer, convert):
    tokenizer.pre_tokenizer, tokenizer.model.ignore_merges = splitter, ignores_merges
    tokenizer.normalizer = normalizers.NFC() if has_nfc else None
    made, keys = convert(tokenizer)
    assert keys["pre"] == pre
    for text in [*CORPUS[:20], "cafe\u0301"]:
        assert made.tokenizer.encode(text).ids == tokenizer.encode(text).ids


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("pre_tokenizer", split_by(r"\p{L}{1,4}|\P{L}")),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(True)),
        ("normalizer", normalizers.Lowercase()),
        ("post_processor", processors.TemplateProcessing("a a $A", None, [("a", 0)])),
    ],
)
def test_a_tokenizer_that_gguf_cannot_hold_is_refused(part, value, tokenizer, convert):
    setattr(tokenizer, part, value)
    with pytest.raises(fw.Error, match="GGUF cannot hold its tokenizer"):
        convert(tokenizer)


def test_special_tokens_templates_and_sampling(tokenizer, convert):
    tokenizer.add_special_tokens(names := ["<go>", "<stop>", "<halt>", "<done>", "<more>"])
    tokenizer.add_tokens(["<think>"])
    go, stop, halt, done, more = map(tokenizer.token_to_id, names)
    tokenizer.post_processor = processors.TemplateProcessing("<go> $A", None, [("<go>", go)])
    templates = [{"name": x, "template": x} for x in ("default", "tool_use")]
    config = {"bos_token": "<go>", "eos_token": "<stop>", "chat_template": templates}
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    generation = sampling | {"eos_token_id": [halt, stop, done]}
    made, keys = convert(tokenizer, tokenizer_config=config, generation_config=generation)
    assert made.generation == sampling
    assert made.end_tokens == {halt, stop, done, tokenizer.token_to_id("<|endoftext|>")}
    assert (made.template.source, made.template.tool_use.source) == ("default", "tool_use")
    assert made.template.variables == {"bos_token": "<go>", "eos_token": "<stop>"}
    ids = made.tokenizer.encode(text := "a <think> b<stop>").ids
    assert ids == tokenizer.encode(text).ids and made.tokenizer.decode(ids) == "a <think> b"
    assert (keys["tokens"][-1], keys["token_type"][-1]) == ("[PAD999]", 5)
    with pytest.warns(fw.SourceWarning, match="'<more>' will not end a reply"):
        convert(generation_config={"eos_token_id": [halt, stop, done, more]})


def test_ids_beyond_the_model_are_refused(tmp_path):
    checkpoints.save(tmp_path, vocab_size=64)
    with pytest.raises(fw.Error, match="although vocab_size is 64"):
        GgufOutput(find(tmp_path), "F16", False)


def test_sentencepiece(convert, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(pieces("llama"))
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    made, keys = convert(tokenizer_config=config)
    original = sentencepiece.SentencePieceProcessor(model_proto=pieces("llama"))
    assert keys["model"] == "llama" and keys["token_type"][:4] == [2, 3, 3, 6]
    for text in TEXTS:
        assert made.tokenizer.encode(text).ids == original.encode(text, add_bos=True)


@pytest.mark.parametrize(("name", "words"), [("unigram", "not BPE"), ("no bytes", "single bytes")])
def test_other_kinds_of_sentencepiece_are_refused(name, words, convert, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(pieces(name))
    with pytest.raises(fw.Error, match=words):
        convert()


def test_smollm2_has_no_larger_a_header_than_from_llama_cpp():
    """Its converter's F16 file has 270,885,920 bytes."""
    source = find("HuggingFaceTB/SmolLM2-135M-Instruct")
    output = GgufOutput(source, "F16", True)
    assert output.size({}) <= 270_885_920
    made = output.checkpoint
    assert made.template.source == source.template.source and made.end_tokens >= source.end_tokens
    for text in TEXTS:
        assert made.tokenizer.encode(text).ids == source.tokenizer.encode(text).ids
