/* Units and their keys: what reaches the compiler reaches the key, and nothing else does. */
#include "jit/unit.h"

#include "jit/lexer.h"
#include "manifest/json_file.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

static const km_arch *arch_named(const char *target) {
    const km_arch *arch;
    KM_ASSERT_OK(km_arch_find(target, &arch));
    return arch;
}

static const kmint_kernel_source sample = {
    .size = sizeof sample,
    .name = "run",
    .text = "one\ntwo\n",
    .constants = (const kmint_constant[]){{"A", 1}, {"B", 2}},
    .constant_count = 2,
    .headers = (const kmint_header[]){{"a.h", "x\n"}, {"b.h", "y"}},
    .header_count = 2,
};

static km_key_text key_of(kmint_kernel_source source, const char *target) {
    km_unit unit;
    KM_ASSERT_OK(km_unit_from_source(&source, arch_named(target), &unit));
    const km_key key = km_unit_key(&unit);
    km_unit_free(&unit);
    return km_key_format(key);
}

#define SAMPLE_WITH(field, ...) (changed = sample, changed.field = __VA_ARGS__, changed)

Test(unit, the_key_of_a_source_never_changes) {
    /* Packs outlive releases. This is XXH3-128 of the fields, each after its length as 8 little-endian bytes.
     */
    const km_key_text key = key_of(sample, "h100");
    cr_assert_str_eq(key.hex, "9060e07bd29f59423fe57a5ee70c2863");
}

Test(unit, a_users_comments_stay_in_the_key) {
    /* What `kmint warm` of release 0.1.0 files this kernel under. */
    const kmint_kernel_source commented = {
        .name = "run",
        .text = "// adds\n#include \"a.h\"\nextern \"C\" __global__ void run() { /* nothing */ }\n",
        .headers = &(kmint_header){"a.h", "/* empty */\n"},
        .header_count = 1};
    const km_key_text key = key_of(commented, "h100");
    cr_assert_str_eq(key.hex, "b0251c4457fa450cb188aece28f5dbea");
}

Test(unit, every_input_changes_the_key) {
    kmint_kernel_source changed;
    km_key_text keys[9];
    keys[0] = key_of(sample, "h100");
    keys[1] = key_of(sample, "a100");
    keys[2] = key_of(SAMPLE_WITH(name, "walk"), "h100");
    keys[3] = key_of(SAMPLE_WITH(text, "one\ntwo\n "), "h100");
    keys[4] = key_of(SAMPLE_WITH(constants, (const kmint_constant[]){{"A", 2}, {"B", 1}}), "h100");
    keys[5] = key_of(SAMPLE_WITH(headers, (const kmint_header[]){{"a.h", "x\n"}, {"b.h", "z"}}), "h100");
    keys[6] = key_of(SAMPLE_WITH(headers, (const kmint_header[]){{"a.h", "x\n"}, {"b.", "hy"}}), "h100");
    keys[7] = key_of(SAMPLE_WITH(header_count, 1), "h100");

    km_unit unit;
    KM_ASSERT_OK(km_unit_from_source(&sample, arch_named("h100"), &unit));
    unit.options[0] = "--std=c++20";
    keys[8] = km_key_format(km_unit_key(&unit));
    km_unit_free(&unit);

    for (int i = 0; i < 9; i++)
        for (int j = 0; j < i; j++)
            cr_assert_str_neq(keys[i].hex, keys[j].hex, "variants %d and %d share a key", j, i);
}

Test(unit, order_line_ends_and_the_cards_name_do_not) {
    kmint_kernel_source changed;
    km_key_text keys[5];
    keys[0] = key_of(sample, "h100");
    keys[1] = key_of(sample, "H200");
    keys[2] = key_of(SAMPLE_WITH(text, "\xEF\xBB\xBFone\r\ntwo\r\n"), "h100");
    keys[3] = key_of(SAMPLE_WITH(constants, (const kmint_constant[]){{"B", 2}, {"A", 1}}), "h100");
    keys[4] = key_of(SAMPLE_WITH(headers, (const kmint_header[]){{"b.h", "y"}, {"a.h", "x\r\n"}}), "h100");
    for (int i = 1; i < 5; i++)
        cr_assert_str_eq(keys[i].hex, keys[0].hex, "variant %d has a key of its own", i);
}

