/* Waiting spins, yields, then sleeps. With no C library it can only spin. */
#pragma once
#include "work.h"

enum { SPINS = 2000, YIELDS = 4000 };

static void spin(void) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* On most cores, `yield` takes no time. */
#endif
}

#if __STDC_HOSTED__
#include <sched.h>
#include <time.h>

static i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

static void relax(i64 waited) {
    if (waited >= SPINS + YIELDS) nanosleep(&(struct timespec){0, 50000}, 0);
    else if (waited >= SPINS) sched_yield();
    else spin();
}
#else
static i64 now(void) { return 0; }
static void relax(i64 waited) { spin(); }
#endif
