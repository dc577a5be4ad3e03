/* A user's kernel can include its own headers, however it spells them, and nothing on the disk. */
#include "base/util.h"
#include "jit/compile.h"
#include "jit/user/source.h"
#include "support/hiprtc.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

/* Each @ in a case stands for the absolute path of a file that says "read from the disk". */
static char *with_path(const char *text) {
    km_buffer path = {0}, filled = {0};
    km_buffer_printf(&path, "%s/v.h", km_test_folder());
    FILE *file = fopen(path.data, "w");
    cr_assert(file && fputs("#error read from the disk\n", file) >= 0 && fclose(file) == 0);
    for (; *text; text++)
        km_buffer_append(&filled, *text == '@' ? path.data : text, *text == '@' ? path.size : 1);
    km_buffer_printf(&filled, "\nextern \"C\" __global__ void run() {}\n");
    km_buffer_free(&path);
    return filled.data;
}

/* Takes the path of a real miss, from the source to a record. */
static kmint_status compile(const char *target, const char *text, bool in_header) {
    char *filled = with_path(text);
    const kmint_header headers[] = {{"a.h", "#define A 1\n"},
                                    {"lib/b.h", "#pragma once\nconstexpr int b = 2;\n"},
                                    {"lib/case.h", in_header ? filled : ""}};
    const kmint_kernel_source source = {.name = "run",
                                        .text = in_header ? "#include \"lib/case.h\"" : filled,
                                        .headers = headers,
                                        .header_count = KM_COUNT(headers)};
    const km_arch *arch;
    const km_compiler_info *compiler;
    KM_ASSERT_OK(km_arch_find(target, &arch));
    KM_ASSERT_OK(km_compiler_for(arch->vendor)->open(&compiler));
    km_unit unit;
    km_buffer sealed = {0};
    kmint_status status = km_unit_from_source(&source, arch, &unit);
    if (status == KMINT_OK)
        status = km_compile_record(&(km_request){.unit = &unit, .problem = "{}"}, compiler, &sealed,
                                   &(km_record){0});
    km_unit_free(&unit);
    km_buffer_free(&sealed);
    free(filled);
    return status;
}

static void assert_refused(const char *target, const char *const *cases) {
    for (int i = 0; cases[i]; i++) {
        cr_assert_neq(compile(target, cases[i], i % 2), KMINT_OK, "%s", cases[i]);
        const char *error = kmint_last_error();
        cr_expect(!strstr(error, "read from the disk") && (strstr(error, "pass the file as a header") ||
                                                           strstr(error, "not among the kernel's headers")),
                  "%s\ngave: %s", cases[i], error);
    }
}

static void check_both_compilers_cases(const char *target) {
    static const char *const refused[] = {
        "#include \"@\"",
        "/* a\n */ # /* b */ include /* c */ <@>",
        "#inc\\\nlude \\\n\"@\"",
        "\f%:include \"@\"",
        "#include_next \"@\"",
        "#if __has_include(\"@\")\n#endif",
        "#define H \"@\"\n#include H",
        "#define H <@>\n#include H // why",
        "#define Q(x) #x\n#include Q(@)",
        "#include \"../../../../../../..@\"",
        "#include <stdint.h>",
        "int n = 1'0, c = '\"', *s = (int *)R\"(\"/*)\";\n#include \"@\"\n// */",
        NULL};
    assert_refused(target, refused);

    static const char *const refused_unread[][2] = {
        {"#define H __has_include\n#if H(\"@\")\n#endif", "uses __has_include with no operand"},
        {"#define CALL(f) f(\"@\")\n#if CALL(__has_include_next)\n#endif", "with no operand"},
        {"#define HAS(what) __has_##what\n#if HAS(include)(\"@\")\n#endif", "uses __has_ with no operand"},
        {"#undef KMINT_HEADER_\n#define KMINT_HEADER_(x) x\n#define H \"@\"\n#include H", "is reserved"},
        {"#define kmint_header @>\n#define H \"a.h\"\n#include H", "is reserved"}};
    for (size_t i = 0; i < KM_COUNT(refused_unread); i++)
        KM_ASSERT_FAILS(compile(target, refused_unread[i][0], i % 2), KMINT_ERROR_INVALID,
                        refused_unread[i][1]);

    static const char sound[] =
        "#define NAME \"a.h\"\n#include NAME\n"
        "#define IN_LIB(name) <lib/name>\n#include IN_LIB(b.h)\n"
        "/* c */ #include \\\n \"lib/b.h\"\n"
        "#if 0\n#include <cuda_\\\nruntime.h>\n#include ABSENT\n#endif\n"
        "/*\n#include \"@\"\n*/\n"
        "#define DISK \"@\"\n"
        "#if !defined(__has_include) || !__has_include(NAME) || !__has_include(<a.h>) || \\\n"
        "    __has_include(DISK) || __has_include(<stdint.h>)\n#error\n#endif\n"
        "#define QUOTE(include) #include\n"
        "static_assert(sizeof R\"(\n#include <x>\n)\" == 15 && sizeof QUOTE(ab) == 3);\n"
        "static_assert(A == 1 && b == 2 && __LINE__ == 24);\n"
        "#define HAS(name) __has_include(<name.h>)\n#if !HAS(a) || HAS(stdint)\n#error\n#endif\n"
        "#ifndef __has_include\n#define __has_include(name) 0\n#endif\n"
        "struct set { int include(const char *); };\nusing result = decltype(set().include(\"a\"));";
    KM_ASSERT_OK(compile(target, sound, false));
}

Test(includes, nvrtc) {
    check_both_compilers_cases("h100");
    assert_refused("h100", (const char *const[]){"// not continued \\ \n#include \"@\"", NULL});
}

Test(includes, hiprtc) {
    km_need_hiprtc();
    check_both_compilers_cases("gfx942");
    static const char *const refused[] = {"#import \"@\"",
                                          "asm(\".include \\\"@\\\"\");",
                                          "asm(R\"(.INCBIN \"@\")\");",
                                          "#inc\\ \nlude \"@\"",
                                          "// a\r#include \"@\"",
                                          "\xC2\xA0#include \"@\"",
                                          "#warning see lib/*\n#include \"@\"\n// */",
                                          "#define H <lib/../../../../../../..@>\n#include H",
                                          NULL};
    assert_refused("gfx942", refused);
    KM_ASSERT_OK(
        compile("gfx942", "#include \"b.h\"\n#include \"../a.h\"\nstatic_assert(A + b == 3);", true));
}
