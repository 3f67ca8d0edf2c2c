"""The flags that load a model and sample from it, declared once for the commands that take them."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from fusewright.cli import flags

if TYPE_CHECKING:
    from fusewright.engine.model import Model
    from fusewright.engine.source import Purpose


class Loading(NamedTuple):
    quantization: flags.Quantization = None
    target: flags.Target = "auto"
    max_seq_len: flags.MaxSeqLen = None
    threads: flags.Threads = None
    activations: flags.Activations = None
    invariant: flags.Invariant = False
    revision: flags.Revision = None
    kv_cache: Annotated[str | None, Option(help="Quantize the KV cache: int8, fp8 or int4.")] = None
    cache_memory: Annotated[
        str | None, Option(help="The most memory for the KV cache, such as 2GB.")
    ] = None
    draft: Annotated[
        str | None,
        Option(help="How to guess tokens ahead: lookup, mtp, none, or a smaller model."),
    ] = None
    tensor_parallel: Annotated[
        bool, Option("--tensor-parallel", help="Split the model over the ranks of torchrun.")
    ] = False

    def load(self, purpose: "Purpose", model: str, adapters: dict[str, str]) -> "Model":
        from fusewright.engine.load import model_for

        return model_for(purpose, model, adapters=adapters, **_given(self))


class Sampling(NamedTuple):
    temperature: Annotated[float | None, Option(help="How freely to sample. 0 is greedy.")] = None
    top_k: Annotated[int | None, Option(help="Sample among the K likeliest tokens.")] = None
    top_p: Annotated[
        float | None, Option(help="Sample among the likeliest tokens, up to mass P.")
    ] = None
    min_p: Annotated[
        float | None, Option(help="Sample among tokens at least P times as likely as the best.")
    ] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, tokens that are in the text become less likely.")
    ] = None
    presence_penalty: Annotated[
        float | None, Option(help="Taken from the logit of each token that has been generated.")
    ] = None
    frequency_penalty: Annotated[
        float | None, Option(help="Taken from a token's logit for each time it was generated.")
    ] = None
    stop: Annotated[list[str] | None, Option(help="Stop before this text. Repeatable.")] = None
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Write JSON that satisfies this schema.")
    ] = None
    regex: Annotated[str | None, Option(help="Write text that matches this pattern.")] = None
    grammar: Annotated[
        Path | None, Option(metavar="FILE", help="Write text that follows this grammar.")
    ] = None
    adapter: Annotated[
        str | None, Option(help="A LoRA adapter: a folder, a hub name, or one of a built folder's.")
    ] = None

    def adapters(self, model: str) -> dict[str, str]:
        """Those to load. A built folder has its own."""
        from fusewright.engine.built import is_built

        return {} if self.adapter is None or is_built(model) else {self.adapter: self.adapter}


def files_named(sampling: Sampling) -> list[str]:
    """What these flags make a command read."""
    return [str(x) for x in (sampling.adapter, sampling.json_schema, sampling.grammar) if x]


def call_options(sampling: Sampling, max_tokens: int) -> dict[str, Any]:
    """The options of `generate` or `chat` that the flags set, with their files read."""
    from fusewright.checkpoints.files import read_json, read_text

    options = _given(sampling) | {"max_tokens": max_tokens}
    if sampling.json_schema:
        options["json_schema"] = read_json(sampling.json_schema.expanduser())
    if sampling.grammar:
        options["grammar"] = read_text(sampling.grammar.expanduser())
    return options


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer a flag for each field of a command's `Loading` or `Sampling` parameter."""
    own = inspect.signature(command).parameters
    groups = {key: x.annotation for key, x in own.items() if x.annotation in (Loading, Sampling)}

    @wraps(command)
    def flat(**given: Any) -> None:
        made = {key: kind(*map(given.pop, kind._fields)) for key, kind in groups.items()}
        command(**given, **made)

    parameters = [
        x.replace(kind=x.KEYWORD_ONLY)
        for key in own
        for x in (
            inspect.signature(groups[key]).parameters.values() if key in groups else [own[key]]
        )
    ]
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {x.name: x.annotation for x in parameters}
    return flat


def _given(group: Loading | Sampling) -> dict[str, Any]:
    return {key: x for key, x in group._asdict().items() if x is not None}
