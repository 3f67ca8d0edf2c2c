/* Words from a table of any length, by a key for each lane. The keys go through memory, where each
 * costs one scalar load. Processors' own gathers are hardly faster, and on some far slower. */
#pragma once

#define PICKED(l, table) table[keys[l]]
INLINE vu32 table_gather(const void *start, vu32 keys) {
#ifdef X86
    __asm__("" : "+m"(keys));
#endif
    return (vu32){LANES(PICKED, ((const u32 *)start))};
}
