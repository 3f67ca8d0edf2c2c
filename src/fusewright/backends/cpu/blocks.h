/* The arithmetic of `bytes.h`, for x86 and for portable vectors. */
#pragma once

typedef i16 vhalves __attribute__((vector_size(4 * W)));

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

/* The primitive for each instruction set. It adds the four-way dot products of `count` vectors of
 * codes, each below 2**bits, with as many words of int8 values. */
INLINE vi32 dot_bytes(vi32 sum, const vu32 *codes, const i32 *x, const int count, const int bits) {
#ifdef __AVX512VNNI__
    UNROLL for (int i = 0; i < count; i++)
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes[i]), "v"(splat_i32(x[i])));
#else
    /* Sixteen bits hold the sum of `run` pairs of products. Whole bytes go a nibble at a time. */
    const int run = bits <= 4 || bits == 8 ? QUADS : 128 >> bits;
    vhalves low, high;
    UNROLL for (int i = 0; i < count; i++) {
        const vi32 values = splat_i32(x[i]);
        if (i % run == 0) low = high = (vhalves){0};
        low += dot_pairs(bits == 8 ? codes[i] & 0x0f0f0f0f : codes[i], values);
        if (bits == 8) high += dot_pairs(codes[i] >> 4 & 0x0f0f0f0f, values);
        if ((i + 1) % run && i + 1 < count) continue;
        sum += dot_halves((vi32)low, splat_i32(0x10001));
        if (bits == 8) sum += dot_halves((vi32)high, splat_i32(0x100010));
    }
#endif
    return sum;
}

/* The weight's 16-bit pair, for the record's: the sum of `count` vectors of codes, and -zero. */
INLINE vi32 weight_pair(const vu32 *codes, vi32 zero, const int count, const int bits) {
    const i32 ones = 0x01010101;
    vi32 pair = -zero << 16;
    vu32 bytes = {0};
    vhalves halves = {0};
    UNROLL for (int i = 0; i < count; i++) {
        bytes += codes[i];
        if ((i + 1) % (256 >> bits) && i + 1 < count) continue;
#ifdef __AVX512VNNI__
        pair = dot_bytes(pair, &bytes, &ones, 1, 8);
#else
        halves += dot_pairs(bytes, splat_i32(ones));
        if (i + 1 == count) pair += dot_halves((vi32)halves, splat_i32(0x10001));
#endif
        bytes = (vu32){0};
    }
    return pair;
}

INLINE void add_block(void *sums, i64 stride, const i32 *record, i64 words, i64 rows,
                      const vu32 *codes, const vi32 *zeros, const vf32 *scales, const vf32 *offsets,
                      const int vectors, const int spans, const int bits, const int centred) {
    const int count = QUADS / spans;
    vi32 pairs[MAX_VECTORS * MAX_SPANS];
    UNROLL for (int i = 0; i < vectors * spans; i++)
        pairs[i] = centred ? -zeros[i] << 16 : weight_pair(codes + i * count, zeros[i], count, bits);
    for (; rows > 0; rows--, record += words, sums = (i32 *)sums + stride) {
        vf32 shares[MAX_VECTORS];
        vi32 dots[MAX_VECTORS];
        UNROLL for (int i = 0; i < vectors * spans; i++) {
            const int v = i / spans, s = i % spans;
            const vi32 pair = splat_i32(record[PAIRS + spans - 1 + s]);
            const vi32 dot = dot_bytes(dot_halves(pair, pairs[i]), codes + i * count,
                                       record + s * count, count, bits);
            dots[v] = s ? dots[v] + dot : dot;
            if (!scales) continue;
            const vf32 sum = CONVERT(dot, vf32);
            shares[v] = s ? mul_add_f32(sum, scales[i], shares[v]) : sum * scales[i];
            if (offsets) shares[v] = mul_add_f32(CONVERT(pair >> 16, vf32), offsets[i], shares[v]);
        }
        /* A store any sooner would make compilers load the record again. */
        const vf32 scale = (vf32)splat_i32(record[SCALE]);
        UNROLL for (int v = 0; v < vectors; v++) {
            void *sum = (i32 *)sums + v * W;
            if (scales) store_f32(sum, mul_add_f32(shares[v], scale, load_f32(sum, W)), W);
            else store_i32(sum, load_i32(sum, W) + dots[v], W);
        }
    }
}
