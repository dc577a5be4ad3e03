/* Reading manifests: what people save gives the clean result, and every fault is named. */
#include "manifest/manifest.h"

#include "base/util.h"
#include "manifest/json_file.h"
#include "support/program.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

#define MANIFEST(entries) "{'problems': [" entries "]}"

static kmint_status parse(const char *text, km_workload *workload) {
    char *json = km_double_quoted(text);
    const kmint_status status = km_manifest_parse(json, workload);
    free(json);
    return status;
}

static void assert_reads_as(const char *text, const char *entries) {
    km_workload workload = {0};
    km_buffer printed = {0}, wanted = {0};
    KM_ASSERT_OK(parse(text, &workload));
    km_manifest_print(&workload, &printed);
    km_buffer_printf(&wanted, "{\"problems\": [\n  %s\n]}\n", entries);
    cr_assert_str_eq(printed.data, wanted.data, "%s\nread as\n%s", text, printed.data);
    km_buffer_free(&printed);
    km_buffer_free(&wanted);
    km_workload_free(&workload);
}

static void assert_refused(const char *text, const char *part) {
    km_workload workload = {0};
    const kmint_status status = parse(text, &workload);
    cr_assert(status == KMINT_ERROR_INVALID || status == KMINT_ERROR_UNSUPPORTED, "accepted: %.200s", text);
    cr_assert_not_null(strstr(kmint_last_error(), part), "no `%s` in: %s", part, kmint_last_error());
    km_workload_free(&workload);
}

Test(manifest, fills_in_the_common_case) {
    assert_reads_as(MANIFEST("{'op': 'gemm', 'n': 4096, 'k': 14336, 'dtype': 'bf16'}, {'op': 'bmm_fp8', "
                             "'batch': 16, 'n': 512, 'k': 128}, {'op': 'argmax', 'columns': 129280, 'dtype': "
                             "'f32'}, {'op': 'softmax_topk', 'columns': 129280, 'k': 4, 'dtype': 'f32'}"),
                    "{\"op\": \"gemm\", \"n\": 4096, \"k\": 14336, \"dtype\": \"bf16\"},\n  "
                    "{\"op\": \"bmm_fp8\", \"batch\": 16, \"n\": 512, \"k\": 128, \"dtype\": \"e4m3\"},\n  "
                    "{\"op\": \"argmax\", \"columns\": 129280, \"dtype\": \"f32\"},\n  "
                    "{\"op\": \"softmax_topk\", \"columns\": 129280, \"k\": 4, \"dtype\": \"f32\"}");
}

Test(manifest, reads_files_as_people_save_them) {
    static const char *const variants[] = {
        "\xEF\xBB\xBF" MANIFEST("{'op': 'gemm', 'n': 4096, 'k': 64, 'dtype': 'f16'}"),
        "{\r\n\t\"problems\": [\r\n{\"op\": \"gemm\", \"n\": 4096, \"k\": 64, \"dtype\": "
        "\"f16\"}\r\n]}\r\n\r\n",
        MANIFEST("{'dtype': 'F16', 'k': 64, 'n': 4096.0, 'op': 'GEMM'}"),
        MANIFEST("{'op': 'gemm', 'n': 4.096e3, 'k': 64, 'dtype': 'torch.float16'}"),
        MANIFEST("{'op': 'gemm', 'n': 4096, 'k': 64, 'dtype': 'f16'}, {'op': 'gemm', 'n': 4096, 'k': 64, "
                 "'dtype': 'half'}"),
        MANIFEST("{'op': 'gemm', 'n': 4096, 'k': 64, 'dtype': 'f16', 'out_dtype': 'f16', 'batch': 1, "
                 "'b_layout': 'Column', 'open_shape': false}"),
        "// it's \"n\": [\n{\"problems\": [ /* \"n\": { */\n"
        "{\"op\": \"gemm\", \"n\": 4096, \"k\": 64, \"dtype\": \"f16\",},\n]} // end",
    };
    for (size_t i = 0; i < KM_COUNT(variants); i++)
        assert_reads_as(variants[i], "{\"op\": \"gemm\", \"n\": 4096, \"k\": 64, \"dtype\": \"f16\"}");
}

