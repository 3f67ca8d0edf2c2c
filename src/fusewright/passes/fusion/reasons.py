"""Why a tensor is written to memory, which is why a kernel ends there."""

from __future__ import annotations

import os
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from fusewright.ir.graph import Node
from fusewright.passes.graph.structure import is_anchor, is_fold


class Reason(StrEnum):
    """Each value is the text that reports show. In it, "it" is the tensor that is stored."""

    RESULT = "it is a result"
    MATERIALIZED = "the program asks for it with fw.materialize"
    LONG_CHAIN = "each later kernel would compute it again, from the results of several others"
    TRIG_TABLE = "it is small and costly, and many kernels read it"

    # Updates.
    UPDATED = "it is updated in place"
    UPDATE_BASE = "it is then updated in place"
    REPEATED_POSITIONS = "positions may repeat, and the last write to each must win"
    SORTED = "a sort needs all of a row before it can place any element"
    OVERWRITTEN = "an update then overwrites what it reads"
    NOT_DONATED = "the update's input is not donated"
    BASE_NEEDED_LATER = "the update's input is still needed afterwards"
    READS_OWN_BASE = "the update reads other elements of its own input"

    # Inlining it would make a kernel too large, or would repeat work.
    TOO_LONG = "its formula is too long to repeat in its reader"
    TOO_MANY_ARRAYS = "its kernel would take too many arrays"
    REPEATED_BY_LOOP = "its reader would compute it many times over"
    REPEATED_BY_TILES = "every tile of its reader would compute it again"
    REPEATED_PROLOGUE = "with several rows, every tile of the matmul would compute it again"
    PICKS_WEIGHT = "every tile of a matmul reads it, to find its weight"

    # Its reader cannot be an epilogue.
    GATHERED = "its reader gathers from it"
    TOO_MANY_PIECES = "its reader cuts it into too many pieces"
    DIFFERENT_ROWS = "its readers need different rows of it"
    COMBINES_TILES = "its reader combines elements that no tile holds together"
    COMBINES_ROWS = "its reader combines different rows of it"
    COMBINES_WEIGHTS = "its reader combines the results of different weights"
    COMBINES_PARTS = "its reader combines different parts of it"
    COMBINES_STEPS = "its reader does not take it a step at a time, in the scan's own tasks"

    # Tensors that the program does not have.
    SORTED_ROWS = "rows that choose the same weight are brought together, to share its tiles"
    REPACKED = "it is bound"
    VERIFIED = "it is compared"


class ReadLater(NamedTuple):
    """The tensor is stored for a reader that runs in a later kernel."""

    reader: Node

    def __str__(self) -> str:
        op, at = self.reader.origin.op, self.reader.origin.at
        name = f"`{op}`" + (f" at {os.path.basename(at.file)}:{at.line}" if at else "")
        if is_anchor(self.reader):
            return f"every tile of {name} reads it"
        return f"{name} {'reduces it across tiles' if is_fold(self.reader) else 'reads it later'}"


Why: TypeAlias = Reason | ReadLater
