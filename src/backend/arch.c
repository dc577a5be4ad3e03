#include "backend/arch.h"

#include "base/error.h"
#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { KIB = 1024, MOST_ALIASES = 8, LONGEST_NAME = 127 };

typedef struct named_arch {
    km_arch arch;
    const char *aliases[MOST_ALIASES + 1]; /* NULL ends */
} named_arch;

/* Each vendor's rows are sorted by version. */
static const named_arch targets[] = {
    {{"sm_80", KM_NVIDIA, 80, KM_MMA_SYNC, 108, 32, 163 * KIB, false, false}, {"a100", "a800", "a30"}},
    {{"sm_86", KM_NVIDIA, 86, KM_MMA_SYNC, 84, 32, 99 * KIB, false, false},
     {"a10", "a10g", "a40", "a6000", "rtx3090"}},
    {{"sm_89", KM_NVIDIA, 89, KM_MMA_SYNC, 128, 32, 99 * KIB, false, false},
     {"l4", "l20", "l40", "l40s", "rtx4090", "rtx6000ada"}},
    {{"sm_90a", KM_NVIDIA, 90, KM_WGMMA, 132, 32, 227 * KIB, true, true},
     {"h100", "h200", "h800", "h20", "gh200"}},
    {{"sm_100", KM_NVIDIA, 100, KM_MMA_SYNC, 148, 32, 227 * KIB, false, true},
     {"b100", "b200", "gb200", "b300", "gb300"}},
    {{"sm_120", KM_NVIDIA, 120, KM_MMA_SYNC, 170, 32, 99 * KIB, false, true}, {"rtx5090", "rtxpro6000"}},
    {{"gfx90a", KM_AMD, 0x90a, KM_MFMA, 104, 64, 64 * KIB, false, false}, {"mi210", "mi250", "mi250x"}},
    {{"gfx942", KM_AMD, 0x942, KM_MFMA, 304, 64, 64 * KIB, false, false}, {"mi300a", "mi300x", "mi325x"}},
    {{"gfx950", KM_AMD, 0x950, KM_MFMA, 256, 64, 160 * KIB, false, false}, {"mi350x", "mi355x"}},
};

/* The sm_90a of KMINT_TEST_PORTABLE. Every unit defines KM_CLUSTERS, so it shares no key with the real one.
 */
static const km_arch portable_hopper = {"sm_90a", KM_NVIDIA, 90,    KM_MMA_SYNC, 132,
                                        32,       227 * KIB, false, true};

const km_arch *km_arch_at(size_t index) {
    if (index >= KM_COUNT(targets))
        return NULL;
    const km_arch *arch = &targets[index].arch;
    const char *portable = getenv("KMINT_TEST_PORTABLE");
    return arch->matrix_unit == KM_WGMMA && portable && strcmp(portable, "1") == 0 ? &portable_hopper : arch;
}

/* A cubin also runs on later minor versions of its generation. Two kinds do not: one whose name ends in "a"
 * runs on its own version alone, and the Jetson and DRIVE modules take only cubins that were made for them.
 */
kmint_status km_arch_of_capability(int major, int minor, const km_arch **arch) {
    const int version = 10 * major + minor;
    const bool is_tegra = version == 87 || version == 88 || version == 101;
    for (size_t i = KM_COUNT(targets); !is_tegra && i-- > 0;) {
        const km_arch *known = &targets[i].arch;
        if (known->vendor == KM_NVIDIA && known->version / 10 == major &&
            (strchr(known->name, 'a') ? known->version == version : known->version <= version)) {
            *arch = km_arch_at(i);
            return KMINT_OK;
        }
    }
    return km_fail(
        KMINT_ERROR_UNSUPPORTED,
        "kmint has no kernels for compute capability %d.%d; it supports 8.0, 8.6, 8.9, 9.0, 10.0, 10.3 "
        "and 12.x",
        major, minor);
}

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyz"

