"""`fw.weight_format`: a layout in memory, and tensor code that says what it holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from typing import Any

from fusewright.errors import Error, unknown
from fusewright.formats.bits import from_bytes, padded_runs, to_bytes
from fusewright.ir import dtypes
from fusewright.ir.dtypes import DType
from fusewright.ir.signature import format_type
from fusewright.tensor.arrange import asarray, broadcast_to, concat
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import user_line
from fusewright.tensor.pointwise import bitcast
from fusewright.tensor.sizes import same_shape


@dataclass(frozen=True)
class Field:
    """A part of a weight format's layout, declared with a type and a shape.

    `f16[1]` is one value in each block. `i32["K/8", "N"]` is an array with two axes, whose names
    are only for readers and for error messages.
    """

    types: tuple[DType, ...]
    shape: tuple[int | str, ...] = ()
    required: bool = True

    def __getitem__(self, shape: Any) -> Field:
        return replace(self, shape=shape if isinstance(shape, tuple) else (shape,))

    def __or__(self, other: Field | None) -> Field:
        """`(f16 | bf16)[...]` takes either type, and `i32[...] | None` may be left out."""
        if other is None:
            return replace(self, required=False)
        return replace(self, types=self.types + other.types)

    def __get__(self, instance: object, owner: type) -> Tensor:
        """Tells type checkers that `self.field` is a tensor, as it is inside `decode`."""
        return self  # type: ignore[return-value]

    def __str__(self) -> str:
        names = " or ".join(dtype.name for dtype in self.types)
        return f"{names}[{', '.join(map(str, self.shape))}]" if self.shape else names


i8, i16, i32, u8, u16, u32, f16, bf16, f32 = (
    Field((dtypes.as_dtype(name),)) for name in "i8 i16 i32 u8 u16 u32 f16 bf16 f32".split()
)


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """What `weight_format` makes of a class: its layout, with checks around its tensor code."""

    name: str
    definition: type[Any]
    fields: dict[str, Field]
    values_per_block: int | None
    has_own_type: bool = False
    """Whether the type that `decode` gives is the one to multiply in, as that of its scales is."""

    def __repr__(self) -> str:
        return f"<weight format {self.name}>"

    @property
    def block_bytes(self) -> int:
        return sum(int(x.shape[0]) * x.types[0].itemsize for x in self.fields.values())

    @property
    def arrays(self) -> dict[str, Field]:
        """The arrays in memory. A block format has one, of bytes, with its blocks along K."""
        return {"blocks": u8["N", "bytes"]} if self.values_per_block else self.fields

    @property
    def can_encode(self) -> bool:
        return hasattr(self.definition, "encode")

    def error(self, problem: str) -> Error:
        return Error(f"{self.name}: {problem}", at=user_line())

    def named(self, parts: Any) -> dict[str, Any]:
        """The given arrays by name. `parts` is a sequence, a mapping, or a single array."""
        given = parts if isinstance(parts, Mapping | tuple | list) else [parts]
        found = dict(given if isinstance(given, Mapping) else zip(self.arrays, given, strict=False))
        lacks = any(x.required and found.get(name) is None for name, x in self.arrays.items())
        if lacks or len(found) < len(given) or not set(found) <= set(self.arrays):
            wanted = ", ".join(f"{name}: {field}" for name, field in self.arrays.items())
            raise self.error(f"it takes ({wanted}), but got {len(given)} of them")
        return {name: found[name] for name in self.arrays if found.get(name) is not None}

    def decode(self, parts: Any, /, **options: Any) -> Tensor:
        """The matrix [..., K, N], as in `x @ weight`. Every format takes `depth`, the true K."""
        depth = options.get("depth")
        if "depth" not in inspect.signature(self.definition.decode).parameters:
            options.pop("depth", None)
        if depth is None:
            return self._decode_padded(parts, options)
        if not isinstance(depth, Integral) or int(depth) < 0:
            raise self.error(f"depth must be a size, but got {depth!r}")
        matrix = self._decode_padded(parts, options)
        if isinstance(held := matrix.shape[-2], int) and held < int(depth):
            raise self.error(f"depth is {depth}, but its arrays hold K = {held}")
        return matrix[..., : int(depth), :]

    def _decode_padded(self, parts: Any, options: dict[str, Any]) -> Tensor:
        """The matrix with all the depth that its arrays hold, padding included."""
        tensors = {name: self._accept(name, x) for name, x in self.named(parts).items()}
        instance = object.__new__(self.definition)
        if self.values_per_block:
            tensors = self._split_blocks(tensors["blocks"])
        vars(instance).update({name: tensors.get(name) for name in self.fields})
        try:
            inspect.signature(instance.decode).bind(**options)
        except TypeError as error:
            raise self.error(f"its decode {error}") from None
        values = instance.decode(**options)
        if not isinstance(values, Tensor) or not dtypes.is_float(values.dtype) or values.ndim < 2:
            raise self.error(f"its decode must give a tensor of floats, but gives {values!r}")
        if not self.values_per_block:
            return values
        *outer, count, _ = next(iter(tensors.values())).shape
        if not same_shape(values.shape, (*outer, count, self.values_per_block)):
            problem = f"its decode must give {self.values_per_block} values a block, not {values!r}"
            raise self.error(problem)
        return values.reshape(*outer, count * self.values_per_block).mT

    def _accept(self, name: str, value: Any) -> Tensor:
        field, tensor = self.arrays[name], asarray(value)
        # Packed words are bits, whichever sign the caller's array gives them.
        words = [x for x in field.types if x.kind in "iu" and x.itemsize == tensor.dtype.itemsize]
        if words and tensor.dtype not in field.types and dtypes.is_integer(tensor.dtype):
            tensor = bitcast(tensor, words[0])
        if tensor.dtype not in field.types or tensor.ndim < len(field.shape):
            got = format_type(tensor.shape, tensor.dtype)
            raise self.error(f"`{name}` must be {field}, but got {got}")
        return tensor

    def _split_blocks(self, rows: Tensor) -> dict[str, Tensor]:
        """Rows of bytes as a tensor [..., N, blocks, count] for each field."""
        size, length = self.block_bytes, rows.shape[-1]
        if isinstance(length, int) and length % size:
            raise self.error(f"a row of {length} bytes does not hold whole blocks of {size}")
        blocks, start, fields = rows.reshape(*rows.shape[:-1], length // size, size), 0, {}
        for name, field in self.fields.items():
            stop = start + int(field.shape[0]) * field.types[0].itemsize
            fields[name], start = from_bytes(blocks[..., start:stop], field.types[0]), stop
        return fields

    def encode(self, weight: Tensor, importance: Tensor | None = None) -> tuple[Tensor, ...]:
        """The arrays for a matrix [..., K, N]. K is padded with zeros to whole blocks.

        `importance` is [K], how much each input's squared error counts. An encoder may ignore it.
        """
        if not self.can_encode:
            raise self.error("it can be read, but has no encoder")
        if not self.values_per_block:
            return self._encoded(weight, None if importance is None else importance[:, None])
        blocks = padded_runs(weight.mT.astype(dtypes.F32), self.values_per_block)
        if importance is not None:
            importance = padded_runs(importance, self.values_per_block)
        pieces, fields = [], self._encoded(blocks, importance)
        for (name, field), x in zip(self.fields.items(), fields, strict=True):
            shape = (*blocks.shape[:-1], *field.shape)
            # A scale that lost its last axis could broadcast along the wrong one.
            fits = any(same_shape(x.shape[-1:], last) for last in ((), (1,), field.shape))
            if x.ndim not in (0, len(shape)) or not fits:
                raise self.error(f"its encode must give `{name}` the shape {shape}, not {x.shape}")
            pieces.append(to_bytes(broadcast_to(x, shape)))
        joined = concat(pieces, axis=-1)
        return (joined.reshape(*blocks.shape[:-2], blocks.shape[-2] * self.block_bytes),)

    def _encoded(self, values: Tensor, importance: Tensor | None) -> tuple[Tensor, ...]:
        """What the definition's `encode` gives, in the fields' types."""
        is_method = inspect.isfunction(inspect.getattr_static(self.definition, "encode"))
        names = inspect.signature(self.definition.encode).parameters.keys()
        takes_self = len(names - {"importance"}) > 1 and is_method
        encode = (object.__new__(self.definition) if takes_self else self.definition).encode
        if importance is None or "importance" not in names:
            given = encode(values)
        else:
            given = encode(values, importance=broadcast_to(importance, values.shape))
        made = list(given) if isinstance(given, tuple | list) else [given]
        while made and made[-1] is None:
            made.pop()
        fields = list(self.fields.values())
        lacks = any(x is None for x in made) or any(x.required for x in fields[len(made) :])
        if lacks or len(made) > len(fields):
            listed = ", ".join(self.fields)
            raise self.error(f"its encode must give {listed}, less any optional ones at the end")
        return tuple(
            x if x.dtype in field.types else x.astype(field.types[0])
            for x, field in zip(map(asarray, made), fields, strict=False)
        )


@dataclass(frozen=True, eq=False, repr=False)
class _WithTensorScale(Format):
    @property
    def arrays(self) -> dict[str, Field]:
        return super().arrays | {"tensor_scale": f32["N/N", "1"]}

    def _decode_padded(self, parts: Any, options: dict[str, Any]) -> Tensor:
        scale = self._accept("tensor_scale", self.named(parts)["tensor_scale"])
        return super()._decode_padded(parts, options) * scale


@cache
def with_tensor_scale(format: Format) -> Format:
    """The format with one more array, `tensor_scale` [..., 1, 1], that multiplies each matrix."""
    return _WithTensorScale(**vars(format))


def _key(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


REGISTRY: dict[str, Format] = {}
"""The formats by lower-case name."""
BUILT_IN: dict[str, Format] = {}
"""A user's format may have the name of one of these. That name still finds the built-in."""


