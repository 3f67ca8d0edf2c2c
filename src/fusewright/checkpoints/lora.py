"""LoRA adapters in PEFT's layout that stay apart from the weights, for each request to pick."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fusewright import paths
from fusewright.checkpoints import hub_names
from fusewright.checkpoints.adapters import CONFIG, WEIGHTS, Adapter, Factors
from fusewright.checkpoints.checkpoint import StoredArray, StoredWeight, versions
from fusewright.checkpoints.towers import plain_name
from fusewright.errors import Error
from fusewright.ir.dtypes import F32, Array, DType, is_float

if TYPE_CHECKING:
    from fusewright.checkpoints.hub import Snapshot

MAX_RANK = 1024
HEAD = "lm_head"
"""The name of every network's head here."""
_HINT = "merge this adapter with PEFT's merge_and_unload, and load the result as a model"


class Change(NamedTuple):
    """What an adapter adds to a matrix: `(b.T * gains) @ a`, in PEFT's [outputs, inputs].

    A power of two is moved from each row of `a` and of `b` into `gains`, which leaves
    their greatest magnitudes just under 1. So both fit float16, whatever the adapter's own range.
    """

    a: Array
    gains: Array
    b: Array


class StoredStacks(NamedTuple):
    """The arrays of `models.lora.Stacks`."""

    a: StoredWeight
    gains: StoredWeight
    b: dict[str, StoredWeight]


class _Module(NamedTuple):
    """A module's factors, and which of their outputs and inputs are a weight's, in its order."""

    name: str
    """As PEFT saved it, which is what its patterns match."""
    factors: Factors
    outputs: Array | slice = slice(None)
    all_outputs: int = 0
    """Those of the factors, if they are not just the weight's."""
    inputs: Array | slice = slice(None)

    def with_outputs(self, chosen: Array, among: int) -> _Module:
        total = self.all_outputs or among
        return self._replace(outputs=np.arange(total)[self.outputs][chosen], all_outputs=total)


