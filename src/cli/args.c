/* Options: those that commands share, and each command's own. One table drives parsing and help. */
#include "base/cores.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "cli/command.h"
#include "ops/rows/tiles/tiles.h"
#include "ops/tensor.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum {
    MODEL,
    TP,
    ATTENTION_TP,
    EP,
    DTYPE,
    KV_CACHE_DTYPE,
    MAX_K,
    MAX_M,
    TARGET,
    CACHE,
    JOBS,
    JSON,
    HELP,
    SHARED_COUNT
};
enum { OPTION_COUNT = SHARED_COUNT + KM_MAX_OWN_OPTIONS, FIRST_CODE = 256 };
enum { MOST_RANKS = 65536, MOST_JOBS = 1024 };

static const struct {
    km_option option;
    unsigned groups; /* 0 for every command */
} shared[SHARED_COUNT] = {
    [MODEL] = {{"model", 0, "CONFIG", "a Hugging Face config.json or its folder; may be repeated"},
               KM_TAKES_INPUTS},
    [TP] = {{"tp", 0, "N", "the model's tensor-parallel ranks (default 1)"}, KM_TAKES_INPUTS},
    [ATTENTION_TP] = {{"attention-tp", 0, "N", "the ranks that share its attention heads (default: --tp)"},
                      KM_TAKES_INPUTS},
    [EP] = {{"ep", 0, "N", "the ranks that its routed experts are divided among (default 1)"},
            KM_TAKES_INPUTS},
    [DTYPE] = {{"dtype", 0, "TYPE", "bf16, f16 or f32 (default: auto, the config's dtype)"}, KM_TAKES_INPUTS},
    [KV_CACHE_DTYPE] = {{"kv-cache-dtype", 0, "TYPE",
                         "e4m3 or e5m2, for an FP8 KV cache (default: auto, the checkpoint's)"},
                        KM_TAKES_INPUTS},
    [MAX_K] = {{"max-k", 0, "N", "its largest top-k (default 64)"}, KM_TAKES_INPUTS},
    [MAX_M] = {{"max-m", 0, "N", "the most tokens in one of its calls (default: no limit)"}, KM_TAKES_INPUTS},
    [TARGET] = {{"target", 0, "NAME",
                 "h100, sm_90a, mi300x, ...; may be repeated (default: the GPU present)"},
                KM_TAKES_INPUTS},
    [CACHE] = {{"cache", 0, "DIR", "the cache's folder (default: $KMINT_CACHE, or ~/.cache/kmint)"},
               KM_TAKES_CACHE | KM_TAKES_MANY_CACHES},
    [JOBS] = {{"jobs", 'j', "N", "compiles at a time (default: one per usable core)"}, KM_TAKES_JOBS},
    [JSON] = {{"json", 0, NULL, "print JSON"}, 0},
    [HELP] = {{"help", 'h', NULL, "print this help"}, 0},
};

/* The shared options come first, then the command's own. NULL for one that the command does not take. */
static const km_option *option_at(const km_command *command, int index) {
    if (index >= SHARED_COUNT)
        return command->own[index - SHARED_COUNT].name ? &command->own[index - SHARED_COUNT] : NULL;
    return !shared[index].groups || (shared[index].groups & command->takes) ? &shared[index].option : NULL;
}

void km_command_print_help(const km_command *command) {
    printf("usage: kmint %s [OPTION]...%s%s\n\n%s\n\n", command->name, command->operands ? " " : "",
           command->operands ? command->operands : "", command->summary);
    for (int i = 0; i < OPTION_COUNT; i++) {
        const km_option *option = option_at(command, (i + SHARED_COUNT) % OPTION_COUNT);
        if (!option)
            continue;
        char spelling[64];
        snprintf(spelling, sizeof spelling, "--%s %s", option->name, option->value ? option->value : "");
        const char letter[] = {'-', option->letter, ',', '\0'};
        printf("  %3s %-21s %s\n", option->letter ? letter : "", spelling, option->help);
    }
}

static kmint_status read_count(int index, const char *text, long most, int32_t *count) {
    char *end = NULL;
    const long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > most)
        return km_fail(KMINT_ERROR_INVALID, "--%s is \"%s\"; it must be a whole number from 1 to %ld",
                       shared[index].option.name, text, most);
    *count = (int32_t)value;
    return KMINT_OK;
}

