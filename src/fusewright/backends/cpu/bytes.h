/* Matmuls of byte codes by activations that are quantized to int8, a block of depth at a time.
 *
 * A lane of codes holds four steps of depth for one column, as unsigned bytes.
 * A record is one row's block, in words: its int8 values, their scale, and then their sums over
 * the whole block, its halves and its quarters, as far as the kernel's weights need them. */
#pragma once
#include "functions.h"

enum { BLOCK = 32, QUADS = BLOCK / 4, SCALE = QUADS, SUMS = SCALE + 1 };

typedef i16 vhalves __attribute__((vector_size(4 * W)));
typedef u8 vbytes __attribute__((vector_size(4 * W)));

#ifdef X86
#define BINARY(V, text, a, b)                                                                    \
    ({ V y_; __asm__(text " %2, %1, %0" : "=v"(y_) : "v"(a), "v"(b)); y_; })
INLINE vhalves dot_pairs(vu32 codes, vi32 x) { return BINARY(vhalves, "vpmaddubsw", codes, x); }
INLINE vi32 add_pairs(vhalves x, i16 by) { return BINARY(vi32, "vpmaddwd", x, (vhalves){0} + by); }
INLINE vu32 look_up_bytes(vu32 table, vu32 keys) { return BINARY(vu32, "vpshufb", table, keys); }
#else
INLINE vhalves dot_pairs(vu32 codes, vi32 x) {
    vhalves even = (vhalves)(codes & 0xff00ff), odd = (vhalves)(codes >> 8 & 0xff00ff);
    return even * ((vhalves)x << 8 >> 8) + odd * ((vhalves)x >> 8);
}
INLINE vi32 add_pairs(vhalves x, i16 by) { return (((vi32)x << 16 >> 16) + ((vi32)x >> 16)) * by; }
INLINE vu32 look_up_bytes(vu32 table, vu32 keys) {
    vbytes found;
    UNROLL for (int i = 0; i < 4 * W; i++) found[i] = ((vbytes)table)[((vbytes)keys)[i] & 15];
    return (vu32)found;
}
#endif

/* Sixteen bytes, as `look_up_bytes` wants them. */
#define TABLE_WORD(l, words) words[(l) % 4]
#define BYTE_TABLE(...) ({ const u32 t_[] = {__VA_ARGS__}; (vu32){LANES(TABLE_WORD, t_)}; })

/* The one place that multiplies: `sum` plus the four-way dot products of `count` vectors of codes,
 * each below 2**bits, with as many words of int8 values from -127 to 127. */
INLINE vi32 dot_bytes(vi32 sum, const vu32 *codes, const i32 *x, const int count, const int bits) {
#ifdef __AVX512VNNI__
    UNROLL for (int i = 0; i < count; i++)
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes[i]), "v"(splat_i32(x[i])));
#else
    /* Sixteen bits hold the sum of `run` pairs of products. Whole bytes go a nibble at a time. */
    const int run = bits <= 4 || bits == 8 ? QUADS : 128 >> bits;
    vhalves low = {0}, high = {0};
    UNROLL for (int i = 0; i < count; i++) {
        low += dot_pairs(bits == 8 ? codes[i] & 0x0f0f0f0f : codes[i], splat_i32(x[i]));
        if (bits == 8) high += dot_pairs(codes[i] >> 4 & 0x0f0f0f0f, splat_i32(x[i]));
        if ((i + 1) % run == 0 || i + 1 == count) sum += add_pairs(low, 1), low = (vhalves){0};
    }
    if (bits == 8) sum += add_pairs(high, 16);
#endif
    return sum;
}

/* Adds one block's share to `vectors` sums of a row. The block is cut into `spans`, and in each a
 * weight is `(code - zero) * scale + offset`. `offsets` may be null. */
INLINE void add_block(f32 *sums, const i32 *record, const vu32 *codes, const vf32 *scales,
                      const vf32 *offsets, const int vectors, const int spans, const int zero,
                      const int bits) {
    const int count = QUADS / spans;
    vf32 shares[vectors];
    UNROLL for (int v = 0; v < vectors; v++)
        UNROLL for (int s = 0; s < spans; s++) {
            vi32 total = splat_i32(record[SUMS + spans - 1 + s]);
            vi32 dot = dot_bytes(total * -zero, codes + v * QUADS + s * count, record + s * count,
                                 count, bits);
            vf32 share = CONVERT(dot, vf32) * scales[v * spans + s];
            if (offsets) share += CONVERT(total, vf32) * offsets[v * spans + s];
            shares[v] = s ? shares[v] + share : share;
        }
    vf32 scale = (vf32)splat_i32(record[SCALE]);
    UNROLL for (int v = 0; v < vectors; v++)
        store_f32(sums + v * W, load_f32(sums + v * W, W) + shares[v] * scale, W);
}

/* Writes the records of a row, `stride` words apart. `x` has room to fill its last block. */
INLINE void quantize_row(i32 *record, i64 stride, f32 *x, i64 length, const int spans) {
    for (i64 i = length; i % BLOCK; i++) x[i] = 0;
    for (i64 i = 0; i < length; i += BLOCK, record += stride) {
        /* As integers, sizes keep their order, and a NaN is the greatest: it becomes the scale.
         * The least keeps the inverse finite. */
        vi32 top = (vi32)splat_f32(0x1p-119f), values[BLOCK / W];
        UNROLL for (int j = 0; j < BLOCK / W; j++)
            top = max_i32(top, (vi32)abs_f32(load_f32(x + i + j * W, W)));
        f32 size = ((vf32)max_lanes_i32(top))[0];
        ((f32 *)record)[SCALE] = size * (1.0f / 127);
        UNROLL for (int j = 0; j < BLOCK / W; j++) {
            vf32 rounded = load_f32(x + i + j * W, W) * (127 / size) + 0x1.8p23f;
            values[j] = (vi32)rounded - 0x4b400000;
            store_i8((i8 *)record + j * W, values[j], W);
        }
        i32 *sums = record + SUMS;
        UNROLL for (int s = 0; s < spans; s++) {
            vi32 total = {0};
            UNROLL for (int j = 0; j < BLOCK / W; j++)
                total += values[j] & ((IOTA(vi32) + j * W) / (BLOCK / spans) == s);
            sums[spans - 1 + s] = sum_lanes_i32(total)[0];
        }
        UNROLL for (int s = spans - 2; s >= 0; s--) sums[s] = sums[2 * s + 1] + sums[2 * s + 2];
    }
}
