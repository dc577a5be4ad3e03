/* Paths as users type them, and telling kmint's own files from other people's. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Makes `path` absolute, so that a later chdir does not lose it. A leading ~ that no shell expanded, as in a
 * Dockerfile's ENV, means the home folder. Symbolic links are kept. A result that does not fit is cut short.
 */
void km_path_absolute(const char *path, char *absolute, size_t size);

enum { KM_FILE_HEAD_BYTES = 128 };

/* Recognises a kind of file by its first KM_FILE_HEAD_BYTES, which are padded with zeros if it is shorter. */
typedef bool (*km_file_kind)(const char *head);

/* Whether kmint may write over `path`. Returns 0 if it is of this kind, or has no contents to lose: it is
 * missing, empty, a pipe or a terminal. Returns EEXIST for any other file, or the errno of opening it. */
int km_file_check_own(const char *path, km_file_kind is_own);
