"""Find the links of a long chain of maps that several kernels would each compute from its start.

A residual with a norm after each branch, `x = x + norm(branch(x))`, is in no kernel's epilogue, as
the norm needs whole rows. Inlined, the input of layer n would read the results of all n branches
before it: the work would be quadratic, and no two layers would have the same kernel. So a link is
stored once it draws on more than a few kernels, if a later link reads it too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from fusewright.ir.graph import Node, is_map

MAX_KERNELS = 2


def long_links(
    nodes: Sequence[Node],
    readers: Mapping[Node, Sequence[Node]],
    time: Mapping[Node, int],
    stored: Collection[Node],
) -> Iterator[Node]:
    """`time` is that of `fuse`: even in the kernel of an anchor, and odd between two of those."""
    drawn: dict[Node, dict[int, int]] = {}
    """For each node, the times of the kernels whose results it reads, and the largest of each."""
    for node in nodes:
        own: dict[int, int] = {}
        for when, size in (x for source in node.inputs for x in drawn[source].items()):
            own[when] = max(own.get(when, 0), size)
        is_in_memory, size = time[node] % 2 == 0 or node in stored, node.size.typical
        if not is_in_memory and is_map(node) and len({time[x] for x in readers.get(node, ())}) > 1:
            is_in_memory = sum(x >= size for x in own.values()) > MAX_KERNELS
            yield from [node] * is_in_memory
        drawn[node] = {time[node]: size} if is_in_memory else own
