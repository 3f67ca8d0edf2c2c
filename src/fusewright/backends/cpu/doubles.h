/* What the C library would supply, for builds that have none. Each function is good to a few last
 * places, whether or not the compiler contracts its multiplies and adds. */
#pragma once
#include "vectors.h"

#define OUT_OF_LINE static __attribute__((noinline, unused))
#define SIZE __builtin_fabs
#define SIGNED __builtin_copysign

INLINE u64 bits_of(f64 x) { return (union { f64 x; u64 bits; }){x}.bits; }
INLINE f64 from_bits(u64 bits) { return (union { u64 bits; f64 x; }){bits}.x; }
INLINE f64 two_to(i64 n) { return from_bits((u64)(n + 1023) << 52); }

INLINE f64 own_rint(f64 x) { return SIZE(x) < 0x1p52 ? SIGNED(SIZE(x) + 0x1p52 - 0x1p52, x) : x; }
INLINE f64 own_floor(f64 x) { return own_rint(x) > x ? own_rint(x) - 1 : own_rint(x); }

/* Long division, in which every step is exact. */
OUT_OF_LINE f64 own_fmod(f64 x, f64 y) {
    f64 rest = SIZE(x), step = SIZE(y);
    if (!(rest < INFINITY && step > 0)) return NAN;
    if (rest < step) return x;
    while (step + step <= rest) step += step;
    for (; step >= SIZE(y); step /= 2)
        if (rest >= step) rest -= step;
    return SIGNED(rest, x);
}

/* A sum of two floats, for about 75 bits. A power needs so many of its base's logarithm. */
typedef struct { f64 high, low; } precise;

INLINE precise exact_sum(f64 a, f64 b) {
    f64 sum = a + b, taken = sum - a;
    return (precise){sum, (a - (sum - taken)) + (b - taken)};
}
INLINE precise precise_sum(precise a, precise b) {
    precise sum = exact_sum(a.high, b.high);
    return exact_sum(sum.high, sum.low + (a.low + b.low));
}
/* The factors' first 26 bits have an exact product. */
INLINE precise precise_product(precise a, precise b) {
    f64 x = from_bits(bits_of(a.high) >> 27 << 27), y = from_bits(bits_of(b.high) >> 27 << 27);
    return exact_sum(x * y, x * (b.high - y + b.low) + (a.high - x + a.low) * b.high);
}

/* The first part has so few bits that its multiples are exact. */
static const precise LN2 = {0x1.62e42feep-1, 0x1.a39ef35793c76p-33};

/* exp(x) is 2**n * (1 + the result). */
INLINE f64 exp_reduced(precise x, i64 *n) {
    f64 whole = own_rint(x.high * 1.4426950408889634), sum = 1;
    f64 r = (x.high - whole * LN2.high) + (x.low - whole * LN2.low);
    UNROLL for (int k = 14; k > 1; k--) sum = 1 + sum * (r * (1.0 / k));
    *n = whole;
    return r * sum;
}

OUT_OF_LINE f64 precise_exp(precise x) {
    if (!(SIZE(x.high) < 750)) return x.high < 0 ? 0 : x.high * INFINITY;
    i64 n;
    f64 y = 1 + exp_reduced(x, &n);
    return y * two_to(n / 2) * two_to(n - n / 2); /* One factor may overflow or be subnormal. */
}
INLINE f64 own_exp(f64 x) { return precise_exp((precise){x}); }

/* Of a finite x above zero, as 2 atanh(s) for the factor between sqrt(1/2) and sqrt(2). */
OUT_OF_LINE precise precise_log(f64 x) {
    i64 tiny = x < 0x1p-1022 ? 54 : 0, bits = bits_of(x * two_to(tiny));
    i64 power = (bits - 0x3fe6a09e667f3bcd) >> 52;
    f64 m = from_bits(bits - ((u64)power << 52)), n = power - tiny, tail = 0;
    precise s = {(m - 1) / (m + 1)}, back = precise_product(s, exact_sum(m, 1));
    s.low = (m - 1 - back.high - back.low) / (m + 1);
    precise square = precise_product(s, s), two_thirds = {2 / 3., 0x1p-53 / 3};
    UNROLL for (int k = 27; k > 3; k -= 2) tail = (tail + 2.0 / k) * square.high;
    precise series = precise_product(square, precise_sum(two_thirds, (precise){tail}));
    series = precise_product(s, precise_sum((precise){2}, series));
    return precise_sum((precise){n * LN2.high, n * LN2.low}, series);
}
INLINE f64 own_log(f64 x) {
    return x < 0 ? NAN : x == 0 ? -INFINITY : x < INFINITY ? precise_log(x).high : x;
}

