/* What earlier releases wrote still opens whole. */
#include "support/fake_cuda/state.h"
#include "support/program.h"
#include "support/test.h"

static void copy_release(void) {
    km_enter_scratch();
    succeeds("cp " KM_SOURCE_DIR "/tests/cli/release-0.1.0/* . && mkdir cache && mv kernels.db cache && "
             "chmod -R go-w .");
}

TestSuite(cli_release, .init = copy_release, .fini = km_leave_scratch);

/* Its op was compiled from other templates, but a user's kernel keeps its key. */
static void assert_serves_the_users_kernel(const char *packs, const char *cache) {
    const kmint_kernel_source source = {
        sizeof source,
        "fill",
        "#include \"step.h\"\nextern \"C\" __global__ void fill(int *out) { *out = VALUE * STEP; }",
        &(kmint_constant){"VALUE", 7},
        1,
        &(kmint_header){"step.h", "#define STEP 3"},
        1};
    km_fake_cuda_install();
    setenv("KMINT_NVRTC", "/absent", 1); /* so that the cache serves another build's code */
    kmint_context *context = NULL;
    const kmint_kernel *kernel = NULL;
    KM_ASSERT_OK(
        kmint_create(&(kmint_options){sizeof(kmint_options), .cache = cache, .packs = packs}, &context));
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
    kmint_destroy(context);
}

Test(cli_release, its_pack_is_intact_serves_and_may_be_replaced) {
    cr_assert_eq(km_report_count(succeeds("kmint verify kernels.pack --json"), "/kernels"), 2);
    cr_assert_eq(km_report_count(succeeds("kmint show c82e kernels.pack --json"), "/problem/columns"), 64);
    succeeds("cp kernels.pack old.pack && kmint pack packed.json --target h100 -o kernels.pack");
    assert_serves_the_users_kernel("old.pack", "empty");
}

Test(cli_release, its_cache_keeps_its_kernels_counts_and_recorded_calls) {
    cr_assert_eq(km_report_count(succeeds("kmint verify --json"), "/kernels"), 2);
    km_assert_contains(succeeds("kmint plan --seen")->out, "{\"op\": \"row_mean\", \"columns\": 64");
    km_write_tiny_manifest("m.json", 1);
    succeeds("kmint warm m.json --target h100 && kmint prune");
    const km_run *stats = succeeds("kmint stats --json");
    cr_assert(km_report_count(stats, "/kernels") == 3 && km_report_count(stats, "/compiled") == 3);
    cr_assert_str_eq(succeeds("ls cache")->out, "kernels.db\nkernels.lock\n");
    assert_serves_the_users_kernel("", "cache");
}

static bool has_fields_of(json_object *entry, json_object *old) {
    json_object_object_foreach(old, name, value) {
        if (!json_object_equal(value, json_object_object_get(entry, name)))
            return false;
    }
    return true;
}

Test(cli_release, its_manifests_keep_every_entry_and_field) {
    for (const char *const *name =
             (const char *[]){"every_op.json", "packed.json",
                              KM_SOURCE_DIR "/tests/cli/release-0.2.0/every_op.json", NULL};
         *name; name++) {
        json_object *old = json_object_object_get(succeeds("cat %s", *name)->json, "problems");
        json_object *now = json_object_object_get(succeeds("kmint plan %s", *name)->json, "problems");
        const size_t count = json_object_array_length(old);
        cr_assert(count > 0 && json_object_array_length(now) == count);
        for (size_t i = 0; i < count; i++) {
            json_object *entry = json_object_array_get_idx(old, i);
            bool kept = false;
            for (size_t j = 0; j < count; j++)
                kept |= has_fields_of(json_object_array_get_idx(now, j), entry);
            cr_assert(kept, "%s", json_object_to_json_string(entry));
        }
        cr_assert_gt(
            km_report_count(km_exited(km_shell("kmint check %s --target h100 --json", *name), 1), "/kernels"),
            1);
    }
}
