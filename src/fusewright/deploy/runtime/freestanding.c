/* What compilers call by themselves, for a library that has no libc. */
#include <stddef.h>

typedef char __attribute__((vector_size(16), aligned(1), may_alias)) piece;

void *memcpy(void *restrict to, const void *restrict from, size_t bytes) {
    size_t done = 0;
    for (; done + sizeof(piece) <= bytes; done += sizeof(piece))
        *(piece *)((char *)to + done) = *(const piece *)((const char *)from + done);
    for (; done < bytes; done++) ((char *)to)[done] = ((const char *)from)[done];
    return to;
}

void *memset(void *to, int value, size_t bytes) {
    size_t done = 0;
    for (; done + sizeof(piece) <= bytes; done += sizeof(piece))
        *(piece *)((char *)to + done) = (piece){0} + (char)value;
    for (; done < bytes; done++) ((char *)to)[done] = value;
    return to;
}
