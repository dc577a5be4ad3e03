/* A libFuzzer target for the manifest and config readers. docs/manifests.md shows how to run it. */
#include "support/reader_property.h"

#include <stdlib.h>
#include <sys/mman.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static char path[32];
    if (!path[0])
        snprintf(path, sizeof path, "/proc/self/fd/%d", memfd_create("config", 0));
    char *text = strndup((const char *)data, size);
    int accepted = 0;
    const char *fault = km_readers_fault(text, path, 1 << size % 3, &accepted);
    free(text);
    if (fault) {
        fprintf(stderr, "%s: %s\n", fault, kmint_last_error());
        abort();
    }
    return 0;
}
