/* What a kernel and the thread pool agree on. */
#pragma once
#include <stdint.h>

typedef int64_t i64;

typedef struct { i64 happened, value, limit; } fw_fault;

/* One worker's view of one launch. */
typedef struct fw_work {
    i64 next, end;                  /* the tasks that it holds */
    int (*claim)(struct fw_work *); /* takes more, or returns 0 */
    char *scratch, *shared;         /* its own, and all workers' */
    int32_t *counters;              /* zeros, which a kernel leaves as zeros */
    fw_fault fault;
} fw_work;

typedef void fw_kernel(char *const *buffers, const i64 *sizes, fw_work *work);

/* A worker's tasks come in rising order, and end with INT64_MAX. */
static inline i64 next_task(fw_work *work) {
    return work->next < work->end || work->claim(work) ? work->next++ : INT64_MAX;
}
