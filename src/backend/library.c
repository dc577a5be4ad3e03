#include "backend/library.h"

#include "backend/exit_gate.h"
#include "base/error.h"
#include "base/util.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>
#include <xxhash.h>

enum { OPEN_FLAGS = RTLD_LAZY | RTLD_LOCAL };

/* Each find_ function returns whether it found the library. Only then is `path` meaningful. */

static bool find_by_loader(const char *name, int flags, char *path) {
    void *library = dlopen(name, OPEN_FLAGS | flags);
    return library && snprintf(path, PATH_MAX, "%s", km_library_path(library)) < PATH_MAX;
}

static bool find_by_name(const km_library_search *search, int flags, char *path) {
    for (size_t i = 0; search->names[i]; i++)
        if (find_by_loader(search->names[i], flags, path))
            return true;
    return false;
}

static bool find_in(const km_library_search *search, const char *root, const char *folder, char *path) {
    for (size_t i = 0; search->names[i]; i++)
        if (snprintf(path, PATH_MAX, "%s/%s/%s", root, folder, search->names[i]) < PATH_MAX &&
            access(path, R_OK) == 0)
            return true;
    return false;
}

/* With `wanted_only`, takes nothing but the copy that the search's `wanted_in` names. */
static bool find_in_wheels(const km_library_search *search, const char *site_packages, bool wanted_only,
                           char *path) {
    km_library_search narrowed = *search;
    const char *const wanted[] = {wanted_only ? search->wanted_in(site_packages) : NULL, NULL};
    narrowed.names = wanted_only ? wanted : search->names;
    for (size_t i = 0; search->wheels[i]; i++)
        if (find_in(&narrowed, site_packages, search->wheels[i], path))
            return true;
    return false;
}

static bool find_in_prefix(const km_library_search *search, const char *prefix, bool wanted_only,
                           char *path) {
    if (!prefix || !prefix[0] || snprintf(path, PATH_MAX, "%s/lib/python3*/*-packages", prefix) >= PATH_MAX)
        return false;
    glob_t matches = {0};
    glob(path, 0, NULL, &matches);
    bool found = false;
    for (size_t i = 0; !found && i < matches.gl_pathc; i++)
        found = find_in_wheels(search, matches.gl_pathv[i], wanted_only, path);
    globfree(&matches);
    return found || (!wanted_only && find_in(search, prefix, "lib", path));
}

/* The environment that kmint is installed in, active or not: as PREFIX/bin/kmint, or as a Python package. */
static bool find_beside_kmint(const km_library_search *search, bool wanted_only, char *path) {
    static const char suffix[] = "-packages/";
    Dl_info info;
    struct link_map *map;
    char own[PATH_MAX];
    if (!dladdr1(suffix, &info, (void **)&map, RTLD_DL_LINKMAP) ||
        !realpath(map->l_name[0] ? map->l_name : "/proc/self/exe", own))
        return false;
    char *end = strstr(own, suffix);
    if (end) {
        end[sizeof suffix - 2] = '\0';
        return find_in_wheels(search, own, wanted_only, path);
    }
    *strrchr(own, '/') = '\0';
    end = strrchr(own, '/');
    if (!end || strcmp(end, "/bin") != 0)
        return false;
    *end = '\0';
    return find_in_prefix(search, own, wanted_only, path);
}

static bool find_in_folder(const km_library_search *search, const char *folder, char *path) {
    if (folder[0] != '$')
        return find_in(search, folder, ".", path);
    const size_t length = strcspn(folder, "/");
    char variable[64], roots[4 * PATH_MAX], *rest = roots;
    snprintf(variable, sizeof variable, "%.*s", (int)length - 1, folder + 1);
    const char *value = secure_getenv(variable);
    snprintf(roots, sizeof roots, "%s", value ? value : "");
    for (const char *root; (root = strsep(&rest, ":"));)
        if (root[0] && find_in(search, root, folder + length, path))
            return true;
    return false;
}

static bool find_in_environments(const km_library_search *search, bool wanted_only, char *path) {
    return find_beside_kmint(search, wanted_only, path) ||
           find_in_prefix(search, secure_getenv("VIRTUAL_ENV"), wanted_only, path) ||
           find_in_prefix(search, secure_getenv("CONDA_PREFIX"), wanted_only, path);
}

static bool find(const km_library_search *search, char *path) {
    if ((search->wanted_in && find_in_environments(search, true, path)) ||
        find_by_name(search, RTLD_NOLOAD, path) ||
        (search->wheels && find_in_environments(search, false, path)))
        return true;
    for (size_t i = 0; search->folders && search->folders[i]; i++)
        if (find_in_folder(search, search->folders[i], path))
            return true;
    return find_by_name(search, 0, path);
}

kmint_status km_library_locate(const km_library_search *search, char path[PATH_MAX]) {
    char found[PATH_MAX];
    const char *given = search->variable ? secure_getenv(search->variable) : NULL;
    if (given && given[0]) {
        if (strchr(given, '/') ? realpath(given, path) != NULL : find_by_loader(given, 0, path))
            return KMINT_OK;
        return km_fail(search->missing, "%s is \"%s\", which does not exist; it must be the path of %s (%s)",
                       search->variable, given, search->title, search->names[0]);
    }
    if (!find(search, found))
        return km_fail(search->missing, "%s (%s) was not found; %s", search->title, search->names[0],
                       search->advice);
    /* A library that is already loaded works even if its file has gone. */
    if (!realpath(found, path))
        memcpy(path, found, sizeof found);
    return KMINT_OK;
}

