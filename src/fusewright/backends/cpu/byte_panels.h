/* The arithmetic of `bytes.h` for x86 without VNNI, where a product takes two instructions.
 *
 * The vector units are the limit there, and sixteen registers cannot hold a block's codes beside
 * the sums of several rows. So one block of all a task's columns is first unpacked into a panel in
 * the L1 cache. A tile of rows then shares each load of codes, and its columns share each broadcast
 * of values. The results have the bits of `add_block`. */
#pragma once
#include "bytes.h"

enum { PANEL_VECTORS = 32 / W, TILE_SUMS = 8 };
enum { WHOLE, SCALED, OFFSET }; /* The sums are int32, or have scales, or offsets too. */

typedef struct {
    vu32 codes[2][QUADS][PANEL_VECTORS]; /* Whole bytes lie here as low nibbles, and high ones. */
    vi32 pairs[MAX_SPANS][PANEL_VECTORS];
    vf32 scales[MAX_SPANS][PANEL_VECTORS], offsets[MAX_SPANS][PANEL_VECTORS];
} byte_panel;

/* Puts one vector of columns into a panel. The arguments are those of `add_block`. */
INLINE void fill_panel(byte_panel *panel, i64 v, const vu32 *codes, const vi32 *zeros,
                       const vf32 *scales, const vf32 *offsets, const int spans, const int bits,
                       const int centred) {
    const int count = QUADS / spans;
    UNROLL for (int i = 0; i < QUADS; i++) {
        panel->codes[0][i][v] = bits == 8 ? codes[i] & 0x0f0f0f0f : codes[i];
        if (bits == 8) panel->codes[1][i][v] = codes[i] >> 4 & 0x0f0f0f0f;
    }
    UNROLL for (int s = 0; s < spans; s++) {
        panel->pairs[s][v] =
            centred ? -zeros[s] << 16 : weight_pair(codes + s * count, zeros[s], count, bits);
        if (scales) panel->scales[s][v] = scales[s];
        if (offsets) panel->offsets[s][v] = offsets[s];
    }
}

/* This keeps a compiler from putting a sum off, which would spill its products instead. */
#define PIN(x) __asm__ volatile("" : "+v"(x))
/* This keeps it from copying the panel to its own stack, as if that were a set of registers. */
#define REREAD() __asm__ volatile("" ::: "memory")
#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < PANEL_VECTORS; v++)

/* The 16-bit sums of `count` vectors of codes times as many words of values, for each row. */
INLINE void dot_tile(vhalves (*sums)[PANEL_VECTORS], const vu32 (*codes)[PANEL_VECTORS],
                     const i32 *x, i64 words, const int rows, const int count) {
    UNROLL for (int i = 0; i < count; i++) {
        vi32 values[TILE_SUMS / PANEL_VECTORS];
        EACH_ROW values[r] = splat_i32(x[r * words + i]);
        EACH_VECTOR {
            vu32 own = codes[i][v];
            PIN(own);
            EACH_ROW {
                const vhalves products = dot_pairs(own, values[r]);
                sums[r][v] = i ? sums[r][v] + products : products;
                PIN(sums[r][v]);
            }
        }
    }
}

INLINE void add_tile(i32 *sums, const i32 *record, i64 words, const byte_panel *panel,
                     const int rows, const int spans, const int bits, const int kind) {
    /* Sixteen bits hold the sum of `run` pairs of products. */
    const int count = QUADS / spans, longest = bits <= 4 || bits == 8 ? QUADS : 128 >> bits;
    const int run = longest < count ? longest : count, planes = bits == 8 ? 2 : 1;
    const int runs = planes * count / run;
    vhalves halves[TILE_SUMS / PANEL_VECTORS][PANEL_VECTORS];
    vi32 dots[TILE_SUMS / PANEL_VECTORS][PANEL_VECTORS];
    vf32 shares[TILE_SUMS / PANEL_VECTORS][PANEL_VECTORS];
    UNROLL for (int s = 0; s < spans; s++) UNROLL for (int j = 0; j < runs; j++) {
        const int plane = j % planes, first = s * count + j / planes * run;
        REREAD();
        dot_tile(halves, panel->codes[plane] + first, record + first, words, rows, run);
        EACH_ROW {
            const vi32 pair = splat_i32(record[r * words + PAIRS + spans - 1 + s]);
            const vf32 scale = (vf32)splat_i32(record[r * words + SCALE]);
            EACH_VECTOR {
                vi32 dot = dot_halves((vi32)halves[r][v], splat_i32(plane ? 0x100010 : 0x10001));
                if (j || (s && kind == WHOLE)) dot += dots[r][v];
                if (j + 1 == runs) dot += dot_halves(pair, panel->pairs[s][v]);
                PIN(dot);
                dots[r][v] = dot;
                if (j + 1 < runs) continue;
                i32 *sum = sums + r * 32 + v * W;
                if (kind == WHOLE) {
                    if (s + 1 == spans) *(vi32 *)sum += dot;
                    continue;
                }
                const vf32 by = panel->scales[s][v], whole = CONVERT(dot, vf32);
                vf32 share = s ? mul_add_f32(whole, by, shares[r][v]) : whole * by;
                if (kind == OFFSET)
                    share = mul_add_f32(CONVERT(pair >> 16, vf32), panel->offsets[s][v], share);
                PIN(share);
                shares[r][v] = share;
                if (s + 1 == spans) *(vf32 *)sum = mul_add_f32(share, scale, *(vf32 *)sum);
            }
        }
    }
}

/* Adds a panel's products to 32 sums for each row. A file has one copy for all weights of a kind. */
#define ADD_PANEL(spans, bits, kind)                                                             \
    static __attribute__((noinline)) void add_panel_##spans##_##bits##_##kind(                   \
        void *sums, const i32 *record, i64 words, i64 rows, const byte_panel *panel) {           \
        enum { ROWS = TILE_SUMS / PANEL_VECTORS };                                               \
        for (; rows >= ROWS; rows -= ROWS, record += ROWS * words, sums = (i32 *)sums + ROWS * 32) \
            add_tile(sums, record, words, panel, ROWS, spans, bits, kind);                       \
        for (; rows; rows--, record += words, sums = (i32 *)sums + 32)                           \
            add_tile(sums, record, words, panel, 1, spans, bits, kind);                          \
    }
