"""The tail of a GPT-NeoX layer in 4 bits. The norm is a prologue, and three adds an epilogue."""

import fusewright as fw


def linear(x, words, scales, bias):
    return x @ fw.dequantize((words, scales), "q4f16_0") + bias


def dolly_block(attention, hidden, norm_weight, norm_bias, *weights):
    projection, up, down = weights[:3], weights[3:6], weights[6:]
    x = hidden.astype("float32")
    x = (x - x.mean(-1, keepdims=True)) * fw.rsqrt(fw.var(x, -1, keepdims=True) + 1e-5)
    x = (x * norm_weight + norm_bias).astype("float16")
    return linear(attention, *projection) + linear(fw.gelu(linear(x, *up)), *down) + hidden


def program():
    def layer(depth, columns):
        shapes = (depth // 8, columns), (depth // 32, columns), (columns,)
        return map(fw.spec, shapes, ("int32", "float16", "float16"))

    tokens, norm = fw.spec((1, "seq", 4096), "float16"), fw.spec((4096,))
    weights = *layer(4096, 4096), *layer(4096, 16384), *layer(16384, 4096)
    return fw.trace(dolly_block, tokens, tokens, norm, norm, *weights)
