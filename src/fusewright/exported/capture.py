"""Traces a module's logits for one sequence of symbolic length, to ATen operations.

Python that branches on the length leaves no trace in the graph, but torch keeps each such test as a
*guard*. The graph is right for the lengths that pass them all. So if a model turns to sparse
attention past 2048 tokens, it runs here for up to 2048.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import takewhile
from types import FrameType
from typing import Any

import numpy as np
import sympy
import torch
import transformers
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.overrides import TorchFunctionMode

from fusewright.collector import collector_paused
from fusewright.errors import Error, Location
from fusewright.exported import complex_pairs
from fusewright.exported.longest import Longest
from fusewright.exported.module import quietly, summary
from fusewright.frontends.aten.decompositions import decompositions
from fusewright.frontends.aten.table import Unsupported
from fusewright.ir.dtypes import Array

EXAMPLE_LENGTH = 11
USUAL_LIMIT = 1 << 20
"""For a model that states none."""
MAX_POSITIONS = 1 << 24
"""float32 holds every position up to this."""
_LENGTH_SETTINGS = "max_position_embeddings", "max_seq_len", "max_target_positions"
_TRANSFORMERS = os.path.join(os.path.dirname(transformers.__file__), "")
_WRAPPERS = os.path.join(_TRANSFORMERS, "utils", "")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Mul": np.multiply, "Pow": np.power, "Max": np.maximum, "Min": np.minimum},
    **{"FloorDiv": np.floor_divide, "Mod": np.mod, "PythonMod": np.mod},
    **{"Equality": np.equal, "LessThan": np.less_equal, "GreaterThan": np.greater_equal},
    **{"Unequality": np.not_equal, "StrictLessThan": np.less, "StrictGreaterThan": np.greater},
    **{"And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not},
}
"""By the name of its class, what each operation in a guard computes."""


@dataclass(frozen=True)
class Capture:
    """The graph takes token ids [1, length], and then the module's tensors of these `names`.

    Its results are the logits, and the tensors that were taken to hold 0, 1, ... length - 1.
    """

    module: Any
    graph: torch.fx.GraphModule
    names: list[str]
    vocabulary: int
    hidden_size: int
    max_positions: int
    short_length: int | None
    """The graph holds for a `max_seq_len` up to this, if there is another for longer ones."""


@collector_paused()
def capture(module: Any, longer_than: int | None = None) -> Capture:
    """`longer_than` is the `short_length` of the first capture, to get the graph beyond it."""
    text = module.config.get_text_config(decoder=True)
    stated = (getattr(text, name, None) for name in _LENGTH_SETTINGS)
    limit = min(next((x for x in stated if type(x) is int and x > 0), USUAL_LIMIT), MAX_POSITIONS)
    for name, table in module.named_modules():  # RoBERTa's positions start after its padding's.
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limit = min(limit, table.num_embeddings - table.padding_idx - 1)
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    shape_env = symbolic_shapes.ShapeEnv()
    fake = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    sizes = [symbolic_shapes.DimDynamic.STATIC, symbolic_shapes.DimDynamic.DYNAMIC]
    example = torch.empty(1, min(EXAMPLE_LENGTH, max(limit, 2)), dtype=torch.int64)
    ids = fake.from_tensor(
        example, symbolic_context=symbolic_shapes.StatelessSymbolicContext(sizes)
    )
    with fake:
        empty = [torch.empty(x.shape, dtype=x.dtype) for x in tensors.values()]
    watcher = _Watcher(shape_env, Longest(range((longer_than or 0) + 1, limit + 1)))

    def logits(ids: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
        with watcher.watching(get_proxy_mode().tracer.graph):
            # With no mask, transformers would search the positions for packed sequences.
            given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
            named = dict(zip(tensors, values, strict=True))
            result = torch.func.functional_call(module, named, (), given, tie_weights=False)
        return [result["logits"] if isinstance(result, dict) else result[0], *watcher.positions]

    functional = dispatch_functionalize(logits, FunctionalTensorMode())
    try:
        with quietly(), torch.no_grad(), _compiling_state_context():
            graph = make_fx(functional, decompositions(), "symbolic")(ids, *empty)
    except Exception as error:
        raise _cannot_trace(error) from error
    output = graph.graph.output_node().args[0][0].meta["val"]
    if output.ndim != 3 or not isinstance(output.shape[2], int):
        raise Unsupported(f"its logits have the shape {list(output.shape)}")
    limit = _longest_traced(shape_env.guards, watcher.places, ids.shape[1].node, limit)
    reach = min((x - 1 for x in watcher.longest.changes if x <= limit), default=None)
    if longer_than and reach:
        raise Unsupported(f"its RoPE changes after {longer_than} tokens, and again after {reach}")
    width = module.get_input_embeddings().weight.shape[-1]
    return Capture(module, graph, list(tensors), output.shape[2], width, limit, reach)


class _Watcher(TorchFunctionMode):  # type: ignore[misc]
    """Notes the lines in transformers of each node and guard, and stands in for some functions."""

    def __init__(self, shape_env: Any, longest: Longest):
        super().__init__()
        self._guards, self.longest = shape_env.guards, longest
        self.positions: list[torch.Tensor] = []
        """The tensors whose maximum `longest` stood for. The lowering proves that it may."""
        self.places: dict[int, Location | None] = {}
        """By its number, the line of each guard that one of torch's functions made."""

    def watching(self, graph: torch.fx.Graph) -> _Watcher:
        self._graph = graph
        return self

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn is torch.max and len(args) == 1 and not kwargs and args[0].dtype == torch.int64:
            self.positions.append(args[0])
            return self.longest
        known = len(self._guards)
        result = complex_pairs.MAKERS.get(fn, fn)(*args, **kwargs or {})
        new = [*takewhile(lambda x: "stack_trace" not in x.meta, reversed(self._graph.nodes))]
        if new or len(self._guards) > known:
            lines = _own_lines(traceback.walk_stack(sys._getframe()))
            stack = "\n".join(f'File "{x.file}", line {x.line}' for x in reversed(lines))
            for node in new:
                node.meta["stack_trace"] = "" if node.op == "placeholder" else stack
            self.places |= dict.fromkeys(range(known, len(self._guards)), next(iter(lines), None))
        return result