Test(manifest, prints_a_users_kernel_in_one_form) {
    assert_reads_as(
        MANIFEST(
            "{'source': 'a\\n', 'constants': {'B': true, 'A': 2.0}, 'name': 'f', 'op': 'Kernel'}, {'op': "
            "'kernel', 'name': 'f', 'source': 'a\\r\\n', 'constants': {'A': 2, 'B': 1}, 'headers': {}}"),
        "{\"op\": \"kernel\", \"name\": \"f\", \"constants\": {\"A\": 2, \"B\": 1}, \"source\": \"a\\n\", "
        "\"headers\": {}}");
}

Test(manifest, names_the_entry_the_value_and_the_rule) {
    static const char *const faults[][2] = {
        {MANIFEST("{'op': 'argmax', 'columns': 8}, {'op': 'gemm', 'n': 8, 'k': 8, 'dtpye': 'f16'}"),
         "entry 2, {\"op\":\"gemm\",\"n\":8,\"k\":8,\"dtpye\":\"f16\"}: gemm has no field \"dtpye\"; its "
         "fields are batch"},
        {MANIFEST("{'op': 'gemm', 'n': -8, 'k': 8}"), "\"n\" is -8; it must be a whole number from 1 to"},
        {MANIFEST("{'op': 'gemm', 'n': 0, 'k': 8}"), "\"n\" is 0"},
        {MANIFEST("{'op': 'gemm', 'n': 4.096, 'k': 8}"), "\"n\" is 4.096"},
        {MANIFEST("{'op': 'gemm', 'n': 4294967304, 'k': 8}"), "\"n\" is 4294967304"},
        {MANIFEST("{'op': 'gemm', 'n': 1e400, 'k': 8}"), "it must be a whole number"},
        {MANIFEST("{'op': 'gemm', 'n': NaN, 'k': 8}"), "it must be a whole number"},
        {MANIFEST("{'op': 'gemm', 'n': true, 'k': 8}"), "\"n\" is true"},
        {MANIFEST("{'op': 'gemm', 'n': null, 'k': 8}"), "\"n\" is null"},
        {MANIFEST("{'op': 'gemm', 'n': '8', 'k': 8}"), "without quotes"},
        {MANIFEST("{'op': 'gemm', 'n': 8}"), "k is missing"},
        {MANIFEST("{'op': 'gemm', 'n': 8, 'k': 8, 'm': 1}"), "covers every row count"},
        {MANIFEST("{'op': 'gemm', 'n': 8, 'k': 8, 'n': 16}"), "line 1: \"n\" is given twice"},
        {MANIFEST("{'n' /* 'k': */ : 8, // '\n '\\u006e': 16}"), "line 2: \"n\" is given twice"},
        {MANIFEST("{'op\\u0000x': 'gemm'}"), "\\u0000"},
        {MANIFEST("{'op': 'gemm', 'n': 8, 'k': 8, 'dtype': 'int4'}"), "it must be one of f32, f16, bf16"},
        {MANIFEST("{'op': 'gemm', 'n': 8, 'k': 8, 'b_layout': 't'}"), "it must be one of column, row"},
        {MANIFEST("{'op': 'gemm', 'open_shape': 1}"), "it must be true or false"},
        {MANIFEST("{'op': 'argmax', 'columns': 8, '': 1}"), "argmax has no field \"\""},
        {MANIFEST("{'op': 'conv'}"), "\"op\" is \"conv\"; it must be one of gemm,"},
        {MANIFEST("{'n': 8}"), "\"op\" is not set"},
        {MANIFEST("null"), "an entry must be an object"},
        {"{\"problems\": [{\"op\": \"gemm\\u0000x\"}]}", "\\u0000"},
        {"{\"problems\": []}", "is empty"},
        {"{\"problems\": {}}", "it must be a list"},
        {"{\"problem\": []}", "has no field \"problem\""},
        {"{\"model_type\": \"llama\"}", "--model"},
        {"[]", "it must hold an object"},
        {" \n", "is empty"},
        {"{\"problems\": [{\"op\": ", "ends before"},
        {"{\"problems\": [\n{} {}]}", "line 2: is not JSON at `{}]}`"},
        {MANIFEST("{'op': 'argmax', 'columns': 8}") "\n{}", "line 2: is not JSON at `{}`"},
        {MANIFEST("{'op': 'kernel', 'name': 'f'}"), "either \"source\" or \"file\""},
        {MANIFEST("{'op': 'kernel', 'source': ''}"), "needs \"name\""},
        {MANIFEST("{'op': 'kernel', 'name': 'f g', 'source': ''}"), "C identifier"},
        {MANIFEST("{'op': 'kernel', 'name': 'f', 'file': 'absent.cu'}"), "absent.cu: No such file"},
        {MANIFEST("{'op': 'kernel', 'name': 'f', 'source': '', 'constants': {'N': '1\\n#error'}}"),
         "whole number"},
        {MANIFEST("{'op': 'kernel', 'name': 'f', 'source': '', 'constants': {'N': 9223372036854775808}}"),
         "whole number"},
        {MANIFEST("{'op': 'kernel', 'name': 'f', 'source': '', 'headers': []}"), "must be a JSON object"},
        {MANIFEST("{'op': 'kernel', 'name': 'f', 'source': '', 'grid': 1}"), "kernel has no field \"grid\""},
    };
    for (size_t i = 0; i < KM_COUNT(faults); i++)
        assert_refused(faults[i][0], faults[i][1]);
}

