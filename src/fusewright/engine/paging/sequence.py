"""A sequence of tokens, as the scheduler and the cache see it."""

from __future__ import annotations

import hashlib
from array import array
from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, and the sampled tokens that the host has read."""
    remaining: int
    """How many more it may get. With 0 from the start, it wants the logits of every token."""
    namespace: bytes = b""
    """Only sequences with the same namespace share pages."""
    adapter: int = 0
    is_streamed: bool = False
    is_chat: bool = False
    may_speculate: bool = False
    is_paused: bool = False
    """Whether its reader is behind. It then holds no pages, and no place in the queue."""
    cuts: list[int] = field(default_factory=list)
    """Positions that no step may cross."""
    is_exact: bool = False
    """Whether it has run alone so far, in the very steps that its `cuts` give."""
    exact_ends: tuple[int, ...] = ()
    """Where those steps ended."""

    computed: int = 0
    """The tokens whose state is written, or will be by a step that is queued."""
    undone: int = 0
    """The tokens before its last that must run again, as a refused draft took their state along."""
    drafted: int = 0
    accepted: int = 0
    """How many drafted tokens have run, and how many of those it has kept."""
    cached: int | None = None
    """How many tokens it found in the cache when it first ran."""
    branch: int = 0
    """Where its prompt parted from all cached ones then. Further prompts may part there too."""
    unread: int = 0
    """The tokens that queued steps sample for it."""
    source: int = 0
    """The place of the last of those among its step's tokens."""
    pages: dict[str, list[int]] = field(default_factory=dict)
    """By kind of state, its pages. A block that has left its window has page 0."""
    snapshots: dict[int, int] = field(default_factory=dict)
    """By block, a page with the recurrent states at the end of that block."""
    backup: tuple[int, int] | None = None
    """While a draft runs, a position before it, and a page with the recurrent states there."""
    published: dict[str, int] = field(default_factory=dict)
    """By kind, the first block that it has not offered to others."""
    _digests: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length, self.is_scored = len(self.tokens), not self.remaining

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def is_decoding(self) -> bool:
        return self.prompt_length < self.length == self.computed + self.undone + 1

    def digest(self, block: int, size: int) -> bytes:
        """Names the namespace, and all the tokens before a block."""
        digests = self._digests
        if not digests:
            digests.append(hashlib.blake2b(self.namespace, digest_size=24, person=b"root").digest())
        for start in range((len(digests) - 1) * size, block * size, size):
            tokens = array("i", self.tokens[start : start + size]).tobytes()
            digests.append(hashlib.blake2b(digests[-1] + tokens, digest_size=24).digest())
        return digests[block]
