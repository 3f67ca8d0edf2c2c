/* Decodes the four bytes of each lane's word at once, with AVX2. `fours.py` says where. */
#pragma once

typedef struct { vf32 of[4]; } four_floats;
typedef struct { vu32 of[4]; } byte_planes;

#define OF_TWO(text, a, b) ({ vu32 y_; __asm__(text " %2, %1, %0" : "=x"(y_) : "x"(a), "x"(b)); y_; })
#define IN_BOTH_HALVES(a, b, c, d) ((vu32){a, b, c, d, a, b, c, d})
#define PICK_BYTES(table, keys) OF_TWO("vpshufb", table, keys)
/* In each half of a vector: the first bytes of its four lanes, then their second, and so on. */
#define BY_BYTES(words) PICK_BYTES(words, IN_BOTH_HALVES(0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703))

/* A table of 16 entries as tables of bytes: their lowest, their second, and so on. */
INLINE byte_planes planes_of(const void *table, const int size) {
    byte_planes planes;
    for (int i = 0; i < 32 * size; i++) ((u8 *)&planes)[i] = ((const u8 *)table)[i % 16 * size + i / 32];
    return planes;
}

/* The entries that the nibble at `shift` of each byte picks. Interleaving the planes' bytes moves
 * them between lanes, so the keys are first moved the other way. */
INLINE four_floats four_f32(const byte_planes *planes, vu32 words, const int shift) {
    vu32 keys = BY_BYTES(words) >> shift & 0x0f0f0f0f, bytes[4];
    UNROLL for (int i = 0; i < 4; i++) bytes[i] = PICK_BYTES(planes->of[i], keys);
    vu32 a = OF_TWO("vpunpcklbw", bytes[0], bytes[1]), b = OF_TWO("vpunpcklbw", bytes[2], bytes[3]);
    vu32 c = OF_TWO("vpunpckhbw", bytes[0], bytes[1]), d = OF_TWO("vpunpckhbw", bytes[2], bytes[3]);
    return (four_floats){{(vf32)OF_TWO("vpunpcklwd", a, b), (vf32)OF_TWO("vpunpckhwd", a, b),
                          (vf32)OF_TWO("vpunpcklwd", c, d), (vf32)OF_TWO("vpunpckhwd", c, d)}};
}

INLINE four_floats four_bf16(const byte_planes *planes, vu32 words, const int shift) {
    const vu32 by_halves = IN_BOTH_HALVES(0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a);
    vu32 keys = PICK_BYTES(words, by_halves) >> shift & 0x0f0f0f0f;
    vu32 low = PICK_BYTES(planes->of[0], keys), high = PICK_BYTES(planes->of[1], keys);
    vu32 a = OF_TWO("vpunpcklbw", low, high), b = OF_TWO("vpunpckhbw", low, high);
    return (four_floats){{(vf32)(a << 16), (vf32)(a & 0xffff0000), (vf32)(b << 16), (vf32)(b & 0xffff0000)}};
}

/* 1/256 of each float8_e4m3fn, as `ir/minifloats.py` computes it, but in lanes of 16 bits. */
INLINE four_floats four_e4m3(vu32 words) {
    typedef i16 sixteen __attribute__((vector_size(32)));
    const vu32 bytes = BY_BYTES(words), none = {0};
    const vu32 pairs[] = {OF_TWO("vpunpcklbw", none, bytes), OF_TWO("vpunpckhbw", none, bytes)};
    four_floats floats;
    UNROLL for (int i = 0; i < 2; i++) {
        sixteen moved = (sixteen)SHUFFLE(u32, pairs[i], pairs[i], 0, 1, 4, 5, 2, 3, 6, 7) >> 1;
        const union { sixteen both; mf16 each[2]; } halves = {moved ^ (moved + 128 & 0x4000)};
        UNROLL for (int j = 0; j < 2; j++) floats.of[2 * i + j] = widen_f16(halves.each[j]);
    }
    return floats;
}
