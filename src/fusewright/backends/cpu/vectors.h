/* Vectors of W lanes, for every element type.
 *
 * In memory, lanes of type X are an mX. In registers they have at least 32 bits: halves are
 * floats, small integers are extended, and a boolean is a mask. On x86, intrinsics' headers would
 * double the time to compile a kernel, so the instructions that compilers miss are written out. */
#pragma once
#include "work.h"

#ifdef __aarch64__
#define NEON 1
#include <arm_neon.h>
#endif

typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef uint8_t u8, b8;
typedef uint16_t u16, f16, bf16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* Given a count, it would unroll before inlining has made the bounds constant. */
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define CONVERT __builtin_convertvector
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

#define LANES4(F, x, l) F(l, x), F(l + 1, x), F(l + 2, x), F(l + 3, x)
#if W == 4
#define LANES(F, x) LANES4(F, x, 0)
#elif W == 8
#define LANES(F, x) LANES4(F, x, 0), LANES4(F, x, 4)
#else
#define LANES(F, x) LANES4(F, x, 0), LANES4(F, x, 4), LANES4(F, x, 8), LANES4(F, x, 12)
#endif
#define SAME(l, x) (x)
#define NUMBER(l, x) (l)
#define IOTA(V) ((V){LANES(NUMBER, 0)})

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)

/* Lanes of two vectors of T, by constant numbers. The second vector's count from W. */
#ifdef __clang__
#define SHUFFLE(T, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(T, a, b, ...) __builtin_shuffle(a, b, (JOIN(mask_, T)){__VA_ARGS__})
#endif

#define IN_MEMORY(X) typedef X m##X __attribute__((vector_size(W * sizeof(X))));
IN_MEMORY(b8) IN_MEMORY(i8) IN_MEMORY(u8) IN_MEMORY(i16) IN_MEMORY(u16) IN_MEMORY(f16)
IN_MEMORY(bf16) IN_MEMORY(i32) IN_MEMORY(u32) IN_MEMORY(f32) IN_MEMORY(i64) IN_MEMORY(u64)
IN_MEMORY(f64)

/* A butterfly reduction: each lane combines with the one `s` away, so all end with the result. */
#define PARTNER(l, s) (((l) ^ (s)) % W)
#define MEET(T, s, combined)                                                                     \
    if (s < W) { v##T b = SHUFFLE(T, a, a, LANES(PARTNER, s)); a = combined; }
#define ACROSS(T, name, combined)                                                                \
    INLINE v##T name##_lanes_##T(v##T a) {                                                       \
        MEET(T, 8, combined) MEET(T, 4, combined) MEET(T, 2, combined) MEET(T, 1, combined)      \
        return a;                                                                                \
    }