static void assert_refused(kmint_kernel_source source, const char *message) {
    km_unit unit;
    KM_ASSERT_FAILS(km_unit_from_source(&source, arch_named("h100"), &unit), KMINT_ERROR_INVALID, message);
    cr_assert(!unit.entry && !unit.headers && !unit.source.data);
}

Test(unit, a_name_cannot_become_source) {
    kmint_kernel_source changed;
    assert_refused(SAMPLE_WITH(name, "f\"\n#error"), "must be a C identifier");
    assert_refused(SAMPLE_WITH(name, "2f"), "\"2f\"");
    assert_refused(SAMPLE_WITH(name, ""), "must be a C identifier");
    assert_refused(SAMPLE_WITH(constants, (const kmint_constant[]){{"A", 1}, {"B(x) x", 2}}), "\"B(x) x\"");
    assert_refused(SAMPLE_WITH(headers, (const kmint_header[]){{"a.h", ""}, {"../b.h", ""}}), "\"../b.h\"");
    assert_refused(SAMPLE_WITH(headers, (const kmint_header[]){{"a.h", ""}, {"/b.h", ""}}), "relative path");
}

Test(unit, other_bad_sources_are_refused) {
    kmint_kernel_source changed;
    assert_refused(SAMPLE_WITH(name, NULL), "name is null");
    assert_refused(SAMPLE_WITH(text, NULL), "text of run is null");
    assert_refused(SAMPLE_WITH(constants, NULL), "constants is null but its count is 2");
    assert_refused(SAMPLE_WITH(header_count, SIZE_MAX), "the most is 1024");
    assert_refused(SAMPLE_WITH(constants, (const kmint_constant[]){{"A", 1}, {"A", 2}}), "A is given twice");
    assert_refused(SAMPLE_WITH(headers, (const kmint_header[]){{"a.h", ""}, {"a.h", ""}}),
                   "a.h is given twice");
    assert_refused(SAMPLE_WITH(headers, (const kmint_header[]){{"a.h", ""}, {"b.h", NULL}}), "b.h is null");
    assert_refused(SAMPLE_WITH(text, "\n # include </opt/x.h>\n"), "</opt/x.h>; pass the file as a header");

    const size_t too_long = (16 << 20) + 1;
    char *text = calloc(too_long + 1, 1);
    memset(text, ' ', too_long);
    assert_refused(SAMPLE_WITH(text, text), "limit of 16 MiB");
    free(text);
}

Test(unit, a_recipe_holds_only_the_files_that_it_reaches) {
    const km_recipe recipe = {.template_name = "gemm/params.h", .entry = "run", .constants = {{"DEPTH", -3}}};
    km_unit unit;
    KM_ASSERT_OK(km_unit_from_recipe(&recipe, arch_named("mi300x"), &unit));
    cr_assert(strstr(unit.source.data, "#define KM_WARP 64\n") && strstr(unit.source.data, "DEPTH (-3)\n"));

    km_buffer names = {0};
    for (size_t i = 0; i < unit.header_count; i++)
        km_buffer_printf(&names, "%s ", unit.headers[i].name);
    cr_assert_str_eq(names.data,
                     "gemm/params.h primitives/amd.cuh primitives/divisor.h primitives/types.cuh ");
    km_buffer_free(&names);
    km_unit_free(&unit);
}

Test(unit, templates_are_embedded_as_they_are_on_disk) {
    cr_assert_not_null(km_templates[0].name);
    for (const km_template *embedded = km_templates; embedded->name; embedded++) {
        char path[1024];
        snprintf(path, sizeof path, KM_SOURCE_DIR "/templates/%s", embedded->name);
        km_buffer text = {0};
        KM_ASSERT_OK(km_text_read(path, &text));
        cr_assert(strcmp(text.data, embedded->text) == 0, "%s differs", embedded->name);
        km_buffer_free(&text);
    }
}

static const km_recipe made_up = {.template_name = "main.cuh", .entry = "run"};