static kmint_status add_path(int index, const char *path, km_paths *paths) {
    if (!path[0])
        return km_fail(KMINT_ERROR_INVALID, "--%s is empty; it must be a path", shared[index].option.name);
    if (paths->count == KM_MAX_REPEATS)
        return km_fail(KMINT_ERROR_INVALID, "--%s is given more than %d times, which is the limit",
                       shared[index].option.name, KM_MAX_REPEATS);
    paths->at[paths->count++] = path;
    return KMINT_OK;
}

static kmint_status add_target(const char *name, km_args *args) {
    const km_arch *arch = NULL;
    if (km_arch_find(name, &arch) != KMINT_OK)
        return KMINT_ERROR_INVALID;
    size_t i = 0;
    while (i < args->target_count && args->targets[i] != arch)
        i++;
    if (i == args->target_count)
        args->targets[args->target_count++] = arch;
    return KMINT_OK;
}

/* A card's name may hold spaces, as "H100 SXM" does, so they separate targets only if every word is one. */
static kmint_status add_spaced_targets(const char *text, km_args *args) {
    const size_t before = args->target_count;
    for (const char *at = text; *at; at += strspn(at, " ")) {
        const size_t length = strcspn(at, " ");
        char word[64];
        snprintf(word, sizeof word, "%.*s", (int)length, at);
        if (add_target(word, args) != KMINT_OK) {
            args->target_count = before;
            return add_target(text, args);
        }
        at += length;
    }
    return KMINT_OK;
}

/* Takes "h100, a100", and the lists of TORCH_CUDA_ARCH_LIST: "8.0;9.0" and "8.0 9.0". */
static kmint_status add_targets(char *list, km_args *args) {
    if (!list[strspn(list, ",; ")])
        return km_fail(KMINT_ERROR_INVALID, "--target is \"%s\"; it must name a target, such as h100", list);
    for (char *item; (item = strsep(&list, ",;"));) {
        item += strspn(item, " ");
        for (size_t length = strlen(item); length > 0 && item[length - 1] == ' ';)
            item[--length] = '\0';
        KM_TRY(add_spaced_targets(item, args));
    }
    return KMINT_OK;
}

/* Engines take a Hugging Face model's id where kmint takes a path. */
static kmint_status refuse_model_id(const char *word, bool slash_needed) {
    const char *slash = strchr(word, '/');
    const bool like_id = isalnum((unsigned char)word[0]) && !strstr(word, ".json") &&
                         (slash ? slash[1] && !strchr(slash + 1, '/') : !slash_needed);
    if (!like_id || access(word, F_OK) == 0)
        return KMINT_OK;
    return km_fail(
        KMINT_ERROR_INVALID,
        "%s: %s. If that is a model's id, kmint needs the path of its config.json, and downloads "
        "nothing: run `hf download %s --include '*config.json' --local-dir DIR`, and pass --model DIR",
        word, strerror(errno), word);
}

static kmint_status refuse_model_ids(const km_command *command, const km_args *args) {
    for (size_t i = 0; i < args->models.count; i++)
        KM_TRY(refuse_model_id(args->models.at[i], false));
    for (size_t i = 0; (command->takes & KM_TAKES_INPUTS) && i < args->operand_count; i++)
        KM_TRY(refuse_model_id(args->operands[i], true));
    return KMINT_OK;
}

/* It takes the engines' spellings. A 16-bit cache is always planned, so naming one adds nothing. */
static kmint_status read_kv_cache_dtype(const char *text, kmint_dtype *fp8) {
    const kmint_dtype dtype = strcasecmp(text, "fp8") == 0 ? KMINT_E4M3 : km_dtype_parse(text);
    *fp8 = dtype == KMINT_E4M3 || dtype == KMINT_E5M2 ? dtype : KMINT_DTYPE_NONE;
    if (!*fp8 && dtype != KMINT_BF16 && dtype != KMINT_F16 && strcasecmp(text, "auto") != 0)
        return km_fail(KMINT_ERROR_INVALID, "--kv-cache-dtype is \"%s\"; it must be e4m3, e5m2 or auto",
                       text);
    return KMINT_OK;
}

