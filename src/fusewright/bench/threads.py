"""What sharing steps gains: several threads that chat with one model, beside one thread."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fusewright.bench.timing import Result, in_turn
from fusewright.engine.model import Model
from fusewright.errors import Error

THREADS, TOKENS = 8, 128
TOPICS = "rivers", "bread", "chess", "comets", "glass", "bees", "trains", "maps"


def chats(model: Model, title: str) -> Iterator[Result]:
    """No call finds anything in the prefix cache."""
    replies: dict[str, str] = {}

    def ask(topic: str) -> int:
        messages = [{"role": "user", "content": f"Write a long essay on {topic}."}]
        salt = os.urandom(16).hex()
        reply = model.chat(messages, max_tokens=TOKENS, cache_salt=salt, speculate=False)
        if replies.setdefault(topic, reply) != reply and model._about.invariant:
            raise Error(f"the reply on {topic} changes with the other threads' requests")
        return reply.completion_tokens

    def rate(threads: int) -> float:
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            return sum(pool.map(ask, TOPICS[:threads])) / (time.perf_counter() - start)

    many, one = in_turn(5, partial(rate, THREADS), partial(rate, 1))
    yield Result(f"{title}, {THREADS} threads that chat", "tokens/s", many, "one thread", one)
