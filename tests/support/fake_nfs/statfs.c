/* For LD_PRELOAD: makes a test's folder named "nfs", and all below it, look as if it were on NFS. */
#define _GNU_SOURCE
#include <string.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

int statfs(const char *file, struct statfs *buf) {
    const int result = (int)syscall(SYS_statfs, file, buf);
    if (result == 0 && strstr(file, "/work/nfs"))
        buf->f_type = 0x6969;
    return result;
}

/* What a program built with _FILE_OFFSET_BITS=64 calls. On a 64-bit system the two structs are the same. */
int statfs64(const char *file, struct statfs64 *buf) {
    return statfs(file, (struct statfs *)buf);
}
