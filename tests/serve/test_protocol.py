"""The official client against a server process, with the Python API and transformers as oracles."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
import torch
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import processors

import fusewright as fw
from fusewright.serve.logprobs import Spellings
from tests.models.test_adapters import adapted
from tests.support import servers, tiny
from tests.support.chat_templates import TEMPLATES
from tests.support.conversations import QUESTION, tool
from tests.support.servers import HELLO, NAME

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def said(client, **options):
    given = {"model": NAME, "messages": HELLO, "max_tokens": 12} | options
    return [x.message.content for x in client.chat.completions.create(**given).choices]


def events(server, path, body):
    status, text = server.call(path, body | {"stream": True})
    *lines, done, end = text.split("\n\n")
    assert (status, done, end) == (200, "data: [DONE]", "")
    return [json.loads(x.removeprefix("data: ")) for x in lines]


def test_a_chat_is_the_reply_that_python_gets(server, model):
    body, want = {"messages": HELLO, "max_completion_tokens": 9}, model.chat(HELLO, max_tokens=9)
    ChatCompletion.model_validate(first := server.call(CHAT, body)[1], strict=True)
    message = {"role": "assistant", "content": want, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "length"}
    assert first["choices"] == [choice] and first["model"] == NAME
    again = server.call(CHAT, body)[1]
    counts = {"prompt_tokens": want.prompt_tokens, "completion_tokens": 9}
    counts |= {"prompt_tokens_details": {"cached_tokens": want.prompt_tokens - 1}}
    assert again["usage"] == counts | {"total_tokens": want.prompt_tokens + 9}
    assert again["id"] != first["id"]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "seed": 3},
        {"temperature": 1, "seed": 3, "top_p": 0.5, "top_k": 9, "min_p": 0.1},
        {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 1.5},
        {"logit_bias": {40: 100}},
        {"regex": "[xy]{3}"},
        {"grammar": 'root ::= "yes" | "no"'},
    ],
)
def test_options_reach_the_sampler(options, client, model):
    want = model.chat(HELLO, max_tokens=12, **options)
    assert said(client, extra_body=options) == [want] != [model.chat(HELLO, max_tokens=12)]


def test_samples_differ_and_a_seed_repeats_them(client, model):
    want = model.chat(HELLO, max_tokens=12, n=3, seed=2**64 - 1, temperature=1)
    assert said(client, n=3, seed=-1) == want and len({*want}) == 3
    assert said(client, n=2, temperature=0) == said(client) * 2


def test_stop_strings_end_a_reply(client):
    [whole] = said(client)
    for stop in whole[6:8], ["", "?", whole[6:8]]:
        [choice] = client.chat.completions.create(model=NAME, messages=HELLO, stop=stop).choices
        assert (choice.message.content, choice.finish_reason) == (
            whole.split(whole[6:8])[0],
            "stop",
        )


def test_default_lengths(client, model):
    assert client.completions.create(model=NAME, prompt="a").usage.completion_tokens == 16
    long = [{"role": "user", "content": "a" * 2000}]
    for most in openai.omit, 10**30:
        reply = client.chat.completions.create(model=NAME, messages=long, max_tokens=most)
        assert reply.usage.total_tokens == model.max_seq_len
        assert reply.choices[0].finish_reason == "length"


def test_a_streamed_chat_adds_up_to_the_whole_one(server):
    body = {"messages": HELLO, "max_tokens": 40, "n": 3, "seed": 1, "stop": "e", "logprobs": True}
    server.call(CHAT, body := body | {"top_logprobs": 2})
    whole = server.call(CHAT, body)[1]
    *chunks, last = events(server, CHAT, body | {"stream_options": {"include_usage": True}})
    assert last["choices"] == [] and last["usage"] == whole["usage"]
    assert all(x["usage"] is None and x["id"] == last["id"] for x in chunks)
    parsed = [ChatCompletionChunk.model_validate(x, strict=True).choices[0] for x in chunks]
    for choice in whole["choices"]:
        own = [x for x in parsed if x.index == choice["index"]]
        assert own[0].delta.role == "assistant"
        assert "".join(x.delta.content or "" for x in own) == choice["message"]["content"]
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]
        listed = [y.model_dump() for x in own if x.logprobs for y in x.logprobs.content]
        assert listed == choice["logprobs"]["content"]
    assert not any("usage" in x for x in events(server, CHAT, body))


def test_echoed_log_probabilities_are_those_of_transformers(client, net, model):
    prompts = ["naïve 東 text", (np.arange(700) * 7 % 250 + 6).tolist()]
    options = {"echo": True, "logprobs": 3, "max_tokens": 2, "n": 2, "temperature": 0}
    reply = client.completions.create(model=NAME, prompt=prompts, **options)
    assert [x.index for x in reply.choices] == [0, 1, 2, 3]
    for prompt, choice in zip(prompts, reply.choices[1::2], strict=True):
        ids = model.tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        ids = ids + (more := model.generate(ids, max_tokens=2)).token_ids
        want, got = net(torch.tensor([ids])).logits[0, :-1].log_softmax(-1), choice.logprobs
        assert got.token_logprobs[0] is got.top_logprobs[0] is None and choice.text.endswith(more)
        np.testing.assert_allclose(
            got.token_logprobs[1:], want[range(len(want)), ids[1:]], atol=2e-3
        )
        top = [sorted(x.values())[-3:] for x in got.top_logprobs[1:]]
        np.testing.assert_allclose(top, want.sort().values[:, -3:], atol=2e-3)
    text, listed = reply.choices[0].text, reply.choices[0].logprobs
    assert text.startswith(prompts[0]) and listed.tokens[2:4] == ["bytes:\\xc3", "bytes:\\xaf"]
    for token, at in zip(listed.tokens, listed.text_offset, strict=True):
        assert text.startswith(token, at) or not text[at].isascii()
    assert reply.usage.prompt_tokens == 715 and reply.usage.completion_tokens == 8


@pytest.mark.parametrize("most", [0, 5])
@pytest.mark.parametrize("top", [None, 1])
def test_a_streamed_completion_adds_up_to_the_whole_one(server, most, top):
    body = {"prompt": ["one</s>", "two"], "echo": True, "logprobs": top, "max_tokens": most}
    whole, chunks = server.call(TEXT, body)[1], events(server, TEXT, body)
    for choice in whole["choices"]:
        own = [x["choices"][0] for x in chunks if x["choices"][0]["index"] == choice["index"]]
        assert "".join(x["text"] for x in own) == choice["text"]
        assert choice["text"].startswith(body["prompt"][choice["index"]])
        for key, want in (choice["logprobs"] or {}).items():
            assert [y for x in own if x["logprobs"] for y in x["logprobs"][key]] == want
    if top:
        assert whole["choices"][0]["logprobs"]["text_offset"] == [0, 1, 2, 3, *range(7, 7 + most)]
    else:
        Completion.model_validate(whole, strict=True)


def test_the_end_token_is_listed_in_a_completion_and_not_in_a_chat(client):
    ending = {"model": NAME, "logit_bias": {2: 100}, "max_tokens": 3}
    [text] = client.completions.create(prompt="ab", echo=True, logprobs=0, **ending).choices
    assert (text.text, text.finish_reason, text.logprobs.tokens) == ("ab", "stop", [*"ab", "</s>"])
    [chat] = client.chat.completions.create(messages=HELLO, logprobs=True, **ending).choices
    assert (chat.message.content, chat.logprobs.content) == ("", [])
    going_on = client.completions.create(prompt="ab", extra_body={"ignore_eos": True}, **ending)
    assert going_on.usage.completion_tokens == 3


def test_offsets_are_those_of_the_text_that_is_shown():
    pieces, trimming = Spellings(tiny.sentence_piece()), tiny.byte_level()
    assert pieces.located(" ab cd") == (" ab cd", [0, 1, 2, 3, 4, 5])
    assert pieces.located("\ufeffa b")[1] == [1, 1, 2, 3]  # The tokenizer adds a space.
    trimming.post_processor = processors.ByteLevel(trim_offsets=True)
    assert Spellings(trimming).located("a b</s>é")[1] == [0, 1, 2, 3, 7, 7]
    ids = [*map(trimming.token_to_id, map(tiny.spelled, [b"\xe6", b"a", "</s>", b"b"]))]
    assert Spellings(trimming).located(ids[:2] + ids[3:]) == ("\ufffdab", [0, 1, 2])
    assert Spellings(trimming).located(ids[1:]) == ("a</s>b", [0, 1, 5])


def test_response_formats(client):
    class Answer(pydantic.BaseModel):
        is_so: bool
        count: int = pydantic.Field(ge=0, le=99)

    reply = client.chat.completions.parse(model=NAME, messages=HELLO, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed, Answer)
    closing = {tiny.byte_level().token_to_id("}"): 100}
    assert said(client, response_format={"type": "json_object"}, logit_bias=closing) == ["{}"]
    assert said(client, response_format={"type": "text"}) == said(client)


def test_each_tool_choice(client):
    tools = [tool(x, on={"type": "boolean"}) for x in ("lamp", "fan")]
    lamp, fan = ({"type": "function", "function": {"name": x}} for x in ("lamp", "fan"))

    def called(choice, **options):
        options |= {"model": NAME, "messages": HELLO, "tools": tools, "max_tokens": 80}
        [whole] = client.chat.completions.create(tool_choice=choice, **options).choices
        with client.chat.completions.with_streaming_response.create(
            tool_choice=choice, stream=True, **options
        ) as response:
            streamed = [y for x in response.parse() for y in x.choices[0].delta.tool_calls or ()]
        calls = whole.message.tool_calls or []
        assert [x.model_dump(exclude={"index"}) for x in streamed] == [
            x.model_dump() for x in calls
        ]
        assert (whole.finish_reason == "tool_calls") == bool(calls) == (not whole.message.content)
        assert all(type(json.loads(x.function.arguments)["on"]) is bool for x in calls)
        return [x.function.name for x in calls]

    assert called("none") == called("auto") == []
    assert (called(lamp), called(fan)) == (["lamp"], ["fan"])
    assert len(called("required", parallel_tool_calls=False)) == 1
    for one in lamp, fan:
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [one]}}
        assert called(allowed, parallel_tool_calls=False) == [one["function"]["name"]]


def test_a_tool_call_and_its_result_make_a_round_trip(tmp_path):
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    script = [b"<think>", b"Hm.", b"</think>", call.encode()]
    tokenizer, template = tiny.byte_level([*script, b"Sunny."]), TEMPLATES["qwen json"]
    net = tiny.scripted(tokenizer, "\n", script)
    second = tiny.scripted(tokenizer, "!", [b"Sunny."])
    net.lm_head.weight += second.lm_head.weight
    template += "{{ '!' * (messages[-1].content == 'It is 21 degrees.') }}"
    with servers.running(tiny.save(tmp_path, net, tokenizer, chat_template=template)) as server:
        chat, messages = server.client().chat.completions, [QUESTION]
        options = {"model": NAME, "tools": [tool("weather", city={"type": "string"})]}
        [first] = chat.create(messages=messages, **options).choices
        [call] = first.message.tool_calls
        assert (first.finish_reason, first.message.content) == ("tool_calls", None)
        assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')
        assert first.message.reasoning_content == "Hm."
        deltas = [
            x.choices[0].delta for x in chat.create(messages=messages, stream=True, **options)
        ]
        assert "".join(getattr(x, "reasoning_content", "") for x in deltas) == "Hm."
        assert [y.id for x in deltas for y in x.tool_calls or ()] == [call.id]

        result = {"role": "tool", "tool_call_id": call.id, "content": "It is 21 degrees."}
        messages += [first.message, result]
        [last] = chat.create(messages=messages, **options).choices
        assert (last.finish_reason, last.message.content) == ("stop", "Sunny.")
        body = {"messages": [QUESTION, first.message.model_dump(), result]}
        prompt = tokenizer.decode(server.call("/tokenize", body)[1]["tokens"])
        assert '"weather", "arguments": {"city": "Oslo"}' in prompt and "21 degrees" in prompt


def test_template_arguments_and_roles(server, model):
    def tokens(**body):
        return server.call("/tokenize", {"messages": HELLO} | body)[1]["tokens"]

    def shown(**body):
        return model.tokenizer.decode(tokens(**body))

    assert shown(chat_template_kwargs={"enable_thinking": True}).endswith("<think>\n")
    assert shown(reasoning_effort="low") == shown(reasoning_effort="none") + "<think>\n"
    assert len(tokens()) == model.count_tokens(HELLO)
    parts = [{"type": "text", "text": x} for x in ("Be ", "brief")]
    assert shown(messages=[{"role": "developer", "content": parts}]).startswith("system\nBe brief")
    body = {"messages": HELLO, "max_tokens": 5, "chat_template_kwargs": {"enable_thinking": True}}
    message = server.call(CHAT, body)[1]["choices"][0]["message"]
    assert message["content"] == "" and len(message["reasoning_content"]) == 5
    ids = model.tokenizer.encode("Hi").ids
    assert server.call("/tokenize", {"prompt": "Hi"})[1]["tokens"] == ids


def test_adapters_are_models_and_the_checkpoint_says_how_to_sample(tmp_path, net):
    adapted(tmp_path / "a", net)
    path = tiny.save(tmp_path / "m", net)
    stated = {"do_sample": True, "temperature": 1.7, "top_k": 5}
    (path / "generation_config.json").write_text(json.dumps(stated))
    model = tiny.load(path, adapters={"x/tuned": tmp_path / "a"}, **servers.placement())
    with servers.running(path, f"--adapter=x/tuned={tmp_path / 'a'}") as server:
        client = server.client()
        assert [x.id for x in client.models.list()] == [NAME, "x/tuned"]
        assert Model.model_validate(client.models.retrieve("x/tuned").to_dict()).parent == NAME
        wanted = [
            model.chat(HELLO, max_tokens=12, adapter=adapter, **options)
            for adapter in (None, "x/tuned")
            for options in ({"temperature": 0}, {"seed": 1, **model.sampling_defaults})
        ]
        options = {"temperature": 0}, {"seed": 1}
        got = [said(client, model=name, **x)[0] for name in (NAME, "x/tuned") for x in options]
        assert got == wanted and len({*got}) == 4
        with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
            said(client, reasoning_effort="high")
        lamp = tool("lamp", on={"type": "boolean"})  # This template knows nothing of tools.
        options = {"tools": [lamp], "tool_choice": "required", "max_tokens": 99}
        [choice] = client.chat.completions.create(model=NAME, messages=HELLO, **options).choices
        assert [x.function.name for x in choice.message.tool_calls] == ["lamp"]


def test_replies_under_load_are_those_given_alone(client, model):
    def ask(i):
        prompt, options = "abc" * (i * 7 + 1), {"seed": i, "temperature": i % 2, "max_tokens": 50}
        chunks = client.completions.create(model=NAME, prompt=prompt, stream=True, **options)
        return "".join(x.choices[0].text for x in chunks), prompt, options

    with ThreadPoolExecutor(16) as pool:
        for text, prompt, options in [*pool.map(ask, range(32))]:
            assert text == model.generate(prompt, **options)


IMAGE = {"type": "image_url", "image_url": {"url": "file:///etc/passwd"}}
REFUSED = {
    "audio": {"audio": {"voice": "a", "format": "wav"}},
    "functions": {"functions": [{"name": "f"}]},
    "chat_template": {"chat_template": "{{ 1 }}"},
    "typical_p": {"typical_p": 0.5},
    "modalities[0]": {"modalities": ["audio"]},
    "verbosity": {"verbosity": "low"},
    "model": {"model": None},
    "messages": {"messages": []},
    "messages[0].role": {"messages": [{"role": "<|over|>", "content": "a"}]},
    "messages[0].content[0]": {"messages": [{"role": "user", "content": [IMAGE]}]},
    "tools[0].type": {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
    "n": {"n": 129},
    "temperature": {"temperature": float("nan")},
    "stream": {"stream": "yes"},
    "stop": {"stop": ["a"] * 17},
    "logit_bias.7": {"logit_bias": {7: 101}},
    "top_logprobs": {"top_logprobs": 2},
    "logprobs": {"logprobs": True, "top_logprobs": 20, "n": 128},
    "response_format.json_schema": {"response_format": {"type": "json_schema"}},
    "logit_bias.x0": {"logit_bias": {f"x{i}": "" for i in range(200_000)}},
    "best_of": {"prompt": "a", "best_of": 2},
    "suffix": {"prompt": "a", "suffix": "b"},
    "prompt": {"prompt": "a" * 2049},
    "prompt[0]": {"prompt": [-1]},
}


@pytest.mark.parametrize("param", REFUSED)
def test_a_field_is_refused_by_name(param, server):
    path, body = (TEXT, {}) if "prompt" in REFUSED[param] else (CHAT, {"messages": HELLO})
    status, answer = server.call(path, body | REFUSED[param])
    assert status == 400 and [*answer["error"]] == ["message", "type", "param", "code"]
    assert (answer["error"]["param"], answer["error"]["type"]) == (param, "invalid_request_error")


def schema(given):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": given}}
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (schema({"$ref": "file:///etc/passwd"}), "outside itself"),
        (schema({"enum": ["a" * 100_000]}), "limit of 100,000"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ({"tool_choice": "required"}, "no tools"),
        ({"logit_bias": {320: 1}}, "token id"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid text"),
        ({"messages": [{"role": "user", "content": "a" * 3_000_000}]}, "max_seq_len is 2048"),
        (schema({"const": 10**22 + 1}), "would be rounded"),
        ({"chat_template_kwargs": {"a": [[]] * 100_000}}, "over 100,000 JSON values"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set"),
    ],
)
def test_what_the_engine_refuses_is_a_400(options, words, stream, server):
    status, answer = server.call(CHAT, {"messages": HELLO, "stream": stream} | options)
    assert status == 400 and words in answer["error"]["message"]


def test_other_errors_have_the_same_form(server, client, folder):
    with pytest.raises(openai.NotFoundError) as caught:
        said(client, model=str(folder))
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as caught:
        said(client, messages=[{"role": "user", "content": "a" * 2048}])
    assert caught.value.code == "context_length_exceeded"
    for body in "", "{", "[]", b"\xff", "[" * 100_000, '{"model": ' + "9" * 5000 + "}":
        status, answer = server.call(CHAT, body)
        assert status == 400 and "JSON" in answer["error"]["message"]
    assert [server.call(x)[0] for x in ("/v1/embeddings", "/docs", CHAT)] == [404, 404, 405]
    assert server.call("/v1/models/other")[1]["error"]["code"] == "model_not_found"
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    assert str(folder) not in str(server.call(CHAT, {"messages": [broken], "max_tokens": 1}))


def test_fields_that_change_nothing_are_taken(client):
    harmless = {"user": "a", "metadata": {"a": "b"}, "service_tier": "auto", "store": False}
    assert said(client, audio=None, modalities=["text"], **harmless) == said(client)


def test_the_schema_of_the_routes_is_published(server):
    paths = server.call("/openapi.json")[1]["paths"]
    assert {CHAT, TEXT, "/v1/models", "/health", "/tokenize", "/metrics"} <= {*paths}
    assert [*paths[CHAT]["post"]["responses"]] == ["200", "4XX", "5XX"]


def test_metrics_count_tokens_and_their_times(server, client):
    names = "time_to_first_token_seconds_count", "time_between_tokens_seconds_count"
    names += "generated_tokens_total", "running", "queue_length", "kv_cache_usage_ratio"
    before = [*map(server.metric, names)]
    said(client, n=2, temperature=0)
    added = [server.metric(x) - y for x, y in zip(names, before, strict=True)]
    assert added == [2, 22, 24, 0, 0, 0]
    assert 0 < server.metric("kv_cache_allocated_bytes") <= server.metric("kv_cache_budget_bytes")


def test_lookup_changes_no_reply_and_its_guesses_are_counted(server, model):
    names, bias = ("drafted_tokens_total", "accepted_tokens_total"), {75: 99, 76: 99}
    before = [*map(server.metric, names)]
    body = {"prompt": "ab", "max_tokens": 150, "temperature": 0, "logit_bias": bias}
    want = model.generate("ab", max_tokens=150, logit_bias=bias, speculate=False)
    assert server.call(TEXT, body)[1]["choices"][0]["text"] == want
    drafted, accepted = (server.metric(x) - y for x, y in zip(names, before, strict=True))
    assert drafted >= accepted > 0


def test_logits_that_are_not_finite_fail_their_own_request(tmp_path):
    net = tiny.talker(tokenizer := tiny.byte_level())
    net.model.embed_tokens.weight[tokenizer.token_to_id("!")] = float("nan")
    with servers.running(tiny.save(tmp_path, net, chat_template=None)) as server:
        for options in {}, {"echo": True, "logprobs": 1, "max_tokens": 0}:
            status, answer = server.call(TEXT, {"prompt": "a!b"} | options)
            assert status == 500 and "not finite" in answer["error"]["message"]
        assert server.call(TEXT, {"prompt": "ab"})[0] == server.call("/health")[0] == 200
        status, answer = server.call(CHAT, {"messages": HELLO})
        assert status == 400 and answer["error"]["message"].startswith(f"{NAME} has no chat")
        with pytest.raises(fw.Error, match="not finite"):
            tiny.load(tmp_path).generate("a!b")
