"""What `draft=` asks for: no speculation, lookup, a multi-token head or a draft model."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from fusewright.backends.interface import Backend
from fusewright.backends.targets import backend_for
from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.engine import built
from fusewright.engine.forward import Forward
from fusewright.engine.model import About, Model, parts_of, with_speculation
from fusewright.engine.options import LoadOptions
from fusewright.engine.paging.budget import Demand
from fusewright.engine.paging.pool import Size
from fusewright.engine.source import ModelSource
from fusewright.engine.speculation.drafter import Draft
from fusewright.engine.speculation.heads import HeadForward, head_executable, head_of
from fusewright.engine.speculation.speculator import Speculation
from fusewright.errors import Error, quoted

NONE, LOOKUP, HEAD = "none", "lookup", "mtp"
MIN_COMMON = 0.95
"""The share of the larger vocabulary that a draft and its model must both have."""
DraftOption: TypeAlias = str | os.PathLike[str] | Model | None
_HINT = (
    f'pass "{LOOKUP}", "{HEAD}", "{NONE}", or a model: its name, its path, or one that is loaded'
)


def checked_draft(draft: object, is_split: bool) -> DraftOption:
    if draft is None or (isinstance(draft, str) and draft.strip().lower() in (NONE, LOOKUP)):
        return draft and draft.strip().lower()
    if not isinstance(draft, str | os.PathLike | Model) or not str(draft).strip():
        raise Error(f"draft cannot be {quoted(draft)}", hint=_HINT)
    if is_split:
        raise Error(f'under tensor parallelism, draft can only be "{LOOKUP}" or "{NONE}"')
    return HEAD if isinstance(draft, str) and draft.strip().lower() == HEAD else draft


def compiled_with(
    draft: DraftOption, source: ModelSource, backend: Backend, threads: int | None
) -> Model:
    """A checkpoint's model. A draft that does not suit it is refused before anything compiles."""
    target, vocabulary = backend.name, source.network.vocabulary
    invariant = source.is_invariant(backend)
    if draft != HEAD:
        load = _draft_model(draft, source.checkpoint, vocabulary, source.options, target, threads)
        return _with(draft, source.model(source.executable(backend), invariant), load)
    head_of(source := source._replace(has_head=True))
    model = source.model(executable := source.executable(backend), invariant)
    head = partial(HeadForward, head_executable(source, executable, backend))
    return _drafted(model, head, parts_of(model)[1], is_head=True)


def opened_with(
    draft: DraftOption, model: Model, options: LoadOptions, threads: int | None
) -> Model:
    """The same for a model that is compiled already."""
    _, about, _ = parts_of(model)
    if draft == HEAD:
        hint = "load the checkpoint that it was built from"
        raise Error(f"{about.checkpoint.path} was built without a multi-token head", hint=hint)
    given = about.checkpoint, about.vocabulary, options, model.target, threads
    return _with(draft, model, _draft_model(draft, *given))


def _with(draft: DraftOption, model: Model, load: Callable[[int], Model] | None) -> Model:
    if not load:
        return (
            with_speculation(model, Speculation() if draft == LOOKUP else None) if draft else model
        )
    forward, about, _ = parts_of(small := load(model.max_seq_len))
    if forward.collectives or small.target != model.target:
        place = "is split over ranks" if forward.collectives else f"runs on {small.target}"
        problem = f"the draft {about.checkpoint.path} {place}, but the model runs on {model.target}"
        raise Error(problem, hint="load both on one target")
    return _drafted(model, lambda _: parts_of(small)[0], about, is_head=False)


def _draft_model(
    draft: DraftOption,
    checkpoint: Checkpoint,
    vocabulary: int,
    options: LoadOptions,
    target: str,
    threads: int | None,
) -> Callable[[int], Model] | None:
    """Finds and checks a draft model. What it gives compiles it, for so many tokens at most."""
    if draft is None or draft in (NONE, LOOKUP):
        return None
    if built.is_built(draft):
        draft = built.open_model(draft, LoadOptions(), target, threads)
    if isinstance(loaded := draft, Model):
        about = parts_of(loaded)[1]
        _require_same_tokens(about.checkpoint, about.vocabulary, checkpoint, vocabulary)
        return lambda _: loaded
    try:
        own = LoadOptions(activations=options.activations, kv_cache=options.kv_cache)
        found = ModelSource.of(loaded, own)
    except Error as error:
        raise Error(f"cannot load the draft: {error.problem}", hint=_HINT) from None
    _require_same_tokens(found.checkpoint, found.network.vocabulary, checkpoint, vocabulary)

    def load(length: int) -> Model:
        format = None if found.checkpoint.is_quantized else options.format
        source = found._replace(format=format, max_seq_len=min(length, found.network.max_positions))
        backend = backend_for(target, threads)
        return source.model(source.executable(backend), source.is_invariant(backend))

    return load


def _require_same_tokens(draft: Checkpoint, own: int, model: Checkpoint, theirs: int) -> None:
    """One may end with a few more tokens, as a family's larger models often have more padding."""
    problem = f"the draft {draft.path} has another vocabulary than {model.path}"
    hint = "use a smaller model of the same family"
    try:
        tables = [x.tokenizer.get_vocab() for x in (draft, model)]
    except Error:  # A model with no tokenizer takes ids, of which only the number is known.
        if own != theirs:
            raise Error(f"{problem}: {own} tokens, and not {theirs}", hint=hint) from None
        return
    names = [{number: name for name, number in x.items()} for x in tables]
    for number in (common := sorted(names[0].keys() & names[1].keys())):
        if names[0][number] != names[1][number]:
            ours, other = (quoted(x[number]) for x in names)
            raise Error(f"{problem}: its token {number} is {ours}, and not {other}", hint=hint)
    if len(common) < MIN_COMMON * max(map(len, names)):
        raise Error(f"{problem}: {len(names[0])} tokens, and not {len(names[1])}", hint=hint)


def _drafted(model: Model, new: Callable[[Forward], Forward], draft: About, is_head: bool) -> Model:
    """The draft's pools have room for as many sequences as the model's."""
    forward, about, options = parts_of(model)
    vocabulary, length = draft.vocabulary, min(draft.max_seq_len, about.max_seq_len)
    own, like = new(forward), next(iter(options.pools.values()), Size(1, 1, 1))
    pages = Demand(own.page_bytes, own.page_size, own.backend.prefill_chunk).pages(length)
    pools = {kind: Size(*(count * x // like.first for x in like)) for kind, count in pages.items()}
    # Its sampler must cover its own arg-max, and every token that a request's rules may name.
    actives = (x.checkpoint.active_vocabulary or x.vocabulary for x in (draft, about))
    active = min(max(actives), vocabulary)
    return with_speculation(
        model, Speculation(Draft(new, vocabulary, active, length, pools, is_head))
    )
