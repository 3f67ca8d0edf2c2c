"""`fusewright chat` at a terminal and in a pipe, and the flags that it shares with `generate`."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager
from itertools import pairwise

import pytest
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app
from tests.support import engines, tiny
from tests.support.conversations import QUESTION, TOOLS

PATIENCE = 120
PROMPT = "\x1b[?2004h"
"""The editor asks for bracketed paste whenever it starts to read."""
CALL = b"<tool_call>", b'{"name": "current_time"}', b"</tool_call>"
SCRIPT = b"<think>", b"Hm.", b"</think>", b"Yes\x1b]0;", *CALL


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It never ends a reply, and its checkpoint asks for sampling."""
    net = tiny.talker(tiny.byte_level(), max_position_embeddings=1 << 16)
    folder = tiny.save(tmp_path_factory.mktemp("talker"), net)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.9}')
    return folder


@pytest.fixture(scope="module")
def model(talker):
    return fw.load_model(talker, target="cpu")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    tokenizer, template = tiny.byte_level(SCRIPT), "{# </think> <tool_call> #}{{ note }}"
    net = tiny.scripted(tokenizer, ":", SCRIPT)
    net.config.max_position_embeddings = 1 << 16
    folder = tmp_path_factory.mktemp("thinker")
    return tiny.save(folder, net, tokenizer, chat_template=template + tiny.TEMPLATE)


def invoke(*args, stdin=""):
    line = [*map(str, args), "--target=cpu"]
    return CliRunner().invoke(app, line, input=stdin, catch_exceptions=False)


