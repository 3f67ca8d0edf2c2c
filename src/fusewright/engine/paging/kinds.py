"""The kinds of state: which pages a sequence needs of each, and from where it can go on.

Keys and values can be rewound to any token, as attention masks what lies past it. A recurrent state
cannot, so a copy of it, a *snapshot*, is cached at the end of a block. Another copy, a *backup*, is
made before a draft runs. If any of the draft is refused, the sequence goes on from the backup.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.engine.forward import Copy
from fusewright.engine.paging.pool import PagePool, Size
from fusewright.engine.paging.sequence import Sequence
from fusewright.models.state import RECURRENT, WINDOW

SNAPSHOT_TOKENS = 1024
"""A budget has room for a recurrent state for each so many tokens."""
_NO_PAGES = Size(0, 0, 0)


class PagedKV:
    can_rewind = True

    def __init__(self, name: str, size: int, pages: Size):
        self.name, self.size, self.pool = name, size, PagePool(pages)
        self._window = int(name.removeprefix(WINDOW)) if name.startswith(WINDOW) else None

    def most_pages(self, length: int, chunk: int) -> int:
        """The most that a sequence of this length holds at once."""
        whole = self._blocks(length)
        return min(whole, self._blocks(self._window + chunk) + 1) if self._window else whole

    def first_block(self, position: int) -> int:
        """The first block that a sequence needs, to go on from a position."""
        return max(position - self._window + 1, 0) // self.size if self._window else 0

    def resume(self, sequence: Sequence, found: list[int]) -> Iterator[Copy]:
        """Shares the whole blocks of `found`, and copies one that the sequence will write to."""
        first, (whole, rest) = (
            self.first_block(sequence.computed),
            divmod(sequence.computed, self.size),
        )
        pages = sequence.pages[self.name] = [0] * first + found[first:whole]
        for page in pages[first:]:
            self.pool.hold(page)
        if rest:
            pages.append(self.pool.take())
            yield Copy(self.name, found[whole], pages[-1], rest)

    def pages_to_start(self, position: int, length: int, chunk: int, found: list[int]) -> int:
        """How many available pages it takes to resume at `position`, and reach `length`."""
        shared = found[self.first_block(position) : position // self.size]
        return self.most_pages(length, chunk) - sum(map(self.pool.is_held, shared))

    def reach(self, sequence: Sequence) -> int:
        """Gives back the pages that have left the window, and says how far there is room."""
        pages = sequence.pages[self.name]
        for block in reversed(range(self.first_block(sequence.computed))):
            if not pages[block]:
                break
            self.pool.drop(pages[block], is_worth_keeping=self._is_resumed_from(sequence, block))
            pages[block] = 0
        return (len(pages) + self.pool.available) * self.size

    def has_room_to_draft(self, sequence: Sequence, end: int) -> bool:
        return self._blocks(end) <= len(sequence.pages[self.name]) + self.pool.available

    def extend_draft(self, sequence: Sequence, start: int, end: int) -> list[Copy]:
        return self.extend(sequence, end)

    def settle(self, sequence: Sequence, end: int) -> int:
        """Takes back what lies past `end`, and says where the state then ends."""
        return end

    def extend(self, sequence: Sequence, end: int) -> list[Copy]:
        pages = sequence.pages[self.name]
        while len(pages) * self.size < end:
            pages.append(self.pool.take())
        return []

    def offered(self, sequence: Sequence, end: int) -> dict[int, int]:
        """By block, the pages that others could use up to `end`, and that they cannot find yet."""
        blocks = range(sequence.published[self.name], self._blocks(end))
        return {block: page for block in blocks if (page := sequence.pages[self.name][block])}

    def release(self, sequence: Sequence) -> None:
        """The last pages go first, and so are evicted before the prefix that leads to them."""
        for page in filter(None, reversed(sequence.pages.pop(self.name))):
            self.pool.drop(page)

    def _is_resumed_from(self, sequence: Sequence, block: int) -> bool:
        """Whether a later prompt is likely to need a block that has left the window.

        One with the same system prompt parts where this one did. A next turn parts within the last
        few tokens of the prompt, if its template writes the reply in another way.
        """
        ends = sequence.branch, sequence.prompt_length
        return any(self.first_block(x - self.size) <= block < self._blocks(x) for x in ends)

    def _blocks(self, length: int) -> int:
        return -(-length // self.size)


class Recurrent(PagedKV):
    """A sequence has one page for its live states, and keeps its latest snapshot."""

    can_rewind = False

    def most_pages(self, length: int, chunk: int) -> int:
        return 3 + length // SNAPSHOT_TOKENS

    def first_block(self, position: int) -> int:
        return max(position // self.size - 1, 0)

    def resume(self, sequence: Sequence, found: list[int]) -> Iterator[Copy]:
        (page,) = sequence.pages[self.name] = [self.pool.take()]
        if sequence.computed:
            yield Copy(self.name, found[self.first_block(sequence.computed)], page, self.size)

    def pages_to_start(self, position: int, length: int, chunk: int, found: list[int]) -> int:
        return 1

    def reach(self, sequence: Sequence) -> int:
        return sequence.length

    def extend(self, sequence: Sequence, end: int) -> list[Copy]:
        """If the last step ended a block, it takes a snapshot before the next one runs."""
        blocks, rest = divmod(sequence.computed, self.size)
        if rest or blocks <= sequence.published[self.name]:
            return []
        for block, page in sequence.snapshots.items():
            self.pool.drop(page, is_worth_keeping=(block + 1) * self.size <= sequence.prompt_length)
        sequence.snapshots = {blocks - 1: self.pool.take()} if self.pool.available else {}
        live = sequence.pages[self.name][0]
        return [Copy(self.name, live, page, self.size) for page in sequence.snapshots.values()]

    def has_room_to_draft(self, sequence: Sequence, end: int) -> bool:
        return bool(sequence.backup or self.pool.available)

    def extend_draft(self, sequence: Sequence, start: int, end: int) -> list[Copy]:
        if sequence.backup:
            return []
        sequence.backup = start, self.pool.take()
        return [Copy(self.name, sequence.pages[self.name][0], sequence.backup[1], self.size)]

    def settle(self, sequence: Sequence, end: int) -> int:
        if sequence.backup:
            (position, spare), live = sequence.backup, sequence.pages[self.name]
            if end < sequence.computed:
                end, live[0], spare = position, spare, live[0]
            self.pool.drop(spare)
            sequence.backup = None
        return end

    def offered(self, sequence: Sequence, end: int) -> dict[int, int]:
        blocks = range(sequence.published[self.name], end // self.size)
        return {block: page for block, page in sequence.snapshots.items() if block in blocks}

    def release(self, sequence: Sequence) -> None:
        self.settle(sequence, sequence.computed)
        for page in (*sequence.snapshots.values(), *sequence.pages.pop(self.name)):
            self.pool.drop(page)
        sequence.snapshots = {}


def kind_named(name: str, size: int, pages: Size = _NO_PAGES) -> PagedKV:
    return (Recurrent if name == RECURRENT else PagedKV)(name, size, pages)
