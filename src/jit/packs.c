#include "jit/packs.h"

#include "base/error.h"
#include "jit/tiers.h"

#include <stdlib.h>
#include <string.h>

km_driver_text km_oldest_driver(km_vendor vendor, int compiler_version) {
    const int major = compiler_version / 1000;
    km_driver_text driver;
    if (vendor == KM_AMD)
        snprintf(driver.text, sizeof driver.text, "ROCm %d or newer", major);
    else if (major == 12 || major == 13)
        snprintf(driver.text, sizeof driver.text, "driver %d (CUDA %d) or newer", major == 12 ? 525 : 580,
                 major);
    else
        snprintf(driver.text, sizeof driver.text, "a driver for CUDA %d or newer", major);
    return driver;
}

struct km_pack_summary {
    size_t kernels, damaged, outdated;
    /* Kernels for `arch` of which no pack has code that the driver loads, and the compiler of one of them. */
    const km_arch *arch;
    size_t too_new;
    int too_new_version;
    char targets[256]; /* each is led by a space and followed by a comma */
};

typedef struct survey {
    km_pack_summary summary;
    km_jit *jit;
    int driver_version;
    km_record_test is_current;
} survey;

/* A fleet with old and new drivers may list a pack for each. */
static bool is_too_new(const survey *pack, const km_record *record) {
    if (!pack->summary.arch || strcmp(record->target, pack->summary.arch->name) != 0 ||
        km_driver_loads(pack->driver_version, record->compiler_version))
        return false;
    km_buffer sealed = {0};
    const km_query query = {.key = record->key, .driver_version = pack->driver_version};
    const km_outcome outcome = km_jit_find_in_packs(pack->jit, &query, &sealed, &(km_record){0});
    km_buffer_free(&sealed);
    return outcome != KM_DONE;
}

static bool has_target(const km_pack_summary *summary, const char *target) {
    char item[64];
    snprintf(item, sizeof item, " %s,", target);
    return strstr(summary->targets, item) != NULL;
}

static void add_row(const km_row *row, void *user) {
    survey *pack = user;
    km_pack_summary *summary = &pack->summary;
    summary->kernels++;
    if (!row->intact) {
        summary->damaged++;
        return;
    }
    summary->outdated += !pack->is_current(&row->record);
    if (is_too_new(pack, &row->record)) {
        summary->too_new++;
        summary->too_new_version = row->record.compiler_version;
    }
    const size_t used = strlen(summary->targets);
    if (!has_target(summary, row->record.target))
        snprintf(summary->targets + used, sizeof summary->targets - used, " %s,", row->record.target);
}

/* NULL, with the thread's error message set, if the pack cannot be read. */
static const km_pack_summary *summarise(km_jit *jit, size_t index, survey pack) {
    km_pack_summary *known = jit->pack_summaries[index];
    if (known)
        return known;
    if (km_store_each(jit->packs[index], "", add_row, &pack) != KM_DONE)
        return NULL;
    km_pack_summary *made = malloc(sizeof *made);
    if (!made) {
        km_set_error("out of memory");
        return NULL;
    }
    *made = pack.summary;
    if (atomic_compare_exchange_strong(&jit->pack_summaries[index], &known, made))
        return made;
    free(made);
    return known;
}

void km_jit_review_packs(km_jit *jit, const km_arch *arch, int driver_version, km_record_test is_current,
                         km_text_visitor visit, void *user) {
    bool serves_arch = false;
    for (size_t i = 0; i < jit->pack_count; i++) {
        const char *name = km_store_name(jit->packs[i]);
        const km_pack_summary *summary =
            summarise(jit, i, (survey){{.arch = arch}, jit, driver_version, is_current});
        if (!summary) {
            visit(kmint_last_error(), user);
            continue;
        }
        serves_arch |= arch && has_target(summary, arch->name);
        if (summary->damaged > 0) {
            km_set_error("%zu of the %zu kernels in the pack %s fail their checksums; bake or copy it again",
                         summary->damaged, summary->kernels, name);
            visit(kmint_last_error(), user);
        }
        if (summary->outdated > 0) {
            km_set_error(
                "the pack %s is from another release of kmint, and this one cannot use %zu of its %zu "
                "kernels; bake it again",
                name, summary->outdated, summary->kernels);
            visit(kmint_last_error(), user);
        }
        if (arch && summary->arch == arch && summary->too_new > 0) {
            km_set_error(
                "%zu of the %zu kernels in the pack %s need %s, and this driver is for version %d.%d; "
                "update it, or bake the pack with a compiler of version %d",
                summary->too_new, summary->kernels, name,
                km_oldest_driver(arch->vendor, summary->too_new_version).text, driver_version / 1000,
                driver_version % 1000 / 10, driver_version / 1000);
            visit(kmint_last_error(), user);
        }
    }
    /* A mixed fleet may list a pack for each of its GPUs, so this is a fault only if none of them fits. */
    for (size_t i = 0; arch && !serves_arch && i < jit->pack_count; i++) {
        const km_pack_summary *summary = jit->pack_summaries[i];
        if (summary && summary->targets[0]) {
            km_set_error("the pack %s is for%s but this GPU is %s; bake it with --target %s",
                         km_store_name(jit->packs[i]), summary->targets, arch->name, arch->name);
            visit(kmint_last_error(), user);
        }
    }
}
