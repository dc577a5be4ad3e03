#include "backend/library.h"

#include "base/error.h"
#include "base/util.h"

#include <dlfcn.h>
#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { OPEN_FLAGS = RTLD_LAZY | RTLD_LOCAL };

static void *open_by_name(const km_library_search *search, int flags) {
    void *library = NULL;
    for (size_t i = 0; !library && search->names[i]; i++)
        library = dlopen(search->names[i], OPEN_FLAGS | flags);
    return library;
}

static void *open_in(const km_library_search *search, const char *root, const char *folder) {
    void *library = NULL;
    for (size_t i = 0; !library && search->names[i]; i++) {
        char path[PATH_MAX];
        if (snprintf(path, sizeof path, "%s/%s/%s", root, folder, search->names[i]) < PATH_MAX)
            library = dlopen(path, OPEN_FLAGS);
    }
    return library;
}

static void *open_in_wheels(const km_library_search *search, const char *site_packages) {
    void *library = NULL;
    for (size_t i = 0; !library && search->wheels && search->wheels[i]; i++)
        library = open_in(search, site_packages, search->wheels[i]);
    return library;
}

static void *open_beside_kmint(const km_library_search *search) {
    static const char suffix[] = "-packages/";
    static const char anchor = 0;
    Dl_info info;
    struct link_map *map;
    char path[PATH_MAX];
    if (!dladdr1(&anchor, &info, (void **)&map, RTLD_DL_LINKMAP) ||
        !realpath(map->l_name[0] ? map->l_name : "/proc/self/exe", path))
        return NULL;
    char *end = NULL;
    for (char *at = path; (at = strstr(at, suffix)); at++)
        end = at + sizeof suffix - 2;
    if (!end)
        return NULL;
    *end = '\0';
    return open_in_wheels(search, path);
}

static void *open_in_environment(const km_library_search *search, const char *variable) {
    const char *prefix = secure_getenv(variable);
    if (!prefix || !prefix[0])
        return NULL;
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/lib/python3*/site-packages", prefix);
    void *library = NULL;
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; !library && i < found.gl_pathc; i++)
        library = open_in_wheels(search, found.gl_pathv[i]);
    globfree(&found);
    return library ? library : open_in(search, prefix, "lib");
}

static void *open_in_folder(const km_library_search *search, const char *folder) {
    if (folder[0] != '$')
        return open_in(search, "", folder + 1);
    const int length = (int)strcspn(folder, "/");
    char variable[64];
    snprintf(variable, sizeof variable, "%.*s", length - 1, folder + 1);
    const char *root = secure_getenv(variable);
    return root && root[0] ? open_in(search, root, folder + length + 1) : NULL;
}

static void *open_in_folders(const km_library_search *search, char first_character) {
    void *library = NULL;
    for (size_t i = 0; !library && search->folders && search->folders[i]; i++)
        if (search->folders[i][0] == first_character)
            library = open_in_folder(search, search->folders[i]);
    return library;
}

kmint_status km_library_open(const km_library_search *search, void **library) {
    const char *path = search->variable ? secure_getenv(search->variable) : NULL;
    if (path && path[0]) {
        if ((*library = dlopen(path, OPEN_FLAGS)))
            return KMINT_OK;
        return km_fail(search->missing, "%s is \"%s\", which cannot be opened as %s: %s", search->variable,
                       path, search->title, dlerror());
    }
    if ((*library = open_by_name(search, RTLD_NOLOAD)) || (*library = open_beside_kmint(search)))
        return KMINT_OK;
    if (search->wheels && ((*library = open_in_environment(search, "VIRTUAL_ENV")) ||
                           (*library = open_in_environment(search, "CONDA_PREFIX"))))
        return KMINT_OK;
    if ((*library = open_in_folders(search, '$')) || (*library = open_by_name(search, 0)) ||
        (*library = open_in_folders(search, '/')))
        return KMINT_OK;
    return km_fail(search->missing, "%s (%s) was not found; %s", search->title, search->names[0],
                   search->advice);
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

static const struct link_map *map_of(void *library) {
    struct link_map *map = NULL;
    dlinfo(library, RTLD_DI_LINKMAP, &map);
    return map;
}

const char *km_library_path(void *library) {
    return map_of(library)->l_name;
}

static bool read_build_note(const unsigned char *notes, size_t size, km_build_id *id) {
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
        ElfW(Nhdr) note;
        memcpy(&note, notes + at, sizeof note);
        const unsigned char *name = notes + at + sizeof note;
        const unsigned char *bytes = name + km_round_up(note.n_namesz, 4);
        if (note.n_type == NT_GNU_BUILD_ID && note.n_namesz == 4 && memcmp(name, "GNU", 4) == 0) {
            for (size_t i = 0; i < note.n_descsz && i < sizeof id->hex / 2; i++)
                snprintf(id->hex + 2 * i, 3, "%02x", bytes[i]);
            return true;
        }
        at = (size_t)(bytes + km_round_up(note.n_descsz, 4) - notes);
    }
    return false;
}

typedef struct identity {
    const struct link_map *map;
    km_build_id id;
} identity;

static const unsigned char *segment_bytes(const struct dl_phdr_info *object, const ElfW(Phdr) * segment) {
    return (const unsigned char *)(object->dlpi_addr + segment->p_vaddr);
}

static int identify(struct dl_phdr_info *object, size_t size, void *user) {
    (void)size;
    identity *wanted = user;
    if (object->dlpi_addr != wanted->map->l_addr)
        return 0;
    const ElfW(Phdr) *const end = object->dlpi_phdr + object->dlpi_phnum;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < end; segment++)
        if (segment->p_type == PT_NOTE &&
            read_build_note(segment_bytes(object, segment), segment->p_memsz, &wanted->id))
            return 1;

    uint64_t hash = 0;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < end; segment++)
        if (segment->p_type == PT_LOAD && (segment->p_flags & PF_X))
            hash = XXH3_64bits_withSeed(segment_bytes(object, segment), segment->p_filesz, hash);
    snprintf(wanted->id.hex, sizeof wanted->id.hex, "%016" PRIx64, hash);
    return 1;
}

km_build_id km_library_build_id(void *library) {
    identity wanted = {.map = map_of(library)};
    dl_iterate_phdr(identify, &wanted);
    return wanted.id;
}

void km_outcome_keep(km_outcome *outcome, kmint_status status) {
    outcome->status = status;
    if (status != KMINT_OK)
        snprintf(outcome->message, sizeof outcome->message, "%s", kmint_last_error());
}

kmint_status km_outcome_report(const km_outcome *outcome) {
    return outcome->status == KMINT_OK ? KMINT_OK : km_fail(outcome->status, "%s", outcome->message);
}
