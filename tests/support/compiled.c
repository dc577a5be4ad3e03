#include "support/compiled.h"

#include "jit/unit.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* Whether any figure that ptxas prints just ahead of `label` is not zero. */
static bool reports_any(const char *log, const char *label) {
    for (const char *at = log; (at = strstr(at, label)); at++)
        if (at - log < 2 || strncmp(at - 2, " 0", 2) != 0)
            return true;
    return false;
}

static void check_log(const km_compiled *compiled, km_vendor vendor) {
    const char *log = km_buffer_text(&compiled->log);
    cr_assert(!strstr(log, "warning") && !strstr(log, "Performance Loss") && !strstr(log, "C7515"),
              "%s has a warning or serialised wgmma:\n%s", compiled->name, log);
    if (vendor == KM_AMD) {
        cr_assert(strstr(log, "ScratchSize [bytes/lane]: 0 ") && strstr(log, "VGPRs Spill: 0 ") &&
                      strstr(log, "SGPRs Spill: 0 "),
                  "%s spills or uses scratch memory:\n%s", compiled->name, log);
        return;
    }
    cr_assert(strstr(log, " bytes spill stores"), "%s has no report from ptxas:\n%s", compiled->name, log);
    cr_assert(!reports_any(log, " bytes spill") && !reports_any(log, " bytes stack frame"),
              "%s spills or uses local memory:\n%s", compiled->name, log);
}

km_compiled km_compile_recipe(const km_recipe *recipe, const km_arch *arch) {
    km_buffer name = {0};
    km_buffer_printf(&name, "%s for %s", recipe->template_name, arch->name);
    for (size_t i = 0; i < KM_MAX_CONSTANTS && recipe->constants[i].name; i++)
        km_buffer_printf(&name, " %s=%" PRId64, recipe->constants[i].name, recipe->constants[i].value);

    km_compiled compiled = {.name = name.data, .vendor = arch->vendor};
    km_unit unit;
    KM_ASSERT_OK(km_unit_from_recipe(recipe, arch, &unit));
    const kmint_status status = km_compiler_for(arch->vendor)->compile(&unit, &compiled.code, &compiled.log);
    km_unit_free(&unit);
    cr_assert_eq(status, KMINT_OK, "%s: %s", compiled.name, kmint_last_error());
    check_log(&compiled, arch->vendor);
    return compiled;
}

km_compiled km_compile_problem(const km_problem *problem, const char *target) {
    const km_arch *arch;
    km_recipe recipe = {0};
    KM_ASSERT_OK(km_arch_find(target, &arch));
    KM_ASSERT_OK(km_op_at((km_op_id)problem->op)->choose(problem, arch, &recipe));
    return km_compile_recipe(&recipe, arch);
}

km_buffer km_disassemble(const km_compiled *compiled) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/kernel.cubin", km_test_folder());
    FILE *file = fopen(path, "wb");
    cr_assert(file && fwrite(compiled->code.data, compiled->code.size, 1, file) == 1 && fclose(file) == 0);

    setenv("KM_CUBIN", path, 1);
    FILE *output = popen(compiled->vendor == KM_AMD ? "llvm-objdump --disassemble \"$KM_CUBIN\""
                                                    : "nvdisasm --print-code --no-dataflow \"$KM_CUBIN\"",
                         "r");
    cr_assert_not_null(output);
    km_buffer text = {0};
    char chunk[4096];
    for (size_t size; (size = fread(chunk, 1, sizeof chunk, output)) > 0;)
        km_buffer_append(&text, chunk, size);
    cr_assert_eq(pclose(output), 0, "the disassembler failed or is not on PATH; scripts/test installs it");
    return text;
}

void km_assert_instructions(const km_compiled *compiled, const char *words) {
    km_buffer text = km_disassemble(compiled);
    for (const char *word = words; *word; word += strspn(word, " ")) {
        const size_t length = strcspn(word, " ");
        cr_assert(text.data && memmem(text.data, text.size, word, length), "%s lacks %.*s", compiled->name,
                  (int)length, word);
        word += length;
    }
    km_buffer_free(&text);
}

void km_compiled_free(km_compiled *compiled) {
    km_buffer_free(&compiled->code);
    km_buffer_free(&compiled->log);
    free(compiled->name);
}