class Lora:
    """One adapter. Its tensors are checked as the model asks for each module."""

    def __init__(self, folder: Path):
        self._adapter = adapter = Adapter(folder, _HINT)
        self.file, self.config = adapter.file, adapter.config
        if name := next(filter(self.config.values.get, ["use_dora", "modules_to_save"]), None):
            raise self.config.error(name, "is not supported", _HINT)
        modules, self._whole = adapter.tensors(head=HEAD)
        self.modules = {plain_name(name): _Module(name, x) for name, x in modules.items()}
        if not self.modules:
            raise Error(f"{self.file} holds no LoRA factors")

    def split(self, whole: str, parts: Mapping[str, int], groups: int) -> None:
        """Replaces a module by its parts, as in `Lookup.join`. They all have its factor A."""
        if whole in self.modules and not parts.keys() & self.modules.keys():
            run = np.repeat(np.arange(len(parts)), [x // groups for x in parts.values()])
            owners, module = np.tile(run, groups), self.modules.pop(whole)
            for number, name in enumerate(parts):
                self.modules[name] = module.with_outputs(
                    np.flatnonzero(owners == number), len(owners)
                )

    def reorder(self, name: str, order: Array, of_inputs: bool) -> None:
        """For a weight whose output or input `i` is `order[i]` of the one that was trained."""
        if (module := self.modules.get(name)) and of_inputs:
            self.modules[name] = module._replace(inputs=order)
        elif module:
            self.modules[name] = module.with_outputs(order, len(order))

    def rank(self, name: str, outputs: int, inputs: int) -> int:
        """0 if it leaves the module as it is."""
        if not (module := self.modules.get(name)):
            return 0
        factors, outputs = module.factors, module.all_outputs or outputs
        rank = self._adapter.rank(factors, outputs, inputs, f"the model's {module.name}")
        if rank > MAX_RANK:
            raise factors["A"].error(f"has the rank {rank}, but the limit is {MAX_RANK}", _HINT)
        return rank

    def change(self, name: str) -> Change:
        own, factors, outputs, _, inputs = self.modules[name]
        (a, a_powers), (b, b_powers) = _normalized(factors["A"], 1), _normalized(factors["B"], 0)
        with np.errstate(over="ignore"):
            gains = np.ldexp(self._adapter.scale(own, len(a)), a_powers + b_powers).astype(F32)
        if not np.isfinite(gains).all():
            raise Error(f"{self.file}: its change to {own[:200]} is too large for float32")
        return Change(a[:, inputs], gains, b[outputs].T)

    def require_applied(self, applied: Collection[str], ends: Mapping[str, StoredWeight]) -> None:
        """Refuses any tensor that would be ignored. `ends` are the embedding and the head."""
        if module := next(
            (x.name for name, x in self.modules.items() if name not in applied), None
        ):
            problem = f"adapts {module[:200]}, which is none of the model's plain linear layers"
            hint = "check its base model; experts, routers and kv_b_proj cannot be adapted"
            raise Error(f"{self.file} {problem}", hint=hint)
        # PEFT saves an adapted embedding or head whole too, though training left it as it was.
        for name, stored in self._whole.items():
            if not (weight := ends.get(plain_name(name))):
                raise stored.error("is no LoRA factor", _HINT)
            if not _holds(weight, stored):
                hint = "if training left it as it was, save with save_embedding_layers=False"
                raise stored.error("differs from the model's own, which it cannot replace", hint)


class Loras:
    """A model's adapters, in the order of their numbers."""

    def __init__(self, places: Mapping[str, str | os.PathLike[str]] = {}):
        self.each = [Lora(_folder(name, place)) for name, place in places.items()]
        self.files = [x.file for x in self.each]
        paths.protect(*self.files, *(x.with_name(CONFIG) for x in self.files))

    @property
    def settings(self) -> object:
        return [x.config.values for x in self.each]

    @property
    def identity(self) -> object:
        """A cache key that changes whenever an adapter does."""
        return self.settings, versions(self.files)

    def changes(self, module: str) -> dict[int, Change]:
        """By place in `each`, for the adapters that have the module."""
        return {i: x.change(module) for i, x in enumerate(self.each) if module in x.modules}

    def ranks(self, outputs: Mapping[str, int], inputs: int) -> dict[str, int]:
        """The greatest rank of each of these modules that some adapter has."""
        return {
            module: rank
            for module, size in outputs.items()
            if (rank := max((x.rank(module, size, inputs) for x in self.each), default=0))
        }

    def stacks(self, outputs: Mapping[str, int], inputs: int, dtype: DType) -> StoredStacks:
        """The factors of modules with one input, of which some adapter must have one.

        Zeros fill each adapter to a module's greatest rank. The first is all zeros.
        """
        ranks = self.ranks(outputs, inputs)
        starts = dict(zip(ranks, accumulate(ranks.values(), initial=0), strict=False))

        def stack(part: str, starts: Mapping[str, int], kind: DType, *sizes: int) -> StoredWeight:
            shape = 1 + len(self.each), *sizes

            def read() -> Array:
                found = np.zeros(shape, kind)
                for module, start in starts.items():
                    for i, change in self.changes(module).items():
                        values = getattr(change, part)
                        found[1 + i, start:][*map(slice, values.shape)] = values
                return found

            name = f"{next(iter(starts))}.lora_{part}"
            stored = StoredArray(self.files[0], name, shape, kind, read)
            return StoredWeight({"values": stored}, shape)

        return StoredStacks(
            stack("a", starts, dtype, total := sum(ranks.values()), inputs),
            stack("gains", starts, F32, total),
            {x: stack("b", {x: 0}, dtype, rank, outputs[x]) for x, rank in ranks.items()},
        )


def _normalized(stored: StoredArray, axis: int) -> tuple[Array, Array]:
    if not is_float(stored.dtype):
        raise stored.error("does not hold floats")
    values = np.asarray(stored).astype(F32)
    if not np.isfinite(values).all():
        raise stored.error("holds a NaN or an infinity", "its training may have diverged")
    _, powers = np.frexp(abs(values).max(axis, keepdims=True))
    return np.ldexp(values, -powers), powers.ravel()


def _holds(weight: StoredWeight, stored: StoredArray) -> bool:
    """Whether a weight has these values, up to a rounding to 16 bits."""
    own = weight.parts.get("values")
    if not own or own.shape != stored.shape:
        return False
    rows = zip(np.asarray(own), np.asarray(stored), strict=True)
    return all(np.allclose(x.astype(F32), y.astype(F32), 2**-8, 2**-24) for x, y in rows)


def _folder(name: str, place: str | os.PathLike[str]) -> Path:
    if os.path.exists(path := Path(os.path.expanduser(place))):
        if not (path / CONFIG).is_file():
            hint = "name the folder that PEFT's save_pretrained wrote"
            raise Error(f"the adapter {name!r} is at {path}, which has no {CONFIG}", hint=hint)
        return path.absolute()
    if found := isinstance(place, str) and hub_names.parsed(place, None):
        return _from_hub(found)
    hint = "name a folder that PEFT wrote, or a repository on the hub as owner/name"
    raise Error(f"the adapter {name!r} is at {str(path)[:200]}, which does not exist", hint=hint)


def _from_hub(name: hub_names.HubName) -> Path:
    """An earlier download needs no request unless a branch is named, and serves if that fails."""
    from fusewright.checkpoints import hub  # Only the hub needs an HTTP client.
    from fusewright.checkpoints.hub_requests import HubError

    earlier, folder = hub.downloaded(name), None
    with suppress(Error):
        folder = earlier and _fetched(earlier)
    if folder and name.is_pinned:
        return folder
    try:
        download = hub.latest(name)
    except HubError:
        if not folder:
            raise
        return folder
    folder = _fetched(download)
    download.remember(is_whole=True)
    return folder


def _fetched(snapshot: Snapshot) -> Path:
    inner = PurePosixPath(snapshot.name.choice or "")
    weights = next((x for x in WEIGHTS if str(inner / x) in snapshot.names), WEIGHTS[0])
    names = [str(inner / x) for x in (CONFIG, weights)]
    if absent := [x for x in names if x not in snapshot.names]:
        raise Error(f"{snapshot.name.repository} has no {absent[0]}, so it is no PEFT adapter")
    snapshot.fetch(names)
    return snapshot.folder / inner
