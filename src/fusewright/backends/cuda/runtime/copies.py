"""Small copies as kernels, for those between one decode step and the next.

Each step brings its inputs in, feeds its tokens to the next, and sends them to the host. On an H200
the driver's copies take about 13 µs for that, and these kernels about 2, since each starts while
the one before it runs (PDL). Data from the host travel as the launch's arguments. The kernels are
PTX, because a saved executable runs with no NVRTC.
"""

from __future__ import annotations

from fusewright.backends.cuda.runtime.launch import Cubin

WORD, MAX_BYTES = 4, 4072
"""A kernel's arguments may have 4 KiB in all."""

_KERNEL = """
.version 7.8
.target sm_90
.address_size 64
.visible .entry {name}(.param .u64 to, .param .u32 size, .param {source}) {{
    .reg .b64 target, source, offset;
    .reg .b32 at, end, word;
    .reg .pred is_inside;
    griddepcontrol.launch_dependents;
    mov.u32 at, %tid.x;
    shl.b32 at, at, 2;
    cvt.u64.u32 offset, at;
    ld.param.u32 end, [size];
    setp.lt.u32 is_inside, at, end;
    ld.param.u64 target, [to];
    add.u64 target, target, offset;
    {locate};
    add.u64 source, source, offset;
    griddepcontrol.wait;
    @is_inside ld.{space}.b32 word, [source];
    @is_inside st.global.b32 [target], word;
    ret;
}}
"""


def _kernel(name: str, source: str, locate: str, space: str) -> Cubin:
    ptx = _KERNEL.format(name=name, source=source, locate=locate, space=space)
    return Cubin(ptx.encode(), name, 1024, 0, pdl=True)


COPY = _kernel("copy_words", ".u64 from", "ld.param.u64 source, [from]", "global")
"""It takes the target's address, the bytes, and the source's address. One block does it all."""
PUT = _kernel("put_words", f".align 8 .b8 data[{MAX_BYTES}]", "mov.u64 source, data", "param")
"""The same, with the data themselves in place of the source's address."""


def fits(size: int, *addresses: int) -> bool:
    return 0 < size <= MAX_BYTES and not any(x % WORD for x in (size, *addresses))
