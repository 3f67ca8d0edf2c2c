/* Runs a whole plan on a persistent pool of threads. */
#define _GNU_SOURCE
#include "job.h"
#include "workers.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

/* See `run_job`. Saved executables hold a copy of this file's code, and are called alike. */
i64 fw_run(const step *steps, i64 step_count, char *const *memories, i64 threads, char *scratch,
           i64 scratch_stride, char *shared, int32_t *counters, fw_fault *fault, i64 *clock) {
    job job = {steps, step_count, threads, scratch_stride, memories, scratch, shared, counters,
               .clock = clock};
    i64 faulty_step = run_job(&job, run_together, 0);
    *fault = job.fault;
    return faulty_step;
}

/* The most 32-bit lanes that this processor's vectors hold. */
i64 fw_lanes(void) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 4;
    return __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") ? 16 : 8;
#else
    return 4;
#endif
}

/* Bit 0 is set if AVX-512 or NEON has dot products of bytes, and bit 1 for AVX-512's bfloat16. */
int fw_dot_products(void) {
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ < 10 /* It knows no bfloat16. */
    return !!__builtin_cpu_supports("avx512vnni");
#elif defined(__x86_64__)
    return !!__builtin_cpu_supports("avx512vnni") | !!__builtin_cpu_supports("avx512bf16") << 1;
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) >> 20 & 1;
#elif defined(__aarch64__) && defined(__APPLE__)
    int has = 1; /* A macOS that does not know the name runs on an M1, which has them. */
    sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &(size_t){sizeof has}, 0, 0);
    return has != 0;
#else
    return 0;
#endif
}
