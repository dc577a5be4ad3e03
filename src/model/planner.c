#include "model/planner.h"

#include "base/dtype.h"
#include "base/error.h"
#include "manifest/manifest.h"

#include <stdarg.h>

void km_plan_entry(km_planner *planner, const char *optional, const char *op, const char *fields, ...) {
    km_config *config = &planner->config;
    if (!km_config_is_planning(config))
        return;
    char text[256], entry[320];
    va_list arguments;
    va_start(arguments, fields);
    vsnprintf(text, sizeof text, fields, arguments);
    va_end(arguments);
    snprintf(entry, sizeof entry, "{\"op\": \"%s\", %s}", op, text);
    const kmint_status status =
        km_manifest_parse_entry(optional ? optional : config->path.data, entry, planner->workload);
    if (optional && (status == KMINT_ERROR_INVALID || status == KMINT_ERROR_UNSUPPORTED))
        km_config_note(config, "left out: %s", kmint_last_error());
    else
        config->status = status;
}

km_field_text km_row_limit(const km_planner *planner, const char *name) {
    km_field_text field = {""};
    if (planner->options.max_m)
        snprintf(field.text, sizeof field.text, ", \"%s\": %d", name, planner->options.max_m);
    return field;
}

const char *km_fp8_name(const km_planner *planner) {
    const kmint_dtype fp8 = planner->quantization.fp8;
    return km_dtype_name(!planner->options.fnuz ? fp8 : fp8 == KMINT_E5M2 ? KMINT_E5M2FNUZ : KMINT_E4M3FNUZ);
}
