/* kmint check: proves that nothing would compile. It compiles nothing, and changes no cache. */
#include "base/error.h"
#include "cli/job.h"
#include "cli/junit.h"
#include "cli/miss.h"
#include "cli/output.h"
#include "jit/tiers.h"

enum { JUNIT, WITH_CACHE };

typedef struct checker {
    const km_job *job;
    km_jit *jit;
    km_inventory inventory;
    size_t hits[KM_FROM_CACHE + 1]; /* by origin */
    size_t misses;
    size_t unreadable_packs;
    km_buffer text;
    json_object *json;
    km_junit junit;
} checker;

static void assume(checker *c, const char *what, const char *value) {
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
        assume(c, "compiler", km_buffer_text(&line));
        km_buffer_free(&line);
    }
}

static void describe_pack(checker *c, const char *path) {
    km_store *pack = km_store_open_pack(path);
    km_buffer line = {0};
    km_buffer_printf(&line, "%s", path);
    if (!pack || km_store_check_structure(pack) != KM_DONE) {
        c->unreadable_packs++;
        km_junit_case(&c->junit, "packs", path, "unreadable", kmint_last_error());
        km_buffer_printf(&line, ", which CANNOT BE READ");
        km_jit_report(c->jit, KM_UNAVAILABLE);
        km_put_text(json_object_object_get(c->json, "unreadable_packs"), NULL, path);
    }
    assume(c, "pack", km_buffer_text(&line));
    km_buffer_free(&line);
    km_store_close(pack);
}

static void describe_assumptions(checker *c) {
    km_job_describe(c->job, c->json);
    describe_compilers(c);
    json_object *packs = km_put_array(c->json, "packs");
    km_put_array(c->json, "unreadable_packs");
    const char *pack = NULL;
    for (size_t i = 0; (pack = km_jit_pack_name(c->jit, i)); i++) {
        km_put_text(packs, NULL, pack);
        describe_pack(c, pack);
    }
    if (json_object_array_length(packs) == 0)
        assume(c, "packs", "none");
    const char *cache = c->inventory.packs_only ? "" : km_jit_cache_name(c->jit);
    km_put_text(c->json, "cache", *cache ? cache : NULL);
    assume(c, "cache",
           c->inventory.packs_only ? "not counted, as packs are named; see --with-cache"
           : *cache                ? cache
                                   : "none");
    if (km_jit_remote_name(c->jit))
        assume(c, "remote", "not asked, as it may evict anything at any time");
}

static void report_miss(checker *c, const km_listed_kernel *kernel, const km_miss *miss, km_buffer *message) {
    km_buffer_printf(message, "%s%s%s", miss->reason, miss->detail.size ? ": " : "",
                     km_buffer_text(&miss->detail));
    km_buffer_printf(&c->text, "miss      %s %s\n          %s\n", kernel->arch->name, kernel->problem_text,
                     km_buffer_text(message));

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

static kmint_status check_kernel(checker *c, const km_listed_kernel *kernel) {
    km_unit unit;
    km_request request;
    KM_TRY(km_listed_kernel_request(kernel, &unit, &request));
    request.driver_version = c->job->driver_version;
    const km_probe probe = (c->inventory.packs_only ? km_jit_probe_packs : km_jit_probe)(c->jit, &request);
    km_miss miss = {0};
    km_buffer message = {0};
    if (probe.outcome == KM_DONE) {
        c->hits[probe.origin]++;
    } else {
        c->misses++;
        miss = km_explain_miss(&c->inventory, c->jit, kernel, &unit, &probe);
        if (c->inventory.packs_only && km_jit_probe(c->jit, &request).outcome == KM_DONE)
            km_note_cached_copy(&miss);
        report_miss(c, kernel, &miss, &message);
    }
    /* A user's kernels may share a name, and CI servers merge cases that do. */
    km_buffer name = {0};
    km_buffer_printf(&name, "%s%s%s", kernel->problem_text, kernel->source ? " " : "",
                     kernel->source ? km_key_format(kernel->key).hex : "");
    km_junit_case(&c->junit, kernel->arch->name, km_buffer_text(&name), miss.reason,
                  km_buffer_text(&message));
    km_buffer_free(&name);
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
}

static kmint_status check(const km_args *args, checker *c) {
    KM_TRY(km_jit_open_frozen(&args->options, &c->jit));
    c->inventory.packs_only = km_jit_pack_name(c->jit, 0) && !args->own[WITH_CACHE];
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
    return args->own[JUNIT] ? km_junit_write(&c->junit, args->own[JUNIT]) : KMINT_OK;
}

static int run(const km_args *args) {
    km_job job = {0};
    checker c = {.job = &job, .json = json_object_new_object()};
    kmint_status status = args->own[JUNIT] ? km_junit_check_path(args->own[JUNIT]) : KMINT_OK;
    if (status == KMINT_OK)
        status = km_job_open(args, &job);
    if (status == KMINT_OK)
        status = check(args, &c);
    const bool failed = c.misses > 0 || c.unreadable_packs > 0;
    const int exit_status = status == KMINT_OK && failed ? KM_EXIT_FAILED : km_exit_status(status);
    km_junit_free(&c.junit);
    json_object_put(c.json);
    km_buffer_free(&c.text);
    km_inventory_free(&c.inventory);
    km_jit_close(c.jit);
    km_job_free(&job);
    return exit_status;
}

const km_command km_command_check = {
    .name = "check",
    .operands = "[MANIFEST]...",
    .summary = "Prove that every kernel of manifests or a model is in the packs or, with none, the cache",
    .takes = KM_TAKES_INPUTS | KM_TAKES_CACHE,
    .cache_role = KM_FOLLOWS_CALLS,
    .own = {[JUNIT] = {"junit", 0, "FILE", "also write a JUnit XML report"},
            [WITH_CACHE] = {"with-cache", 0, NULL, "count the cache too, where KMINT_PACKS names packs"}},
    .run = run,
};
