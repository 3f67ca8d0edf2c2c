"""What speculative decoding gains, in chats that copy most of their prompt and in free prose."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from time import perf_counter

from fusewright.bench.timing import Result, medians
from fusewright.engine.model import Model
from fusewright.engine.reply import Reply
from fusewright.errors import Error

TEXT = """\
The harbour at Norwick was built in 1846, after a storm had sunk half of the town's boats. Its \
wall runs for three hundred metres and ends at a small white lighthouse. For a century the \
herring fleet filled the basin every autumn, and the quay was lined with barrels and salt. When \
the herring left, the people of Norwick turned to crab and lobster, which they still land each \
morning. Today most of the moorings are let to visitors, who come for the cliffs and the \
seabirds. The old customs house has become a museum, and the net lofts above it are rented by \
painters. Every August, Norwick holds a regatta, which ends with a race around the lighthouse \
and a supper on the quay."""
CODE = """def read_scores(path):
    scores = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip() or line.startswith("#"):
                continue
            name, separator, value = line.partition(",")
            if not separator:
                raise ValueError(f"line {number} of {path} has no comma")
            scores.setdefault(name.strip(), []).append(float(value))
    return scores


def print_report(path, limit=10):
    means = {name: sum(x) / len(x) for name, x in read_scores(path).items()}
    for name in sorted(means, key=means.get, reverse=True)[:limit]:
        print(f"{name:20} {means[name]:6.2f}")"""
REWRITES = {
    "rewriting a text": (
        f"{TEXT}\n\nWrite this text again, with Seaford in place of Norwick. Change nothing else.",
        "The harbour at Seaford",
    ),
    "rewriting code": (
        f"```python\n{CODE}\n```\n\nRename `path` to `filename` in this code. Change nothing else.",
        "```python\ndef read_scores(filename):",
    ),
}
"""Each question, and the start of its answer, without which a small model often does otherwise."""
FREE = {
    "free prose": ("Write a long essay on rivers.", ""),
    "new code": ("Write a Python class for a binary search tree, with insert and search.", ""),
}
TOKENS = 150
"""Neither rewrite is over sooner."""


def prompt_ids(model: Model, question: str, start: str) -> list[int]:
    ids = model._requests.chat_prompt([{"role": "user", "content": question}], {}).ids
    return [*ids, *model.tokenizer.encode(start, add_special_tokens=False).ids]


def decoded(model: Model, ids: list[int], speculate: bool) -> tuple[Reply, float]:
    """A greedy reply with nothing cached, and its tokens a second after the first piece."""
    salt = os.urandom(16).hex()
    with model.stream(ids, max_tokens=TOKENS, cache_salt=salt, speculate=speculate) as stream:
        first, start = len(next(stream).token_ids), perf_counter()
        for _ in stream:
            pass
    assert stream.reply is not None
    return stream.reply, (stream.reply.completion_tokens - first) / (perf_counter() - start)


class Case:
    """One prompt. Where the same bits hold, a reply that changes is an error."""

    def __init__(self, model: Model, question: str, start: str):
        self._model, self.ids = model, prompt_ids(model, question, start)
        self._first: Reply | None = None
        self.counts = ""

    def rate(self, speculate: bool) -> float:
        reply, rate = decoded(self._model, self.ids, speculate)
        self._first = reply if self._first is None else self._first
        if reply.token_ids != self._first.token_ids and self._model._about.invariant:
            raise Error("a reply changes with speculative decoding")
        if speculate:
            self.counts = f"{reply.accepted_tokens} of {reply.drafted_tokens} accepted"
        return rate


def gains(model: Model, title: str, rounds: int) -> Iterator[Result]:
    model.generate([0], max_tokens=3)
    for name, prompt in (REWRITES | FREE).items():
        case = Case(model, *prompt)
        on, off = medians(rounds, partial(case.rate, True), partial(case.rate, False))
        yield Result(f"{title}, {name}, {case.counts}", "tokens/s", on, "plain decoding", off)