class Screen:
    def __init__(self, process, master):
        self.process, self.master, self.unread = process, master, b""

    def until(self, text):
        """What the command writes, up to the end of `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.master], [], [], PATIENCE)[0], self.unread
            self.unread += os.read(self.master, 1024)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode() + text

    def type(self, keys, until=PROMPT):
        os.write(self.master, keys.encode())
        return self.until(until)


@contextmanager
def at_a_terminal(*args, **variables):
    def attach():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    master, slave = pty.openpty()
    line = [sys.executable, "-m", "fusewright", "chat", *map(str, args), "--target=cpu"]
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""} | variables
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    with subprocess.Popen(line, env=env, start_new_session=True, preexec_fn=attach, **ends) as x:
        os.close(slave)
        try:
            yield Screen(x, master)
        finally:
            x.kill()
            os.close(master)


def contents(file, role):
    return [x["content"] for x in json.loads(file.read_text()) if x["role"] == role]


def test_editing_history_and_pasting(talker, model, tmp_path):
    (home := tmp_path / "home").mkdir()
    args = talker, "--max-tokens=5", "--temperature=0", "-o", tmp_path / "log"
    with at_a_terminal(*args, HOME=str(home)) as screen:
        screen.until(PROMPT)
        shown = screen.type("ellx\x7fo\x01H\r")
        assert model.chat([{"role": "user", "content": "Hello"}], max_tokens=5) in shown
        assert "Cut short by --max-tokens" in shown and "tokens/s" not in shown
        screen.type("\x1b[A again\r")
        screen.type("never sent\x03")
        assert "Ctrl-D" in screen.type("\x03")
        screen.type("\x1b[200~  one\r\r\ttwo\r\x1b[201~\r")
        screen.type("three\r\r\tfour\r")
        screen.type("five\x1b\rsix\r")
        assert "max_seq_len is 8192" in screen.type(f"\x1b[200~{'é' * 4100}\x1b[201~\r")
        screen.type("/stats\r")
        screen.type("/clear\r")
        count = model.count_tokens([{"role": "user", "content": "é"}])
        assert re.search(rf"prompt: {count} tokens.* 5 tokens, [\d.]+ tokens/s", screen.type("é\r"))
        screen.type("\x04", "\n")
        assert screen.process.wait(PATIENCE) == 0
    said = ["Hello", "Hello again", "  one\n\n\ttwo", "three\n\n\tfour", "five\nsix", "é"]
    assert contents(tmp_path / "log", "user") == said
    assert not [*home.iterdir()]


def test_ctrl_c_stops_the_reply_and_not_the_conversation(talker, model, tmp_path):
    """A reply cannot end first, because a terminal that nobody reads takes only so much."""
    args = talker, "--max-tokens=60000", "--max-seq-len=65536", "--temperature=0"
    with at_a_terminal(*args, "-o", tmp_path / "log") as screen:
        screen.until(PROMPT)
        messages = []
        for text in "Hi", "More":
            messages.append({"role": "user", "content": text})
            screen.type(f"{text}\r", start := model.chat(messages, max_tokens=8))
            assert "Stopped." in screen.type("\x03")
            messages = json.loads((tmp_path / "log").read_text())
            assert messages[-1]["content"].startswith(start)
        assert len(messages) == 4
        screen.type("é", "é")
        screen.process.send_signal(signal.SIGINT)  # At the prompt, a signal still ends it.
        assert screen.process.wait(PATIENCE) == 130


def test_a_second_ctrl_c_ends_a_reply_that_is_stuck():
    script = """if True:
        import ctypes, os, signal, threading
        from fusewright.cli.interrupt import interruptible, stoppable
        signal.signal(signal.SIGINT, signal.default_int_handler)
        lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
        with interruptible(), stoppable():
            for delay in 0.5, 0.7:
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
            lock(mutex), lock(mutex)"""
    assert subprocess.run([sys.executable, "-c", script], timeout=PATIENCE).returncode == 130


def test_a_terminal_shows_reasoning_faintly_and_no_control_characters(thinker):
    with at_a_terminal(thinker) as screen:
        screen.until(PROMPT)
        assert re.search(r"\x1b\[2mHm\.\x1b\[0m.*\n.*Yes\]0;", screen.type("Hi\r"), re.S)
        screen.type("/exit\r", "\n")
        assert screen.process.wait(PATIENCE) == 0


def test_reasoning_stays_out_of_stdout(thinker, tmp_path):
    content = b"".join(SCRIPT[3:]).decode()
    done = invoke("chat", thinker, "-o", tmp_path / "log", stdin="Hi\n")
    assert done.stdout == f"{content}\n" and done.stderr.endswith("Hm.\n\n")
    assert json.loads((tmp_path / "log").read_text())[1]["reasoning_content"] == "Hm."
    done = invoke("chat", thinker, "--json", '--template-args={"note": "abc"}', stdin="Hi\n")
    assert json.loads(done.stdout) == {
        "text": b"".join(SCRIPT).decode(),
        "content": content,
        "reasoning": "Hm.",
        "finish_reason": "stop",
        "prompt_tokens": len("abc|user\nHi|\na:"),
        "cached_tokens": 0,
        "completion_tokens": len(SCRIPT) + 1,
    }


def test_a_model_calls_a_tool_and_takes_its_result(thinker):
    model = fw.load_model(thinker, target="cpu")
    pieces = [*(stream := model.stream_chat([QUESTION], tools=TOOLS))]
    [call] = (reply := stream.reply).tool_calls
    assert (call[1:], reply.finish_reason) == (("current_time", {}), "tool_calls")
    assert [x for piece in pieces for x in piece.tool_calls] == [call]
    turns = [QUESTION, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Noon"}]
    assert model.chat(turns, tools=TOOLS).tool_calls[0].id != call.id


def test_the_oldest_turns_are_dropped_when_the_context_fills(talker, model, tmp_path):
    lines = [f"line {i}" for i in range(8)]
    args = "--system=Be", "--max-seq-len=150", "--max-tokens=6", "--temperature=0", "--json"
    done = invoke("chat", talker, *args, "-o", tmp_path / "log", stdin="\n".join(lines))
    system, *turns = json.loads((tmp_path / "log").read_text())
    assert contents(tmp_path / "log", "user") == lines
    starts = []
    for i, record in enumerate(map(json.loads, done.stdout.splitlines())):
        endings = {x: [system, *turns[2 * x : 2 * i + 1]] for x in range(i + 1)}
        [start] = [x for x in endings if model.count_tokens(endings[x]) == record["prompt_tokens"]]
        assert record["text"] == model.chat(endings[start], max_tokens=6)
        starts.append(start)
    drops = [b - a for a, b in pairwise(starts) if a != b]
    assert drops == [2, 2] and done.stderr.count("the oldest 2 turns were dropped") == 2
    with pytest.raises(fw.Error, match="max_seq_len is 150"):
        invoke("chat", talker, *args, stdin="Hi\n" + "x" * 150)


def test_a_draft_changes_no_text_and_is_counted(talker, model, monkeypatch):
    engines.guess_freely(monkeypatch)
    done = invoke("generate", talker, "Hi", "--max-tokens=20", f"--draft={talker}", "--stats")
    assert done.stdout == f"{model.generate('Hi', max_tokens=20, speculate=False)}\n"
    assert re.search(r"; guesses: \d\d of \d\d accepted; ", done.stderr)


def test_chat_samples_as_the_checkpoint_asks_and_generate_is_greedy(talker, model):
    messages, args = [{"role": "user", "content": "Hi"}], ("--max-tokens=20", "--seed=1")
    sampled = model.chat(messages, max_tokens=20, seed=1, temperature=0.9)
    assert sampled != model.chat(messages, max_tokens=20)
    assert invoke("chat", talker, *args, stdin="Hi").stdout == f"{sampled}\n"
    done = invoke("generate", talker, "Hi", *args, "--stats")
    assert done.stdout == f"{model.generate('Hi', max_tokens=20)}\n"
    assert re.search(r"prompt: 2 tokens, 0 cached, .* 20 tokens, [\d.]+ tokens/s\n$", done.stderr)


@pytest.mark.parametrize(
    "option",
    [
        {"min_p": 0.5},
        {"repetition_penalty": 9.0},
        {"presence_penalty": 2.0},
        {"frequency_penalty": 2.0},
        {"regex": "[0-9]{4}"},
        {"json_schema": '{"enum": [12, 34]}'},
        {"grammar": 'start: "1" | "22"'},
    ],
    ids=lambda x: next(iter(x)),
)
def test_each_sampling_flag_is_its_option(option, talker, model, tmp_path):
    [(name, value)], usual = option.items(), {"temperature": 1.0, "seed": 1, "max_tokens": 30}
    if name in ("json_schema", "grammar"):
        (value := tmp_path / "file").write_text(option[name])
    flags = [f"--{key.replace('_', '-')}={x}" for key, x in (usual | {name: value}).items()]
    want = model.generate("Hi", **usual, **option)
    assert want != model.generate("Hi", **usual)
    assert invoke("generate", talker, "Hi", *flags).stdout == f"{want}\n"


def test_bad_flags(talker, tmp_path):
    (schema := tmp_path / "schema.json").write_text("{")
    for flags, message in {
        (f"--json-schema={schema}",): "schema.json.* malformed",
        (f"--grammar={schema}", f"--output={schema}"): "schema.json",
        ("--grammar=absent",): "cannot read absent",
        ("--template-args={",): "--template-args is not valid JSON",
        ("--template-args=3",): "template_args must be a dict",
        ("--cache-memory=much",): "cache_memory must be",
    }.items():
        with pytest.raises(fw.Error, match=message):
            invoke("chat", talker, *flags, stdin="Hi")
    assert schema.read_text() == "{"


def test_run_points_to_chat(talker):
    for name in talker, "owner/name", "model.gguf":
        with pytest.raises(fw.Error, match=f"fusewright chat {name}"):
            invoke("run", name)
