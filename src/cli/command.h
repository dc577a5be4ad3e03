/* A command is one constant table in a file of its own; main.c lists them. */
#pragma once

#include "backend/arch.h"
#include "model/model.h"

enum { KM_MAX_OWN_OPTIONS = 6, KM_MAX_REPEATS = 256 };

/* The groups of shared options. */
enum {
    KM_TAKES_INPUTS = 1 << 0,     /* --model and its options, and --target; the operands are manifests */
    KM_TAKES_CACHE = 1 << 1,      /* --cache */
    KM_TAKES_JOBS = 1 << 2,       /* -j */
    KM_TAKES_MANY_CACHES = 1 << 3 /* --cache, any number of times */
};

/* SQLite's locks are not safe on a network file system, so library calls swap such a cache folder for one on
 * the node. A command's role says when it refuses that folder instead, so as not to act on the wrong one. */
typedef enum km_cache_role {
    KM_READS_CACHE,   /* never refuses: it reads a --cache folder where it is, and swaps KMINT_CACHE's */
    KM_FOLLOWS_CALLS, /* refuses --cache, and swaps KMINT_CACHE's folder as calls do */
    KM_MANAGES_CACHE  /* refuses both */
} km_cache_role;

typedef struct km_option {
    const char *name;
    char letter;       /* 0 for none */
    const char *value; /* what the help calls its value; NULL for a flag */
    const char *help;
} km_option;

typedef struct km_paths {
    const char *at[KM_MAX_REPEATS];
    size_t count;
} km_paths;

typedef struct km_args {
    char **operands;
    size_t operand_count;
    /* The values of the command's own options, in their order: NULL if not given, "" for a flag. */
    const char *own[KM_MAX_OWN_OPTIONS];
    kmint_options options; /* for km_jit_open; `cache` is the value of --cache */
    km_paths caches;
    km_paths models;
    km_model_options model;
    const km_arch *targets[KM_MAX_REPEATS]; /* distinct */
    size_t target_count;
    int jobs; /* by default, the cores that this process may use */
    bool json;
} km_args;

struct km_places;

typedef struct km_command {
    const char *name;
    const char *operands; /* for the usage line; NULL if it takes none */
    const char *summary;
    unsigned takes; /* every command takes --json and --help */
    km_cache_role cache_role;
    km_option own[KM_MAX_OWN_OPTIONS + 1]; /* a NULL name ends them */
    /* Optional. It runs first, even if the command line is then refused. */
    void (*prepare)(const km_args *args);
    /* KMINT_ERROR_INVALID and KMINT_ERROR_UNSUPPORTED give exit status 2, and any other failure 1. */
    kmint_status (*run)(const km_args *args);
    /* In place of `run`, for a command that looks into a cache or packs; see km_inspect. */
    kmint_status (*inspect)(const km_args *args, const struct km_places *places);
    size_t first_pack; /* the first operand that names a pack */
} km_command;

extern const km_command km_command_warm, km_command_check, km_command_plan, km_command_pack, km_command_ls,
    km_command_show, km_command_stats, km_command_verify, km_command_prune, km_command_doctor;

/* `argv` starts at the command's name. `wants_help` is set if --help was among the options. After a
 * fault, `args` still has the command's own options. */
kmint_status km_args_parse(const km_command *command, int argc, char **argv, km_args *args, bool *wants_help);
void km_command_print_help(const km_command *command);
