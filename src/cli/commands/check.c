/* kmint check: proves that nothing would compile. It compiles nothing, and changes no cache. */
#include "base/error.h"
#include "cli/job.h"
#include "cli/junit.h"
#include "cli/miss.h"
#include "cli/places.h"

enum { JUNIT, WITH_CACHE };

typedef struct checker {
    const km_args *args;
    const km_job *job;
    km_jit *jit;
    km_device gpu; /* `arch` is NULL if there is none */
    km_inventory inventory;
    km_code_versions versions;
    size_t hits[KM_FROM_CACHE + 1]; /* by origin */
    size_t misses;
    size_t unreadable_packs;
    km_buffer text;
    json_object *json;
    km_junit junit;
} checker;

/* Adds a line to the report's head, which says what the check took as given. */
static void state_assumption(checker *c, const char *what, const char *value) {
    km_buffer_printf(&c->text, "%-9s %s\n", what, value);
    km_junit_property(&c->junit, what, value);
}

static void describe_compilers(checker *c) {
    json_object *compilers = km_put_object(c->json, "compilers");
    for (size_t i = 0; i < c->job->target_count; i++) {
        const km_compiler *compiler = km_compiler_for(c->job->targets[i]->vendor);
        if (json_object_object_get_ex(compilers, compiler->name, NULL))
            continue;
        const km_compiler_info *info = NULL;
        const bool found = compiler->open(&info) == KMINT_OK;
        km_put_text(compilers, compiler->name, found ? info->build : NULL);
        km_buffer line = {0};
        if (found)
            km_buffer_printf(&line, "%s, at %s", info->build, info->path);
        else
            km_buffer_printf(&line, "no %s is installed, so code from any build counts", compiler->name);
        state_assumption(c, "compiler", km_buffer_text(&line));
        km_buffer_free(&line);
    }
}

/* Code for the GPU present counts only if its driver loads it, whether or not --target named that GPU. */
static void describe_driver(checker *c) {
    const km_driver *driver = NULL;
    km_device gpu;
    if (km_driver_find(&driver) != KMINT_OK || driver->describe(&gpu) != KMINT_OK)
        return;
    c->gpu = gpu;
    char line[128];
    snprintf(line, sizeof line, "%s %d.%d, which must load the code for %s", driver->name,
             gpu.driver_version / 1000, gpu.driver_version % 1000 / 10, gpu.arch->name);
    state_assumption(c, "driver", line);
}

static void describe_pack(checker *c, km_store *pack) {
    const char *path = km_store_name(pack);
    km_put_text(json_object_object_get(c->json, "packs"), NULL, path);
    km_buffer line = {0};
    km_buffer_printf(&line, "%s", path);
    if (km_store_check_structure(pack) != KM_DONE) {
        c->unreadable_packs++;
        km_junit_case(&c->junit, "packs", path, "unreadable", kmint_last_error());
        km_buffer_printf(&line, ", which CANNOT BE READ");
        km_jit_report(c->jit, KM_UNAVAILABLE);
        km_put_text(json_object_object_get(c->json, "unreadable_packs"), NULL, path);
    }
    state_assumption(c, "pack", km_buffer_text(&line));
    km_buffer_free(&line);
}

static void describe_assumptions(checker *c) {
    km_job_describe(c->job, c->json);
    describe_compilers(c);
    describe_driver(c);
    km_put_array(c->json, "packs");
    km_put_array(c->json, "unreadable_packs");
    for (size_t i = 0; i < c->jit->pack_count; i++)
        describe_pack(c, c->jit->packs[i]);
    if (c->jit->pack_count == 0)
        state_assumption(c, "packs", "none");
    const char *cache = c->inventory.packs_only ? "" : km_store_name(c->jit->cache);
    km_put_text(c->json, "cache", *cache ? cache : NULL);
    state_assumption(c, "cache",
                     c->inventory.packs_only ? "not counted, as packs are named; see --with-cache"
                     : *cache                ? cache
                                             : "none");
    if (c->jit->remote)
        state_assumption(c, "remote", "not asked, as it may evict anything at any time");
}

static void report_miss(checker *c, const km_listed_kernel *kernel, const km_miss *miss, km_buffer *message) {
    km_buffer_printf(message, "%s%s%s", miss->reason, miss->detail.size ? ": " : "",
                     km_buffer_text(&miss->detail));
    if (!c->args->json) {
        km_buffer_printf(&c->text, "miss      %s %s\n          %s\n", kernel->arch->name,
                         kernel->problem_text, km_buffer_text(message));
        return;
    }

    json_object *json = km_put_object(json_object_object_get(c->json, "missing"), NULL);
    km_put_text(json, "key", km_key_format(kernel->key).hex);
    km_put_text(json, "target", kernel->arch->name);
    km_put_json(json, "problem", kernel->problem_text);
    km_put_text(json, "reason", miss->reason);
    km_put_text(json, "message", km_buffer_text(message));
    if (!miss->nearest)
        return;
    km_put_json(json, "nearest", miss->nearest);
    json_object *differs = km_put_array(json, "differs");
    for (const char *const *field = miss->differs; *field; field++)
        km_put_text(differs, NULL, *field);
}

static km_probe probe(const checker *c, const km_request *request) {
    return (c->inventory.packs_only ? km_jit_probe_packs : km_jit_probe)(c->jit, request);
}

/* Records the oldest CUDA or ROCm version that has code for this kernel. The first code found may be newer
 * than that in a later pack, which is what an older driver would be given. */
