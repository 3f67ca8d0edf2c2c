/* Prints the greedy continuation of some token ids, from a folder that `fusewright build` wrote.
 *
 *     cc examples/c/generate.c -Iout -Lout -lfusewright -Wl,-rpath,out -o generate
 *     ./generate out 16 510 5347 273 6181 310
 *
 * If the folder holds fusewright_posix.c, compile that too. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "fusewright.h"

static void complain(void *context, const char *message) {
    (void)context;
    fprintf(stderr, "error: %s\n", message);
}

static int32_t number(const char *text) {
    char *end;
    errno = 0;
    long long value = strtoll(text, &end, 10);
    if (*text && !*end && !errno && value >= 0 && value <= INT32_MAX) return (int32_t)value;
    fprintf(stderr, "error: '%s' is no count or token id\n", text);
    exit(FW_ERROR_ARGUMENT);
}

static int is_end(int32_t token) {
    const fw_about *about = fw_describe();
    for (int i = 0; i < about->end_token_count; i++)
        if (about->end_tokens[i] == token) return 1;
    return 0;
}

static int continue_from(fw_handle *model, const int32_t *prompt, int length, int32_t count) {
    int32_t next, room = fw_describe()->max_seq_len - length;
    int status = fw_prefill(model, prompt, (size_t)length, &next, NULL);
    for (int32_t made = 0; !status && made < count && !is_end(next);) {
        printf(made ? " %d" : "%d", (int)next);
        fflush(stdout);
        if (++made == count || made >= room) break;
        status = fw_decode(model, next, &next, NULL);
    }
    if (!status) printf("\n");
    return status;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s FOLDER MAX_TOKENS ID...\n", argv[0]);
        return FW_ERROR_ARGUMENT;
    }
    int32_t count = number(argv[2]), prompt[argc - 3];
    for (int i = 3; i < argc; i++) prompt[i - 3] = number(argv[i]);

    fw_system system = fw_posix();
    fw_options options = {.system = &system, .log = complain};
    fw_handle *model;
    int status = fw_load(argv[1], &options, &model);
    if (!status) status = continue_from(model, prompt, argc - 3, count);
    fw_free(model);
    return status;
}
