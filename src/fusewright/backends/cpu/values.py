"""Expressions as C. Every value is a SIMD vector, and every index a scalar.

A loop is vectorized by writing its variable as `start + lane`. The index algebra then shows which
loads are contiguous, which are the same for all lanes, and which must be gathered.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from fusewright.backends.codegen.c_emitter import CEmitter
from fusewright.backends.codegen.emitter import MAX_PLAIN_SUM, FoldStep, guards
from fusewright.backends.cpu import fours
from fusewright.backends.cpu.dialect import C, element, shuffle, suffix
from fusewright.backends.cpu.toolchain import Isa
from fusewright.ir import build, index
from fusewright.ir.access import lane_offsets
from fusewright.ir.dtypes import I32, I64, U32, DType
from fusewright.ir.expr import Expr
from fusewright.ir.index import (
    LARGEST_SIZE,
    ONE,
    ZERO,
    Atom,
    Index,
    IndexLike,
    Loaded,
    Var,
    as_index,
)
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import substitute
from fusewright.ir.spec import KernelSpec


class Values(CEmitter):
    def __init__(self, spec: KernelSpec, isa: Isa):
        super().__init__(spec, C)
        self.isa, self.lanes = isa, isa.lanes
        self._full = index.var("l", isa.lanes)
        self._live: dict[Var, Index] = {self._full: as_index(isa.lanes)}
        """For each lane variable, how many lanes hold data."""
        self._labels[self._full] = "lane"

    def lane(self, live: IndexLike) -> Index:
        """A lane's number, in a vector whose first `live` lanes hold data."""
        if (live := as_index(live)).constant == self.lanes:
            return as_index(self._full)
        # A variable below 1 would be zero, and a fold could not tell which lanes to leave out.
        self.bind(lane := self.var("l", live.constant or max(live.high, 2)))
        self._live[lane], self._labels[lane] = live, "lane"
        return as_index(lane)

    def lane_of(self, item: Expr | Index | Atom) -> Var | None:
        return next((x for x in item.free if x in self._live), None)

    @contextmanager
    def vectors(
        self, role: str, count: Index, whole: Index | None = None
    ) -> Iterator[tuple[Index, Index]]:
        """A loop over vectors, as (start, lane). `count` may be an aligned piece of `whole`."""
        with self.loop(role, index.ceil_div(count, self.lanes)) as step:
            full = (whole or count) % self.lanes is ZERO
            live = self.lanes if full else index.clamp(count - step * self.lanes, self.lanes)
            yield step * self.lanes, self.lane(live)

    def accumulator(self, role: str, dtype: DType, start: float = 0) -> str:
        return self.variable(role, dtype, C.constant(start, dtype) if start else "{0}")

    def padded(self, e: Expr, lane: Index, padding: float) -> str:
        """A value with `padding` in the lanes past the end of the data."""
        text = self.value(e)
        if (each := self.lane_of(lane)) is None or each is self._full:
            return text
        alive = f"IOTA(vi32) < (i32)({self.index(self._live[each])})"
        masked = C.select(alive, text, C.constant(padding, e.dtype), e.dtype)
        return self.variable("masked", e.dtype, masked)

    def address(self, load: Expr) -> str:
        """The address of the first lane's element."""
        lane = self.lane_of(load)
        return f"&{self.one_element(substitute(load, {lane: 0}) if lane else load)}"

    def store(self, place: Expr, value: Expr | str, only_if: Expr = build.TRUE) -> None:
        text = value if isinstance(value, str) else self.value(value)
        kind, lane = element(place.dtype), self.lane_of(place) or self.lane_of(only_if)
        live = self.index(self._live[lane]) if lane else "1"
        tests = [f"inside({self._loaded(x)}, {self.index(x.limit)})" for x in guards(place)]
        tests += [] if only_if is build.TRUE else [self._one_lane(only_if)]
        guard = f"if ({' && '.join(tests)}) " if tests else ""
        if lane is None or (place.indices[0].stride(lane) is ONE and lane not in only_if.free):
            self.line(f"{guard}store_{kind}({self.address(place)}, {text}, {live});")
            return
        where = self.index(place.indices[0])
        with self.block(f"for (i64 lane = 0; lane < {live}; lane++)"):
            self.line(f"const i64 at = {where};")
            self.line(f"{guard}{self.array(place.attr)}[at] = narrow_{kind}({text})[lane];")

    def store_greatest(self, place: Expr, value: Expr) -> None:
        call = f"store_greatest(&{self.one_element(place)}, {self._one_lane(value)});"
        if lane := self.lane_of(place) or self.lane_of(value):
            call = f"for (i64 lane = 0; lane < {self.index(self._live[lane])}; lane++) {call}"
        self.line(call)

    def one_element(self, load: Expr) -> str:
        return f"{self.array(load.attr)}[{self.index(load.indices[0])}]"

    def _one_lane(self, e: Expr) -> str:
        return f"{self.value(e)}[{'lane' if self.lane_of(e) else 0}]"

    def _loaded(self, atom: Loaded) -> str:
        return f"(i64){self._one_lane(atom.value)}"

    def _position(self, atom: Loaded, lane: int) -> str:
        text = self._loaded(atom)
        if atom.fits:
            return text
        if atom.trusted:
            text = f"clamp({text}, {self.index(atom.limit - 1)})"
        else:
            text = f"checked(work, {text}, {self.index(atom.limit)})"
        if self.lane_of(atom):
            return text
        return self.define(atom, atom.free, partial(self._constant, "i64", "position", text))

    def _constant(self, kind: str, role: str, text: str) -> str:
        self.line(f"const {kind} {(name := self.name(role))} = {text};")
        return name

    def _emit(self, e: Expr) -> str:
        if one := self._one_of_four(e):
            return self._among_four(*one)
        match e.op:
            case Op.CONST:
                return C.constant(e.value, e.dtype)
            case Op.FOLD:
                return self._fold(e)
            case Op.LOAD:
                return self.variable(self.role_of(e), e.dtype, self._load(e))
            case Op.INDEX:
                return self.variable("v", e.dtype, self._count(e))
        operands = [self.lookup(arg) or self.value(arg) for arg in e.args]
        text = C.operation(e, operands)
        return text if text == operands[0] else self.variable("v", e.dtype, text)

    def _load(self, e: Expr) -> str:
        kind, lane, (x,) = element(e.dtype), self.lane_of(e), e.indices
        if lane is None:
            return f"splat_{kind}({self.one_element(e)})"
        live = self.index(self._live[lane])
        if x.stride(lane) is ONE:
            return f"load_{kind}({self.address(e)}, {live})"
        for key in (atom for atom in x.atoms if isinstance(atom, Loaded) and atom.fits):
            rest, size = x - key, key.limit.constant
            longest = (4 if self.isa.is_arm else 2) * self.lanes
            if not size or lane in rest.free or e.dtype.itemsize > 4:
                continue
            if size <= longest:
                return self._looked_up(e, rest, size, key)
            if lane is self._full and e.dtype.itemsize == 4 and size <= LARGEST_SIZE:
                start, keys = self.address(build.load(e.attr, [rest])), build.cast(key.value, U32)
                return f"(v{kind})table_gather({start}, {self.value(keys)})"
        gathered = f"EACH_LANE({kind}, lane, {live}, {self.one_element(e)})"
        distances = lane_offsets(x, lane) if lane.high + 1 == self.lanes else None
        shuffled = distances and shuffle(e.dtype, self.address(e), distances)
        if not shuffled or lane is self._full:
            return shuffled or gathered
        return f"{live} == W ? {shuffled} : {gathered}"

    def _one_of_four(self, e: Expr) -> fours.OneOfFour | None:
        return fours.one_of_four(e) if self.lanes == fours.LANES and self.lane_of(e) else None

    def _operands(self, e: Expr) -> Sequence[Expr]:
        return [one.word] if (one := self._one_of_four(e)) else super()._operands(e)

    def _among_four(self, word: Expr, shift: int, table: Expr | None) -> str:
        text = f"four_e4m3({self.value(word)})"
        if table:
            split = f"planes_of({self.address(table)}, {table.dtype.itemsize})"
            hold = partial(self._constant, "byte_planes", "planes", split)
            planes = self.define(split, (), hold, is_costly=True)
            text = f"four_{element(table.dtype)}(&{planes}, {self.value(word)}, {shift % 8})"
        floats = self.define(text, word.free, partial(self._constant, "four_floats", "four", text))
        return f"{floats}.of[{shift // 8}]"

    def _looked_up(self, e: Expr, start: Index, size: int, key: Loaded) -> str:
        """A gather from a table that is short enough to stay in registers, as a shuffle."""
        kind, name, array = element(e.dtype), suffix(e.dtype), self.array(e.attr)
        loads = [
            f"load_{kind}(&{array}[{self.index(start + i)}], {min(size - i, self.lanes)})"
            for i in range(0, size, self.lanes)
        ]
        hold = partial(self.variable, "table", e.dtype)
        pieces = [self.define(x, start.free, partial(hold, x)) for x in loads]
        keys = self.value(build.cast(key.value, I32))
        if len(pieces) <= 2:
            return f"LOOK_UP({name}, {pieces[0]}, {pieces[-1]}, {keys})"
        text = f"LONG_TABLE({name}, {', '.join(pieces)})"
        join = partial(self._constant, "uint8x16x4_t", "table", text)
        return f"LOOK_UP_LONG({name}, {self.define(tuple(loads), start.free, join)}, {keys})"

    def _count(self, e: Expr) -> str:
        """An index as a value."""
        kind, lane, (x,) = suffix(e.dtype), self.lane_of(e), e.indices
        if lane is None:
            return f"splat_{kind}({self.index(x)})"
        if (step := x.stride(lane)) is None:
            return f"EACH_LANE({kind}, lane, {self.index(self._live[lane])}, {self.index(x)})"
        steps = f"IOTA(v{kind})" + ("" if step is ONE else f" * ({kind})({self.index(step)})")
        start = x - step * lane
        return steps if start is ZERO else f"splat_{kind}({self.index(start)}) + {steps}"

    def _fold(self, e: Expr) -> str:
        """Lanes share a fold's terms, unless they already stand for different results."""
        serial, extent, name = self.lane_of(e) is not None, e.var.extent, suffix(e.args[0].dtype)
        is_long = extent.high > MAX_PLAIN_SUM * (1 if serial else self.lanes)
        steps = self._fold_steps(extent, serial)
        total, where = self.fold_loop(e, self.accumulator, steps, in_runs=is_long)
        if where:
            where = f"CONVERT({where}, vi64)"
            result = where if serial else f"argmax_lanes_{name}({total}, {where})"
            return self.variable("argmax", I64, result)
        if serial:
            return total
        return self.variable("reduced", e.dtype, f"{e.attr}_lanes_{name}({total})")

    @contextmanager
    def _fold_steps(self, extent: Index, serial: bool) -> Iterator[FoldStep]:
        if serial:
            with self.loop("term", extent) as step:
                yield FoldStep(step, step)
        else:
            with self.vectors("term_vector", extent) as (start, lane):
                yield FoldStep(start // self.lanes, start + lane)

    def _term(self, e: Expr, step: FoldStep, padding: float | None, width: int) -> str:
        return self.value(e) if padding is None else self.padded(e, step.position, padding)