def weight_format(
    *, values_per_block: int | None = None, name: str | None = None
) -> Callable[[type[Any]], Format]:
    """A class decorator that defines a weight format, for `dequantize` and `quantize`.

    The class declares its fields, and a method `decode` in tensor code, which is fused into the
    kernels that read the weight. To be quantized to, it also needs `encode(values)`, which returns
    the fields.

        @fw.weight_format(values_per_block=32)
        class Int8Blocks:
            scale: fw.f16[1]
            codes: fw.i8[32]

            def decode(self):
                return self.codes.astype("float32") * self.scale

    With `values_per_block`, the fields lie one after another in each block, and `decode` gives that
    many values along its last axis. Without it, each field is an array of its own, and `decode`
    gives the whole matrix [..., K, N].
    """
    if values_per_block is not None and (type(values_per_block) is not int or values_per_block < 1):
        raise Error(f"values_per_block must be a positive integer, but got {values_per_block!r}")

    def define(definition: type[Any]) -> Format:
        declared = {**inspect.get_annotations(definition, eval_str=True), **vars(definition)}
        fields = {key: x for key, x in declared.items() if isinstance(x, Field)}
        has_own_type = not values_per_block and getattr(definition, "has_own_type", True)
        format = Format(
            name or definition.__name__, definition, fields, values_per_block, has_own_type
        )
        if not fields or not callable(getattr(definition, "decode", None)):
            raise format.error("it needs fields, such as `scale: fw.f16[1]`, and a method decode")
        for key, field in fields.items() if values_per_block else ():
            count = field.shape[0] if len(field.shape) == 1 else None
            is_counted = isinstance(count, int) and count > 0
            if not is_counted or len(field.types) > 1 or not field.required:
                raise format.error(f"`{key}` lies in a block, so it needs one type and a count")
        if _key(format.name) not in BUILT_IN:
            REGISTRY[_key(format.name)] = format
        return format

    return define


def format_named(format: str | Format) -> Format:
    if isinstance(format, Format):
        return format
    if _key(format) not in REGISTRY:
        raise unknown("format", format, REGISTRY)
    return REGISTRY[_key(format)]


def dequantize(parts: Any, format: str | Format, /, **options: Any) -> Tensor:
    """In traced code, the matrix [..., K, N] that the packed arrays `parts` hold.

    The dequantization fuses into whatever reads the matrix. K comes out padded to whole groups:
    pass the true K as `depth`, or slice the result. Other options go to the format's `decode`.
    """
    return format_named(format).decode(parts, **options)
