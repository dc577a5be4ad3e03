#include "store/folder.h"

#include "base/error.h"
#include "base/file.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

/* File systems whose locks SQLite cannot rely on. FUSE and 9P are not here: containers have local roots
 * on them. */
static const uint32_t network_types[] = {
    0x00006969, /* NFS */
    0x0000517b, /* SMB */
    0xfe534d42, /* SMB2 */
    0xff534d42, /* CIFS */
    0x0bd00bd0, /* Lustre */
    0x47504653, /* GPFS */
    0x00c36400, /* Ceph */
    0x19830326, /* BeeGFS */
    0x18031977, /* WekaFS */
    0xaad7aaea, /* PanFS */
    0x5346414f, /* OpenAFS */
    0x6b414653, /* kAFS */
};

/* A folder that does not exist yet will be on the file system of its nearest parent that does. */
static bool is_on_network(const char *path) {
    char existing[KM_FOLDER_BYTES];
    snprintf(existing, sizeof existing, "%s", path);
    struct statfs system;
    while (statfs(existing, &system) != 0) {
        char *slash = strrchr(existing, '/');
        if (!slash || slash == existing)
            return false;
        *slash = '\0';
    }
    for (size_t i = 0; i < KM_COUNT(network_types); i++)
        if ((uint32_t)system.f_type == network_types[i])
            return true;
    return false;
}

static const char *absolute_variable(const char *name) {
    const char *value = secure_getenv(name);
    return value && value[0] == '/' ? value : NULL;
}

/* A path that is cut short here is still far too long for SQLite, and is refused for that. */
static void join(km_folder *folder, const char *parent, const char *name) {
    snprintf(folder->path, sizeof folder->path, "%.4000s/%.30s", parent, name);
}

void km_folder_locate(const char *named, km_folder *folder) {
    *folder = (km_folder){.named = named != NULL};
    const char *caches = absolute_variable("XDG_CACHE_HOME");
    const char *home = absolute_variable("HOME");
    if (named)
        km_path_absolute(named, folder->path, sizeof folder->path);
    else if (caches)
        join(folder, caches, "kmint");
    else if (home)
        join(folder, home, ".cache/kmint");
    folder->on_network = is_on_network(folder->path);
}

void km_folder_divert(km_folder *folder) {
    if (!folder->on_network)
        return;
    const char *temporary = absolute_variable("TMPDIR");
    char name[32];
    snprintf(name, sizeof name, "kmint-%u", geteuid());
    join(folder, temporary && !is_on_network(temporary) ? temporary : "/tmp", name);
    folder->diverted = true;
}

static bool is_own_group(gid_t group) {
    return group == getegid() || group_member(group);
}

/* Whether a group of this process may write the folder, and what is made in it will belong to that group. */
static bool is_given_to_group(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && (status.st_mode & S_IWGRP) && is_own_group(status.st_gid) &&
           ((status.st_mode & S_ISGID) || (status.st_gid == getegid() && !(status.st_mode & S_IWOTH)));
}

mode_t km_folder_file_mode(const char *path) {
    return is_given_to_group(path) ? 0660 : 0600;
}

kmint_status km_folder_create(const km_folder *folder) {
    char path[KM_FOLDER_BYTES] = "/";
    const size_t length = strlen(folder->path);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && folder->path[end] != '/')
            continue;
        const bool shared = folder->named && !folder->diverted && is_given_to_group(path);
        snprintf(path, sizeof path, "%.*s", (int)end, folder->path);
        if (access(path, F_OK) == 0)
            continue;
        const bool made = mkdir(path, S_IRWXU) == 0;
        if (!made && errno != EEXIST)
            return km_fail(KMINT_ERROR_CACHE, "cannot create %s: %s", path, strerror(errno));
        if (made && shared)
            chmod(path, S_ISGID | S_IRWXU | S_IRWXG);
    }
    return KMINT_OK;
}

kmint_status km_folder_trust(const km_folder *folder, const char *path, const struct stat *status,
                             bool any_owner) {
    /* Anyone can plant a link in a temporary folder. */
    struct stat link;
    if (folder->diverted && lstat(path, &link) == 0 && S_ISLNK(link.st_mode))
        return km_fail(KMINT_ERROR_CACHE, "%s is a symbolic link; a cache in a temporary folder must not be",
                       path);

    const bool group_writes = status->st_mode & S_IWGRP;
    const bool own_group = is_own_group(status->st_gid);
    /* A folder given to a group may have any owner: OpenShift runs an image under another user than the one
     * that built it. The temporary folder may not, as another member could have made it first. */
    const bool shared = group_writes && own_group && !folder->diverted;
    const bool trusted_owner = any_owner || shared || status->st_uid == geteuid() || status->st_uid == 0;
    const bool open_to_others = (status->st_mode & S_IWOTH) || (group_writes && !own_group && !any_owner);
    if (trusted_owner && !open_to_others)
        return KMINT_OK;
    struct statvfs system;
    if (statvfs(path, &system) == 0 && (system.f_flag & ST_RDONLY))
        return KMINT_OK;
    if (open_to_others)
        return km_fail(KMINT_ERROR_CACHE,
                       "other users may write %s (mode %03o); a cache holds executable code, so only you and "
                       "your groups may (chmod go-w, or name a new folder inside it)",
                       path, status->st_mode & 0777);
    return km_fail(
        KMINT_ERROR_CACHE,
        "%s belongs to user %u; a cache holds executable code, so it must be your own (user %u), or "
        "writable by a group of yours. Share kernels in a pack",
        path, status->st_uid, geteuid());
}

/* A real allocation, because statvfs does not show a user's quota. */
int km_folder_try_writing(const km_folder *folder) {
    enum { TRIAL_BYTES = 1 << 20 };
    char copy[KM_FOLDER_BYTES], trial[PATH_MAX];
    if (!folder->path[0])
        return ENOENT;
    memcpy(copy, folder->path, sizeof copy);
    char *existing = copy;
    while (access(existing, F_OK) != 0 && errno == ENOENT)
        existing = dirname(existing);
    snprintf(trial, sizeof trial, "%s/.kmint-XXXXXX", existing);
    const int file = mkostemp(trial, O_CLOEXEC);
    if (file < 0)
        return errno;
    unlink(trial);
    const int error = posix_fallocate(file, 0, TRIAL_BYTES);
    close(file);
    return error;
}
