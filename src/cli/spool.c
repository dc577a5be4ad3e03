#include "cli/spool.h"

#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct extent {
    off_t offset;
    size_t size;
} extent;

/* This struct is in memory that the workers share. */
struct km_spool {
    const char *beside; /* the path of the pack, for messages */
    int file;
    size_t mapped_bytes;
    _Atomic off_t end;
    extent records[];
};

static kmint_status fail(const char *beside) {
    return km_fail(KMINT_ERROR_CACHE, "cannot write a temporary file beside %s: %s", beside, strerror(errno));
}

kmint_status km_spool_open(const char *beside, size_t count, km_spool **spool) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.XXXXXX", beside);
    const int file = mkostemp(path, O_CLOEXEC);
    if (file < 0)
        return fail(beside);
    unlink(path);
    const size_t bytes = sizeof(km_spool) + count * sizeof(extent);
    km_spool *made = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (made == MAP_FAILED) {
        close(file);
        return km_out_of_memory();
    }
    made->beside = beside;
    made->file = file;
    made->mapped_bytes = bytes;
    *spool = made;
    return KMINT_OK;
}

void km_spool_close(km_spool *spool) {
    close(spool->file);
    munmap(spool, spool->mapped_bytes);
}

kmint_status km_spool_put(km_spool *spool, size_t index, const km_buffer *sealed) {
    const off_t offset = atomic_fetch_add(&spool->end, (off_t)sealed->size);
    for (size_t done = 0; done < sealed->size;) {
        const ssize_t more =
            pwrite(spool->file, sealed->data + done, sealed->size - done, offset + (off_t)done);
        if (more < 0)
            return fail(spool->beside);
        done += (size_t)more;
    }
    spool->records[index] = (extent){offset, sealed->size};
    return KMINT_OK;
}

kmint_status km_spool_get(const km_spool *spool, size_t index, km_buffer *sealed, km_record *record) {
    const extent where = spool->records[index];
    sealed->size = 0;
    char *bytes = km_buffer_extend(sealed, where.size);
    KM_TRY(km_buffer_status(sealed));
    if (pread(spool->file, bytes, where.size, where.offset) != (ssize_t)where.size ||
        !km_record_unseal(bytes, where.size, record))
        return km_fail(KMINT_ERROR_CACHE, "a temporary file beside %s did not read back as it was written",
                       spool->beside);
    return KMINT_OK;
}
