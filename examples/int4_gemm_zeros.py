"""Signed nibbles packed along the columns, with scales and zeros. Every size is dynamic."""

import fusewright as fw


def int4_gemm_zeros(a, packed, scales, zeros):
    codes = fw.stack([(packed << 4) >> 4, packed >> 4], -1).reshape(-1, 128, scales.shape[1])
    weight = codes.astype("float32") * scales[:, None] + zeros[:, None]
    return a @ weight.astype("float16").reshape(a.shape[1], scales.shape[1])


def program():
    k, n = fw.dim("k", multiple_of=128), fw.dim("n", multiple_of=2)
    groups = fw.spec((k // 128, n), "float16")
    a, packed = fw.spec(("m", k), "float16"), fw.spec((k, n // 2), "int8")
    return fw.trace(int4_gemm_zeros, a, packed, groups, groups)