static void note_version(checker *c, km_request request, int version) {
    int *newest = &c->versions.newest[request.unit->arch->vendor];
    while (version / 1000 > *newest / 1000) {
        request.driver_version = version / 1000 * 1000 - 1;
        const km_probe older = probe(c, &request);
        if (older.outcome == KM_DONE)
            version = older.compiler_version;
        else
            *newest = version;
    }
}

/* A user's kernels may share a name, and CI servers merge cases that do, so those get their key too. */
static void add_test_case(checker *c, const km_listed_kernel *kernel, const char *failure,
                          const char *message) {
    km_buffer name = {0};
    km_buffer_printf(&name, "%s%s%s", kernel->problem_text, kernel->source ? " " : "",
                     kernel->source ? km_key_format(kernel->key).hex : "");
    km_junit_case(&c->junit, kernel->arch->name, km_buffer_text(&name), failure, message);
    km_buffer_free(&name);
}

static kmint_status check_kernel(checker *c, const km_listed_kernel *kernel) {
    km_unit unit;
    km_request request;
    KM_TRY(km_listed_kernel_request(kernel, &unit, &request));
    request.driver_version = kernel->arch == c->gpu.arch ? c->gpu.driver_version : 0;
    const km_probe found = probe(c, &request);
    km_miss miss = {0};
    km_buffer message = {0};
    if (found.outcome == KM_DONE) {
        c->hits[found.origin]++;
        note_version(c, request, found.compiler_version);
    } else {
        c->misses++;
        miss = km_explain_miss(&c->inventory, c->jit, kernel, &request, &found);
        if (c->inventory.packs_only && km_jit_probe(c->jit, &request).outcome == KM_DONE)
            km_note_cached_copy(&miss);
        report_miss(c, kernel, &miss, &message);
    }
    if (c->args->own[JUNIT])
        add_test_case(c, kernel, miss.reason, km_buffer_text(&message));
    km_buffer_free(&message);
    km_buffer_free(&miss.detail);
    km_unit_free(&unit);
    return KMINT_OK;
}

static void summarise(checker *c) {
    const size_t hits = c->hits[KM_FROM_PACK] + c->hits[KM_FROM_CACHE];
    km_put_count(c->json, "hits", hits);
    km_put_count(c->json, "pack_hits", c->hits[KM_FROM_PACK]);
    km_put_count(c->json, "misses", c->misses);
    km_job_print_size(c->job, &c->text);
    km_buffer_printf(&c->text, ": %zu found (%zu in packs), %zu missing", hits, c->hits[KM_FROM_PACK],
                     c->misses);
    if (c->unreadable_packs)
        km_buffer_printf(&c->text, "; %zu pack%s cannot be read", c->unreadable_packs,
                         km_plural(c->unreadable_packs));
    km_describe_oldest_drivers(&c->versions, &c->text, c->json);
}

static kmint_status check(const km_args *args, checker *c) {
    km_settings settings;
    KM_TRY(km_settings_read(&args->options, &settings));
    KM_TRY(km_require_named_packs(&settings));
    settings.mode = KM_STORE_FROZEN;
    KM_TRY(km_jit_open_with(&settings, &c->jit));
    c->inventory.packs_only = c->jit->pack_count > 0 && !args->own[WITH_CACHE];
    describe_assumptions(c);
    km_put_array(c->json, "missing");
    for (size_t i = 0; i < c->job->list.count; i++)
        KM_TRY(check_kernel(c, &c->job->list.kernels[i]));
    summarise(c);
    KM_TRY(km_buffer_status(&c->text));
    if (args->json)
        km_print_report(json_object_get(c->json));
    else
        km_print_line(stdout, "%s", c->text.data);
    if (args->own[JUNIT])
        KM_TRY(km_junit_write(&c->junit, args->own[JUNIT]));
    if (c->misses > 0)
        return km_fail(KMINT_ERROR_NOT_CACHED, "%zu of %zu kernels are missing", c->misses,
                       c->job->list.count);
    return c->unreadable_packs ? km_fail(KMINT_ERROR_CACHE, "a pack cannot be read") : KMINT_OK;
}

/* However this run ends, the last run's report must not pass for its own. */
static void prepare(const km_args *args) {
    if (args->own[JUNIT])
        km_junit_invalidate(args->own[JUNIT]);
}

static kmint_status run(const km_args *args) {
    km_job job = {0};
    checker c = {.args = args, .job = &job, .json = km_new_report()};
    kmint_status status = args->own[JUNIT] ? km_junit_check_path(args->own[JUNIT]) : KMINT_OK;
    if (status == KMINT_OK)
        status = km_job_open(args, &job);
    if (status == KMINT_OK)
        status = check(args, &c);
    km_junit_free(&c.junit);
    json_object_put(c.json);
    km_buffer_free(&c.text);
    km_inventory_free(&c.inventory);
    km_jit_close(c.jit);
    km_job_free(&job);
    return status;
}

const km_command km_command_check = {
    .name = "check",
    .operands = "[MANIFEST]...",
    .summary = "Prove that every kernel of manifests or a model is in the packs or, with none, the cache",
    .takes = KM_TAKES_INPUTS | KM_TAKES_CACHE,
    .cache_role = KM_FOLLOWS_CALLS,
    .own = {[JUNIT] = {"junit", 0, "FILE", "also write a JUnit XML report"},
            [WITH_CACHE] = {"with-cache", 0, NULL, "count the cache too, where KMINT_PACKS names packs"}},
    .prepare = prepare,
    .run = run,
};
