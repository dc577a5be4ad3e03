#include "backend/arch.h"

#include "base/error.h"
#include "base/util.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { KIB = 1024, MOST_ALIASES = 8 };

typedef struct named_arch {
    km_arch arch;
    const char *aliases[MOST_ALIASES + 1]; /* NULL ends */
} named_arch;

/* Each vendor's rows rise by version. */
static const named_arch targets[] = {
    {{"sm_80", KM_NVIDIA, 80, KM_MMA_SYNC, 108, 32, 163 * KIB, false, false}, {"a100", "a800", "a30"}},
    {{"sm_86", KM_NVIDIA, 86, KM_MMA_SYNC, 84, 32, 99 * KIB, false, false},
     {"a10", "a10g", "a40", "a6000", "rtx3090"}},
    {{"sm_89", KM_NVIDIA, 89, KM_MMA_SYNC, 128, 32, 99 * KIB, false, false},
     {"l4", "l20", "l40", "l40s", "rtx4090"}},
    {{"sm_90a", KM_NVIDIA, 90, KM_WGMMA, 132, 32, 227 * KIB, true, true},
     {"sm_90", "h100", "h200", "h800", "h20", "gh200"}},
    {{"sm_100", KM_NVIDIA, 100, KM_MMA_SYNC, 148, 32, 227 * KIB, false, true},
     {"sm_100a", "sm_103", "b100", "b200", "gb200", "b300", "gb300"}},
    {{"sm_120", KM_NVIDIA, 120, KM_MMA_SYNC, 170, 32, 99 * KIB, false, true},
     {"sm_120a", "sm_121", "rtx5090", "rtxpro6000"}},
    {{"gfx90a", KM_AMD, 0x90a, KM_MFMA, 104, 64, 64 * KIB, false, false}, {"mi210", "mi250", "mi250x"}},
    {{"gfx942", KM_AMD, 0x942, KM_MFMA, 304, 64, 64 * KIB, false, false}, {"mi300a", "mi300x", "mi325x"}},
    {{"gfx950", KM_AMD, 0x950, KM_MFMA, 256, 64, 160 * KIB, false, false}, {"mi350x", "mi355x"}},
};

/* Its lack of clusters is written into every unit, so it shares no key with the real sm_90a. */
static const km_arch portable_hopper = {"sm_90a", KM_NVIDIA, 90,    KM_MMA_SYNC, 132,
                                        32,       227 * KIB, false, true};

const km_arch *km_arch_at(size_t index) {
    if (index >= KM_COUNT(targets))
        return NULL;
    const km_arch *arch = &targets[index].arch;
    const char *portable = getenv("KMINT_TEST_PORTABLE");
    return arch->matrix_unit == KM_WGMMA && portable && strcmp(portable, "1") == 0 ? &portable_hopper : arch;
}

static bool is_named(const named_arch *known, const char *name) {
    for (const char *const *alias = known->aliases; *alias; alias++)
        if (strcasecmp(*alias, name) == 0)
            return true;
    return strcasecmp(known->arch.name, name) == 0;
}

kmint_status km_arch_find(const char *target, const km_arch **arch) {
    for (size_t i = 0; i < KM_COUNT(targets); i++) {
        if (is_named(&targets[i], target)) {
            *arch = km_arch_at(i);
            return KMINT_OK;
        }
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

/* A cubin also runs on later minor versions of its generation. */
kmint_status km_arch_of_capability(int major, int minor, const km_arch **arch) {
    for (size_t i = KM_COUNT(targets); i-- > 0;) {
        const km_arch *known = &targets[i].arch;
        if (known->vendor == KM_NVIDIA && known->version / 10 == major && known->version % 10 <= minor) {
            *arch = km_arch_at(i);
            return KMINT_OK;
        }
    }
    return km_fail(KMINT_ERROR_UNSUPPORTED,
                   "the GPU has compute capability %d.%d; kmint supports 8.x, 9.0, 10.x and 12.x", major,
                   minor);
}
