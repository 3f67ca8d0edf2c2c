/* Matmuls of byte codes by activations that are quantized to int8, a block of depth at a time.
 *
 * A lane of codes holds four steps of depth for one column, as unsigned bytes.
 * In a block, an activation is `(value + middle) * scale`. Values span the block's own range, which
 * costs far less accuracy than a range that is the same on both sides of zero.
 * A record is one row's block, in words: its values, its scale, and then a pair of 16-bit integers
 * for the whole block, its halves and its quarters, as far as the kernel's weights need them. A
 * pair is the middle, and the sum of `value + middle`. */
#pragma once
#include "functions.h"

enum { BLOCK = 32, QUADS = BLOCK / 4, MOST_SPANS = 4, MOST_VECTORS = 2 };
enum { SCALE = QUADS, PAIRS }; /* in a record */

typedef i16 vhalves __attribute__((vector_size(4 * W)));
typedef u8 vbytes __attribute__((vector_size(4 * W)));

#ifdef X86
#define BINARY(V, text, a, b)                                                                    \
    ({ V y_; __asm__(text " %2, %1, %0" : "=v"(y_) : "v"(a), "v"(b)); y_; })
INLINE vhalves dot_pairs(vu32 codes, vi32 x) { return BINARY(vhalves, "vpmaddubsw", codes, x); }
INLINE vi32 dot_halves(vi32 a, vi32 b) { return BINARY(vi32, "vpmaddwd", a, b); }
INLINE vi32 larger(vi32 a, vi32 b) { return BINARY(vi32, "vpmaxsd", a, b); }
INLINE vu32 look_up_bytes(vu32 table, vu32 keys) { return BINARY(vu32, "vpshufb", table, keys); }
#else
INLINE vhalves dot_pairs(vu32 codes, vi32 x) {
    vhalves even = (vhalves)(codes & 0xff00ff), odd = (vhalves)(codes >> 8 & 0xff00ff);
    return even * ((vhalves)x << 8 >> 8) + odd * ((vhalves)x >> 8);
}
INLINE vi32 dot_halves(vi32 a, vi32 b) {
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}
INLINE vi32 larger(vi32 a, vi32 b) { return max_i32(a, b); }
INLINE vu32 look_up_bytes(vu32 table, vu32 keys) {
    vbytes found;
    UNROLL for (int i = 0; i < 4 * W; i++) found[i] = ((vbytes)table)[((vbytes)keys)[i] & 15];
    return (vu32)found;
}
#endif

/* Sixteen bytes, as `look_up_bytes` wants them. */
#define TABLE_WORD(l, words) words[(l) % 4]
#define BYTE_TABLE(...) ({ const u32 t_[] = {__VA_ARGS__}; (vu32){LANES(TABLE_WORD, t_)}; })

/* The primitive for each instruction set: `sum` plus the four-way dot products of `count` vectors
 * of codes, each below 2**bits, with as many words of int8 values. */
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
        if ((i + 1) % run && i + 1 < count) continue;
        sum += dot_halves((vi32)low, splat_i32(0x10001));
        low = (vhalves){0};
    }
    if (bits == 8) sum += dot_halves((vi32)high, splat_i32(0x100010));
#endif
    return sum;
}

/* What meets a record's pair: the sum of `count` vectors of codes, and minus the weight's zero. */
INLINE vi32 weight_pair(const vu32 *codes, vi32 zero, const int count, const int bits) {
    const i32 ones = 0x01010101;
    vi32 pair = -zero << 16;
    vu32 bytes = {0};
    UNROLL for (int i = 0; i < count; i++) {
        bytes += codes[i];
        if ((i + 1) % (256 >> bits) && i + 1 < count) continue;
#ifdef __AVX512VNNI__
        pair = dot_bytes(pair, &bytes, &ones, 1, 8);
#else
        pair += dot_halves((vi32)dot_pairs(bytes, splat_i32(ones)), splat_i32(0x10001));
#endif
        bytes = (vu32){0};
    }
    return pair;
}

/* Adds one block's share to `vectors` sums for each row. The block is cut into `spans`, and in each
 * a weight is `(code - zero) * scale + offset`. `offsets` may be null. */