/* A name's letters and digits, in lower case. Whatever else it held only separates its words. */
typedef struct words {
    char letters[LONGEST_NAME + 1];
    size_t starts[LONGEST_NAME + 1]; /* of each word, and then of the end */
    size_t count;
} words;

static words split(const char *name) {
    words split = {0};
    size_t size = 0;
    for (bool in_word = false; *name; name++) {
        const char c = (char)(*name >= 'A' && *name <= 'Z' ? *name - 'A' + 'a' : *name);
        const bool belongs = strchr(LETTERS DIGITS, c);
        if (belongs && !in_word)
            split.starts[split.count++] = size;
        if (belongs)
            split.letters[size++] = c;
        in_word = belongs;
    }
    split.starts[split.count] = size;
    return split;
}

/* From the letters of "sm_90a", "compute_90", "9.0" or "9.0+PTX". */
static const km_arch *find_capability(const char *letters, bool needs_prefix) {
    const size_t prefix = strncmp(letters, "sm", 2) == 0 ? 2 : strncmp(letters, "compute", 7) == 0 ? 7 : 0;
    const size_t digits = strspn(letters + prefix, DIGITS);
    const char *suffix = letters + prefix + digits;
    suffix += *suffix == 'a' || *suffix == 'f';
    const km_arch *arch = NULL;
    if ((prefix || !needs_prefix) && digits >= 2 && digits <= 3 && (!*suffix || strcmp(suffix, "ptx") == 0)) {
        const int version = (int)strtol(letters + prefix, NULL, 10);
        km_arch_of_capability(version / 10, version % 10, &arch);
    }
    return arch;
}

static const km_arch *find_name(const char *letters) {
    for (size_t i = 0; i < KM_COUNT(targets); i++) {
        bool named = strcmp(targets[i].arch.name, letters) == 0;
        for (const char *const *alias = targets[i].aliases; *alias; alias++)
            named |= strcmp(*alias, letters) == 0;
        if (named)
            return km_arch_at(i);
    }
    return find_capability(letters, true);
}

/* Tells "v100", "sm_75" and "gfx1100" from "sxm5", "80gb" and "nvidia". */
static bool looks_like_target(const char *word) {
    const size_t letters = strspn(word, LETTERS);
    return strcmp(word, "sm") == 0 || strncmp(word, "gfx", 3) == 0 ||
           ((letters == 1 || letters == 2) && word[letters]);
}

/* The one architecture that a product's name holds, as in "NVIDIA H100 80GB HBM3" or "GeForce RTX 4090". */
static const km_arch *find_among_words(const words *name) {
    const km_arch *found = NULL;
    for (size_t first = 0, end; first < name->count; first = end) {
        char run[LONGEST_NAME + 1];
        const km_arch *arch = NULL;
        for (end = name->count;; end--) {
            snprintf(run, sizeof run, "%.*s", (int)(name->starts[end] - name->starts[first]),
                     name->letters + name->starts[first]);
            if ((arch = find_name(run)) || end == first + 1)
                break;
        }
        if (arch ? found && found != arch : looks_like_target(run))
            return NULL;
        found = arch ? arch : found;
    }
    return found;
}

kmint_status km_arch_find(const char *target, const km_arch **arch) {
    const words name = split(strlen(target) <= LONGEST_NAME ? target : "");
    const km_arch *found = find_capability(name.letters, false);
    if (found || (found = find_among_words(&name))) {
        *arch = found;
        return KMINT_OK;
    }
    km_set_error("unknown target \"%.64s\"; it must be one of", target);
    for (size_t i = 0; i < KM_COUNT(targets); i++) {
        km_set_error("%s%s %s", kmint_last_error(), i ? "," : "", targets[i].arch.name);
        for (const char *const *alias = targets[i].aliases; *alias; alias++)
            km_set_error("%s%s%s%s", kmint_last_error(), alias == targets[i].aliases ? " (" : ", ", *alias,
                         alias[1] ? "" : ")");
    }
    return KMINT_ERROR_INVALID;
}
