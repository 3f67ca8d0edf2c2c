/* The system, from libc and pthreads: for Linux and for Android. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
/* Users compile this too, with warnings of their own choice. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#pragma GCC diagnostic ignored "-Wreturn-type"
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#include "fusewright.h"
#include "workers.h"

static void *allocate(void *context, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, 64, bytes) ? 0 : memory;
}

static void release(void *context, void *memory) { free(memory); }

static const void *map(void *context, const char *path, size_t *bytes) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    struct stat status;
    const void *contents = MAP_FAILED;
    if (!fstat(file, &status) && S_ISREG(status.st_mode))
        contents = (*bytes = status.st_size) ? mmap(0, *bytes, PROT_READ, MAP_PRIVATE, file, 0) : "";
    close(file);
#ifdef MADV_HUGEPAGE
    if (contents != MAP_FAILED && *bytes) madvise((void *)contents, *bytes, MADV_HUGEPAGE);
#endif
    return contents == MAP_FAILED ? 0 : contents;
}

static void unmap(void *context, const void *contents, size_t bytes) {
    if (bytes) munmap((void *)contents, bytes);
}

/* Drivers keep threads, so the library is never closed. */
static void *opencl(void *context, const char *name) {
    static const char *const libraries[] = {
        "libOpenCL.so.1", "libOpenCL.so", "/vendor/lib64/libOpenCL.so",
        "/System/Library/Frameworks/OpenCL.framework/OpenCL"};
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++) {
        void *library = dlopen(libraries[i], RTLD_NOW);
        if (library) return dlsym(library, name);
    }
    return 0;
}

fw_system fw_posix(void) {
    fw_system system = {0, allocate, release, map, unmap, run_together, opencl,
                        sysconf(_SC_NPROCESSORS_ONLN), UINT64_MAX};
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) system.cores = CPU_COUNT(&allowed);
    system.capabilities = getauxval(AT_HWCAP);
#endif
    return system;
}
