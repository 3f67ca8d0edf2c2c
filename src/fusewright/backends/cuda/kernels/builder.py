"""One CUDA kernel in the making: its warps, its place in a chain of launches, its MMA operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from fusewright.backends.cuda.kernels.dialect import CUDA
from fusewright.backends.simt.builder import KernelBuilder, Tile
from fusewright.backends.simt.vectors import LANES, is_contiguous, lane, width_of
from fusewright.backends.triton.gpus import Gpu
from fusewright.ir import build, dtypes
from fusewright.ir.dtypes import F32, U8, U32, DType
from fusewright.ir.expr import Expr, find
from fusewright.ir.index import ZERO, Index, Var, ceil_div, clamp, delinearize, product
from fusewright.ir.minifloats import value_behind
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import KernelSpec, Store

WARP, QUAD, MMA_ROWS = 32, 4, 8
"""The lanes of a warp lie in eight quads. Quad g holds row g of each operand of an MMA."""
VECTOR = 8
"""The 16-bit floats in the widest load."""


class CudaBuilder(KernelBuilder):
    def __init__(self, spec: KernelSpec, gpu: Gpu, threads: int, blocks_per_sm: int):
        super().__init__(spec, CUDA, threads)
        self.bound, self.blocks_per_sm = spec.bound, blocks_per_sm
        self.scratch = self.counters = ZERO
        """The floats and the counters that blocks exchange their partial sums through."""
        self.headers = ["ptx.h", "prelude.h"]
        self.definitions: list[str] = []
        self._converts_fp8, self._divides_fast = gpu.has_wgmma, False
        self.line("pdl_launch_dependents();")

    @property
    def source(self) -> str:
        includes = "".join(f'#include "{name}"\n' for name in self.headers)
        includes += "".join(f"{line}\n" for line in self.definitions)
        return f"{includes}\nKERNEL({self.threads}, {self.blocks_per_sm}) {super().source}"

    @contextmanager
    def tasks(self, **extents: Index) -> Iterator[tuple[Index, ...]]:
        with self.early_tasks(**extents) as at:
            self.pdl_wait()
            yield at

    @contextmanager
    def early_tasks(self, **extents: Index) -> Iterator[tuple[Index, ...]]:
        """The body starts while the previous launch still runs, and must call `pdl_wait`."""
        with super().tasks(**extents) as at:
            yield at

    @contextmanager
    def sparse_tasks(
        self, is_wanted: Callable[..., Expr], most: int, **extents: Index
    ) -> Iterator[tuple[Index, ...]]:
        """For a grid in which most points may have nothing to do. `is_wanted` takes a point.

        A block takes about 2 µs to start and end, even with no work. So about `most` blocks share
        the points, and each tests all of its own at once, with a lane for each. With 4 blocks,
        block 1 has the points 1, 5, 9 and so on, so that a run of wanted ones is spread over all.
        """
        counts = [*extents.values()]
        fewest = ceil_div(points := product(counts), WARP)
        with self.tasks(block=(count := fewest + clamp(clamp(points, most) - fewest))) as (block,):
            stride = self.let("blocks", count, count + 1)

            def point(number: Index) -> tuple[Index, ...]:
                flat = self.let("point", clamp(number, points - 1), points)
                return tuple(map(self.let, extents, delinearize(flat, counts), counts))

            with self.phase("Find which of this block's points have work."):
                own = block + self.thread % WARP * stride
                test = f"{self.index(own)} < {self.index(points)}"
                test += f" && {self.value(is_wanted(*point(own)))}"
                wanted, turn = self.variable("wanted", U32, f"ballot({test})"), self.name("turn")
            loop = f"for (idx {turn} = 0; {wanted}; {turn}++, {wanted} >>= 1) if ({wanted} & 1)"
            with self.block(loop):
                yield point(block + self.let("own_turn", turn, WARP) * stride)
                self.sync()  # The next point reuses the shared memory.

    def pdl_wait(self) -> None:
        self.line("pdl_wait();")

    @contextmanager
    def dividing_fast(self) -> Iterator[None]:
        """Allows division with an error of 2 ulp, far below that of a sum of 16-bit products."""
        self._divides_fast = True
        yield
        self._divides_fast = False

    def _operands(self, e: Expr) -> Sequence[Expr]:
        rounded = self._converts_fp8 and value_behind(e)
        return [rounded] if rounded else super()._operands(e)

    def _emit(self, e: Expr) -> str:
        width = width_of(e)
        if rounded := self._converts_fp8 and value_behind(e):
            text = CUDA.widen(CUDA.narrow(f"to_e4m3({self.value(rounded)})", U8, width), U8, width)
        elif self._divides_fast and e.op is Op.DIV and dtypes.widened(e.dtype) == F32:
            text = f"fast_divide({', '.join(self.value(x, width) for x in e.args)})"
        else:
            return super()._emit(e)
        return self.variable("v", e.dtype, text, width)

    def mma_place(self) -> tuple[Index, ...]:
        """This thread's warp, its quad in the warp, and its lane in the quad."""
        return self.split(warp=self.threads // WARP, quad=MMA_ROWS, quad_lane=QUAD)

    def load_for(self, stores: Sequence[Store], at: Mapping[Var, Index]) -> None:
        """Starts an epilogue's loads early, so that their latency is hidden."""
        read = (x for store in stores for x in (store.value, store.only_if, *store.place.children))
        self.load_early(*map(Rewriter(at), find(Op.LOAD, *read)))

    def load_early(self, *roots: Expr, only_bound: bool = False) -> None:
        """Starts here those loads of `roots` that depend on no other load."""
        for load in find(Op.LOAD, *roots):
            is_direct = not load.children and self.has_values(load.free - LANES.keys())
            if not is_direct or self.lookup(load) or (only_bound and load.attr not in self.bound):
                continue
            if dtypes.is_half(load.dtype) and lies_in_pairs(load, load.dtype, VECTOR):
                # Widening it here would wait for the load, so that is left to its first use.
                pairs = self.variable("pairs", U32, self.in_pairs(load, load.dtype), VECTOR // 2)
                self.remember(load, CUDA.widen(f"unpaired({pairs})", load.dtype, VECTOR))
            else:
                self.value(load)

    def copy_async(
        self,
        ring: Tile,
        word: Index,
        source: str,
        size: int,
        is_due: str = "1",
        is_alone: bool = True,
    ) -> None:
        """Bytes that are not alone in their sector go through L1, where the next copy finds it."""
        stage = f"&{self.array(ring.buffer)}[{self.index(word - word.offset)}]"
        kind = f"{size}, {'false' if is_alone and size == 2 * VECTOR else 'true'}"
        self.line(f"cp_async<{kind}>({stage}, {word.offset}, {source}, {is_due});")

    def in_pairs(self, e: Expr, dtype: DType, width: int = VECTOR) -> str:
        """A vector as words that each hold two 16-bit floats, which is how an MMA takes it."""
        if lies_in_pairs(e, dtype, width):
            return f"load_pairs<{width // 2}>({self.address(build.without_float_casts(e))})"
        lanes, pair = self.components(e, width), f"pair_{dtypes.SHORT_NAMES[dtype]}"
        packed = (f"{pair}({lanes[i]}, {lanes[i + 1]})" for i in range(0, width, 2))
        return CUDA.vector_of(CUDA.element(U32, width // 2), *packed)

    def pairs(self, role: str, e: Expr, dtype: DType, width: int = VECTOR) -> list[str]:
        """The same, word by word."""
        name = self.variable(role, U32, self.in_pairs(e, dtype, width), width // 2)
        return [CUDA.lanes(name, i, 1) for i in range(width // 2)]

    def mma(self, sums: str, left: Sequence[str], right: Sequence[str], dtype: DType) -> None:
        self.line(f"mma_{dtypes.SHORT_NAMES[dtype]}({', '.join([sums, *left, *right])});")

    def mma_sums(self, role: str, start: str = "") -> str:
        """An MMA's four accumulators: zeros, or copies of others."""
        values = ", ".join(f"{start}[{i}]" for i in range(4)) if start else "0"
        self.line(f"f32 {(name := self.name(role))}[4] = {{{values}}};")
        return name


def has_mma(gpu: Gpu, dtype: DType) -> bool:
    return dtype == dtypes.F16 or (dtype == dtypes.BF16 and gpu.has_bfloat16)


def lies_in_pairs(e: Expr, dtype: DType, width: int) -> bool:
    """Whether a vector lies in memory as an MMA takes it."""
    e = build.without_float_casts(e)
    if e.op is not Op.LOAD or e.dtype != dtype or width_of(e) != width:
        return False
    return is_contiguous(e.indices[0]) and (e.indices[0] - lane(width)) % width is ZERO
