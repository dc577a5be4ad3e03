/* Where the writable cache lives, and whether code found there can be trusted. */
#pragma once

#include <kmint.h>
#include <limits.h>
#include <stdbool.h>
#include <sys/stat.h>

/* Leaves room in PATH_MAX for the names of the files inside. */
enum { KM_FOLDER_BYTES = PATH_MAX - 64 };

typedef struct km_folder {
    char path[KM_FOLDER_BYTES];
    bool named;    /* the user chose a folder */
    bool diverted; /* the chosen or default folder is on a network file system, and `path` is on the node */
} km_folder;

/* `named` may be NULL. Leaves the path empty if there is neither a name nor a home. Creates nothing. */
void km_folder_locate(const char *named, km_folder *folder);

/* Creates the folder and its parents, private to this user. */
kmint_status km_folder_create(const km_folder *folder);

/* Fails if someone other than this user or root could have put code in `path`, the folder or a file in it. */
kmint_status km_folder_trust(const km_folder *folder, const char *path, const struct stat *status);
