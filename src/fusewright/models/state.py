"""What layers remember from step to step, as tensor code. Models never see pages.

A step is a flat list of tokens, in which each sequence has one run. A layer asks for one of three
kinds of state, and each state is a donated argument whose first axis counts pages:

    kv          keys or values, [pages, KV heads, PAGE, size]
    windowN     the same for a sliding window of N tokens, whose older pages are given back
    recurrent   one state for each sequence, [pages, ...]

All the states of a kind share its page numbers. Paged KV is a gather through a block table: if a
sequence's row of the table is [7, 3], its token 40 lies in slot 8 of page 3. The compiler fuses
that gather into attention.

A compressed cache has one entry for each group of `rate` tokens. It lies in the page of the group's
last token, and so is shared and rewound with that token. Its pages have PAGE / rate slots, or one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeAlias

from fusewright.ir.dtypes import F32, I32, DType
from fusewright.tensor.arrange import arange, materialize, repeat
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.pointwise import maximum, where
from fusewright.tensor.scan import scan
from fusewright.tensor.trace import Spec, dim, spec

PAGE = 32
"""The tokens in a page."""
FULL, WINDOW, RECURRENT = "kv", "window", "recurrent"
KEPT = "kept"
"""A multi-token head's argument with the model's hidden states: its last state of the kind kv."""
TOKENS, SEQUENCES, BLOCKS = (dim(name, min=1) for name in ("tokens", "sequences", "blocks"))

Declare: TypeAlias = Callable[[str, Spec], Tensor]


class States:
    """The states of one forward pass, and the arguments that say where a step's tokens lie."""

    def __init__(self, new_input: Declare, new_state: Declare, positions: Tensor):
        self._new_state, self._positions, self._numbers = new_state, positions, count()
        self._new_input, self._inputs = new_input, dict[str, Tensor]()
        self.updated: list[Tensor] = []
        """Each state so far, with the step written in."""

    def of_each_token(self, name: str) -> Tensor:
        """int32 [tokens], from an argument that has a value for each sequence."""
        return self._input(name, SEQUENCES)[self._sequences()]

    def append(self, new: Tensor, dtype: DType, window: int | None = None, rate: int = 1) -> Tensor:
        """Writes [tokens, heads, size] into a new paged state.

        It gives all that each token's sequence holds there, as [tokens, heads, capacity, size].
        What lies past a token's position or before its window is garbage, and must be masked.
        With a `rate`, only the last token of each group writes, and the capacity counts groups.
        """
        kind, (_, heads, size) = f"{WINDOW}{window}" if window else FULL, new.shape
        pool = self._pool(kind, (heads, -(-PAGE // rate), size), dtype)
        pages, slots = self._input(f"{kind}.pages", TOKENS), self._positions % PAGE
        if rate == 1:
            pool = pool.at[Trusted((pages, slice(None), slots))].set(new, unique_indices=True)
        else:
            pages = where((self._positions + 1) % rate == 0, pages, -1)
            pool = pool.at[pages, :, slots // rate].set(new, unique_indices=True, mode="drop")
        self.updated.append(pool)
        table = self._input(f"{kind}.table", SEQUENCES, BLOCKS)[self._sequences()]
        held = pool[Trusted(table)]  # [tokens, blocks, heads, slots, size]
        held = held if rate == 1 else repeat(held, rate, axis=3)[:, :, :, :PAGE]
        held = held.swapaxes(1, 2).reshape(new.shape[0], heads, -1, size)
        last_tokens = arange(rate - 1, held.shape[2] + rate - 1, rate)
        return held if rate == 1 else held[Trusted((..., last_tokens, slice(None)))]

    def scan(
        self, step: Callable[[Any, Any], tuple[Any, Any]], shapes: Sequence[Sequence[int]], xs: Any
    ) -> Any:
        """`fw.scan` along each sequence's tokens, from the float32 carries that it last left.

        The carry is a tuple with these shapes, and a sequence starts from zeros.
        """
        offsets, slots = (
            self._input("offsets", SEQUENCES + 1),
            Trusted(self._input("slots", SEQUENCES)),
        )
        pools = [self._pool(RECURRENT, shape, F32) for shape in shapes]
        has_begun = self._positions[Trusted(offsets[:-1])] > 0
        first = (where(has_begun.reshape(-1, *[1] * (x.ndim - 1)), x[slots], 0) for x in pools)
        last, ys = scan(step, tuple(first), xs, offsets=offsets)
        for pool, carry in zip(pools, last, strict=True):
            self.updated.append(pool.at[slots].set(carry, unique_indices=True))
        return ys

    def handed_over(self, width: int, dtype: DType) -> tuple[Tensor, Callable[[Tensor], None]]:
        """For a multi-token head: float32 [tokens, width], and a function that takes its outputs.

        A token gets the model's hidden state at its position, from the page that KEPT.pages names.
        Where that is -1, it gets the head's own output at the position before.
        """
        kind, slots, before = f"{WINDOW}2", self._positions % PAGE, maximum(self._positions - 1, 0)
        kept = self._new_input(KEPT, spec((dim("kept_pages", min=1), 1, PAGE, width), dtype))
        theirs, pool = self._input(f"{KEPT}.pages", TOKENS), self._pool(kind, (PAGE, width), dtype)
        table = self._input(f"{kind}.table", SEQUENCES, BLOCKS)
        page = table[Trusted((self._input("sequences", TOKENS), before // PAGE))]
        own, given = (
            pool[Trusted((page, before % PAGE))],
            kept[Trusted((maximum(theirs, 0), 0, slots))],
        )

        def hand_on(outputs: Tensor) -> None:
            places = Trusted((self._input(f"{kind}.pages", TOKENS), slots))
            self.updated.append(pool.at[places].set(outputs.astype(dtype), unique_indices=True))

        return materialize(where(theirs[:, None] < 0, own, given).astype(F32)), hand_on

    def _input(self, name: str, *shape: Any) -> Tensor:
        if name not in self._inputs:
            self._inputs[name] = self._new_input(name, spec(shape, I32))
        return self._inputs[name]

    def _sequences(self) -> Trusted:
        return Trusted(self._input("sequences", TOKENS))

    def _pool(self, kind: str, shape: Sequence[int], dtype: DType) -> Tensor:
        pages = dim(f"{kind}_pages", min=1)
        return self._new_state(f"{kind}.{next(self._numbers)}", spec((pages, *shape), dtype))