def _own_lines(frames: Iterable[tuple[FrameType, int]]) -> list[Location]:
    lines = (Location(frame.f_code.co_filename, number) for frame, number in frames)
    return [x for x in lines if x.file.startswith(_TRANSFORMERS) and _WRAPPERS not in x.file]


def _cannot_trace(error: Exception) -> Error:
    lines = _own_lines(traceback.walk_tb(error.__traceback__))
    problem = f"torch cannot trace this line: {summary(error)}"
    if isinstance(error, symbolic_shapes.GuardOnDataDependentSymNode):
        problem = "this line makes Python's control flow depend on a tensor's values"
    return Unsupported(problem, at=lines[-1] if lines else None)


def _longest_traced(
    guards: list[Any], places: dict[int, Location | None], size: Any, longest: int
) -> int:
    """The greatest length, up to `longest`, such that all up to it pass the guards.

    torch's own operations ask whether a size equals another, to pick strides or to broadcast. Such
    a guard excludes single lengths at which the graph is no different, so it is passed over.
    """
    length, lengths = size._expr, np.arange(2, longest + 1)  # noqa: SLF001
    for number, guard in enumerate(guards):
        test = guard.expr
        if isinstance(test, sympy.Ne) and (test.lhs - test.rhs).is_polynomial(length):
            continue
        failing = lengths[~_evaluated(test, lengths)] if test.free_symbols == {length} else lengths
        if failing.size and failing[0] <= size.hint:
            problem = f"this line depends on the sequence's length, and needs {test}"
            problem = problem.replace(length.name, "length")
            if isinstance(test, sympy.Eq) and test.lhs == length:
                problem = (
                    "this line has other operations for each length, as a loop over tokens has"
                )
            raise Unsupported(problem, at=places.get(number) or _place_of(guard))
        longest = min([longest, *(int(x) - 1 for x in failing[:1])])
    return longest


def _evaluated(e: Any, lengths: Array) -> Any:
    """A SymPy expression of the length, for each of `lengths`."""
    if e.is_Symbol or e.is_Number:
        return lengths if e.is_Symbol else float(e)
    if (function := _FUNCTIONS.get(type(e).__name__)) is None:
        raise Unsupported(f"its code depends on the length by way of {type(e).__name__}")
    operands = [_evaluated(x, lengths) for x in e.args]
    return reduce(function, operands) if operands[1:] else function(operands[0])


def _place_of(guard: Any) -> Location | None:
    frame = guard.sloc.framework_loc
    return Location(frame.filename, frame.lineno) if hasattr(frame, "filename") else None
