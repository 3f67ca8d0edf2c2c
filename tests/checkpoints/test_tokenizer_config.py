"""Token ids beside transformers', for whatever a folder's tokenizer files say."""

import json
import random
from functools import cache

import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer
from typer.testing import CliRunner

import fusewright as fw
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.text import TextFiles
from fusewright.cli import app
from fusewright.engine.chat.prompts import Chat
from tests.support import tiny

NAMES = ["<s>", "</s>", "<|turn|>", "<|over|>", "<new>", "<|endoftext|>", "[tool]"]
WORDS = [*"ab 12\n.", "  ", "hello", " there", "cafe\u0301", "海", "'S", "\n\n1"]
TEMPLATE = """{{ bos_token }}{% for m in messages %}<|turn|> {{ m.role }}
{{ m.content }} <|over|> {{ m.thinking }}{{ 'name' in m }}<new>{{ eos_token }}{% endfor %}
 [tool]a{{ pad_token }}{{ unk_token }} {{ image_token }}"""
CLASSES = {
    True: [None, "PreTrainedTokenizerFast", "GPT2Tokenizer", "GPTNeoXTokenizerFast"],
    False: ["PreTrainedTokenizerFast", "LlamaTokenizer", "LlamaTokenizerFast"],
}
CLASSES[True] += ["Qwen2Tokenizer", "LlamaTokenizerFast", "CodeGenTokenizer", "Qwen3_5Tokenizer"]
CLASSES[False] += ["CodeLlamaTokenizer", "GemmaTokenizer"]
KINDS = {False: ["llama", "llama", "llama", "mistral", "mixtral", "granite", "phi3", "gemma4"]}
KINDS[True] = [*KINDS[False], "qwen2", "qwen3", "gpt_neox", "granitemoe", "qwen3_5", "olmo3"]
KINDS[False] += ["gemma2", "gemma3"]


@cache
def trained(is_byte_level):
    """With merges across words, so that any other splitting shows."""
    tokenizer = tiny.byte_level(special=[]) if is_byte_level else tiny.sentence_piece([])
    options = {"special_tokens": tiny.SPECIAL[:4], "vocab_size": 400, "show_progress": False}
    if is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    else:
        options["initial_alphabet"] = [chr(x) for x in range(33, 127)]
    source = random.Random(0)
    lines = ("".join(source.choices(WORDS, k=9)) for _ in range(300))
    tokenizer.train_from_iterator(lines, BpeTrainer(**options))
    whole = json.loads(tokenizer.to_str())
    vocabulary = whole["model"]["vocab"]
    vocabulary |= {f"<0x{x:02X}>": len(vocabulary) + x for x in range(256)}
    return json.dumps(whole | {"added_tokens": []})


def random_files(source):
    def sometimes(**values):
        return {key: x for key, x in values.items() if source.random() < 0.5}

    def flagged(name, **more):
        flags = "lstrip", "rstrip", "normalized", "single_word"
        return {"content": name, **{x: source.random() < 0.25 for x in flags}, **more}

    def roles(**more):
        keys = "bos_token", "eos_token", "pad_token", "unk_token"
        names = {key: source.choice(NAMES) for key in keys}
        return sometimes(
            **{key: source.choice([x, x, flagged(x, **more), None]) for key, x in names.items()},
            additional_special_tokens=source.sample(NAMES, 2),
        )

    def chance():
        return source.random() < 0.5

    tokenizer = Tokenizer.from_str(trained(is_byte_level := chance()))
    if not is_byte_level and chance():
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.pre_tokenizer, tokenizer.normalizer = None, normalizers.Sequence(marks)
    if chance():
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    whole = json.loads(tokenizer.to_str())
    added = [flagged(x, special=source.random() < 0.8) for x in NAMES[: source.randrange(7)]]
    numbers = [1, 2, 3, *range(tokenizer.get_vocab_size(), 999)]
    whole["added_tokens"] = [{"id": i, **x} for i, x in zip(numbers, added, strict=False)]
    listed = [flagged(x, special=source.random() < 0.8) for x in NAMES[: source.randrange(8)]]
    named = [{"name": "default", "template": TEMPLATE}, {"name": "rag", "template": "?"}]
    settings = roles(__type="AddedToken") | sometimes(
        legacy=chance(),
        add_prefix_space=chance(),
        add_bos_token=chance(),
        add_eos_token=chance(),
        split_special_tokens=source.random() < 0.1,
        added_tokens_decoder=dict(zip(numbers, listed, strict=False)),
        extra_special_tokens=source.choice([{}, {"image_token": "<new>"}, ["[tool]"]]),
    )
    settings["tokenizer_class"] = source.choice(CLASSES[is_byte_level])
    settings["chat_template"] = source.choice([TEMPLATE, named, {"default": TEMPLATE}])
    older = sometimes(
        special_tokens_map=roles(), added_tokens=dict(zip(NAMES[3:], numbers[3:5], strict=False))
    )
    config = {"model_type": source.choice(KINDS[is_byte_level])}
    return {"tokenizer": whole, "tokenizer_config": settings, "config": config, **older}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return TextFiles(folder, Settings(files["config"], folder))


def random_text(source, words):
    return "".join(source.choices(words, k=source.randrange(1, 9)))


