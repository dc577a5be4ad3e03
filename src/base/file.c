#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

void km_path_absolute(const char *path, char *absolute, size_t size) {
    const char *home = secure_getenv("HOME");
    char working[PATH_MAX];
    if (path[0] == '~' && (!path[1] || path[1] == '/') && home && home[0] == '/')
        snprintf(absolute, size, "%s%s", home, path + 1);
    else if (path[0] != '/' && getcwd(working, sizeof working))
        snprintf(absolute, size, "%s/%s", working, path);
    else
        snprintf(absolute, size, "%s", path);
}

int km_file_check_own(const char *path, km_file_kind is_own) {
    struct stat status;
    if (stat(path, &status) != 0 || S_ISFIFO(status.st_mode) || S_ISCHR(status.st_mode))
        return 0;
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return errno == ENOENT ? 0 : errno;
    char head[KM_FILE_HEAD_BYTES] = {0};
    const ssize_t size = read(file, head, sizeof head);
    close(file);
    return size == 0 || is_own(head) ? 0 : EEXIST;
}