OUT_OF_LINE f64 own_pow(f64 x, f64 y) {
    if (x == 1 || y == 0 || (x == -1 && SIZE(y) >= 0x1p53)) return 1;
    const int whole = own_rint(y) == y, odd = whole && own_rint(y / 2) != y / 2;
    if (x < 0 && x > -INFINITY && !whole) return NAN;
    precise log = x != 0 && SIZE(x) < INFINITY ? precise_log(SIZE(x)) : (precise){own_log(SIZE(x))};
    precise exponent = {y * log.high};
    if (SIZE(exponent.high) < 750) exponent = precise_product((precise){y}, log);
    return odd ? SIGNED(precise_exp(exponent), x) : precise_exp(exponent);
}

OUT_OF_LINE f64 own_tanh(f64 x) {
    if (!(SIZE(x) < 20)) return x == x ? SIGNED(1, x) : x;
    i64 n;
    f64 part = exp_reduced((precise){2 * SIZE(x)}, &n), growth = two_to(n) * part + (two_to(n) - 1);
    return SIGNED(growth / (growth + 2), x);
}

/* A series with no negative term, and further out the continued fraction of 1 - erf. */
OUT_OF_LINE f64 own_erf(f64 x) {
    if (SIZE(x) > 6) return SIGNED(1, x);
    f64 square = x * x, bell = own_exp(-square) * 1.1283791670955126, sum = 1;
    if (SIZE(x) < 1.5) {
        for (int k = 55; k > 1; k -= 2) sum = 1 + sum * (2 * square / k);
        return x * (sum * bell);
    }
    for (int k = 96; k > 0; k--) sum = SIZE(x) + 0.5 * k / sum;
    return SIGNED(1 - bell / (2 * sum), x);
}

/* What is left of x, which is at least 1/2, beside the nearest multiple of pi / 2. Of 2 / pi, only
 * 192 bits matter: those before them make whole turns. */
INLINE f64 angle_reduced(f64 x, u64 *quarters) {
    static const u64 two_by_pi[] = {
        0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041,
        0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,
        0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b,
        0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
        0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
    };
    const u64 digits = bits_of(x) << 12 >> 12 | 1ull << 52, first = (bits_of(x) >> 52) - 1013;
    const u64 *words = two_by_pi + first / 64, shift = first % 64;
    unsigned __int128 window[3];
    UNROLL for (int i = 0; i < 3; i++)
        window[i] = words[i] << shift | words[i + 1] >> 1 >> (63 - shift);
    unsigned __int128 turns =
        (digits * window[0] << 64) + digits * window[1] + (digits * window[2] >> 64);
    const u64 before = turns >> 125 & 1;
    const unsigned __int128 rest = (before ? -turns : turns) << 2;
    *quarters += (turns >> 126) + before;
    f64 size = ((u64)(rest >> 64) + (u64)rest * 0x1p-64) * 0x1.921fb54442d18p-64;
    return before ? -size : size;
}

/* sin(x + quarters * pi / 2), where x is not negative. */
OUT_OF_LINE f64 sine_from(f64 x, u64 quarters) {
    if (!(x < INFINITY)) return NAN;
    f64 r = x < 0.785 ? x : angle_reduced(x, &quarters), sine = 1, cosine = 1;
    UNROLL for (int k = 18; k > 0; k -= 2) {
        sine = 1 - sine * (r * r * (1.0 / (k * (k + 1))));
        cosine = 1 - cosine * (r * r * (1.0 / (k * (k - 1))));
    }
    return (quarters & 2 ? -1 : 1) * (quarters & 1 ? cosine : r * sine);
}
INLINE f64 own_sin(f64 x) { return SIGNED(1, x) * sine_from(SIZE(x), 0); }
INLINE f64 own_cos(f64 x) { return sine_from(SIZE(x), 1); }

INLINE f32 own_rintf(f32 x) { return own_rint(x); }
INLINE f32 own_floorf(f32 x) { return own_floor(x); }
INLINE f32 own_powf(f32 x, f32 y) { return own_pow(x, y); }

#undef SIZE
#undef SIGNED