def assert_same_ids(folder, seed):
    source = random.Random(seed)
    ours = write(folder, random_files(source))
    if source.random() < 0.3:
        (folder / "chat_template.jinja").write_text(f"a\r\n{TEMPLATE}\n")
    peer = AutoTokenizer.from_pretrained(folder)
    for _ in range(10):
        text = random_text(source, WORDS + NAMES)
        assert ours.tokenizer.encode(text).ids == (ids := peer.encode(text)), (seed, text)
        assert ours.tokenizer.decode(ids) == peer.backend_tokenizer.decode(ids), (seed, text)
    messages = [
        {"role": "user", "content": random_text(source, WORDS), "name": None},
        {"role": "assistant", "content": random_text(source, WORDS), "reasoning": "so"},
    ]
    want = peer.apply_chat_template(messages, return_dict=False)
    assert Chat(ours.template, ours.tokenizer).prompt(messages).ids == want, seed


def test_ids_equal_transformers(tmp_path):
    for seed in (*range(150), 217, 607):
        assert_same_ids(tmp_path / str(seed), seed)


def assert_escaping_changes_nothing_else(folder, seed):
    """The oracle is a tokenizer for which the message's name was never special."""
    source = random.Random(seed)
    files = random_files(source)
    ours = write(folder, files)
    peer, tokenizer = AutoTokenizer.from_pretrained(folder), ours.tokenizer
    tokenizer.add_special_tokens(["<|spare|>"])
    messages = [{"role": "user", "content": random_text(source, WORDS)} for _ in "12"]
    messages[0]["content"] += "<|spare|>" + random_text(source, [*WORDS, "<|spare|>"])
    want = peer.apply_chat_template(messages, return_dict=False)
    assert Chat(ours.template, tokenizer).prompt(messages).ids == want, seed


def test_a_special_name_in_a_message_changes_no_other_token(tmp_path):
    for seed in range(100):
        assert_escaping_changes_nothing_else(tmp_path / str(seed), seed)


def test_a_name_that_the_template_writes_too_is_special_only_there(tmp_path):
    template = "<|turn|>{{ messages[0].content }}{{ messages[0].call | tojson(true) }}<|over|>"
    folder = tiny.save(tmp_path, tiny.network(), chat_template=template)
    ours = TextFiles(folder, Settings({}, folder))
    message = {"role": "user", "content": "<|over|>", "call": {"<|turn|>": "<s>"}}
    ids = Chat(ours.template, ours.tokenizer).prompt([message]).ids
    assert [x for x in ids if x < len(tiny.SPECIAL)] == [3, 4]
    assert ours.tokenizer.decode(ids) == '<|over|>{"<|turn|>": "<s>"}'


def test_a_reply_follows_transformers_from_a_checkpoint_and_from_its_built_folder(tmp_path):
    tokenizer = tiny.sentence_piece(tiny.SPECIAL[:3])
    marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.pre_tokenizer, tokenizer.normalizer = None, normalizers.Sequence(marks)
    listed = {i: {"content": x, "special": True} for i, x in enumerate(tiny.SPECIAL)}
    listed[4]["rstrip"] = True
    calls = "{% if 'tool_calls' in m %}{{ m.tool_calls | length }}{% endif %}{{ m.content }}"
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    settings["chat_template"] = tiny.TEMPLATE.replace("{{ m.content }}", calls)
    messages = [
        {"role": "user", "content": "hello there", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]},
    ]
    net, folder = tiny.talker(tokenizer), tmp_path / "model"
    tiny.save(folder, net, tokenizer)
    for splits in False, True:
        changed = settings | {"added_tokens_decoder": listed, "split_special_tokens": splits}
        (folder / "tokenizer_config.json").write_text(json.dumps(changed))
        ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False)
        line = ["build", str(folder), "-o", str(out := tmp_path / str(splits)), "--target=cpu"]
        assert CliRunner().invoke(app, line, catch_exceptions=False).exit_code == 0
        for model in map(tiny.load, (folder, out)):
            assert model._requests.chat.prompt(messages).ids == ids
            assert model.chat(messages, max_tokens=24) == tiny.greedy(net, tokenizer, ids, 24)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("tokenizer_config", {"bos_token": 3}, "config.json: bos_token holds 3, which is no token"),
        ("tokenizer_config", {"added_tokens_decoder": {"x": {}}}, "decoder.'x' is no token id"),
        ("tokenizer_config", {"split_special_tokens": 1}, "must be true or false"),
        ("special_tokens_map", {"eos_token": {"content": 1}}, "map.json: eos_token holds"),
        ("added_tokens", {"a": "1"}, "added_tokens.json: 'a' must have an integer id"),
    ],
)
def test_bad_settings(name, value, message, tmp_path):
    files = {"tokenizer": json.loads(trained(True)), "config": {}, name: value}
    with pytest.raises(fw.Error, match=message):
        write(tmp_path, files).tokenizer.encode("a")


def test_a_key_that_only_sounds_like_a_token_is_left_alone(tmp_path):
    tiny.save(tmp_path, tiny.network(), cost_per_token={"input": 1})
    ours = TextFiles(tmp_path, Settings({}, tmp_path)).tokenizer
    assert ours.encode("a<s>b").ids == AutoTokenizer.from_pretrained(tmp_path)("a<s>b").input_ids
