/* Finding, opening and identifying vendors' shared libraries. */
#pragma once

#include <kmint.h>
#include <limits.h>
#include <pthread.h>

typedef struct km_library_search {
    const char *title;          /* for messages: "NVRTC" */
    const char *variable;       /* optional: when set, it holds the only path that is tried */
    const char *const *names;   /* file names, best first; NULL ends each list here */
    const char *const *wheels;  /* optional: folders under a Python site-packages */
    const char *const *folders; /* optional: each may start with a path variable: "$CUDA_HOME/lib64" */
    const char *advice;         /* what to do when it is not found */
    kmint_status missing;
    /* Optional: the one of `names` that a Python environment's own packages use, or NULL. */
    const char *(*wanted_in)(const char *site_packages);
} km_library_search;

/* Tries, in order: the copy that `wanted_in` names, one that is already loaded, any in a Python environment,
 * the `folders`, and the dynamic loader. The environments are the one that holds kmint, then the active
 * virtual and conda ones. Only the last step loads anything. */
kmint_status km_library_locate(const km_library_search *search, char path[PATH_MAX]);

kmint_status km_library_load(const km_library_search *search, const char *path, void **library);

/* Locates and loads. */
kmint_status km_library_open(const km_library_search *search, void **library);

typedef struct km_symbol {
    const char *name;
    void *pointer; /* the address of the function pointer to set */
} km_symbol;

/* Fails with `search->missing` if the library lacks one of the symbols. */
kmint_status km_library_bind(const km_library_search *search, void *library, const km_symbol *symbols,
                             size_t count);

const char *km_library_path(void *library);

/* Copies a library into a file in memory, which the loader takes for another library. Returns its descriptor,
 * or -1. `copy` gets its path, which is the descriptor's, so keep that open for as long as it is loaded. */
int km_library_copy(const char *path, char copy[PATH_MAX]);

typedef struct km_build_id {
    char hex[41];
} km_build_id;

/* The linker's build ID or, for a library without one, a hash of its layout. Empty if it cannot be read. */
km_build_id km_file_build_id(const char *path);

/* A set-up that runs once per process. Start from KM_ONCE. */
typedef struct km_once {
    pthread_once_t control;
    kmint_status status;
    char message[1024];
} km_once;

#define KM_ONCE                                                                                              \
    { .control = PTHREAD_ONCE_INIT }

/* Runs `set_up` unless it has run, and gives its status and message to the calling thread. */
kmint_status km_once_run(km_once *once, kmint_status (*set_up)(void));
