/* From a model's layers to manifest entries. They are written as text, so they pass a manifest's checks. */
#include "model/planner.h"

#include "base/dtype.h"
#include "base/error.h"
#include "base/util.h"
#include "manifest/manifest.h"

#include <inttypes.h>
#include <stdarg.h>

/* Servers' draft trees branch at most this many ways. */
enum { WIDEST_DRAFT = 16 };

__attribute__((format(printf, 3, 4))) static void add(km_planner *planner, const char *op, const char *fields,
                                                      ...) {
    if (planner->config.status != KMINT_OK)
        return;
    char text[256];
    va_list arguments;
    va_start(arguments, fields);
    vsnprintf(text, sizeof text, fields, arguments);
    va_end(arguments);
    km_buffer entry = {0};
    km_buffer_printf(&entry, "{\"op\": \"%s\", %s}", op, text);
    planner->config.status =
        km_manifest_parse_entry(planner->config.path.data, km_buffer_text(&entry), planner->workload);
    km_buffer_free(&entry);
}

typedef struct limit {
    char text[32];
} limit;

/* The field that limits an entry's rows, if the options do. */
static limit limit_of(const km_planner *planner, const char *name) {
    limit field = {""};
    if (planner->options.max_m)
        snprintf(field.text, sizeof field.text, ", \"%s\": %d", name, planner->options.max_m);
    return field;
}

static void add_gemm(km_planner *planner, int64_t batch, int64_t n, int64_t k, kmint_dtype dtype,
                     kmint_dtype out, const char *scales) {

    add(planner, "gemm",
        "\"batch\": %" PRId64 ", \"n\": %" PRId64 ", \"k\": %" PRId64
        ", \"dtype\": \"%s\", \"out_dtype\": \"%s\", \"scales\": \"%s\"%s",
        batch, n, k, km_dtype_name(dtype), km_dtype_name(out), scales, limit_of(planner, "max_m").text);
}

static void add_forms(km_planner *planner, unsigned forms, int64_t batch, int64_t n, int64_t k) {
    const kmint_dtype dtype = planner->options.dtype;
    kmint_dtype fp8 = planner->quantization.fp8;
    if (planner->options.fnuz)
        fp8 = fp8 == KMINT_E5M2 ? KMINT_E5M2FNUZ : KMINT_E4M3FNUZ;
    if ((forms & KM_FORM_FP8) && dtype == KMINT_F32)
        km_config_refuse(&planner->config,
                         "FP8 layers take bf16 or f16 activations, not f32; choose one with --dtype");

    if (forms & KM_FORM_UNQUANTIZED)
        add_gemm(planner, batch, n, k, dtype, dtype, "tensor");
    if (forms & KM_FORM_TENSOR_SCALES)
        add_gemm(planner, batch, n, k, fp8, dtype, "tensor");
    if (forms & KM_FORM_ROW_SCALES)
        add_gemm(planner, batch, n, k, fp8, dtype, "row");
    if (forms & KM_FORM_BLOCK_SCALES)
        add_gemm(planner, batch, n, k, fp8, dtype, "block");
    for (int grouped = 0; grouped < 2; grouped++)
        if (forms & (grouped ? KM_FORM_BLOCK_SCALES : KM_FORM_ROW_QUANTIZER))
            add(planner, "quantize_fp8",
                "\"columns\": %" PRId64 ", \"dtype\": \"%s\", \"out_dtype\": \"%s\", \"scales\": \"%s\"", k,
                km_dtype_name(dtype), km_dtype_name(fp8), grouped ? "block" : "row");
}

unsigned km_plan_linear(km_planner *planner, const char *what, km_module module, int64_t n, int64_t k) {
    if (planner->config.status != KMINT_OK)
        return 0;
    const unsigned forms = km_module_forms(&planner->config, &planner->quantization, &module);
    if (forms & KM_FORM_OTHER)
        km_config_note(&planner->config,
                       "left out: %s (N %" PRId64 ", K %" PRId64
                       "), whose quantisation (%s) is not FP8 x FP8 with "
                       "scales per tensor, row or 128 x 128 block",
                       what, n, k, planner->quantization.method);
    add_forms(planner, forms, 1, n, k);
    return forms;
}

void km_plan_scores(km_planner *planner, int64_t n, int64_t k) {
    add_gemm(planner, 1, n, k, planner->options.dtype, planner->options.dtype, "tensor");
    add_gemm(planner, 1, n, k, planner->options.dtype, KMINT_F32, "tensor");
}

/* Engines widen the weight or, if it is FP8, may rescale it per tensor. The activations are then scaled per
 * tensor too, or per row to be batch-invariant. */
void km_plan_per_head(km_planner *planner, unsigned forms, int64_t heads, int64_t n, int64_t k) {
    const unsigned fp8 = KM_FORM_TENSOR_SCALES | KM_FORM_ROW_SCALES | KM_FORM_ROW_QUANTIZER;
    add_forms(planner, KM_FORM_UNQUANTIZED | (forms & KM_FORM_FP8 ? fp8 : 0), heads, n, k);
}

static void add_top(km_planner *planner, const char *op, int64_t columns, int64_t k, const char *dtype) {
    add(planner, op, "\"columns\": %" PRId64 ", \"k\": %" PRId64 ", \"dtype\": \"%s\"%s", columns,
        km_min(k, columns), dtype, limit_of(planner, "max_rows").text);
}

void km_plan_selection(km_planner *planner, int64_t vocabulary) {
    const char *const dtypes[] = {"f32", km_dtype_name(planner->options.dtype)};
    for (size_t i = 0; i < KM_COUNT(dtypes); i++) {
        add(planner, "argmax", "\"columns\": %" PRId64 ", \"dtype\": \"%s\"%s", vocabulary, dtypes[i],
            limit_of(planner, "max_rows").text);
        add_top(planner, "topk", vocabulary, planner->options.max_k, dtypes[i]);
        add_top(planner, "softmax_topk", vocabulary, planner->options.max_k, dtypes[i]);
        for (size_t out = 0; out <= i; out++)
            add(planner, "log_softmax",
                "\"columns\": %" PRId64 ", \"dtype\": \"%s\", \"out_dtype\": \"%s\"%s", vocabulary, dtypes[i],
                dtypes[out], limit_of(planner, "max_rows").text);
    }
    /* A draft tree keeps the k best of its k * k paths, whose scores are products of probabilities. */
    for (int64_t k = 1; k <= km_min(planner->options.max_k, WIDEST_DRAFT); k++)
        add_top(planner, "topk", k * k, k, "f32");
}
