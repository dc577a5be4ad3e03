/* What the tests of the cache share: tiny kernels, made-up records, and a jit in the test's folder. */
#pragma once

#include "jit/tiers.h"
#include "support/pack.h"
#include "support/test.h"

#include <sys/types.h>

typedef struct km_path {
    char text[PATH_MAX];
} km_path;

/* `name` inside the test's folder. */
km_path km_test_path(const char *name);

/* Settings for a cache of this name in the test's folder, with no packs or remote, whose warnings go to
 * km_warnings. They stay valid until the next call. */
km_settings km_cache_settings(const char *name);
km_jit *km_jit_of(km_settings settings);

/* The warnings since the last km_forget_warnings, a line each. */
const char *km_warnings(void);
int km_warning_count(void);
void km_forget_warnings(void);
void km_assert_one_warning(const char *part);

/* A kernel of its own for each number. */
void km_tiny_unit(int number, const char *target, km_unit *unit);
km_request km_request_for(const km_unit *unit);

typedef struct km_fetched {
    kmint_status status;
    km_origin origin;
    km_key digest; /* of the code */
} km_fetched;

/* None of these asserts, so that child processes may use them. */
km_fetched km_fetch(km_jit *jit, km_request request);
km_fetched km_fetch_tiny(km_jit *jit, int number);
km_fetched km_warm_tiny(km_jit *jit, int number);

#define KM_ASSERT_FROM(fetched, expected) km_assert_from(fetched, expected, __LINE__)
void km_assert_from(km_fetched fetched, km_origin expected, int line);

kmint_stats km_stats_of(const km_jit *jit);

/* Seals the tiny kernels numbered below `count`, compiled for sm_90a, into a pack in the test's folder. */
km_path km_bake_tiny_pack(const char *name, int count);

/* A record that took no compiling. Its code is valid until the next call. */
km_record km_made_up_record(int number, size_t code_bytes);
km_outcome km_find_made_up(km_store *store, int number);

/* The contents of a file, which the caller frees. */
km_buffer km_read_bytes(const char *path);
void km_write_bytes(const char *path, const void *bytes, size_t size);
bool km_file_holds(const char *path, const km_buffer *bytes);

/* Runs SQL on a database, as another program would. */
void km_run_sql(const char *path, const char *sql);

/* A child that ends when the test does. It must leave with _exit. */
pid_t km_fork_child(void);
int km_exit_status_of(pid_t child);

/* Zeroed memory that forked children share. */
void *km_shared_memory(size_t bytes);
