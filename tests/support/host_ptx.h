/* Stands in for ptx.h, so that CUDA kernels run on the host.

   Blocks run one after another, and a block's threads are fibers. The stand-in is as unhelpful as
   the GPU may be: a warp runs as far ahead of the others as barriers allow, an asynchronous copy
   lands only when it is waited for, and shared memory starts as NaN. A misaligned copy, a
   barrier that not all threads reach, and a missing `pdl_wait` end the launch with an error. */
#include <stdlib.h>
#include <string.h>

#define DEVICE inline
#define KERNEL(threads, blocks_per_sm) static void
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

static struct { unsigned x; } threadIdx, blockIdx;

namespace host {
enum { MAX_THREADS = 1024, STACK = 256 << 10, MAX_COPIES = 1024, GUARD = 4096 };
struct Copy { void *to; const void *from; int size, group; };
struct Thread {
    void *stack_pointer;
    bool is_done, has_waited;
    int committed, copied, requested;
    Copy copies[MAX_COPIES];
};
struct Barrier { int arrived, round, votes[2]; };

static Thread threads[MAX_THREADS];
static Barrier block_barrier, warp_barriers[MAX_THREADS / 32];
static unsigned long exchange[2][MAX_THREADS][3];
static int thread_count, progress;
static void *scheduler, (*body)();
static unsigned char *smem;
static const char *failure;

/* Saves this fiber's registers on its stack, and goes on with another. */
extern "C" void switch_fiber(void **from, void *to);
#ifdef __x86_64__
asm(".text\nswitch_fiber: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
enum { SAVED = 8, RETURN_SLOT = 6 };
#else
asm(".text\nswitch_fiber: sub sp, sp, #160\n stp x19, x30, [sp]\n stp x20, x21, [sp, #16]\n"
    "stp x22, x23, [sp, #32]\n stp x24, x25, [sp, #48]\n stp x26, x27, [sp, #64]\n"
    "stp x28, x29, [sp, #80]\n stp d8, d9, [sp, #96]\n stp d10, d11, [sp, #112]\n"
    "stp d12, d13, [sp, #128]\n stp d14, d15, [sp, #144]\n mov x2, sp\n str x2, [x0]\n mov sp, x1\n"
    "ldp x19, x30, [sp]\n ldp x20, x21, [sp, #16]\n ldp x22, x23, [sp, #32]\n"
    "ldp x24, x25, [sp, #48]\n ldp x26, x27, [sp, #64]\n ldp x28, x29, [sp, #80]\n"
    "ldp d8, d9, [sp, #96]\n ldp d10, d11, [sp, #112]\n ldp d12, d13, [sp, #128]\n"
    "ldp d14, d15, [sp, #144]\n add sp, sp, #160\n ret");
enum { SAVED = 20, RETURN_SLOT = 1 };
#endif

static Thread &self() { return threads[threadIdx.x]; }
static void yield() { switch_fiber(&self().stack_pointer, scheduler); }
static void require(bool holds, const char *problem) {
    if (!holds) failure = problem, yield();
}

static int meet(Barrier &barrier, int count, bool vote = false) {
    const int round = barrier.round;
    barrier.votes[round % 2] = (barrier.arrived ? barrier.votes[round % 2] : 0) + vote, progress++;
    if (++barrier.arrived == count) barrier.arrived = 0, barrier.round++;
    while (barrier.round == round) yield();
    return barrier.votes[round % 2];
}

/* Each lane gives three words, and gets those of the whole warp. */
typedef unsigned long (*Lanes)[3];
static Lanes swap(unsigned long a, unsigned long b = 0, unsigned long c = 0) {
    Barrier &barrier = warp_barriers[threadIdx.x / 32];
    const Lanes warp = &exchange[barrier.round % 2][threadIdx.x / 32 * 32];
    unsigned long *own = warp[threadIdx.x % 32];
    own[0] = a, own[1] = b, own[2] = c;
    meet(barrier, 32);
    return warp;
}

static void fiber() {
    body();
    self().is_done = true, progress++;
    require(self().has_waited, "a thread never waited for the previous launch");
    yield();
}

static void run_block(char *stacks) {
    block_barrier = {}, memset(warp_barriers, 0, sizeof warp_barriers);
    for (int i = 0; i < thread_count; i++) {
        void **top = (void **)(stacks + (i + 1L) * STACK) - SAVED;
        top[RETURN_SLOT] = (void *)fiber;
        threads[i].stack_pointer = top, threads[i].is_done = threads[i].has_waited = false;
        threads[i].committed = threads[i].copied = threads[i].requested = 0;
    }
    const int warps = thread_count / 32;
    for (int before = progress - 1; before != progress;) {
        before = progress;
        for (int turn = 0; turn < warps; turn++) {
            const int warp = blockIdx.x % 2 ? warps - 1 - turn : turn;
            for (int last = progress - 1; last != progress;) {
                last = progress;
                for (threadIdx.x = warp * 32; threadIdx.x < warp * 32 + 32u; threadIdx.x++) {
                    if (!self().is_done) switch_fiber(&scheduler, self().stack_pointer);
                    if (failure) return;
                }
            }
        }
    }
    for (int i = 0; i < thread_count; i++)
        if (!threads[i].is_done) failure = "not all threads reach a barrier or a shuffle";
}

template <class T> static T argument(const unsigned long *&next) { return (T)*next++; }
template <class... T> static void call(void (*kernel)(T...), const unsigned long *next) {
    struct InOrder { InOrder(void (*kernel)(T...), T... given) { kernel(given...); } };
    InOrder{kernel, argument<T>(next)...};
}

static const char *launch(void (*each)(), int blocks, int count, int smem_bytes) {
    char *stacks = (char *)aligned_alloc(16, (long)count * STACK);
    smem = (unsigned char *)aligned_alloc(128, (smem_bytes + GUARD + 127) / 128 * 128);
    body = each, thread_count = count, failure = nullptr;
    for (int i = 0; i < blocks && !failure; i++) {
        blockIdx.x = (i + blocks / 2) % blocks; /* No block can count on being the last. */
        memset(smem, 0xff, smem_bytes + GUARD);
        run_block(stacks);
        for (int byte = smem_bytes; byte < smem_bytes + GUARD; byte++)
            if (smem[byte] != 0xff) failure = "a store lies past the end of shared memory";
    }
    free(stacks), free(smem);
    return failure;
}
}

#define ENTRY(kernel)                                                                       \
    extern "C" const char *launch(const unsigned long *given, int blocks, int threads, int smem) { \
        static const unsigned long *arguments;                                              \
        arguments = given;                                                                  \
        return host::launch([] { host::call(kernel, arguments); }, blocks, threads, smem);  \
    }

DEVICE void *dynamic_smem() { return host::smem; }
DEVICE void __syncthreads() { host::meet(host::block_barrier, host::thread_count); }
DEVICE bool __syncthreads_or(bool x) { return host::meet(host::block_barrier, host::thread_count, x); }
DEVICE void __syncwarp() { host::swap(0); }
DEVICE void pdl_launch_dependents() {}
DEVICE void pdl_wait() { host::self().has_waited = true; }
DEVICE void hold_slot() { pdl_wait(); }
DEVICE void __nanosleep(int) {}
DEVICE unsigned clock() { return 0; }
DEVICE void pause(unsigned, unsigned = 0) {}
DEVICE void prefetch_l2(const void *at) { (void)*(const volatile char *)at; }
DEVICE int arrive(int *counter, int added = 1) { return (*(unsigned *)counter += added) - added; }
DEVICE void atomicMax(int *at, int x) { *at = *at > x ? *at : x; }

template <int BYTES, bool THROUGH_L1>
DEVICE void cp_async(unsigned *stage, int word, const void *from, int is_due) {
    void *to = stage + word;
    static_assert(THROUGH_L1 || BYTES == 16);
    if (!is_due) return;
    host::Thread &self = host::self();
#ifndef UNALIGNED
    host::require(((unsigned long)to | (unsigned long)from) % BYTES == 0, "a copy is misaligned");
#endif
    host::require(self.requested - self.copied < host::MAX_COPIES, "too many copies are pending");
    memset(to, 0xff, BYTES);
    self.copies[self.requested++ % host::MAX_COPIES] = {to, from, BYTES, self.committed};
}
DEVICE void cp_async_commit() { host::self().committed++; }
template <int PENDING> DEVICE void cp_async_wait() {
    for (host::Thread &self = host::self(); self.copied < self.requested; self.copied++) {
        const host::Copy &copy = self.copies[self.copied % host::MAX_COPIES];
        if (copy.group >= self.committed - PENDING) return;
        memcpy(copy.to, copy.from, copy.size);
    }
}

template <class T> DEVICE T shuffle(T x, int lane) {
    unsigned long bits = 0;
    memcpy(&bits, &x, sizeof x);
    memcpy(&x, host::swap(bits)[lane], sizeof x);
    return x;
}
template <class T> DEVICE T shuffle_xor(T x, int gap) { return shuffle(x, threadIdx.x % 32 ^ gap); }
DEVICE unsigned ballot(bool vote) {
    const host::Lanes lanes = host::swap(vote);
    unsigned all = 0;
    for (int i = 0; i < 32; i++) all |= lanes[i][0] << i;
    return all;
}

DEVICE unsigned and_or(unsigned word, unsigned mask, unsigned bits) { return word & mask | bits; }
DEVICE unsigned low_halves(unsigned a, unsigned b) { return a & 0xffff | b << 16; }
DEVICE unsigned high_halves(unsigned a, unsigned b) { return a >> 16 | b & 0xffff0000; }
DEVICE unsigned low_twice(unsigned x) { return low_halves(x, x); }
DEVICE unsigned high_twice(unsigned x) { return high_halves(x, x); }

#define MATH(name) \
    template <class... T> DEVICE float name(float x, T... y) { return __builtin_##name##f(x, y...); } \
    template <class... T> DEVICE double name(double x, T... y) { return __builtin_##name(x, y...); }
MATH(exp) MATH(log) MATH(sqrt) MATH(tanh) MATH(erf) MATH(sin) MATH(cos) MATH(floor) MATH(rint)
MATH(pow) MATH(fma) MATH(fabs) MATH(fmod)
DEVICE float mul_rn(float a, float b) { return a * b; }
DEVICE double mul_rn(double a, double b) { return a * b; }
DEVICE float fast_divide(float a, float b) { return a / b; }
DEVICE float fast_exp2(float x) { return __builtin_exp2f(x); }

/* A 16-bit float with so many bits of mantissa. It needs no help from the processor. */
template <int MANTISSA> struct Half {
    static constexpr int TOP = 0x7fff >> MANTISSA, BIAS = TOP / 2, ONE = 1 << MANTISSA;

    static double value(unsigned bits) {
        const int exponent = (bits & 0x7fff) >> MANTISSA, fraction = bits % ONE;
        const long unit = 1023L + (exponent ? exponent : 1) - BIAS - MANTISSA << 52;
        const double size = (exponent ? ONE + fraction : fraction) * __builtin_bit_cast(double, unit);
        return (bits & 0x8000 ? -1 : 1) * (exponent < TOP ? size : fraction ? NAN : INFINITY);
    }
    static unsigned nearest(double x) {
        const unsigned sign = __builtin_signbit(x) ? 0x8000 : 0, infinity = TOP * ONE;
        if (x != x || __builtin_isinf(x)) return x != x ? 0x7fff : sign | infinity;
        const int found = x ? __builtin_ilogb(x) : -BIAS, exponent = found > -BIAS ? found : 1 - BIAS;
        const long steps = __builtin_rint(__builtin_ldexp(__builtin_fabs(x), MANTISSA - exponent));
        const long bits = (exponent + BIAS - 1L) * ONE + steps;
        return sign | (bits < infinity ? bits : infinity);
    }
    static unsigned pair(double low, double high) { return nearest(low) | nearest(high) << 16; }
    static unsigned fma(unsigned a, unsigned b, unsigned c) {
        return pair(value(a) * value(b) + value(c), value(a >> 16) * value(b >> 16) + value(c >> 16));
    }
    /* The fragments of m16n8k16, as the PTX manual draws them. */
    static void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                    unsigned b1) {
        typedef unsigned long Two;
        const host::Lanes lanes = host::swap(a0 | (Two)a2 << 32, a1 | (Two)a3 << 32, b0 | (Two)b1 << 32);
        for (int i = 0; i < 4; i++) {
            const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
            double sum = c[i];
            for (int k = 0; k < 16; k++) {
                const int lane = k % 8 / 2, shift = k / 8 * 32 + k % 2 * 16;
                sum += value(lanes[row * 4 + lane][i / 2] >> shift & 0xffff) *
                       value(lanes[column * 4 + lane][2] >> shift & 0xffff);
            }
            c[i] = sum;
        }
    }
};
#define HALVES(name, MANTISSA, one)                                                            \
    constexpr auto pair_##name = Half<MANTISSA>::pair;                                         \
    constexpr auto fma_##name = Half<MANTISSA>::fma;                                           \
    constexpr auto mma_##name = Half<MANTISSA>::mma;                                           \
    DEVICE unsigned add_##name(unsigned a, unsigned b) { return fma_##name(a, one, b); }
HALVES(f16, 10, 0x3c003c00) HALVES(bf16, 7, 0x3f803f80)
DEVICE float from_f16(unsigned short bits) { return Half<10>::value(bits); }
DEVICE unsigned short to_f16(float x) { return Half<10>::nearest(x); }

DEVICE float from_e4m3(unsigned bits) {
    return bits % 128 == 127 ? NAN : from_f16(bits / 128 << 15 | bits % 128 << 7) * 256;
}
DEVICE unsigned to_e4m3(float x) {
    if (x != x) return 127;
    const float size = __builtin_fminf(__builtin_fabsf(x), 448);
    const int exponent = size < 0x1p-6 ? -6 : __builtin_ilogbf(size);
    const int steps = __builtin_rintf(__builtin_ldexpf(size, 3 - exponent));
    return (__builtin_signbit(x) ? 128 : 0) | (exponent + 6) * 8 + steps;
}
