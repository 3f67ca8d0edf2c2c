/* The fastest that this processor reads memory, and multiplies and adds. */
#include "vectors.h"

#ifdef NEON /* Up to four multiply-adds start in a cycle, and each takes four. */
enum { STREAMS = 4, CHAINS = 16 };
#else
enum { STREAMS = 4, CHAINS = 12 };
#endif

/* Each task reads sizes[1] bytes, in several streams that are fetched into the second cache,
 * which keeps the most requests in flight. */
void read_memory(char *const *buffers, const i64 *sizes, fw_work *work) {
    const i64 length = sizes[1] / sizeof(u32) / STREAMS;
    vu32 seen = {0};
    for (i64 task; (task = next_task(work)) < sizes[0];) {
        const u32 *p = (const u32 *)buffers[0] + task * length * STREAMS;
        for (i64 i = 0; i < length; i += 16)
            UNROLL for (int s = 0; s < STREAMS; s++) {
                __builtin_prefetch(p + s * length + i + 256, 0, 2);
                UNROLL for (int l = 0; l < 16; l += W) seen |= load_u32(p + s * length + i + l, W);
            }
    }
    store_u32((u32 *)work->scratch, seen, W);
}

/* Each task does sizes[1] operations, as steps that multiply and add `depth` pairs in each lane. */
#define PEAK(name, depth, step)                                                                  \
    void multiply_##name(char *const *buffers, const i64 *sizes, fw_work *work) {                \
        vf32 sums[CHAINS], x = load_f32((const f32 *)buffers[0], W);                             \
        UNROLL for (int c = 0; c < CHAINS; c++) sums[c] = splat_f32(c);                          \
        while (next_task(work) < sizes[0])                                                       \
            for (i64 i = 0; i < sizes[1]; i += 2 * depth * W * CHAINS)                           \
                UNROLL for (int c = 0; c < CHAINS; c++) step;                                    \
        UNROLL for (int c = 1; c < CHAINS; c++) sums[0] += sums[c];                              \
        store_f32((f32 *)work->scratch, sums[0], W);                                             \
    }
#define DOT(text) __asm__ volatile(text : "+v"(sums[c]), "=&v"((vf32){0}) : "v"(x))

#ifdef NEON /* Its multiply-add overwrites the addend. */
PEAK(f32, 1, __asm__ volatile("fmla %0.4s, %1.4s, %1.4s" : "+w"(sums[c]) : "w"(x)))
#else
PEAK(f32, 1, sums[c] = sums[c] * x + x)
#endif

#ifdef __AVX512BF16__
PEAK(bf16, 2, DOT("vdpbf16ps %2, %2, %0"))
#endif

#if defined(__AVX512VNNI__)
PEAK(int8, 4, DOT("vpdpbusd %2, %2, %0"))
#elif defined(X86)
PEAK(int8, 4, DOT("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"))
#elif defined(__ARM_FEATURE_DOTPROD)
PEAK(int8, 4, __asm__ volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sums[c]) : "w"(x)))
#elif defined(NEON)
PEAK(int8, 2, __asm__ volatile("smlal %0.8h, %1.8b, %1.8b" : "+w"(sums[c]) : "w"(x)))
#else
PEAK(int8, 1, sums[c] = (vf32)((vi32)sums[c] * (vi32)x + (vi32)x))
#endif
