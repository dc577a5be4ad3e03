/* Units and their keys: what reaches the compiler reaches the key, and nothing else does. */
#include "jit/unit.h"

#include "jit/compile.h"
#include "jit/templates.h"
#include "jit/user/lexer.h"
#include "jit/user/source.h"
#include "manifest/json_file.h"
#include "support/program.h"
#include "support/test.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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
    cr_assert_str_eq(names.data, "gemm/params.h gemm/schedule/choices.h primitives/amd.cuh "
                                 "primitives/divisor.h primitives/types.cuh ");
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

static void write_template(const char *folder, const char *text) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/main.cuh", folder);
    mkdir(folder, 0700);
    km_write_file(path, text);
}

/* The build's table for a folder of templates: one row for each, with its digest. */
static const char *embed(const char *folder) {
    const km_run *run = km_shell("cmake -DTEMPLATES=\"$PWD/%s\" -DOUTPUT=table.c -P '" KM_SOURCE_DIR
                                 "/src/jit/embed.cmake' && grep '(const char' table.c",
                                 folder);
    cr_assert(run->out[0], "%s", run->err);
    return run->out;
}

static void compare_templates(const char *const (*pairs)[2], bool same_key) {
    km_enter_scratch();
    for (; (*pairs)[0]; pairs++) {
        write_template("first", (*pairs)[0]);
        write_template("second", (*pairs)[1]);
        cr_assert_eq(strcmp(embed("first"), embed("second")) == 0, same_key, "%s\nand\n%s", (*pairs)[0],
                     (*pairs)[1]);
    }
    km_leave_scratch();
}

Test(unit, a_templates_comments_do_not_change_the_key) {
    static const char *const pairs[][2] = {
        {"int a;\n", "/* Two\n * lines. */\nint a; // it's \"one\n\n// more\n"},
        {"f(1, -x);", "f(1, // why\n  /*sign=*/-x);"},
        {"#define F(x) x + 1\nint a;",
         "#define F(x) /* one\n two */ \\\n    x + /* 3 */ \\\n 1 // 4\nint a;"},
        {"int a;", "// #include \"other.cuh\"\nint a;"},
        {"#include \"other.cuh\"\n", "/* a */ #include /* c */ \"other.cuh\" // d\n"},
        {"int a;", "// continued \\\nint b;\nint a;"},
        {"a = 1'000; c = '\"';", "a = 1'000; /* ' */ c = '\"'; // \""},
        {"asm(\"a;\" \"b;\");", "asm(\"a;\" // first\n    \"b;\");"},
        {0}};
    compare_templates(pairs, true);
}

Test(unit, a_templates_code_does) {
    static const char *const pairs[][2] = {{"a; /* 1 */ b; /* 2 */", "a; /* 1 */ c; /* 2 */"},
                                           {"// /*\na; // */", "// /*\nb; // */"},
                                           {"/* // */ a;", "/* // */ b;"},
                                           {"a[1]; b[2];", "a[1]; b[3];"},
                                           {"s = \"a b\";", "s = \"a  b\";"},
                                           {"#define F (x)\n", "#define F(x)\n"},
                                           {"#define F a\nb\n", "#define F a b\n"},
                                           {"a - -b", "a--b"},
                                           {"int a", "inta"},
                                           {0}};
    compare_templates(pairs, false);
}

static bool holds(km_token token, const char *part) {
    return memmem(token.start, (size_t)(token.end - token.start), part, strlen(part));
}

Test(unit, no_template_holds_code_that_its_key_would_miss) {
    for (const km_template *file = km_templates; file->name; file++)
        for (km_token token = km_first_token(file->text, KM_NVIDIA); token.kind != KM_TOKEN_END;
             token = km_next_token(token))
            if (holds(token, "//") || holds(token, "/*") || km_token_is(token, "__LINE__") ||
                (token.kind != KM_TOKEN_NEWLINE && holds(token, "\n")))
                cr_assert_fail("%s has %.*s", file->name, (int)(token.end - token.start), token.start);
}

Test(unit, a_failed_compile_names_the_kernel_and_its_constants) {
    km_unit unit;
    km_buffer sealed = {0};
    const km_compiler_info *compiler;
    KM_ASSERT_OK(km_nvrtc.open(&compiler));
    KM_ASSERT_OK(km_unit_from_source(&sample, arch_named("h100"), &unit));
    KM_ASSERT_FAILS(km_compile_record(&(km_request){.unit = &unit}, compiler, &sealed, &(km_record){0}),
                    KMINT_ERROR_COMPILE, "with the constants {\"A\": 1, \"B\": 2}, run did not compile");
    km_unit_free(&unit);
}
