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
    bool named;      /* the user chose a folder */
    bool on_network; /* the chosen or default folder is on a network file system */
    bool diverted;   /* for that reason, `path` is another folder, on the node */
} km_folder;

/* `named` may be NULL. Leaves the path empty if there is neither a name nor a home. Creates nothing. */
void km_folder_locate(const char *named, km_folder *folder);

/* Moves a folder that is on a network file system to the node's temporary folder. */
void km_folder_divert(km_folder *folder);

/* Creates the folder and its parents. They are private to this user, except that a named folder inside one
 * that is given to a group, such as a volume of mode 2770, is that group's too. */
kmint_status km_folder_create(const km_folder *folder);

/* The mode for a new file in the folder at `path`: 660 if the folder is given to a group, else 600. */
mode_t km_folder_file_mode(const char *path);

/* Fails if someone other than this user, this user's groups or root could have put code in `path`, the folder
 * or a file in it. With `any_owner`, it fails only if everyone could. */
kmint_status km_folder_trust(const km_folder *folder, const char *path, const struct stat *status,
                             bool any_owner);

/* Tries whether the folder, or the nearest one above it that exists, has room for a few kernels. Returns 0,
 * or the errno of a trial file, which is removed at once. */
int km_folder_try_writing(const km_folder *folder);
