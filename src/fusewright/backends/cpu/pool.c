/* Runs a whole plan on a persistent pool of threads.
 *
 * A launch ends when its tasks are done, not when every worker has arrived, so a worker that the
 * system has set aside delays nobody unless it holds a task. Waiting spins, yields, then sleeps. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "work.h"

enum { SPINS = 2000, YIELDS = 4000, MOST_THREADS = 1024, OPEN = 1 << 30 };

typedef struct { i64 memory, offset; } operand;

typedef struct {
    fw_kernel *kernel;
    i64 tasks, operand_count;
    const operand *operands;
    const i64 *sizes;
} step;

typedef struct { _Alignas(64) _Atomic i64 claimed; _Alignas(64) _Atomic i64 done; } progress;

typedef struct {
    const step *steps;
    i64 step_count, threads, scratch_stride;
    char *const *memories;
    char *scratch, *shared;
    int32_t *counters;
    progress *progress;
    i64 *clock; /* if not null, the nanosecond of the start, then of each step's end */
    _Atomic i64 faulty_step;
    fw_fault fault;
} job;

typedef struct { fw_work work; progress *progress; i64 tasks, threads, taken; } share;

/* Each is called by itself, so that a job for few threads leaves the others asleep. */
typedef struct { _Alignas(64) _Atomic i64 calls, sleeps; pthread_cond_t wake; } worker;

static worker seats[MOST_THREADS]; /* the first is the caller's */

static struct {
    pthread_mutex_t turn, lock;
    i64 workers;
    job *job;
    _Atomic i64 door; /* OPEN while workers may join, plus the number inside */
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};

static i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

static void relax(i64 waited) {
    if (waited >= SPINS + YIELDS) nanosleep(&(struct timespec){0, 50000}, 0);
    else if (waited >= SPINS) sched_yield();
#if defined(__x86_64__)
    else __asm__ volatile("pause");
#elif defined(__aarch64__)
    else __asm__ volatile("yield");
#endif
}

/* Long runs first, which stream well, and short ones last, which even out the finish. */
static int claim(fw_work *work) {
    share *mine = (share *)work;
    i64 first = mine->progress->claimed, count;
    do {
        if (first >= mine->tasks) return 0;
        count = (mine->tasks - first - 1) / (2 * mine->threads - 1) + 1;
    } while (!atomic_compare_exchange_weak(&mine->progress->claimed, &first, first + count));
    work->next = first;
    work->end = first + count;
    mine->taken += count;
    return 1;
}

static void take_part(job *job, i64 seat) {
    for (i64 i = 0; i < job->step_count; i++) {
        const step *step = &job->steps[i];
        char *buffers[step->operand_count + 1];
        for (i64 j = 0; j < step->operand_count; j++)
            buffers[j] = job->memories[step->operands[j].memory] + step->operands[j].offset;
        share mine = {{.claim = claim, .scratch = job->scratch + seat * job->scratch_stride,
                       .shared = job->shared, .counters = job->counters},
                      &job->progress[i], step->tasks, job->threads};
        step->kernel(buffers, step->sizes, &mine.work);
        if (mine.work.fault.happened &&
            atomic_compare_exchange_strong(&job->faulty_step, &(i64){-1}, i))
            job->fault = mine.work.fault;
        if (mine.taken && (mine.progress->done += mine.taken) == step->tasks && job->clock)
            job->clock[i + 1] = now();
        for (i64 waited = 0; mine.progress->done < step->tasks; waited++) relax(waited);
    }
}

static void await_call(worker *me, i64 seen) {
    for (i64 waited = 0; waited < SPINS + YIELDS; waited++) {
        if (me->calls != seen) return;
        relax(waited);
    }
    pthread_mutex_lock(&pool.lock);
    me->sleeps = 1;
    while (me->calls == seen) pthread_cond_wait(&me->wake, &pool.lock);
    me->sleeps = 0;
    pthread_mutex_unlock(&pool.lock);
}

static void call(worker *other) {
    other->calls++;
    if (!other->sleeps) return;
    pthread_mutex_lock(&pool.lock);
    pthread_cond_signal(&other->wake);
    pthread_mutex_unlock(&pool.lock);
}

static void *serve(void *seat) {
    worker *me = seat;
    for (;;) {
        i64 seen = me->calls, door = pool.door;
        while (door & OPEN && !atomic_compare_exchange_weak(&pool.door, &door, door + 1)) {}
        if (door & OPEN) {
            if (me - seats < pool.job->threads) take_part(pool.job, me - seats);
            pool.door--;
        }
        await_call(me, seen);
    }
}

/* A thread that cannot be started is no error: the others take its tasks. */
static void hire(i64 workers) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t id; pool.workers < workers; pool.workers++) {
        worker *new = &seats[pool.workers + 1];
        *new = (worker){0, 0, PTHREAD_COND_INITIALIZER};
        if (pthread_create(&id, 0, serve, new)) break;
#ifdef __linux__
        pthread_setname_np(id, "fusewright-pool");
#endif
        pthread_detach(id);
    }
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void forget_workers(void) {
    pthread_mutex_init(&pool.turn, 0);
    pthread_mutex_init(&pool.lock, 0);
    pool.workers = pool.door = 0;
}

__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(0, 0, forget_workers);
}

static void run_together(job *job) {
    pthread_mutex_lock(&pool.turn);
    i64 helpers = (job->threads < MOST_THREADS ? job->threads : MOST_THREADS) - 1;
    if (pool.workers < helpers) hire(helpers);
    pool.job = job;
    pool.door = OPEN;
    for (i64 i = 1; i <= helpers && i <= pool.workers; i++) call(&seats[i]);
    take_part(job, 0);
    pool.door -= OPEN;
    for (i64 waited = 0; pool.door; waited++) relax(waited);
    pthread_mutex_unlock(&pool.turn);
}

/* `scratch` is aligned, and holds two cache lines for each step, then each worker's share.
 * Returns the first step that met an index out of range, or -1. */
i64 fw_run(const step *steps, i64 step_count, char *const *memories, i64 threads, char *scratch,
           i64 scratch_stride, char *shared, int32_t *counters, fw_fault *fault, i64 *clock) {
    job job = {steps, step_count, threads, scratch_stride, memories,
               scratch + step_count * sizeof(progress), shared, counters, (progress *)scratch,
               clock, -1};
    for (i64 i = 0; i < step_count; i++) {
        atomic_init(&job.progress[i].claimed, 0);
        atomic_init(&job.progress[i].done, 0);
    }
    if (clock) *clock = now();
    if (threads > 1) run_together(&job);
    else take_part(&job, 0);
    *fault = job.fault;
    return job.faulty_step;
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

/* Bit 0 is set if AVX-512 has dot products of bytes, and bit 1 if it has those of bfloat16. */
int fw_dot_products(void) {
#if defined(__x86_64__)
    return !!__builtin_cpu_supports("avx512vnni") | !!__builtin_cpu_supports("avx512bf16") << 1;
#else
    return 0;
#endif
}