static void repeat(km_buffer *text, const char *part, size_t times) {
    while (times--)
        km_buffer_append(text, part, strlen(part));
}

Test(manifest, takes_64_levels_and_no_more) {
    for (size_t depth = KM_MAX_DEPTH; depth <= KM_MAX_DEPTH + 1; depth++) {
        km_buffer text = {0};
        repeat(&text, "{\"a\":", depth);
        repeat(&text, "1", 1);
        repeat(&text, "}", depth);
        assert_refused(text.data, depth == KM_MAX_DEPTH ? "has no field \"a\"" : "more than 64 levels");
        km_buffer_free(&text);
    }
}

Test(manifest, takes_100000_problems_and_no_more) {
    km_buffer text = {0};
    repeat(&text, "{\"problems\": [", 1);
    repeat(&text, "{\"op\": \"argmax\", \"columns\": 8},", KM_MAX_PROBLEMS);
    const size_t open = text.size;
    repeat(&text, "]}", 1);
    assert_reads_as(text.data, "{\"op\": \"argmax\", \"columns\": 8, \"dtype\": \"f32\"}");
    text.size = open;
    repeat(&text, "{}]}", 1);
    assert_refused(text.data, "more than 100000 problems");
    km_buffer_free(&text);
}

Test(manifest, takes_16_mib_and_no_more) {
    km_buffer text = {0};
    repeat(&text, MANIFEST("{'op': 'argmax', 'columns': 8}"), 1);
    const size_t padding = KM_MAX_FILE_BYTES - text.size;
    memset(km_buffer_extend(&text, padding), ' ', padding);
    assert_reads_as(text.data, "{\"op\": \"argmax\", \"columns\": 8, \"dtype\": \"f32\"}");
    repeat(&text, " ", 1);
    assert_refused(text.data, "larger than 16 MiB");
    km_buffer_free(&text);
    km_workload workload = {0};
    KM_ASSERT_FAILS(km_manifest_read("/dev/zero", &workload), KMINT_ERROR_INVALID,
                    "/dev/zero: is larger than 16 MiB");
}

static void assert_documented(const char *table, const char *name) {
    char quoted[64];
    snprintf(quoted, sizeof quoted, "`%s`", name);
    cr_expect_not_null(strstr(table, quoted), "the entries in docs/manifests.md do not mention %s", quoted);
}

Test(manifest, the_manual_names_every_op_and_field) {
#define OP_TABLE(id, name, args) &km_op_##name,
    static const km_op *const ops[] = {KM_OPS(OP_TABLE, OP_TABLE, KM_SKIP_OP)};
    km_buffer page = {0};
    KM_ASSERT_OK(km_text_read(KM_SOURCE_DIR "/docs/manifests.md", &page));
    *strstr(page.data, "### Your own kernels") = '\0';
    for (size_t i = 0; i < KM_COUNT(ops); i++) {
        assert_documented(page.data, ops[i]->name);
        for (const km_field *field = ops[i]->fields; field->name; field++)
            if (field->name[0] && !field->derived)
                assert_documented(page.data, field->name);
    }
    km_buffer_free(&page);
}
