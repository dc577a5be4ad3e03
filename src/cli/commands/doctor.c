/* kmint doctor: what kmint finds on this machine, and what would keep it from working. Changes nothing. */
#include "base/error.h"
#include "base/util.h"
#include "cli/command.h"
#include "cli/output.h"
#include "jit/probe.h"
#include "jit/settings.h"
#include "store/remote.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <string.h>
#include <unistd.h>

typedef struct findings {
    km_buffer text;
    json_object *json;
    json_object *problems;
    const km_compiler_info *compilers[KM_AMD + 1]; /* by vendor; NULL if not installed */
    int64_t stored_kernels;
} findings;

#define say(f, label, format, ...) km_buffer_printf(&(f)->text, "%-9s " format "\n", label, __VA_ARGS__)

/* The latest failure is something that the user must put right. */
static void note_problem(findings *f) {
    km_put_text(f->problems, NULL, kmint_last_error());
}

static void examine_compilers(findings *f) {
    json_object *all = km_put_object(f->json, "compilers");
    for (km_vendor vendor = 0; vendor < KM_COUNT(f->compilers); vendor++) {
        const km_compiler *compiler = km_compiler_for(vendor);
        json_object *json = km_put_object(all, compiler->name);
        const km_compiler_info *info = NULL;
        const bool found = compiler->open(&info) == KMINT_OK;
        km_put_flag(json, "found", found);
        if (found) {
            f->compilers[vendor] = info;
            km_put_text(json, "build", info->build);
            km_put_text(json, "path", info->path);
            say(f, compiler->name, "%s, at %s", info->build, info->path);
        } else {
            km_put_text(json, "reason", kmint_last_error());
            say(f, compiler->name, "%s", kmint_last_error());
        }
    }
}

static void examine_gpu(findings *f) {
    json_object *json = km_put_object(f->json, "gpu");
    const km_driver *driver = NULL;
    km_device device;
    const bool found = km_driver_find(&driver) == KMINT_OK && driver->describe(&device) == KMINT_OK;
    km_put_flag(json, "found", found);
    if (!found) {
        km_put_text(json, "reason", kmint_last_error());
        say(f, "GPU", "%s. Warming needs none: give --target", kmint_last_error());
        return;
    }
    char version[32];
    snprintf(version, sizeof version, "%d.%d", device.driver_version / 1000,
             device.driver_version % 1000 / 10);
    km_put_text(json, "name", device.name);
    km_put_text(json, "target", device.arch->name);
    km_put_count(json, "multiprocessors", (uint64_t)device.sms);
    km_put_text(json, "driver", version);
    say(f, "GPU", "%s (%s, %d multiprocessors), %s driver %s", device.name, device.arch->name, device.sms,
        driver->name, version);
    const km_compiler_info *compiler = f->compilers[device.arch->vendor];
    if (compiler && !km_driver_loads(device.driver_version, compiler->version)) {
        km_set_error("driver %s cannot load what %s compiles; update it, or use an older compiler", version,
                     compiler->build);
        note_problem(f);
    }
}

/* Returns how reading the store went. */
static km_outcome examine_store(findings *f, const char *label, km_store *store, json_object *json) {
    km_store_totals totals = {0};
    const km_outcome outcome = km_store_total(store, &totals);
    if (outcome != KM_DONE && outcome != KM_ABSENT)
        note_problem(f);
    f->stored_kernels += totals.kernels;
    km_put_text(json, "path", km_store_name(store));
    km_put_count(json, "kernels", (uint64_t)totals.kernels);
    km_put_count(json, "bytes", (uint64_t)totals.bytes);
    say(f, label, "%s: %" PRId64 " kernel%s, %.1f MiB", km_store_name(store), totals.kernels,
        km_plural((size_t)totals.kernels), (double)totals.bytes / (1 << 20));
    return outcome;
}

/* The folder or, if that is yet to be made, the nearest one above it must take new files. */
static kmint_status check_writable(const km_folder *folder) {
    if (!folder->path[0])
        return km_fail(KMINT_ERROR_CACHE, "there is no home folder for a cache; set KMINT_CACHE");
    char path[sizeof folder->path];
    memcpy(path, folder->path, sizeof path);
    for (char *existing = path; access(existing, W_OK) != 0; existing = dirname(existing))
        if (errno != ENOENT)
            return km_fail(KMINT_ERROR_CACHE, "cannot write to %s: %s; set KMINT_CACHE to another folder",
                           existing, strerror(errno));
    return KMINT_OK;
}