kmint_status km_library_load(const km_library_search *search, const char *path, void **library) {
    if ((*library = dlopen(path, OPEN_FLAGS)))
        return KMINT_OK;
    return km_fail(search->missing, "%s cannot be opened (%s); %s", search->title, dlerror(), search->advice);
}

kmint_status km_library_open(const km_library_search *search, void **library) {
    char path[PATH_MAX];
    KM_TRY(km_library_locate(search, path));
    return km_library_load(search, path, library);
}

kmint_status km_library_bind(const km_library_search *search, void *library, const km_symbol *symbols,
                             size_t count) {
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return km_fail(search->missing, "%s lacks %s, so it is not %s or is too old; %s",
                           km_library_path(library), symbols[i].name, search->title, search->advice);
        memcpy(symbols[i].pointer, &address, sizeof address);
    }
    return KMINT_OK;
}

const char *km_library_path(void *library) {
    struct link_map *map = NULL;
    dlinfo(library, RTLD_DI_LINKMAP, &map);
    return map->l_name;
}

int km_library_copy(const char *path, char copy[PATH_MAX]) {
    const int from = open(path, O_RDONLY | O_CLOEXEC), to = memfd_create("kmint-library", MFD_CLOEXEC);
    ssize_t sent = -1;
    while (from >= 0 && to >= 0 && (sent = sendfile(to, from, NULL, INT_MAX)) > 0)
        continue;
    if (from >= 0)
        close(from);
    if (sent < 0 && to >= 0)
        close(to);
    snprintf(copy, PATH_MAX, "/proc/self/fd/%d", to);
    return sent < 0 ? -1 : to;
}

static bool read_at(int file, void *bytes, size_t size, uint64_t offset) {
    return pread(file, bytes, size, (off_t)offset) == (ssize_t)size;
}

static bool read_build_note(int file, const Elf64_Phdr *segment, km_build_id *id) {
    struct {
        Elf64_Nhdr head;
        char name[4];
        unsigned char bytes[sizeof id->hex / 2];
    } note;
    for (uint64_t at = 0;
         at < segment->p_filesz && read_at(file, &note, sizeof note, segment->p_offset + at);) {
        if (note.head.n_type == NT_GNU_BUILD_ID && memcmp(note.name, "GNU", 4) == 0) {
            for (size_t i = 0; i < note.head.n_descsz && i < sizeof note.bytes; i++)
                snprintf(id->hex + 2 * i, 3, "%02x", note.bytes[i]);
            return true;
        }
        at += sizeof note.head +
              (uint64_t)(km_round_up(note.head.n_namesz, 4) + km_round_up(note.head.n_descsz, 4));
    }
    return false;
}

static bool read_build_id(int file, km_build_id *id) {
    Elf64_Ehdr head;
    Elf64_Phdr segment;
    if (!read_at(file, &head, sizeof head, 0) || memcmp(head.e_ident, ELFMAG, SELFMAG) != 0)
        return false;
    for (size_t i = 0; i < head.e_phnum; i++)
        if (read_at(file, &segment, sizeof segment, head.e_phoff + i * sizeof segment) &&
            segment.p_type == PT_NOTE && read_build_note(file, &segment, id))
            return true;
    return false;
}

/* Hashes the start and the end of the file. They hold the size of every section and the address of every
 * exported symbol, so a change to the code changes them. Reading all of NVRTC 12 would add tens of
 * milliseconds to the first hit. */
static void hash_layout(int file, km_build_id *id) {
    char ends[2][1 << 15] = {0};
    const int64_t size = lseek(file, 0, SEEK_END), part = km_min(size, sizeof ends[0]);
    if (read_at(file, ends[0], (size_t)part, 0) &&
        read_at(file, ends[1], (size_t)part, (uint64_t)(size - part)))
        snprintf(id->hex, sizeof id->hex, "%016" PRIx64,
                 XXH3_64bits_withSeed(ends, sizeof ends, (uint64_t)size));
}

km_build_id km_file_build_id(const char *path) {
    km_build_id id = {0};
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return id;
    if (!read_build_id(file, &id))
        hash_layout(file, &id);
    close(file);
    return id;
}

/* The arguments of `start`, since pthread_once passes none. A mutex would stay locked in a child that was
 * forked during the set-up. */
static _Thread_local struct {
    km_once *once;
    kmint_status (*set_up)(void);
} starting;

static void start(void) {
    km_once *once = starting.once;
    kmint_status (*set_up)(void) = starting.set_up;
    once->status = km_exit_gate_enter();
    if (once->status == KMINT_OK) {
        once->status = set_up();
        km_exit_gate_leave();
    }
    snprintf(once->message, sizeof once->message, "%s", kmint_last_error());
}

kmint_status km_once_run(km_once *once, kmint_status (*set_up)(void)) {
    starting.once = once;
    starting.set_up = set_up;
    pthread_once(&once->control, start);
    return once->status == KMINT_OK ? KMINT_OK : km_fail(once->status, "%s", once->message);
}
