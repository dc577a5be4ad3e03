#include "jit/compile.h"

#include "base/error.h"
#include "base/util.h"
#include "jit/user/includes.h"

#include <stdlib.h>
#include <string.h>

static void print_options(const km_unit *unit, km_buffer *text) {
    for (size_t i = 0; unit->options[i]; i++)
        km_buffer_printf(text, "%s%s", i ? " " : "", unit->options[i]);
}

void km_unit_print_headers(const km_unit *unit, km_buffer *text) {
    for (size_t i = 0; i < unit->header_count; i++)
        km_buffer_printf(text, "// ---- %s ----\n%s\n", unit->headers[i].name, unit->headers[i].text);
}

/* The log itself is not kept: it holds timings, and a pack must be the same on every run. */
static int registers_in(const char *log) {
    static const char *const labels[] = {": Used ", " VGPRs: "};
    for (size_t i = 0; i < KM_COUNT(labels); i++) {
        const char *label = strstr(log, labels[i]);
        if (label)
            return (int)strtol(label + strlen(labels[i]), NULL, 10);
    }
    return 0;
}

kmint_status km_compile_record(const km_request *request, const km_compiler_info *compiler, km_buffer *sealed,
                               km_record *record) {
    const km_unit *unit = request->unit;
    km_buffer code = {0}, log = {0}, options = {0}, headers = {0};
    kmint_status status = unit->built_in ? km_compiler_for(unit->arch->vendor)->compile(unit, &code, &log)
                                         : km_compile_confined(unit, &code, &log);
    if (status == KMINT_ERROR_COMPILE && unit->constants.size > 0)
        km_set_error("with the constants {%.1000s}, %s", unit->constants.data, kmint_last_error());
    if (status == KMINT_OK) {
        print_options(unit, &options);
        km_unit_print_headers(unit, &headers);
        const km_record made = {
            .key = request->key,
            .compiler_version = compiler->version,
            .registers = registers_in(km_buffer_text(&log)),
            .compiler = compiler->build,
            .target = unit->arch->name,
            .function = unit->entry,
            .problem = request->problem,
            .options = km_buffer_text(&options),
            .source = km_buffer_text(&unit->source),
            .headers = km_buffer_text(&headers),
            .code = code.data,
            .code_size = code.size,
        };
        km_record_seal(&made, sealed);
        if (code.failed || options.failed || headers.failed || sealed->failed ||
            !km_record_unseal(sealed->data, sealed->size, record))
            status = km_out_of_memory();
    }
    km_buffer_free(&code);
    km_buffer_free(&log);
    km_buffer_free(&options);
    km_buffer_free(&headers);
    return status;
}
