/* Matmuls of byte codes by int8 activations, one block of 32 steps of depth at a time.
 *
 * A 32-bit lane of codes holds four steps of depth for one column, as unsigned bytes, which is what
 * a four-way dot product such as VNNI's takes.
 *
 * Activations are quantized asymmetrically: in a block, each is `(value + middle) * scale`, and the
 * values span the block's own range. That costs far less accuracy than a symmetric range. With a
 * weight of `(code - zero) * weight_scale`, the block's integer sum is
 *
 *     sum(code * value) + middle * sum(code) - zero * sum(value + middle)
 *
 * The last two terms are one dot product of 16-bit pairs, so both zero points cost one instruction.
 *
 * A record is one row's quantized block, in words: 8 of values, the scale, and then the pair
 * (middle, sum(value + middle)) for the whole block, for its halves and for its quarters, as far as
 * the weights' groups need them.
 *
 * Activations that the program has quantized itself get the same records, with its own scales. */
#pragma once
#include "functions.h"

enum { BLOCK = 32, QUADS = BLOCK / 4, MAX_SPANS = 4, MAX_VECTORS = 2 };
enum { SCALE = QUADS, PAIRS }; /* in a record */

typedef u8 vbytes __attribute__((vector_size(4 * W)));

/* Sixteen bytes, as `look_up_bytes` wants them. */
#define TABLE_WORD(l, words) words[(l) % 4]
#define BYTE_TABLE(...) ({ const u32 t_[] = {__VA_ARGS__}; (vu32){LANES(TABLE_WORD, t_)}; })

/* Adds one block's products to `vectors` sums for each row. The block is cut into `spans`. In each,
 * a weight is `(code - zero) * scale + offset`. `offsets` may be null. If `scales` is too, the sums
 * are int32. `centred` promises that every middle is 0, so that nothing needs the codes' sums. */
INLINE void add_block(void *sums, i64 stride, const i32 *record, i64 words, i64 rows,
                      const vu32 *codes, const vi32 *zeros, const vf32 *scales, const vf32 *offsets,
                      const int vectors, const int spans, const int bits, const int centred);

#ifdef NEON
#include "neon_blocks.h"
#else
#include "blocks.h"
#endif

/* The greatest of a block's floats, after `sign` flips them. As integers, those above zero keep
 * their order, and a NaN beats them all. The least result keeps a scale's inverse finite. */
INLINE vf32 reach(const f32 *x, i32 sign) {
    vi32 a = (vi32)splat_f32(0x1p-118f);
    UNROLL for (int j = 0; j < BLOCK; j += W) a = larger(a, (vi32)load_f32(x + j, W) ^ sign);
    MEET(i32, 8, larger(a, b)) MEET(i32, 4, larger(a, b))
    MEET(i32, 2, larger(a, b)) MEET(i32, 1, larger(a, b))
    return (vf32)a;
}

/* Stores a block's `steps - middle` as bytes, which hold them unless the row has a NaN. */
INLINE void store_values(i32 *words, const vi32 *steps, vi32 middle) {
#if defined(X86) && W == 8 /* Compilers narrow these one lane at a time. */
    const vi32 low = BINARY(vi32, "vpackssdw", steps[0] - middle, steps[1] - middle);
    const vi32 high = BINARY(vi32, "vpackssdw", steps[2] - middle, steps[3] - middle);
    const vi32 bytes = BINARY(vi32, "vpacksswb", low, high);
    store_i32(words, SHUFFLE(i32, bytes, bytes, 0, 4, 1, 5, 2, 6, 3, 7), W);
#else
    UNROLL for (int j = 0; j < BLOCK / W; j++) store_i8((i8 *)words + j * W, steps[j] - middle, W);
#endif
}

INLINE vi32 nearest(vf32 x) { return (vi32)(x + 0x1.8p23f) - 0x4b400000; }

/* Writes all of a record but its scale. `steps` are the block's `value + middle`. */
INLINE void write_record(i32 *record, const vi32 *steps, vi32 middle, const int spans) {
    store_values(record, steps, middle);
    i32 sums[2 * MAX_SPANS - 1];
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

/* Writes the records of a row, `stride` words apart. `x` has room to fill its last block.
 *
 * A block's range, its division and its rounding each wait for the one before. So each is done for
 * a batch of blocks, whose steps overlap, and the divisions share vectors. */
INLINE void quantize(i32 *record, i64 stride, f32 *x, i64 length, const int spans) {
    enum { BATCH = 16 };
    for (i64 i = length; i % BLOCK; i++) x[i] = 0;
    f32 belows[BATCH] = {0}, aboves[BATCH] = {0}, scales[BATCH], inverses[BATCH];
    i32 middles[BATCH];
    for (i64 left = (length + BLOCK - 1) / BLOCK; left > 0; left -= BATCH) {
        const i64 count = left < BATCH ? left : BATCH;
        for (i64 b = 0; b < count; b++)
            belows[b] = reach(x + b * BLOCK, INT32_MIN)[0], aboves[b] = reach(x + b * BLOCK, 0)[0];
        for (i64 b = 0; b < count; b += W) {
            /* Both ends may round outward, so 254 steps fill a byte. */
            const vf32 below = load_f32(belows + b, W), step = splat_f32(1.0f / 254);
            const vf32 scale = mul_add_f32(below, step, load_f32(aboves + b, W) * step);
            store_f32(scales + b, scale + scale * 0, W); /* An infinity becomes a NaN. */
            store_f32(inverses + b, 1 / scale, W);
            store_i32(middles + b, 128 - nearest(below * (1 / scale)), W);
        }
        for (i64 b = 0; b < count; b++, x += BLOCK, record += stride) {
            vi32 steps[BLOCK / W];
            UNROLL for (int j = 0; j < BLOCK / W; j++)
                steps[j] = nearest(load_f32(x + j * W, W) * inverses[b]);
            ((f32 *)record)[SCALE] = scales[b];
            write_record(record, steps, splat_i32(middles[b]), spans);
        }
    }
}

/* The same for a row that is `steps * scale` already, with a middle and a scale for each block. */
INLINE void copy_codes(i32 *record, i64 stride, i32 *steps, i64 length, const i32 *middles,
                       const f32 *scales, const int spans) {
    for (i64 i = length; i % BLOCK; i++) steps[i] = 0;
    for (const i32 *end = steps + length; steps < end; steps += BLOCK, record += stride) {
        ((f32 *)record)[SCALE] = *scales++;
        write_record(record, (const vi32 *)steps, splat_i32(*middles++), spans);
    }
}

#define QUANTIZE_ROW(spans)                                                                      \
    static __attribute__((noinline))                                                             \
    void quantize_row##spans(i32 *record, i64 stride, f32 *x, i64 length) {                      \
        quantize(record, stride, x, length, spans);                                              \
    }
QUANTIZE_ROW(1) QUANTIZE_ROW(2) QUANTIZE_ROW(4)