static km_key_text key_of_template(const char *text) {
    km_template files[] = {{"main.cuh", text, NULL}, {"other.cuh", "int other;", NULL}, {0}};
    km_unit unit;
    KM_ASSERT_OK(km_unit_from_templates(&made_up, arch_named("h100"), files, &unit));
    const km_key key = km_unit_key(&unit);
    km_unit_free(&unit);
    free(files[0].bare_code);
    free(files[1].bare_code);
    return km_key_format(key);
}

static void compare_templates(const char *const (*pairs)[2], bool same_key) {
    for (; (*pairs)[0]; pairs++) {
        const km_key_text first = key_of_template((*pairs)[0]), second = key_of_template((*pairs)[1]);
        cr_assert_eq(strcmp(first.hex, second.hex) == 0, same_key, "%s\nand\n%s", (*pairs)[0], (*pairs)[1]);
    }
}

Test(unit, a_templates_comments_do_not_change_the_key) {
    static const char *const pairs[][2] = {
        {"int a;\n", "/* Two\n * lines. */\nint a; // it's \"one\n\n// more\n"},
        {"f(1, -x);", "f(/*count=*/1, // why\n  -/**/x);"},
        {"#define F(x) x + 1\nint a;",
         "#define F(x) /* one\n two */ \\\n    x + /* 3 */ \\\n 1 // 4\nint a;"},
        {"int a;", "// #include \"other.cuh\"\nint a;"},
        {"#include \"other.cuh\"\n", "/* a */ # /* b */ include /* c */ \"other.cuh\" // d\n"},
        {"int a;", "// continued \\\nint b;\nint a;"},
        {"a = 1'000; c = '\"';", "a = 1'000; /* ' */ c = '\"'; // \""},
        {"asm(\"a;\" \"b;\");", "asm(\"a;\" // first\n    \"b;\");"},
        {0}};
    compare_templates(pairs, true);
}

Test(unit, a_templates_code_does) {
    static const char *const pairs[][2] = {{"asm(\"a; // b\");", "asm(\"a; // c\");"},
                                           {"s = \"\\\"/* a */\";", "s = \"\\\"/* b */\";"},
                                           {"s = R\"x(\")\" /* a */)x\";", "s = R\"x(\")\" /* b */)x\";"},
                                           {"s = \"a b\";", "s = \"a  b\";"},
                                           {"#define F (x)\n", "#define F(x)\n"},
                                           {"#define F a\nb\n", "#define F a b\n"},
                                           {"a - -b", "a--b"},
                                           {"int a", "inta"},
                                           {0}};
    compare_templates(pairs, false);
}

Test(unit, every_line_of_every_template_may_take_a_comment) {
    for (const km_template *file = km_templates; file->name; file++) {
        km_buffer commented = {0}, code = {0}, again = {0};
        for (km_token token = km_first_token(file->text, KM_NVIDIA); token.kind != KM_TOKEN_END;
             token = km_next_token(token)) {
            const bool ends_line = token.kind == KM_TOKEN_NEWLINE;
            km_buffer_printf(&commented, "%s%.*s",
                             ends_line           ? " // it's new"
                             : token.after_space ? " /*\n*/"
                                                 : "",
                             (int)(token.end - token.start), token.start);
        }
        km_append_bare_code(file->text, &code);
        km_append_bare_code(commented.data, &again);
        cr_assert(strcmp(code.data, again.data) == 0, "%s", file->name);
        cr_assert(!strstr(code.data, "__LINE__"), "%s uses __LINE__, which the key does not see", file->name);
        km_buffer_free(&commented);
        km_buffer_free(&code);
        km_buffer_free(&again);
    }
}

Test(unit, an_error_in_a_template_names_its_line) {
    km_template files[] = {{"main.cuh", "/* One,\n * two. */\n// Three.\nint a = absent;\n", NULL},
                           {"primitives/nvidia.cuh", "", NULL},
                           {0}};
    km_unit unit;
    km_buffer code = {0}, log = {0};
    KM_ASSERT_OK(km_unit_from_templates(&made_up, arch_named("h100"), files, &unit));
    KM_ASSERT_FAILS(km_nvrtc.compile(&unit, &code, &log), KMINT_ERROR_COMPILE, "main.cuh(4): error");
    km_unit_free(&unit);
    km_buffer_free(&log);
    free(files[0].bare_code);
    free(files[1].bare_code);
}
