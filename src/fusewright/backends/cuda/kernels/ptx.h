/* All that kernels need of the GPU itself. Tests replace this file, to run them on the host. */
#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks_per_sm) \
    extern "C" __global__ __launch_bounds__(threads, blocks_per_sm) void
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

extern __shared__ __align__(128) unsigned char shared_bytes[];
DEVICE void *dynamic_smem() { return shared_bytes; }

/* Programmatic dependent launch (PDL). Until its wait returns, a kernel may read only what never
   changes. No pointer is `restrict`, which would let the compiler move a load above the wait. */
DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void pause(unsigned cycles, unsigned since = clock()) {
    while ((unsigned)clock() - since < cycles) __nanosleep(30);
}
/* For a block with no task. It keeps its half of the SM until the next launch has been placed,
   which takes some cycles from this launch's start, and fewer from the previous launch's end. */
DEVICE void hold_slot() {
    const unsigned started = clock();
    pdl_wait();
    pause(1000);
    pause(5000, started);
}
DEVICE void prefetch_l2(const void *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

/* Asynchronous copies to shared memory. `commit` closes a group of them, and `wait<N>` returns
   once at most N of this thread's groups are pending. Before Ampere, a copy is done at once.
   What is copied is read once, so on Hopper L2 evicts it first, and keeps the kernels' code. */
template <int BYTES, bool THROUGH_L1>
DEVICE void cp_async(unsigned *stage, int word, const void *from, int is_due) {
#ifdef UNALIGNED
    if ((unsigned long)from % BYTES) {
        struct Halves { unsigned short each[BYTES / 2]; };
        if (is_due) *(Halves *)(stage + word) = *(const Halves *)from;
        return;
    }
#endif
#if __CUDA_ARCH__ < 800
    struct alignas(BYTES) Piece { unsigned words[BYTES / 4]; };
    if (is_due) *(Piece *)(stage + word) = *(const Piece *)from;
#else
    /* The mask changes nothing. It keeps ptxas 13.0 from adding a uniform register to the address,
       which beside a cache policy gives an illegal instruction. */
    const unsigned to = ((unsigned)__cvta_generic_to_shared(stage) & 0x7fffffff) + 4 * word;
    unsigned long policy = 0;
#if __CUDA_ARCH__ == 900
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#define HINT ".L2::cache_hint"
#define POLICY ", %4"
#else
#define HINT
#define POLICY
#endif
#define COPY(how)                                                                                  \
    asm volatile("{.reg .pred due; setp.ne.s32 due, %3, 0; @due " how " [%0], [%1], %2" POLICY ";}" \
                 ::"r"(to), "l"(from), "n"(BYTES), "r"(is_due), "l"(policy) : "memory")
    if constexpr (THROUGH_L1) COPY("cp.async.ca.shared.global" HINT);
    else COPY("cp.async.cg.shared.global" HINT ".L2::128B");
#endif
}
DEVICE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int PENDING> DEVICE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

/* Counts, and orders this block's earlier stores and later loads with those of other blocks. */
DEVICE int arrive(int *counter, int added = 1) {
    int before;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;"
                 : "=r"(before) : "l"(counter), "r"(added) : "memory");
    return before;
}

template <class T> DEVICE T shuffle(T x, int lane) { return __shfl_sync(~0u, x, lane); }
template <class T> DEVICE T shuffle_xor(T x, int gap) { return __shfl_xor_sync(~0u, x, gap); }
DEVICE unsigned ballot(bool vote) { return __ballot_sync(~0u, vote); }

/* `word & mask | bits` in one instruction. The compiler would spend two on the two constants. */
DEVICE unsigned and_or(unsigned word, unsigned mask, unsigned bits) {
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(word) : "r"(word), "r"(mask), "r"(bits));
    return word;
}
DEVICE unsigned low_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x5410); }
DEVICE unsigned high_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x7632); }
/* Spelled so, they become a modifier of the instruction that reads them. */
DEVICE unsigned low_twice(unsigned x) {
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(x) : "r"(x));
    return x;
}
DEVICE unsigned high_twice(unsigned x) {
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(x) : "r"(x));
    return x;
}

DEVICE float mul_rn(float a, float b) { return __fmul_rn(a, b); }
DEVICE double mul_rn(double a, double b) { return __dmul_rn(a, b); }
DEVICE float fast_divide(float a, float b) {
    asm("div.full.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
}
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}

/* A pair is two 16-bit floats in a word, the first in its low half. */
DEVICE float from_f16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
DEVICE unsigned short to_f16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
DEVICE unsigned pair_f16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return to_f16(low) | (unsigned)to_f16(high) << 16;
#endif
}
DEVICE unsigned to_e4m3(float x) {
    unsigned short bits = 0;
#if __CUDA_ARCH__ >= 890 /* Kernels for older cards do not call it. */
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(x));
#endif
    return bits & 0xff;
}
DEVICE unsigned add_f16(unsigned a, unsigned b) {
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));
    return a;
}
DEVICE unsigned fma_f16(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    return a;
}

/* One MMA of a warp: C[16, 8] += A[16, 16] * B[16, 8]. Lane 4g + t holds these, with k = 2t:
     a0  A[g, k:k+2]      a1  A[g+8, k:k+2]      b0  B[k:k+2, g]       c[0:2]  C[g, k:k+2]
     a2  A[g, k+8:k+10]   a3  A[g+8, k+8:k+10]   b1  B[k+8:k+10, g]    c[2:4]  C[g+8, k:k+2] */
#define MMA_PARAMETERS \
    float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1
#define MMA_SUMS "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#define MMA(type)                                                                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "              \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
        : MMA_SUMS : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
#define HALF_MMA(upper, lower, right)                                               \
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "                         \
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                       \
        : MMA_SUMS : "r"(upper), "r"(lower), "r"(right))

#if __CUDA_ARCH__ >= 800
DEVICE void mma_f16(MMA_PARAMETERS) { MMA("f16"); }
DEVICE void mma_bf16(MMA_PARAMETERS) { MMA("bf16"); }
DEVICE unsigned pair_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
DEVICE unsigned fma_bf16(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    return a;
}
DEVICE unsigned add_bf16(unsigned a, unsigned b) { return fma_bf16(a, 0x3f803f80u, b); }
#else
DEVICE void mma_f16(MMA_PARAMETERS) {
    HALF_MMA(a0, a1, b0);
    HALF_MMA(a2, a3, b1);
}
#endif
