"""The prefix cache: sequences that start alike share the pages of their common blocks.

A page is found by its tokens and by a digest of all the tokens before them. With blocks of 4, the
prompt `abcd efgh ijk` finds the page of `abcd` under the digest of nothing, and shares it. If the
pages under the digest of `abcd` hold `efxx` and `yyyy`, it copies the first, since it must write
there (copy on write), and computes from `g` on. A block is published as soon as it is scheduled, so
prompts that arrive together share it too: each layer writes a step's keys before it attends.

With invariant kernels every common prefix will do. With others, the last bits of a key depend on
the step that made it. A request that runs alone is then *exact*: its prompt is cut at fixed
positions, and it reuses only what those very steps made, so that the cache cannot change its reply.
"""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.engine.forward import Copy
from fusewright.engine.paging.kinds import PagedKV, kind_named
from fusewright.engine.paging.pool import Content, Size, common_length
from fusewright.engine.paging.sequence import Sequence


class PrefixCache:
    def __init__(self, pools: Mapping[str, Size], size: int, chunk: int):
        """A page holds `size` tokens, and a step has at most `chunk` of one sequence."""
        self.size, self._chunk = size, chunk
        self.kinds = [kind_named(name, size, pages) for name, pages in pools.items()]
        self._copies: list[Copy] = []

    def admit(self, sequence: Sequence, headroom: int | None) -> bool:
        """Resumes after the longest cached prefix, if all its tokens and `headroom` pages fit."""
        position, branch, found = self._longest_prefix(sequence)
        for kind in self.kinds if headroom is not None else ():
            needed = kind.pages_to_start(position, sequence.length, self._chunk, found[kind])
            if needed + (headroom or 0) * kind.can_rewind > kind.pool.available:
                return False
        sequence.computed = position
        if sequence.cached is None:
            sequence.cached, sequence.branch = position, branch
        sequence.exact_ends = tuple(x for x in sequence.cuts if x <= position and sequence.is_exact)
        for kind in self.kinds:
            self._copies += kind.resume(sequence, found[kind])
            sequence.published[kind.name] = position // self.size
        return True

    def reach(self, sequence: Sequence) -> int:
        """The position up to which there are pages for it."""
        return min(kind.reach(sequence) for kind in self.kinds)

    def extend(self, sequence: Sequence, end: int) -> None:
        """Gives it pages for a step that ends at `end`, and publishes the blocks that it fills."""
        whole = min(end, len(sequence.tokens)) // self.size * self.size
        for kind in self.kinds:
            self._copies += kind.extend(sequence, end)
            kind.pool.unwritten.update(self._publish(sequence, kind, whole))
        sequence.computed, sequence.undone = end, 0

    def extend_draft(self, sequence: Sequence, start: int, end: int) -> bool:
        """Lets a step that starts at `start` go on with a draft up to `end`, if pages are free.

        `settle` must follow. No page that holds drafted tokens is published before that.
        """
        if not all(kind.has_room_to_draft(sequence, end) for kind in self.kinds):
            return False
        for kind in self.kinds:
            self._copies += kind.extend_draft(sequence, start, end)
        sequence.computed = end
        return True

    def settle(self, sequence: Sequence, end: int) -> None:
        """Takes back the drafted tokens from `end` on. A recurrent state goes back further.

        The blocks that the rest has filled are published now, before they can leave a window.
        """
        sequence.computed = min([kind.settle(sequence, end) for kind in self.kinds], default=end)
        sequence.undone = end - sequence.computed
        whole = min(sequence.computed, len(sequence.tokens)) // self.size * self.size
        for kind in self.kinds:
            self._publish(sequence, kind, whole)

    def snapshot_cuts(self, sequence: Sequence) -> list[int]:
        """Where a step must end, so that a prompt that extends this one can resume there."""
        is_rewound = all(kind.can_rewind for kind in self.kinds)
        return [] if is_rewound else [(sequence.length - 1) // self.size * self.size]

    def release(self, sequence: Sequence) -> None:
        """Its pages stay in the cache until their memory is needed.

        A reply's last token is left out even if a draft has run it, since no plain step would have.
        """
        end = min(sequence.computed, max(len(sequence.tokens) - 1, sequence.prompt_length))
        for kind in self.kinds:
            self._publish(sequence, kind, end)
            kind.release(sequence)
        sequence.computed = sequence.undone = 0

    def forget(self, sequence: Sequence) -> None:
        """Keeps others from the pages of a sequence whose logits were not finite.

        On a device, a token's NaN also reaches the earlier tokens in its tile of attention.
        """
        for block, start in enumerate(range(0, len(sequence.tokens), self.size)):
            tokens = tuple(sequence.tokens[start : start + self.size])
            for kind in self.kinds:
                page, count = kind.pool.find(sequence.digest(block, self.size), tokens)
                if count == len(tokens):
                    kind.pool.forget(page)

    def take_copies(self) -> list[Copy]:
        """What must be copied before the planned step runs, in this order."""
        for kind in self.kinds:
            kind.pool.unwritten.clear()
        copies, self._copies = self._copies, []
        return [x for x in copies if x.source != x.target]

    def _publish(self, sequence: Sequence, kind: PagedKV, end: int) -> list[int]:
        offered = kind.offered(sequence, end)
        for block, page in offered.items():
            tokens = sequence.tokens[block * self.size : min((block + 1) * self.size, end)]
            parent = sequence.digest(block, self.size)
            kind.pool.publish(page, Content(parent, tuple(tokens), sequence.exact_ends))
            sequence.published[kind.name] = block + 1
        return [*offered.values()]

    def _longest_prefix(self, sequence: Sequence) -> tuple[int, int, dict[PagedKV, list[int]]]:
        """Where it can resume, how far any kind knows it, and for each the page of each block.

        The last token always runs again, because its logits are not kept.
        """
        found: dict[PagedKV, list[int]] = {kind: [] for kind in self.kinds}
        gaps = dict.fromkeys(self.kinds, -1)
        """The last block that a kind does not have whole."""
        best, branch, last = 0, 0, 0 if sequence.is_scored else len(sequence.tokens) - 1
        for block, start in enumerate(range(0, last, self.size)):
            counts = {}
            for kind in self.kinds:
                page, counts[kind] = self._find(sequence, kind, block)
                found[kind].append(page)
            end = start + min(counts.values())
            branch = start + most if (most := max(counts.values())) else branch
            if sequence.is_exact:
                end = max((x for x in sequence.cuts if x <= end), default=0)
            # Part of a block is copied before the step, so it must be written and rewindable.
            is_possible = end % self.size == 0 or all(
                x.can_rewind and found[x][-1] not in x.pool.unwritten for x in self.kinds
            )
            if end > start and is_possible and all(gaps[x] < x.first_block(end) for x in gaps):
                best = end
            gaps |= {kind: block for kind, count in counts.items() if count < self.size}
            if any(gaps[kind] >= kind.first_block(last) for kind in gaps):
                break
        return best, branch, found

    def _find(self, sequence: Sequence, kind: PagedKV, block: int) -> tuple[int, int]:
        start = block * self.size
        tokens = tuple(sequence.tokens[start : min(start + self.size, len(sequence.tokens) - 1)])
        page, count = kind.pool.find(sequence.digest(block, self.size), tokens)
        if count and sequence.is_exact:
            alike = common_length(kind.pool.contents[page].exact_ends, sequence.cuts)
            count = max(min(count, [0, *sequence.cuts][alike] - start), 0)
        return page, count