static kmint_status examine_cache(findings *f, const km_settings *settings) {
    km_store *cache = km_settings_open_cache(settings);
    if (!cache)
        return km_out_of_memory();
    json_object *json = km_put_object(f->json, "cache");
    const km_outcome outcome = examine_store(f, "cache", cache, json);
    km_put_count(json, "cap_bytes", settings->cache_bytes);
    if (km_store_folder(cache)->diverted)
        say(f, "", "%s", "on this node, because the folder asked for is on a network file system");
    if ((outcome == KM_DONE || outcome == KM_ABSENT) && settings->may_compile &&
        check_writable(km_store_folder(cache)) != KMINT_OK)
        note_problem(f);
    km_store_close(cache);
    return KMINT_OK;
}

static kmint_status examine_packs(findings *f, const km_jit *jit) {
    json_object *packs = km_put_array(f->json, "packs");
    const char *path = NULL;
    for (size_t i = 0; (path = km_jit_pack_name(jit, i)); i++) {
        km_store *pack = km_store_open_pack(path);
        if (!pack)
            return km_out_of_memory();
        examine_store(f, "pack", pack, km_put_object(packs, NULL));
        km_store_close(pack);
    }
    return KMINT_OK;
}

static kmint_status examine_remote(findings *f, const km_settings *settings, const km_jit *jit) {
    km_put_text(f->json, "remote", km_jit_remote_name(jit));
    if (!km_jit_remote_name(jit))
        return KMINT_OK;
    km_remote *remote = NULL;
    KM_TRY(km_remote_open(settings->remote, settings->deadlines.remote, settings->deadlines.remote_rest,
                          &remote));
    km_buffer sealed = {0};
    km_record record;
    const bool answers = km_remote_find(remote, &(km_query){0}, &sealed, &record) != KM_UNAVAILABLE;
    if (!answers)
        note_problem(f);
    say(f, "remote", "%s %s", km_remote_name(remote), answers ? "answers" : "does not answer");
    km_buffer_free(&sealed);
    km_remote_close(remote);
    return KMINT_OK;
}

static kmint_status examine(findings *f, const kmint_options *options, const km_jit *jit) {
    km_settings settings;
    KM_TRY(km_settings_read(options, &settings));
    settings.mode = KM_STORE_FROZEN;
    km_put_text(f->json, "version", kmint_version());
    km_put_count(f->json, "numerics_version", (uint64_t)kmint_numerics_version());
    say(f, "kmint", "%s, numerics version %d", kmint_version(), kmint_numerics_version());
    examine_compilers(f);
    examine_gpu(f);
    KM_TRY(examine_cache(f, &settings));
    KM_TRY(examine_packs(f, jit));
    KM_TRY(examine_remote(f, &settings, jit));
    km_put_flag(f->json, "may_compile", settings.may_compile);
    say(f, "compiling", "%s", settings.may_compile ? "on a miss" : "never");

    const bool can_compile = settings.may_compile && (f->compilers[KM_NVIDIA] || f->compilers[KM_AMD]);
    if (!can_compile && f->stored_kernels == 0 && !km_jit_remote_name(jit)) {
        km_set_error("no kernel is stored, and %s",
                     settings.may_compile ? "no compiler is installed" : "KMINT_COMPILE forbids compiling");
        note_problem(f);
    }
    return km_buffer_status(&f->text);
}

static int run(const km_args *args) {
    findings f = {.json = json_object_new_object()};
    f.problems = km_put_array(f.json, "problems");
    km_jit *jit = NULL;
    kmint_status status = km_jit_open_frozen(&args->options, &jit);
    if (status == KMINT_OK)
        status = examine(&f, &args->options, jit);
    const size_t problems = json_object_array_length(f.problems);
    for (size_t i = 0; i < problems; i++)
        say(&f, "problem", "%s", json_object_get_string(json_object_array_get_idx(f.problems, i)));
    if (status == KMINT_OK && args->json)
        km_print_report(json_object_get(f.json));
    else if (status == KMINT_OK)
        km_print_line(stdout, "%s%zu problem%s", f.text.data, problems, km_plural(problems));
    km_jit_close(jit);
    json_object_put(f.json);
    km_buffer_free(&f.text);
    return status == KMINT_OK && problems > 0 ? KM_EXIT_FAILED : km_exit_status(status);
}

const km_command km_command_doctor = {
    .name = "doctor",
    .summary = "Show the compilers, GPU and caches that kmint finds, and what is wrong",
    .takes = KM_TAKES_CACHE,
    .run = run,
};
