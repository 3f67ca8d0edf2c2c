"""`Model`: what `fw.load_model` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias, Unpack, overload

import numpy as np

from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.concurrency import Lock
from fusewright.driver.executable import Executable
from fusewright.engine.forward import Forward
from fusewright.engine.loop import Engine, EngineOptions, Usage
from fusewright.engine.reply import Reply
from fusewright.engine.requests import ChatOptions, Options, Request, Requests
from fusewright.engine.sampling.settings import SamplingOptions, require_number, sampling_defaults
from fusewright.engine.speculation.speculator import Speculation
from fusewright.engine.streams import AsyncStream, Stream, complete, complete_async
from fusewright.errors import Error
from fusewright.explain.report import Report
from fusewright.ir.dtypes import Array

Prompt: TypeAlias = str | Sequence[int] | Array
Prompts: TypeAlias = Sequence[str | Sequence[int] | Array]
Messages: TypeAlias = Sequence[Mapping[str, Any]]


class About(NamedTuple):
    """What a model is, beside its compiled forward pass."""

    checkpoint: Checkpoint
    title: str
    vocabulary: int
    max_seq_len: int
    invariant: bool
    """Whether a token's results are the same whichever step computes them."""
    adapters: Sequence[str] = ()


class Model:
    """A compiled language model, as `fw.load_model` gives it.

    Calls may overlap, from threads, as interleaved streams or in an event loop. They then share
    their steps, and the pages of the prefixes that they have in common.
    """

    def __init__(self, new_forward: Callable[[], Forward], about: About, options: EngineOptions):
        self._new_forward, self._about, self._options = new_forward, about, options
        self._checkpoint, self._vocabulary = about.checkpoint, about.vocabulary
        self._forward, self._lock = new_forward(), Lock()
        self._engines: dict[int, Engine] = {}
        sizes, agree = (about.vocabulary, about.max_seq_len), partial(_agree, self._forward)
        self._requests = Requests(about.checkpoint, *sizes, about.adapters, agree)

    @property
    def target(self) -> str:
        """The target that the model runs on, spelled in full."""
        return self._forward.compiled.target

    @property
    def max_seq_len(self) -> int:
        """The most tokens that a prompt and its continuation may have together."""
        return self._about.max_seq_len

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's `tokenizers.Tokenizer`."""
        return self._checkpoint.tokenizer

    @property
    def adapters(self) -> list[str]:
        """The names that `adapter=` takes."""
        return [*self._about.adapters]

    @property
    def sampling_defaults(self) -> SamplingOptions:
        """The options with which the checkpoint asks to be sampled. Calls ignore them."""
        return sampling_defaults(self._checkpoint)

    def usage(self) -> Usage:
        """The sequences that run and wait, and the memory of their states."""
        return self._engine.usage()

    def logits(self, token_ids: Any, *, adapter: str | None = None) -> Array:
        """float32 [len(token_ids), vocabulary]. Row i predicts the token after the i-th."""
        complete(self._engine, [job := self._requests.of_logits(token_ids, adapter)])
        return np.concatenate([*job.logits.values()])

    # fmt: off
    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **options: Unpack[Options]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompt, *, n: int, **options: Unpack[Options]) -> list[Reply]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompts, *, n: None = None, **options: Unpack[Options]) -> list[Reply]: ...  # noqa: E501
    @overload
    def generate(self, prompt: Prompts, *, n: int, **options: Unpack[Options]) -> list[list[Reply]]: ...  # noqa: E501
    # fmt: on

    def generate(self, prompt: Any, *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """Continues plain text or token ids. A list of prompts gives a list, and so does `n`.

        Decoding is greedy unless `temperature` is above 0. The text ends at the model's end token,
        before a `stop` string, after `max_tokens` tokens, or when `max_seq_len` is reached.
        """
        return self._result(self._requests.of_text(prompt, n, options))

    # fmt: off
    @overload
    def chat(self, messages: Messages, *, n: None = None, **options: Unpack[ChatOptions]) -> Reply: ...  # noqa: E501
    @overload
    def chat(self, messages: Messages, *, n: int, **options: Unpack[ChatOptions]) -> list[Reply]: ...  # noqa: E501
    @overload
    def chat(self, messages: Sequence[Messages], *, n: None = None, **options: Unpack[ChatOptions]) -> list[Reply]: ...  # noqa: E501
    @overload
    def chat(self, messages: Sequence[Messages], *, n: int, **options: Unpack[ChatOptions]) -> list[list[Reply]]: ...  # noqa: E501
    # fmt: on

    def chat(self, messages: Any, *, n: int | None = None, **options: Unpack[ChatOptions]) -> Any:
        """Replies to messages such as `[{"role": "user", "content": "Hi"}]`, or to a list of such.

        The options are those of `generate`, with `tools` and `template_args`.
        """
        return self._result(self._requests.of_chat(messages, n, options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Yields what `generate` gives for one prompt, piece by piece, in whole characters."""
        return Stream(self._engine, self._requests.of_text(prompt, None, options, True).jobs[0])

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Stream:
        """Yields what `chat` gives for one conversation, piece by piece, in whole characters."""
        return Stream(self._engine, self._requests.of_chat(messages, None, options, True).jobs[0])

    async def agenerate(
        self, prompt: Prompt | Prompts, *, n: int | None = None, **options: Unpack[Options]
    ) -> Any:
        """`generate` for asyncio. It never blocks the event loop, and can be cancelled."""
        return await self._async_result(partial(self._requests.of_text, prompt, n, options))

    async def achat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        n: int | None = None,
        **options: Unpack[ChatOptions],
    ) -> Any:
        """`chat` for asyncio. It never blocks the event loop, and can be cancelled."""
        return await self._async_result(partial(self._requests.of_chat, messages, n, options))

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """`stream` for `async for`."""
        request = partial(self._requests.of_text, prompt, None, options, True)
        return AsyncStream(self._engine, lambda: request().jobs[0])

    def astream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> AsyncStream:
        """`stream_chat` for `async for`."""
        request = partial(self._requests.of_chat, messages, None, options, True)
        return AsyncStream(self._engine, lambda: request().jobs[0])

    def count_tokens(
        self,
        messages: Messages,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> int:
        """The tokens of the prompt that `chat` would run. They may be more than `max_seq_len`."""
        options = ChatOptions(tools=tools, tool_choice=tool_choice, template_args=template_args)
        return len(self._requests.chat_prompt(messages, options).ids)

    def explain(self, tokens: int = 1) -> Report:
        """The plan of a forward pass over `tokens` tokens: 1 is a decode step, more a prefill."""
        require_number("tokens", tokens, Integral, 1, self.max_seq_len)
        return replace(self._forward.explain(tokens, self.max_seq_len), name=self._about.title)

    def __repr__(self) -> str:
        return f"<Model {self._checkpoint.path} on {self.target}>"

    @property
    def _executable(self) -> Executable:
        if not isinstance(self._forward.compiled, Executable):
            raise Error("this needs a whole model", hint="load it without tensor_parallel")
        return self._forward.compiled

    @property
    def _engine(self) -> Engine:
        """A forked child gets its own, as the parent's may have been in the middle of a step."""
        with self._lock:
            if os.getpid() not in self._engines:
                self._engines = {os.getpid(): Engine(self._new_forward(), self._options)}
            return self._engines[os.getpid()]

    def _result(self, request: Request) -> Any:
        complete(self._engine, request.jobs)
        return request.result()

    async def _async_result(self, prepare: Callable[[], Request]) -> Any:
        import asyncio  # A command starts sooner without it.

        request = await asyncio.to_thread(prepare)
        await complete_async(self._engine, request.jobs)
        return request.result()


def parts_of(model: Model) -> tuple[Forward, About, EngineOptions]:
    """For a server, which runs an engine of its own. It is no member, so users do not see it."""
    return model._new_forward(), model._about, model._options  # noqa: SLF001


def with_speculation(model: Model, speculation: Speculation | None) -> Model:
    """The same compiled model, with an engine that guesses in this way."""
    _, about, options = parts_of(model)
    return Model(model._new_forward, about, options._replace(speculation=speculation))  # noqa: SLF001


def _agree(forward: Forward, *request: object) -> None:
    with forward.lockstep("request", *request):
        pass
