/* The entries of ops on rows: the quantiser, norms, the gate, routing and the choice of tokens. */
#include "base/dtype.h"
#include "base/util.h"
#include "model/planner.h"

#include <inttypes.h>

/* Servers' draft trees branch at most this many ways. */
enum { WIDEST_DRAFT = 16 };

static km_field_text width_of(int64_t columns) {
    km_field_text field = {"\"open_shape\": true"};
    if (columns)
        snprintf(field.text, sizeof field.text, "\"columns\": %" PRId64, columns);
    return field;
}

/* An op that writes FP8 codes, with each kind of scales that a layer of these forms takes. */
static void add_with_codes(km_planner *planner, const char *op, unsigned forms, int64_t columns,
                           const char *more_fields) {
    static const struct {
        unsigned form;
        const char *scales;
    } kinds[] = {{KM_FORM_ROW_QUANTIZER, "row"},
                 {KM_FORM_BLOCK_SCALES, "block"},
                 {KM_FORM_STATIC_QUANTIZER, "static"}};
    for (size_t i = 0; i < KM_COUNT(kinds); i++)
        if (forms & kinds[i].form)
            km_plan_entry(planner, NULL, op,
                          "%s, \"dtype\": \"%s\", \"out_dtype\": \"%s\", \"scales\": \"%s\"%s",
                          width_of(columns).text, km_dtype_name(planner->options.dtype), km_fp8_name(planner),
                          kinds[i].scales, more_fields);
}

/* The op with its plain result, and with the next layer's quantiser fused in. */
static void add_with_either_result(km_planner *planner, const char *op, unsigned forms, int64_t columns,
                                   const char *more_fields) {
    km_plan_entry(planner, NULL, op, "%s, \"dtype\": \"%s\"%s", width_of(columns).text,
                  km_dtype_name(planner->options.dtype), more_fields);
    add_with_codes(planner, op, forms, columns, more_fields);
}

void km_plan_quantizer(km_planner *planner, unsigned forms, int64_t columns) {
    add_with_codes(planner, "quantize_fp8", forms, columns, "");
}

void km_plan_norm(km_planner *planner, unsigned forms, int64_t columns) {
    add_with_either_result(planner, "rms_norm", forms, columns, "");
}

void km_plan_gate(km_planner *planner, unsigned forms, int64_t columns, const char *activation) {
    km_field_text field;
    snprintf(field.text, sizeof field.text, ", \"activation\": \"%s\"", activation);
    add_with_either_result(planner, "act_and_mul", forms, columns, field.text);
}

void km_plan_routing(km_planner *planner, int64_t experts, int64_t groups) {
    const char *const dtypes[] = {"f32", km_dtype_name(planner->options.dtype)};
    for (size_t i = 0; i < KM_COUNT(dtypes); i++)
        km_plan_entry(planner, "the choice of experts", "route",
                      "\"experts\": %" PRId64 ", \"groups\": %" PRId64 ", \"dtype\": \"%s\"", experts, groups,
                      dtypes[i]);
}

static void add_top(km_planner *planner, const char *op, int64_t columns, int64_t k, const char *dtype) {
    km_plan_entry(planner, NULL, op, "\"columns\": %" PRId64 ", \"k\": %" PRId64 ", \"dtype\": \"%s\"%s",
                  columns, km_min(k, columns), dtype, km_row_limit(planner, "max_rows").text);
}

void km_plan_selection(km_planner *planner, int64_t vocabulary) {
    const char *const dtypes[] = {"f32", km_dtype_name(planner->options.dtype)};
    const km_field_text width = width_of(vocabulary), limit = km_row_limit(planner, "max_rows");
    for (size_t i = 0; i < KM_COUNT(dtypes); i++) {
        km_plan_entry(planner, NULL, "argmax", "%s, \"dtype\": \"%s\"%s", width.text, dtypes[i], limit.text);
        km_plan_entry(planner, NULL, "sample", "%s, \"dtype\": \"%s\"%s", width.text, dtypes[i], limit.text);
        add_top(planner, "topk", vocabulary, planner->options.max_k, dtypes[i]);
        add_top(planner, "softmax_topk", vocabulary, planner->options.max_k, dtypes[i]);
        for (size_t out = 0; out <= i; out++)
            km_plan_entry(planner, NULL, "log_softmax", "%s, \"dtype\": \"%s\", \"out_dtype\": \"%s\"%s",
                          width.text, dtypes[i], dtypes[out], limit.text);
    }
    /* A draft tree keeps the k best of its k * k paths, whose scores are products of probabilities. */
    for (int64_t k = 1; k <= km_min(planner->options.max_k, WIDEST_DRAFT); k++)
        add_top(planner, "topk", k * k, k, "f32");
}
