"""A 4-bit matmul and its bias, as one launch for any length."""

import fusewright as fw


def dequant_matmul_bias(words, scales, x, bias):
    return x @ fw.dequantize((words, scales), "q4f16_0") + bias


def program():
    return fw.trace(
        dequant_matmul_bias,
        fw.spec((512, 12288), "int32"),
        fw.spec((128, 12288), "float16"),
        fw.spec((1, "seq", 4096), "float16"),
        fw.spec((12288,), "float16"),
    )
