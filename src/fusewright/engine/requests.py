"""From a caller's prompts or conversations, and options, to the engine's jobs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.concurrency import cached_property
from fusewright.engine import text
from fusewright.engine.defaults import MAX_REPLY, MAX_TOKENS
from fusewright.engine.jobs import Generation, Scoring
from fusewright.engine.paging import sequence
from fusewright.engine.sampling.rows import Row
from fusewright.engine.sampling.settings import (
    CONSTRAINTS,
    SamplingOptions,
    Settings,
    require_number,
)
from fusewright.engine.writer import ReplyWriter
from fusewright.errors import Error, quoted, unknown
from fusewright.ir.arrays import to_numpy

if TYPE_CHECKING:
    from fusewright.engine.chat.forcing import CallRule
    from fusewright.engine.chat.prompts import Chat, ChatPrompt
    from fusewright.engine.chat.tools import ToolChoice
    from fusewright.engine.sampling.constraints import Grammar

MAX_SAMPLES = 1024


class Options(SamplingOptions, total=False):
    """The options of every call that generates. docs/models.md and sampling.md describe them."""

    max_tokens: int
    stop: str | Iterable[str] | None
    ignore_eos: bool | None
    adapter: str | None
    cache_salt: str | None
    speculate: bool | None


class ChatOptions(Options, total=False):
    tools: Sequence[Any] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    template_args: Mapping[str, Any] | None


class Request(NamedTuple):
    """The jobs of one call, by prompt and then by sample."""

    jobs: list[Generation]
    samples: int | None
    is_batch: bool

    def result(self) -> Any:
        """A reply. With `n` it is a list of them, and for a batch a list of either."""
        found: list[Any] = [x.reply for x in self.jobs]
        if self.samples:
            found = [found[i : i + self.samples] for i in range(0, len(found), self.samples)]
        return found if self.is_batch else found[0]


class Requests:
    """Checks what callers ask of one model. This runs in their threads, and not in the engine's."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: int,
        max_seq_len: int,
        adapters: Sequence[str],
        agree: Callable[..., None],
    ):
        """`agree` raises an error unless every rank has been asked the same."""
        self._checkpoint, self._vocabulary, self._max_seq_len = checkpoint, vocabulary, max_seq_len
        self._adapters, self._agree = adapters, agree

    @cached_property
    def chat(self) -> Chat:
        from fusewright.engine.chat.prompts import Chat  # Plain text starts sooner without it.

        if self._checkpoint.template is None:
            hint = "continue plain text with generate, or use an instruction-tuned model"
            raise Error(f"{self._checkpoint.path} has no chat template", hint=hint)
        return Chat(self._checkpoint.template, self._checkpoint.tokenizer)

    def of_text(self, given: Any, n: Any, options: Options, is_streamed: bool = False) -> Request:
        _require_known(options, Options, n, is_streamed)
        is_batch = not is_streamed and _is_batch(given)
        named = (
            {f"prompt {i}": x for i, x in enumerate(given)} if is_batch else {"the prompt": given}
        )
        prompts = [(self.encoded(x, role), None) for role, x in named.items()]
        return Request(self._jobs(prompts, n, cast(ChatOptions, options), is_streamed), n, is_batch)

    def of_chat(
        self, given: Any, n: Any, options: ChatOptions, is_streamed: bool = False
    ) -> Request:
        _require_known(options, ChatOptions, n, is_streamed)
        is_listed = isinstance(given, list | tuple) and bool(given) and not is_streamed
        is_batch = is_listed and isinstance(given[0], list | tuple)
        choice, prompts = _tool_choice(options), []
        for i, messages in enumerate(given if is_batch else [given]):
            role = f"conversation {i}" if is_batch else "the conversation"
            try:
                prompt = self.chat_prompt(messages, options, self._max_seq_len, choice)
            except Error as error:
                raise (Error(f"{role}: {error.problem}") if is_batch else error) from None
            prompts.append((self.checked_ids(prompt.ids, role), prompt))
        return Request(self._jobs(prompts, n, options, is_streamed, choice), n, is_batch)

    def of_logits(
        self, token_ids: Any, adapter: str | None, salt: str | None = None, top: int | None = None
    ) -> Scoring:
        tokens, number = self.checked_ids(token_ids), self._adapter(adapter)
        own = sequence.Sequence(tokens, 0, _namespace(number, salt), number)
        return Scoring(own, top, self._checkpoint.active_vocabulary)

    def chat_prompt(
        self,
        messages: object,
        options: ChatOptions,
        limit: int = 0,
        choice: ToolChoice | None = None,
    ) -> ChatPrompt:
        """`choice` is that of `options`, if the caller has checked it already."""
        tools = (choice or _tool_choice(options)).shown
        may_describe = options.get("tool_choice") is not None
        return self.chat.prompt(messages, tools, options.get("template_args"), limit, may_describe)

    def checked_ids(self, token_ids: Any, role: str = "the prompt") -> list[int]:
        try:
            ids = to_numpy(token_ids)
        except ValueError:
            raise Error("token ids must be one list of integers") from None
        if not ids.size:
            raise Error(f"{role} is empty", hint="give the model some text to continue")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            got = f"{ids.dtype} of shape {ids.shape}"
            raise Error(f"token ids must be one list of integers, but got {got}")
        if len(ids) > self._max_seq_len:
            raise text.too_long(role, len(ids), self._max_seq_len)
        if (outside := ids[(ids < 0) | (ids >= self._vocabulary)]).size:
            raise Error(f"token id {outside[0]} is outside the vocabulary of {self._vocabulary}")
        return list(ids.tolist())

    def encoded(self, prompt: Any, role: str) -> list[int]:
        if not isinstance(prompt, list | tuple) and not getattr(prompt, "ndim", 0):
            given = text.checked(role, prompt)
            text.require_room(self._checkpoint.tokenizer, given, self._max_seq_len, role)
            prompt = text.encoded(self._checkpoint.tokenizer, given) if given else []
        return self.checked_ids(prompt, role)

    def _adapter(self, name: object) -> int:
        if name is not None and name not in self._adapters:
            if not self._adapters:
                hint = 'load the model with adapters={"name": folder}'
                raise Error(f"unknown adapter {name!r}: the model has none", hint=hint)
            raise unknown("adapter", name, self._adapters)
        return 0 if name is None else 1 + self._adapters.index(name)

    def _jobs(
        self,
        prompts: Sequence[tuple[list[int], ChatPrompt | None]],
        n: int | None,
        options: ChatOptions,
        is_streamed: bool,
        choice: ToolChoice | None = None,
    ) -> list[Generation]:
        is_chat, checkpoint = any(chat for _, chat in prompts), self._checkpoint
        max_tokens = options.get("max_tokens", MAX_REPLY if is_chat else MAX_TOKENS)
        require_number("max_tokens", max_tokens, Integral, 0)
        sampling = {x: y for x, y in options.items() if x in SamplingOptions.__annotations__}
        forced = self._call_rule(prompts[0][1], choice, options) if choice else None
        rule, grammar = forced or (None, None)
        sampling |= dict.fromkeys(CONSTRAINTS if rule else ())
        settings = Settings.checked(cast(SamplingOptions, sampling), checkpoint, self._vocabulary)
        settings = replace(settings, grammar=grammar) if grammar else settings
        stops = [*text.stop_strings(options.get("stop")), *settings.stops]
        stops, ends = [*stops, *(self.chat.stops if is_chat else ())], checkpoint.end_tokens
        ends |= self.chat.end_tokens if is_chat else frozenset()
        ends = frozenset() if options.get("ignore_eos") else ends
        adapter, salt = self._adapter(options.get("adapter")), options.get("cache_salt")
        namespace = _namespace(adapter, None if salt is None else text.checked("cache_salt", salt))
        if not isinstance(speculate := options.get("speculate"), bool | None):
            raise Error(f"speculate must be True or False, but got {quoted(speculate)}")
        self._agree(max_tokens, sorted(stops), sorted(ends), len(prompts), n, speculate is False)
        blocks = rule.blocks if rule else () if settings.grammar else None
        triggers = rule.triggers if rule else ()
        ends_at_call = bool(choice and not choice.is_parallel)
        has_logprobs = options.get("logprobs") is not None and options.get("logprobs") is not False
        jobs = []
        for ids, chat in prompts:
            # The last token is never cached, so even a prompt that fills the cache gets one.
            count = min(int(max_tokens), max(self._max_seq_len - len(ids), 1))
            for number in range(n or 1):
                reasoning_end = chat.reasoning_end if chat else None
                row = Row(settings, ids, number, ends, count, reasoning_end, triggers)
                parser = chat.parser(blocks) if chat else None
                writer = ReplyWriter(
                    checkpoint.tokenizer,
                    ids,
                    stops,
                    parser,
                    has_logprobs,
                    is_streamed,
                    ends_at_call,
                )
                own = sequence.Sequence([*ids], count, namespace, adapter, is_streamed, is_chat)
                own.may_speculate = speculate is not False
                jobs.append(job := Generation(own, row, writer, ends))
                if not count:
                    job.finish(has_ended=False)
                    job.is_done = True
        return jobs

    def _call_rule(
        self, prompt: ChatPrompt | None, choice: ToolChoice, options: ChatOptions
    ) -> tuple[CallRule, Grammar] | None:
        """None if the model is free to call tools as it likes, or may call none."""
        constraints = [x for x in CONSTRAINTS if options.get(x) is not None]
        if not prompt or not choice.callable or (constraints and not options.get("tool_choice")):
            return None
        if not (choice.is_required or choice.is_strict or constraints):
            return None
        if odd := [x for x in constraints if x != "json_schema"]:
            raise Error(f"a reply that may call tools cannot have a {odd[0]}")
        from fusewright.engine.chat.forcing import compiled_rule  # It imports llguidance.

        answer = options.get("json_schema")
        return compiled_rule(prompt, choice, answer, self._checkpoint, self._vocabulary)


def _tool_choice(options: ChatOptions) -> ToolChoice:
    from fusewright.engine.chat.tools import ToolChoice

    given = options.get("tools"), options.get("tool_choice"), options.get("parallel_tool_calls")
    return ToolChoice.checked(*given)


def _namespace(adapter: int, salt: str | None) -> bytes:
    return json.dumps([adapter, salt]).encode()


def _is_batch(given: Any) -> bool:
    """A list of integers is one prompt."""
    if isinstance(given, list | tuple):
        return (
            not given
            or isinstance(given[0], str | list | tuple)
            or bool(getattr(given[0], "ndim", 0))
        )
    return bool(getattr(given, "ndim", 0) == 2)


def _require_known(options: Mapping[str, Any], declared: Any, n: Any, is_streamed: bool) -> None:
    if is_streamed and "n" in options:
        raise Error("a stream gives one sample", hint="open one with its own seed for each")
    if odd := [name for name in options if name not in declared.__optional_keys__]:
        raise unknown("option", odd[0], sorted(declared.__optional_keys__))
    if n is not None:
        require_number("n", n, Integral, 1, MAX_SAMPLES)