/* I is the signed integer of T's width. A NaN wins every comparison of size. */
#define IN_REGISTERS(T, I)                                                                       \
    typedef m##T v##T;                                                                           \
    typedef m##I mask_##T;                                                                       \
    INLINE v##T widen_##T(v##T x) { return x; }                                                  \
    INLINE v##T narrow_##T(v##T x) { return x; }                                                 \
    INLINE v##T blend_##T(m##I m, v##T a, v##T b) {                                              \
        return (v##T)((m & (m##I)a) | (~m & (m##I)b));                                           \
    }                                                                                            \
    INLINE v##T select_##T(mi32 m, v##T a, v##T b) { return blend_##T(CONVERT(m, m##I), a, b); } \
    INLINE v##T max_##T(v##T a, v##T b) { return blend_##T((a > b) | (a != a), a, b); }          \
    INLINE v##T min_##T(v##T a, v##T b) { return blend_##T((a < b) | (a != a), a, b); }          \
    INLINE mi32 beats_##T(v##T a, v##T b) { return CONVERT(~(a <= b) & (b == b), mi32); }        \
    ACROSS(T, sum, a + b)                                                                        \
    ACROSS(T, prod, a * b)                                                                       \
    ACROSS(T, max, max_##T(a, b))                                                                \
    ACROSS(T, min, min_##T(a, b))                                                                \
    INLINE mi64 argmax_lanes_##T(v##T x, mi64 where) {                                           \
        T top = max_lanes_##T(x)[0];                                                             \
        i64 first = INT64_MAX;                                                                   \
        for (int l = 0; l < W; l++)                                                              \
            if ((x[l] == top || x[l] != x[l]) && where[l] < first) first = where[l];             \
        return (mi64){LANES(SAME, first)};                                                       \
    }
IN_REGISTERS(i32, i32) IN_REGISTERS(u32, i32) IN_REGISTERS(f32, i32)
IN_REGISTERS(i64, i64) IN_REGISTERS(u64, i64) IN_REGISTERS(f64, i64)

/* Lanes past the end of the data hold anything, so no divisor may trap. */
#define INTEGER(T)                                                                               \
    INLINE v##T abs_##T(v##T x) { return blend_##T(x < 0, -x, x); }                              \
    INLINE v##T quot_##T(v##T a, v##T b) { return a / (b - (v##T)(b == 0)); }                    \
    INLINE v##T rem_##T(v##T a, v##T b) { return a % (b - (v##T)(b == 0)); }
INTEGER(i32) INTEGER(u32) INTEGER(i64) INTEGER(u64)

#if defined(__AVX2__) && W >= 8
#define X86 1
#define INSTRUCTION(V, text, x) ({ V y_; __asm__(text " %1, %0" : "=v"(y_) : "v"(x)); y_; })
#endif
/* clang finds these instructions itself, and takes no operand of 8 bytes. */
#if defined(X86) && !defined(__clang__)
#define EXTEND(V, text, x) INSTRUCTION(V, text, x)
#else
#define EXTEND(V, text, x) CONVERT(x, V)
#endif

#ifdef NEON /* gcc would convert these one lane at a time. */
#define TWICE(x) vdup_n_u32((u32)(x))
INLINE vi32 widen_i16(mi16 x) { return (vi32)vmovl_s16((int16x4_t)x); }
INLINE vu32 widen_u16(mu16 x) { return (vu32)vmovl_u16((uint16x4_t)x); }
INLINE vi32 widen_i8(mi8 x) { return widen_i16((mi16)vget_low_s16(vmovl_s8((int8x8_t)TWICE(x)))); }
INLINE vu32 widen_u8(mu8 x) { return widen_u16((mu16)vget_low_u16(vmovl_u8((uint8x8_t)TWICE(x)))); }
INLINE mu16 narrow_u16(vu32 x) { return (mu16)vmovn_u32((uint32x4_t)x); }
INLINE mu8 narrow_u8(vu32 x) {
    uint16x4_t halves = (uint16x4_t)narrow_u16(x);
    return (mu8)((uint32x2_t)vuzp1_u8((uint8x8_t)halves, (uint8x8_t)halves))[0];
}
INLINE mi16 narrow_i16(vi32 x) { return (mi16)narrow_u16((vu32)x); }
INLINE mi8 narrow_i8(vi32 x) { return (mi8)narrow_u8((vu32)x); }
#else
#define SMALL(X, V, text)                                                                        \
    INLINE V widen_##X(m##X x) { return EXTEND(V, text, x); }                                    \
    INLINE m##X narrow_##X(V x) { return CONVERT(x, m##X); }
SMALL(i8, vi32, "vpmovsxbd") SMALL(u8, vu32, "vpmovzxbd")
SMALL(i16, vi32, "vpmovsxwd") SMALL(u16, vu32, "vpmovzxwd")
#endif

INLINE vi32 widen_b8(mb8 x) { return widen_u8(x) != 0; }
INLINE mb8 narrow_b8(vi32 x) { return narrow_u8((vu32)x & 1); }

#ifdef NEON
INLINE vf32 widen_bf16(mbf16 x) { return (vf32)vshll_n_u16((uint16x4_t)x, 16); }
#else
INLINE vf32 widen_bf16(mbf16 x) { return (vf32)(widen_u16(x) << 16); }
#endif
INLINE mbf16 narrow_bf16(vf32 x) {
    vu32 bits = (vu32)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
    return narrow_u16(blend_u32(x != x, bits | 0x400000, nearest) >> 16);
}

#ifdef X86
INLINE vf32 widen_f16(mf16 x) { return INSTRUCTION(vf32, "vcvtph2ps", x); }
INLINE mf16 narrow_f16(vf32 x) { return INSTRUCTION(mf16, "vcvtps2ph $0,", x); }
#elif defined(NEON)
INLINE vf32 widen_f16(mf16 x) { return (vf32)vcvt_f32_f16((float16x4_t)x); }
INLINE mf16 narrow_f16(vf32 x) { return (mf16)vcvt_f16_f32((float32x4_t)x); }
#else
INLINE vf32 widen_f16(mf16 x) {
    vu32 bits = widen_u16(x), size = bits & 0x7fff;
    vu32 tiny = (vu32)(CONVERT((vi32)size, vf32) * 0x1p-24f);
    vu32 wide = (size << 13) + (112 << 23) + ((vu32)(size >= 0x7c00) & 112 << 23);
    return (vf32)(blend_u32(size < 0x400, tiny, wide) | (bits & 0x8000) << 16);
}
INLINE mf16 narrow_f16(vf32 x) {
    vu32 size = (vu32)x & 0x7fffffff, none = {0};
    /* Beside one half, a float's last place is a subnormal f16's, so the sum does the rounding. */
    vu32 tiny = (vu32)((vf32)size + 0.5f) & 0xffff;
    vu32 usual = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    vu32 finite = min_u32(blend_u32(size < 113 << 23, tiny, usual), none + 0x7c00);
    return narrow_u16(blend_u32(x != x, none + 0x7e00, finite) | ((vu32)x >> 16 & 0x8000));
}
#endif

/* Only the first `live` lanes touch memory. */
#define FIRST(l, p) ((l) < live ? p[l] : 0)
#define ACCESS(X, V)                                                                             \
    INLINE V splat_##X(X x) { return widen_##X((m##X){LANES(SAME, x)}); }                        \
    INLINE V load_##X(const X *p, i64 live) {                                                    \
        m##X all;                                                                                \
        if (__builtin_expect(live == W, 1)) __builtin_memcpy(&all, p, sizeof all);               \
        else if (__builtin_constant_p(live)) /* A copy would go through the stack, and stall. */ \
            all = (m##X){LANES(FIRST, p)};                                                       \
        else { m##X some = {0}; __builtin_memcpy(&some, p, live * sizeof(X)); all = some; }      \
        return widen_##X(all);                                                                   \
    }                                                                                            \
    INLINE void store_##X(X *p, V x, i64 live) {                                                 \
        m##X all = narrow_##X(x);                                                                \
        if (__builtin_expect(live == W, 1)) __builtin_memcpy(p, &all, sizeof all);               \
        else { m##X some = all; __builtin_memcpy(p, &some, live * sizeof(X)); }                  \
    }
ACCESS(b8, vi32) ACCESS(i8, vi32) ACCESS(u8, vu32) ACCESS(i16, vi32) ACCESS(u16, vu32)
ACCESS(f16, vf32) ACCESS(bf16, vf32) ACCESS(i32, vi32) ACCESS(u32, vu32) ACCESS(f32, vf32)
ACCESS(i64, vi64) ACCESS(u64, vu64) ACCESS(f64, vf64)

/* An atomic maximum. Only later launches read it, so it orders nothing. */
INLINE void store_greatest(i32 *p, i32 x) {
    i32 old = __atomic_load_n(p, __ATOMIC_RELAXED);
    while (old < x && !__atomic_compare_exchange_n(p, &old, x, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

#define EACH_LANE(X, l, live, element)                                                           \
    ({ m##X each_ = {0}; UNROLL for (i64 l = 0; l < (live); l++) each_[l] = (element);           \
       widen_##X(each_); })

/* A vector whose equal pieces lie apart in memory. */
#define LOAD_RUNS1(X, p) load_##X(p, W)
#if defined(__clang__) || __GNUC__ >= 12
#define RUN(X, count, p)                                                                         \
    ({ X run_ __attribute__((vector_size((count) * sizeof(X))));                                 \
       __builtin_memcpy(&run_, p, sizeof run_); run_; })
#define RUNS_OF_4(X, p, q) __builtin_shufflevector(RUN(X, 4, p), RUN(X, 4, q), 0, 1, 2, 3, 4, 5, 6, 7)
#define HALVES(X, low, high) widen_##X((m##X)__builtin_shufflevector(low, high, LANES(NUMBER, 0)))
#define LOAD_RUNS2(X, p, q) HALVES(X, RUN(X, W / 2, p), RUN(X, W / 2, q))
#define LOAD_RUNS4(X, p, q, r, s) HALVES(X, RUNS_OF_4(X, p, q), RUNS_OF_4(X, r, s))
#else
#define LOAD_RUNS(X, count, ...)                                                                 \
    ({ const X *runs_[] = {__VA_ARGS__}; EACH_LANE(X, l_, W, runs_[l_ / (count)][l_ % (count)]); })
#define LOAD_RUNS2(X, ...) LOAD_RUNS(X, W / 2, __VA_ARGS__)
#define LOAD_RUNS4(X, ...) LOAD_RUNS(X, W / 4, __VA_ARGS__)
#endif

/* Negates each lane by one of the W bits from bit `first`, which is 0 unless W is 4. */
INLINE vf32 negate_by_bits(vf32 x, const u8 *bytes, i64 first) {
    u16 word = 0;
    __builtin_memcpy(&word, bytes, W == 16 ? 2 : 1);
#if defined(X86) && W == 16
    __asm__("vxorps %1, %0, %0%{%2%}" : "+v"(x) : "v"(splat_u32(1u << 31)), "Yk"(word));
    return x;
#else
    return (vf32)((vu32)x ^ (splat_u32(word >> first) >> IOTA(vu32) << 31));
#endif
}

/* The same from a word of bits, at a constant `first`. Vectors that share it share its broadcast. */
INLINE vf32 negate_by_word(vf32 x, const u32 *word, const int first) {
#if W == 16
    return negate_by_bits(x, (const u8 *)word + first / 8, 0);
#else
    return (vf32)((vu32)x ^ (splat_u32(*word) << (31 - first - IOTA(vu32)) & 1u << 31));
#endif
}

/* A table look-up: picks lanes of two vectors by numbers that are computed. */
#ifdef NEON
#define BYTE_KEYS(keys, count) (uint8x16_t)(((vu32)(keys) & (count - 1)) * 0x04040404 + 0x03020100)
INLINE uint8x16_t look_up_two(uint8x16_t a, uint8x16_t b, uint8x16_t bytes) {
    return vqtbx1q_u8(vqtbl1q_u8(a, bytes), b, bytes - 16);
}
#define LOOK_UP(T, a, b, keys) (v##T)look_up_two((uint8x16_t)a, (uint8x16_t)b, BYTE_KEYS(keys, 8))

/* The same from four. Unless one load fills their registers, gcc copies them for every use. */
#define LONG_TABLE(T, ...) ({ const v##T t_[4] = {__VA_ARGS__}; vld1q_u8_x4((const u8 *)t_); })
#define LOOK_UP_LONG(T, table, keys) (v##T)vqtbl4q_u8(table, BYTE_KEYS(keys, 16))
#elif defined(__clang__) && W == 16
#define LOOK_UP(T, a, b, keys)                                                                   \
    ({ v##T y_ = (v##T)(keys); __asm__("vpermi2d %2, %1, %0" : "+v"(y_) : "v"(a), "v"(b)); y_; })
#elif defined(__clang__)
#define LOOK_UP(T, a, b, keys) EACH_LANE(T, l_, W, (keys[l_] & W ? b : a)[keys[l_] & (W - 1)])
#else
#define LOOK_UP(T, a, b, keys) __builtin_shuffle(a, b, keys)
#endif

/* Indices. Numerators are never negative, and only an empty tensor divides by zero. */
INLINE i64 divide(i64 x, i64 by) { return (u64)x / (u64)(by > 0 ? by : 1); }
INLINE i64 modulo(i64 x, i64 by) { return (u64)x % (u64)(by > 0 ? by : 1); }
INLINE i64 clamp(i64 x, i64 top) { x = x < top ? x : top; return x > 0 ? x : 0; }
INLINE int inside(i64 x, i64 limit) { return (u64)x < (u64)limit; }
INLINE i64 checked(fw_work *work, i64 x, i64 limit) {
    if (__builtin_expect(inside(x, limit), 1)) return x;
    work->fault = (fw_fault){1, x, limit};
    return 0;
}
