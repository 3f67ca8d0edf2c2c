"""What every container gives: settings, a tokenizer, and weights that are read when needed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from fusewright.checkpoints.config import TEXT, Settings
from fusewright.checkpoints.generation import generation_settings
from fusewright.checkpoints.text import ChatTemplate, TextFiles
from fusewright.concurrency import cached_property
from fusewright.errors import Error, SourceWarning, human_bytes, warn
from fusewright.formats.define import Format
from fusewright.ir import dtypes
from fusewright.ir.dtypes import Array, DType
from fusewright.tensor.core import Tensor

Shape = tuple[int, ...]

MAX_AXES = 16
CHUNK = 1 << 20


@dataclass(frozen=True, eq=False)
class StoredArray:
    """An array in a file. It takes no memory until NumPy asks for it."""

    file: Path
    name: str
    shape: Shape
    dtype: DType
    read: Callable[[], Array]
    """Gives the array as stored, perhaps in a narrower type. A mapped one is not yet paged in."""
    members: Sequence[StoredArray] = ()
    """The arrays that it stacks, if they are stored separately, as experts may be."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        try:
            return self.read().astype(self.dtype, copy=False)
        except (OSError, ValueError) as error:
            raise self.error(f"cannot be read: {error}") from None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def equals(self, other: StoredArray) -> bool:
        """Compares two arrays of one shape and type, and stops at the first piece that differs."""
        if (self.file, self.name) == (other.file, other.name):
            return True
        ours, theirs = (np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in (self, other))
        starts = range(0, len(ours), CHUNK)
        return all(np.array_equal(ours[i : i + CHUNK], theirs[i : i + CHUNK]) for i in starts)

    def __str__(self) -> str:
        return f"{self.name} is {dtypes.SHORT_NAMES[self.dtype].upper()} {list(self.shape)}"

    def error(self, problem: str, hint: str | None = None) -> Error:
        return Error(f"{self.file}: the tensor {self.name} {problem}", hint=hint)


def is_shape(value: Any) -> bool:
    fits = isinstance(value, list) and len(value) <= MAX_AXES
    return fits and all(type(x) is int and 0 <= x < 1 << 63 for x in value)


def require_fit_in_files(tensors: Iterable[StoredArray]) -> None:
    """Refuses overlapping tensors, which could make a model of any size from a small file."""
    claimed: Counter[Path] = Counter()
    for stored in tensors:
        claimed[stored.file] += stored.nbytes
    for file, count in claimed.items():
        if count > file.stat().st_size:
            problem = f"its tensors take {human_bytes(count)}, which is more than it holds"
            raise Error(f"{file} is damaged: {problem}", hint="download or save it again")


def versions(files: Iterable[Path]) -> object:
    """Changes whenever one of the files does, and reads none of them."""
    stats = ((str(path.resolve()), path.stat()) for path in files)
    return [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in stats]


def warn_of_unused(place: Path, names: Sequence[str], config: str) -> None:
    if names:
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        problem = f"{place} has the tensor {names[0][:200]}{more}, which {config} has no use for"
        warn(SourceWarning(problem, hint="check that they match"))


def mapped(file: Path, name: str, shape: Shape, dtype: DType, start: int) -> StoredArray:
    """An array at byte `start`. Each read maps the file anew, so its pages go with the array."""
    count = math.prod(shape) * dtype.itemsize

    def read() -> Array:
        if not count:
            return np.empty(shape, dtype)
        return np.asarray(np.memmap(file, dtype, "r", start, shape))

    stored = StoredArray(file, name, shape, dtype, read)
    if (missing := start + count - file.stat().st_size) > 0:
        raise stored.error(f"ends {missing} bytes after the file does", "download or save it again")
    return stored


def stacked(members: Sequence[StoredArray]) -> StoredArray:
    def read() -> Array:
        return np.stack([*map(np.asarray, members)])

    return replace(members[0], shape=(len(members), *members[0].shape), read=read, members=members)


