/* What the GEMM needs of Hopper, as sm_90a. Tests replace this file, as they do ptx.h. */

/* An address in shared memory. The compiler would work it out again in every step of a loop. */
DEVICE unsigned in_smem(const void *at) { return shuffle((unsigned)__cvta_generic_to_shared(at), 0); }
/* The same for a value that comes from the thread's number. */
DEVICE unsigned kept(unsigned x) { return shuffle(x, threadIdx.x % 32); }
DEVICE unsigned smem_word(unsigned at) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(at) : "r"(at));
    return at;
}

/* A barrier of 8 bytes. Its phase ends, and flips, once `count` threads have arrived. */
DEVICE void barrier_start(unsigned barrier, int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
DEVICE void barrier_arrive(unsigned barrier, int is_due = 1) {
    asm volatile("{.reg .pred due; setp.ne.s32 due, %1, 0; @due mbarrier.arrive.shared.b64 _, [%0];}"
                 ::"r"(barrier), "r"(is_due) : "memory");
}
DEVICE int barrier_has_ended(unsigned barrier, int phase) {
    asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2;"
                 "selp.b32 %0, 1, 0, done;}" : "=r"(phase) : "r"(barrier), "r"(phase) : "memory");
    return phase;
}
DEVICE void barrier_wait(unsigned barrier, int phase, int has_ended = 0) {
    asm volatile("{.reg .pred done; setp.ne.s32 done, %2, 0; @done bra.uni over;"
                 "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra.uni again; over:}"
                 ::"r"(barrier), "r"(phase), "r"(has_ended) : "memory");
}

/* An asynchronous copy of what several blocks read. Unless `is_real`, it stores zeros. */
template <int BYTES> DEVICE void copy_in(unsigned to, const void *from, int is_due, int is_real) {
#ifdef UNALIGNED
    if ((unsigned long)from % BYTES) {
        char *const bytes = (char *)__cvta_shared_to_generic(to);
        for (int i = 0; i < BYTES && is_due; i++) bytes[i] = is_real ? ((char *)from)[i] : 0;
        return;
    }
#endif
#define COPY_IN(how)                                                                         \
    asm volatile("{.reg .pred due; setp.ne.s32 due, %3, 0; @due " how " [%0], [%1], %2, %4;}" \
                 ::"r"(to), "l"(from), "n"(BYTES), "r"(is_due), "r"(is_real ? BYTES : 0))
    if constexpr (BYTES < 16) COPY_IN("cp.async.ca.shared.global.L2::128B");
    else COPY_IN("cp.async.cg.shared.global.L2::128B");
}
DEVICE void copies_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }
/* This thread arrives when its copies have landed, and goes on meanwhile. */
DEVICE void barrier_arrive_after_copies(unsigned barrier) {
#ifdef UNALIGNED
    copies_wait(), barrier_arrive(barrier);
#else
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
#endif
}

/* A warpgroup gives registers back to the block, or takes more. */
template <int COUNT> DEVICE void keep_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void count_back(int *counter, unsigned count) { atomicSub((unsigned *)counter, count); }
/* Four sums of another block, from L2. They are zeros unless `is_due`. */
DEVICE void load_sums(float (&x)[4], const float *from, int is_due) {
    x[0] = x[1] = x[2] = x[3] = 0;
    asm volatile("{.reg .pred due; setp.ne.s32 due, %5, 0; @due ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];}"
                 : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3]) : "l"(from), "r"(is_due));
}

/* Two pairs of float16, as four bytes of e4m3. */
DEVICE unsigned four_e4m3(unsigned low, unsigned high) {
    asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %1; cvt.rn.satfinite.e4m3x2.f16x2 b, %2;"
        "mov.b32 %0, {a, b};}" : "=r"(low) : "r"(low), "r"(high));
    return low;
}

/* A warpgroup's asynchronous MMA: C[64, ROWS] += A[64, 32 bytes] * B[32 bytes, ROWS]. Each warp has
   16 rows of A and C, as in ptx.h, where c[4j:4j+4] is for the columns from 8j on. B lies in shared
   memory in lines of 128 bytes, one for each of its columns. The 16 bytes number u of line r lie at
   u ^ r % 8, counted from an address that 1024 divides. */
DEVICE unsigned lines_at(unsigned at) { return 1 << 16 | at / 16 % 0x4000; }
/* `lines` counts in 16 bytes. The descriptor's upper word gives the swizzle, and 1024 bytes for 8 lines. */
#define WGMMA(ROWS, kind, instruction, lines, ...)                                                  \
    DEVICE void wgmma(float *c, const unsigned *a, unsigned b) {                                    \
        asm volatile("{.reg .b64 lines; mov.b64 lines, {" lines ", 0x40000040};" instruction "}"    \
                     : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b));           \
    }
#define EIGHT(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), \
                 "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])

/* Lets wgmma read what copies have put in shared memory. */
DEVICE void wgmma_see_smem() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
/* Lets it read what has been put in registers. */
DEVICE void wgmma_see_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
/* The compiler moves no use of a register across this point. */
DEVICE void pin(float &x) { asm volatile("" : "+f"(x)); }
DEVICE void pin(unsigned &x) { asm volatile("" : "+r"(x)); }
