/* Stands in for wgmma.h. An MMA reads its operands only when it is waited for, so a stage that is
   released too early, or a register that is reused too early, gives a wrong result. */
namespace host {
struct Phases { unsigned char count, arrived, phase; };
struct Mma { float *sums; const unsigned *left; unsigned right; int rows, group; };
struct Mmas { Mma pending[16]; int first, last, committed; };
static Mmas mmas[MAX_THREADS];
static float (*element)(const void *, int);
static int elements;
}

DEVICE unsigned in_smem(const void *at) { return (const unsigned char *)at - host::smem; }
DEVICE unsigned kept(unsigned x) { return x; }
DEVICE unsigned smem_word(unsigned at) { return *(unsigned *)(host::smem + at); }

DEVICE host::Phases &phases(unsigned barrier) { return *(host::Phases *)(host::smem + barrier); }
DEVICE void barrier_start(unsigned barrier, int count) { phases(barrier) = {(unsigned char)count}; }
DEVICE void barrier_arrive(unsigned barrier, int is_due = 1) {
    host::Phases &x = phases(barrier);
    if (is_due && ++x.arrived == x.count) x.arrived = 0, x.phase ^= 1;
    host::progress++;
}
DEVICE int barrier_has_ended(unsigned barrier, int phase) { return phases(barrier).phase != phase; }
DEVICE void barrier_wait(unsigned barrier, int phase, int has_ended = 0) {
    while (!has_ended && !barrier_has_ended(barrier, phase)) host::yield();
    host::progress++;
}

template <int BYTES> DEVICE void copy_in(unsigned to, const void *from, int is_due, int is_real) {
    static const vec<unsigned, 4> zeros = {};
    cp_async<BYTES, true>((unsigned *)(host::smem + to), 0, is_real ? from : &zeros, is_due);
}
DEVICE void copies_wait() { cp_async_commit(), cp_async_wait<0>(); }
DEVICE void barrier_arrive_after_copies(unsigned barrier) { copies_wait(), barrier_arrive(barrier); }
template <int COUNT> DEVICE void keep_registers() {}
template <int COUNT> DEVICE void take_registers() {}
DEVICE void count_back(int *counter, unsigned count) { *(unsigned *)counter -= count; }
DEVICE void load_sums(float (&x)[4], const float *from, int is_due) {
    for (int i = 0; i < 4; i++) x[i] = is_due ? from[i] : 0;
}
DEVICE unsigned four_e4m3(unsigned low, unsigned high) {
    const auto two = [](unsigned x) { return to_e4m3(from_f16(x)) | to_e4m3(from_f16(x >> 16)) << 8; };
    return two(low) | two(high) << 16;
}

DEVICE unsigned lines_at(unsigned at) {
    host::require(at % 1024 == 0, "an MMA's lines are misaligned");
    return at / 16;
}

/* Each bit pattern of an operand's type, as a float. */
template <class T, float (*value)(unsigned)> struct Decoded {
    static constexpr int COUNT = 4 / sizeof(T);
    static float at(const void *word, int i) {
        static float table[1 << 8 * sizeof(T)];
        if (!table[1]) for (unsigned x = 0; x < 1 << 8 * sizeof(T); x++) table[x] = value(x);
        return table[((const T *)word)[i]];
    }
};
template <int MANTISSA> float half_value(unsigned bits) { return Half<MANTISSA>::value(bits); }
typedef Decoded<unsigned short, half_value<10>> of_f16;
typedef Decoded<unsigned short, half_value<7>> of_bf16;
typedef Decoded<unsigned char, from_e4m3> of_e4m3;

#define WGMMA(ROWS, kind, ...)                                                     \
    DEVICE void wgmma(float *c, const unsigned *a, unsigned b) {                   \
        host::Mmas &own = host::mmas[threadIdx.x];                                 \
        host::element = of_##kind::at, host::elements = of_##kind::COUNT;          \
        own.pending[own.last++ % 16] = {c, a, b, ROWS, own.committed};             \
    }
DEVICE void wgmma_see_smem() {}
DEVICE void wgmma_see_registers() {}
DEVICE void wgmma_commit() { host::mmas[threadIdx.x].committed++; }

template <int PENDING> DEVICE void wgmma_wait() {
    typedef unsigned long Two;
    for (host::Mmas &own = host::mmas[threadIdx.x]; own.first < own.last; own.first++) {
        const host::Mma &x = own.pending[own.first % 16];
        if (x.group >= own.committed - PENDING) break;
        const host::Lanes lanes = host::swap(x.left[0] | (Two)x.left[2] << 32, x.left[1] | (Two)x.left[3] << 32);
        const int lane = threadIdx.x % 32, count = host::elements;
        float left[2][32];
        for (int k = 0; k < 8 * count; k++)
            for (int half = 0; half < 2; half++)
                left[half][k] = host::element(&lanes[lane / 4 * 4 + k / count % 4][half], k / count / 4 * count + k % count);
        for (int i = 0; i < x.rows / 4; i++) {
            const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
            float *const sum = &x.sums[i / 2 * 4 + i % 2];
            for (int k = 0; k < 8 * count; k++) {
                const long byte = 16 * x.right + 128 * row + k / count / 4 * 16;
                const float right = host::element(host::smem + (byte ^ byte / 128 % 8 * 16), k % (4 * count));
                sum[0] += left[0][k] * right, sum[2] += left[1][k] * right;
            }
        }
    }
    __syncwarp();
}
DEVICE void pin(float &) {}
DEVICE void pin(unsigned &) {}