INLINE void add_block(f32 *sums, i64 stride, const i32 *record, i64 words, i64 rows,
                      const vu32 *codes, const vi32 *zeros, const vf32 *scales, const vf32 *offsets,
                      const int vectors, const int spans, const int bits) {
    const int count = QUADS / spans;
    vi32 pairs[MOST_VECTORS * MOST_SPANS];
    UNROLL for (int i = 0; i < vectors * spans; i++)
        pairs[i] = weight_pair(codes + i * count, zeros[i], count, bits);
    for (; rows > 0; rows--, record += words, sums += stride) {
        vf32 scale = (vf32)splat_i32(record[SCALE]), shares[MOST_VECTORS];
        UNROLL for (int i = 0; i < vectors * spans; i++) {
            const int v = i / spans, s = i % spans;
            vi32 pair = splat_i32(record[PAIRS + spans - 1 + s]), dot = dot_halves(pair, pairs[i]);
            dot = dot_bytes(dot, codes + i * count, record + s * count, count, bits);
            vf32 share = CONVERT(dot, vf32) * scales[i];
            shares[v] = s ? shares[v] + share : share;
            if (offsets) shares[v] += CONVERT(pair >> 16, vf32) * offsets[i];
        }
        /* A store any sooner would make compilers load the record again. */
        UNROLL for (int v = 0; v < vectors; v++)
            store_f32(sums + v * W, load_f32(sums + v * W, W) + shares[v] * scale, W);
    }
}

/* The greatest of a block's floats, after `sign` flips them. As integers, those above zero keep
 * their order, and a NaN beats them all. The least result keeps a scale's inverse finite. */
INLINE vf32 reach(const f32 *x, i32 sign) {
    vi32 a = (vi32)splat_f32(0x1p-118f);
    UNROLL for (int j = 0; j < BLOCK; j += W) a = larger(a, (vi32)load_f32(x + j, W) ^ sign);
    MEET(i32, 8, larger(a, b)) MEET(i32, 4, larger(a, b))
    MEET(i32, 2, larger(a, b)) MEET(i32, 1, larger(a, b))
    return (vf32)a;
}

INLINE void store_bytes(i32 *words, vi32 x) {
#if defined(X86) && W == 8 /* Compilers narrow these one lane at a time. */
    vu32 low = look_up_bytes((vu32)x, splat_u32(0x0c080400));
    low = SHUFFLE(u32, low, low, 0, 4, 0, 4, 0, 4, 0, 4);
    words[0] = low[0], words[1] = low[1];
#else
    store_i8((i8 *)words, x, W);
#endif
}

INLINE vi32 nearest(vf32 x) { return (vi32)(x + 0x1.8p23f) - 0x4b400000; }

/* Writes the records of a row, `stride` words apart. `x` has room to fill its last block. */
INLINE void quantize(i32 *record, i64 stride, f32 *x, i64 length, const int spans) {
    for (i64 i = length; i % BLOCK; i++) x[i] = 0;
    for (const f32 *end = x + length; x < end; x += BLOCK, record += stride) {
        /* Both ends may round outward, so 254 steps fill a byte. */
        vf32 below = reach(x, INT32_MIN);
        f32 scale = below[0] * (1.0f / 254) + reach(x, 0)[0] * (1.0f / 254), inverse = 1 / scale;
        vi32 middle = 128 - nearest(below * inverse), steps[BLOCK / W];
        ((f32 *)record)[SCALE] = scale + scale * 0; /* An infinity becomes a NaN. */
        UNROLL for (int j = 0; j < BLOCK / W; j++) {
            steps[j] = nearest(load_f32(x + j * W, W) * inverse);
            store_bytes(record + j * W / 4, steps[j] - middle);
        }
        i32 sums[2 * MOST_SPANS - 1];
        UNROLL for (int s = 0; s < spans; s++) {
            vi32 total = {0};
            UNROLL for (int j = 0; j < BLOCK / W; j++)
                total += steps[j] & ((IOTA(vi32) + j * W) / (BLOCK / spans) == s);
            sums[spans - 1 + s] = sum_lanes_i32(total)[0];
        }
        UNROLL for (int s = spans - 2; s >= 0; s--) sums[s] = sums[2 * s + 1] + sums[2 * s + 2];
        UNROLL for (int s = 0; s < 2 * spans - 1; s++)
            record[PAIRS + s] = sums[s] << 16 | (middle[0] & 0xffff);
    }
}

#define QUANTIZE_ROW(spans)                                                                      \
    static __attribute__((noinline))                                                             \
    void quantize_row##spans(i32 *record, i64 stride, f32 *x, i64 length) {                      \
        quantize(record, stride, x, length, spans);                                              \
    }
QUANTIZE_ROW(1) QUANTIZE_ROW(2) QUANTIZE_ROW(4)