static kmint_status read_shared_option(int index, char *value, km_args *args) {
    switch (index) {
    case MODEL: return add_path(index, value, &args->models);
    case TP: return read_count(index, value, MOST_RANKS, &args->model.tp);
    case ATTENTION_TP: return read_count(index, value, MOST_RANKS, &args->model.attention_tp);
    case EP: return read_count(index, value, MOST_RANKS, &args->model.ep);
    case MAX_K: return read_count(index, value, KM_SELECT_MOST_K, &args->model.max_k);
    case MAX_M: return read_count(index, value, KM_LARGEST_SIZE, &args->model.max_m);
    case TARGET: return add_targets(value, args);
    case CACHE: return add_path(index, value, &args->caches);
    case JOBS: return read_count(index, value, MOST_JOBS, &args->jobs);
    case DTYPE:
        args->model.dtype = km_dtype_parse(value);
        if (!km_dtype_is_float(args->model.dtype) && strcasecmp(value, "auto") != 0)
            return km_fail(KMINT_ERROR_INVALID, "--dtype is \"%s\"; it must be bf16, f16 or f32, or auto",
                           value);
        break;
    case KV_CACHE_DTYPE: return read_kv_cache_dtype(value, &args->model.kv_cache_dtype);
    case JSON: args->json = true; break;
    default: break;
    }
    return KMINT_OK;
}

/* `code` is what getopt_long returned for `word`. */
static kmint_status refuse_option(const km_command *command, int code, const char *word) {
    if (code == ':')
        return km_fail(KMINT_ERROR_INVALID, "%s needs a value", word);
    const char letter[] = {'-', (char)optopt, '\0'};
    return km_fail(KMINT_ERROR_INVALID, "there is no option %s; `kmint %s --help` lists them",
                   optopt && optopt < FIRST_CODE ? letter : word, command->name);
}

static kmint_status read_options(const km_command *command, int argc, char **argv, km_args *args,
                                 bool given[OPTION_COUNT]) {
    struct option longs[OPTION_COUNT + 1] = {0};
    char letters[2 * OPTION_COUNT + 2] = ":";
    int index_of_letter[FIRST_CODE] = {0};
    for (int i = 0, count = 0; i < OPTION_COUNT; i++) {
        const km_option *option = option_at(command, i);
        if (!option)
            continue;
        longs[count++] = (struct option){option->name, option->value ? required_argument : no_argument, NULL,
                                         FIRST_CODE + i};
        if (option->letter) {
            snprintf(letters + strlen(letters), 3, "%c%s", option->letter, option->value ? ":" : "");
            index_of_letter[(unsigned char)option->letter] = i;
        }
    }
    kmint_status status = KMINT_OK;
    for (int code; (code = getopt_long(argc, argv, letters, longs, NULL)) != -1;) {
        const bool known = code != ':' && code != '?';
        const int index = code < FIRST_CODE ? index_of_letter[code] : code - FIRST_CODE;
        given[index] |= known;
        if (known && index >= SHARED_COUNT)
            args->own[index - SHARED_COUNT] = optarg ? optarg : "";
        else if (status == KMINT_OK) /* the first fault is the one to report */
            status = known ? read_shared_option(index, optarg, args)
                           : refuse_option(command, code, argv[optind - 1]);
    }
    return status;
}

kmint_status km_args_parse(const km_command *command, int argc, char **argv, km_args *args,
                           bool *wants_help) {
    *args = (km_args){.options.size = sizeof args->options, .jobs = km_usable_cores()};
    bool given[OPTION_COUNT] = {0};
    KM_TRY(read_options(command, argc, argv, args, given));
    *wants_help = given[HELP];
    args->operands = argv + optind;
    args->operand_count = (size_t)(argc - optind);
    args->options.cache = args->caches.at[0];

    if (args->operand_count > 0 && !command->operands)
        return km_fail(KMINT_ERROR_INVALID, "\"%s\" is not an option, and the command takes nothing else",
                       args->operands[0]);
    if (args->caches.count > 1 && !(command->takes & KM_TAKES_MANY_CACHES))
        return km_fail(KMINT_ERROR_INVALID, "--cache is given %zu times; the command works on one cache",
                       args->caches.count);
    KM_TRY(refuse_model_ids(command, args));
    for (int i = TP; i <= MAX_M; i++)
        if (given[i] && !given[MODEL])
            return km_fail(KMINT_ERROR_INVALID,
                           "--%s describes a model, and needs --model; a manifest states "
                           "its own shapes",
                           shared[i].option.name);
    return KMINT_OK;
}