@dataclass(frozen=True)
class StoredWeight:
    """The arrays that hold one tensor of `shape`. A matrix is [..., outputs, inputs].

    A float weight has the one part "values". A quantized one has a part for each array of its
    `format`, whose `decode` takes `options`.
    """

    parts: Mapping[str, StoredArray]
    shape: Shape
    format: Format | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    padding: int = 0
    """How many inputs may be stored beyond `shape[-1]`, to fill the last group."""
    view: Callable[[Tensor], Tensor] = lambda whole: whole
    """From the stored tensor to the one that the model asked for. It also works on a shard."""
    sections: Sequence[int] = ()
    """The number of outputs of each tensor, if it fuses several, as in Q, K and V."""
    granularity: tuple[int, int] = (1, 1)
    """Its arrays can be cut only at multiples of this many outputs, and this many inputs."""
    unsplit_parts: Collection[str] = ()
    """The parts that every range of inputs needs whole, such as the scales under act-order."""

    @property
    def layout(self) -> object:
        arrays = {name: (x.shape, x.dtype) for name, x in self.parts.items()}
        return self.format, self.options, arrays

    def equals(self, other: StoredWeight) -> bool:
        pairs = zip(self.parts.values(), other.parts.values(), strict=True)
        return self.layout == other.layout and all(x.equals(y) for x, y in pairs)

    def decode(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The tensor of `shape` that these arrays hold, without any padding."""
        if self.format is None:
            return parts["values"]
        try:
            matrix = self.format.decode(parts, **self.options).mT
        except Error as error:
            raise self.mismatch(f" ({error.problem})") from None
        shape: Shape = matrix.shape
        if shape[:-1] != self.shape[:-1] or not 0 <= shape[-1] - self.shape[-1] <= self.padding:
            raise self.mismatch()
        return matrix[..., : self.shape[-1]]

    def mismatch(self, cause: str = "") -> Error:
        first = next(iter(self.parts.values()))
        held = ", ".join(map(str, self.parts.values()))
        wanted = f"the model's settings call for {list(self.shape)}{cause}"
        return Error(f"{first.file}: {held}, but {wanted}")


class Checkpoint:
    """A model in some container. Its tokenizer and template default to Hugging Face's files."""

    path: Path
    config: Settings
    files: list[Path]
    """The files that hold weights."""
    formats: Collection[str] = ()
    """The names of its weights' formats, if the container states them up front."""
    active_vocabulary: int | None = None
    """Only tokens below this id may be chosen. The head's other rows are padding."""

    def weight(self, name: str, shape: Shape) -> StoredWeight:
        """The weight with this Hugging Face name, for which the settings imply `shape`."""
        raise NotImplementedError

    def transposed_weight(self, name: str, shape: Shape) -> StoredWeight:
        """The same for a matrix that is stored as [..., inputs, outputs] if it is in floats."""
        stored = self.weight(name, swapped(shape))
        if stored.format:
            raise next(iter(stored.parts.values())).error(
                "is quantized with its outputs last", "that is not supported"
            )
        return changed(stored, shape, lambda x: x.swapaxes(-1, -2))

    def as_part(self, name: str, weight: StoredWeight) -> StoredWeight:
        """The weight `name`, from its section of a tensor that holds others too."""
        return weight

    def has_weight(self, name: str) -> bool:
        """Whether it has a weight that the settings neither promise nor rule out."""
        return False

    def skip(self, module: str) -> None:
        """Lets it hold a module's tensors, though the network has no use for them."""

    def finish(self) -> None:
        """Checks for tensors left over, once the model has asked for all its weights."""

    def lacks(self, name: str) -> Error:
        return Error(f"{self.path} lacks the tensor {name}, which the model's settings call for")

    @property
    def is_quantized(self) -> bool:
        return bool(self.formats)

    @property
    def is_narrow(self) -> bool:
        """Whether its matrices are quantized, or have 16 bits."""
        return self.is_quantized

    @property
    def is_rescaled(self) -> bool:
        """Whether a quantizer has moved scales between its norms and its matrices, as AWQ does."""
        return False

    def is_in(self, format: Format) -> bool:
        """Whether it counts as being in this format. Some matrices may still have another."""
        return format.name in self.formats

    @property
    def identity(self) -> object:
        """A cache key that changes whenever the model does, and reads no weights."""
        return self.config.values, versions(self.files)

    @cached_property
    def text(self) -> TextFiles:
        return TextFiles(self.path, self.config.with_defaults(self.config.section(TEXT).values))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.text.tokenizer

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return self.text.end_tokens

    @cached_property
    def template(self) -> ChatTemplate | None:
        return self.text.template

    @cached_property
    def generation(self) -> dict[str, Any]:
        """Its settings for decoding that take effect, as JSON under transformers' names."""
        return generation_settings(self.text.generation)


def section(
    joined: StoredWeight, sections: Sequence[int], number: int, groups: int = 1
) -> StoredWeight:
    """One of the tensors that `joined` holds one after another along its outputs.

    With `groups`, the outputs are that many runs, each with its share of every tensor. Two tensors
    of 4 rows in 2 groups lie as a0 a1 b0 b1 a2 a3 b2 b3.
    """

    def view(stored: Tensor) -> Tensor:
        held = joined.view(stored)
        rows = held if held.ndim > 1 else held[:, None]
        *lead, outputs, inputs = rows.shape
        run = outputs if groups == 1 else sum(sections) // groups
        start, stop = (sum(sections[:x]) * run // sum(sections) for x in (number, number + 1))
        own = rows.reshape(*lead, -1, run, inputs)[..., start:stop, :].reshape(*lead, -1, inputs)
        return own if held.ndim > 1 else own[:, 0]

    return replace(joined, view=view, sections=sections if groups == 1 else joined.sections)


def swapped(shape: Shape) -> Shape:
    """The shape of the transpose."""
    return *shape[:-2], shape[-1], shape[-2]


def squeezed(shape: Shape) -> Shape:
    return tuple(x for x in shape if x != 1)


def changed(weight: StoredWeight, shape: Shape, change: Callable[[Array], Array]) -> StoredWeight:
    """A float weight that gets this shape by `change` whenever it is read."""
    stored = weight.parts.get("values")
    if weight.format or not stored or stored.shape != weight.shape:
        raise weight.mismatch(" of floats")
    made = replace(stored, shape=shape, read=lambda: change(np.asarray(stored)))
    return StoredWeight({"values": made}, shape)


def regrouped(*sizes: int) -> Callable[[Any], Any]:
    """A view that counts outputs [outer, a, b, inner] as [outer, b, a, inner]. One may be -1."""
    return lambda held: held.reshape(*sizes, *held.shape[1:]).swapaxes(1, 2).reshape(held.shape)


def interleave_qkv_heads(joined: StoredWeight, head_size: int) -> StoredWeight:
    """Views outputs stored as [3, heads, size] as [heads, 3, size], which is GPT-NeoX's order."""
    return replace(joined, view=regrouped(1, 3, -1, head_size), sections=[joined.shape[0] // 3] * 3)
