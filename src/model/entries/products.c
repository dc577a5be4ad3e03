/* The entries of matrix products: linear layers, experts, and open shapes. */
#include "base/dtype.h"
#include "base/util.h"
#include "model/planner.h"

#include <inttypes.h>
#include <string.h>

/* The forms that kmint has products for. Scales per tensor and per row share their kernels. */
static const struct {
    unsigned forms;
    const char *scales;
} schemes[] = {{KM_FORM_UNQUANTIZED, "tensor"},
               {KM_FORM_TENSOR_SCALES | KM_FORM_ROW_SCALES, "tensor"},
               {KM_FORM_BLOCK_SCALES, "block"}};

/* The forms in which `linear` and `moe` take a layer, as they quantise its input themselves. */
static const struct {
    unsigned form;
    const char *scales;
} inputs[] = {{KM_FORM_UNQUANTIZED, "tensor"},
              {KM_FORM_ROW_QUANTIZER, "row"},
              {KM_FORM_BLOCK_SCALES, "block"},
              {KM_FORM_STATIC_QUANTIZER, "static"}};

typedef struct product {
    int64_t batch;          /* 0 for a single product */
    int64_t n, k;           /* 0 for an open shape */
    kmint_dtype out;        /* the model's dtype if 0 */
    const char *activation; /* of a gate in the epilogue, or NULL */
} product;

static const char *weight_dtype(const km_planner *planner, unsigned form) {
    return form == KM_FORM_UNQUANTIZED ? km_dtype_name(planner->options.dtype) : km_fp8_name(planner);
}

static void add_product(km_planner *planner, unsigned forms, product p) {
    if ((forms & KM_FORM_FP8) && planner->options.dtype == KMINT_F32)
        km_config_refuse(&planner->config,
                         "FP8 layers take bf16 or f16 activations, not f32; choose one with --dtype");
    km_field_text gate = {""};
    if (p.activation)
        snprintf(gate.text, sizeof gate.text, ", \"activation\": \"%s\"", p.activation);
    char shape[96] = "\"open_shape\": true";
    if (p.n)
        snprintf(shape, sizeof shape, "\"n\": %" PRId64 ", \"k\": %" PRId64, p.n, p.k);
    if (p.batch > 1)
        snprintf(shape + strlen(shape), 32, ", \"batch\": %" PRId64, p.batch);
    const char *optional = p.activation ? "the gate in gate_up's epilogue" : NULL;
    const size_t before = planner->workload->entry_count;
    for (size_t i = 0; i < KM_COUNT(schemes); i++)
        if (forms & schemes[i].forms)
            km_plan_entry(planner, optional, "gemm",
                          "%s, \"dtype\": \"%s\", \"out_dtype\": \"%s\", \"scales\": \"%s\"%s%s", shape,
                          weight_dtype(planner, schemes[i].forms),
                          km_dtype_name(p.out ? p.out : planner->options.dtype), schemes[i].scales, gate.text,
                          km_row_limit(planner, "max_m").text);
    for (unsigned form = KM_FORM_MXFP4; form < KM_FORM_END && p.n;
         form <<= 1) /* 4 bits have no open shapes */
        if (forms & form)
            km_plan_entry(planner, "a 4-bit layer", "linear", "%s, \"dtype\": \"%s\", %s%s%s", shape,
                          km_dtype_name(planner->options.dtype), km_four_bit_fields(form), gate.text,
                          km_row_limit(planner, "max_m").text);
    planner->products += planner->workload->entry_count - before;
    planner->forms |= forms;

    /* These have the kernels of a product and a quantiser, but a server's preload needs their own entries. */
    for (size_t i = 0; i < KM_COUNT(inputs) && p.batch <= 1; i++) {
        const bool is_static = inputs[i].form == KM_FORM_STATIC_QUANTIZER;
        if (forms & inputs[i].form & ~(unsigned)KM_FORM_UNQUANTIZED)
            km_plan_entry(planner, optional, "linear",
                          "%s, \"dtype\": \"%s\", \"weight_dtype\": \"%s\", "
                          "\"scales\": \"%s\", \"static_scale\": %s%s%s",
                          shape, km_dtype_name(planner->options.dtype), km_fp8_name(planner),
                          is_static ? "tensor" : inputs[i].scales, is_static ? "true" : "false", gate.text,
                          km_row_limit(planner, "max_m").text);
    }
}

static unsigned find_forms(km_planner *planner, const char *what, const km_module *module, int64_t n,
                           int64_t k) {
    if (!km_config_is_planning(&planner->config))
        return 0;
    const unsigned forms = km_module_forms(&planner->config, &planner->quantization, module);
    if (forms & KM_FORM_OTHER)
        km_config_note(&planner->config,
                       "left out: %s (N %" PRId64 ", K %" PRId64
                       "), where its quantisation (%s) is none that kmint runs",
                       what, n, k, planner->quantization.method);
    return forms;
}

unsigned km_plan_linear(km_planner *planner, const char *what, km_module module, int64_t n, int64_t k) {
    const unsigned forms = find_forms(planner, what, &module, n, k);
    add_product(planner, forms, (product){.n = n, .k = k});
    km_plan_quantizer(planner, forms, k);
    return forms;
}

void km_plan_fused_gate(km_planner *planner, unsigned forms, int64_t n, int64_t k, const char *activation) {
    add_product(planner, forms, (product){.n = n, .k = k, .activation = activation});
}

void km_plan_scores(km_planner *planner, int64_t n, int64_t k) {
    add_product(planner, KM_FORM_UNQUANTIZED, (product){.n = n, .k = k});
    add_product(planner, KM_FORM_UNQUANTIZED, (product){.n = n, .k = k, .out = KMINT_F32});
}

/* Engines widen the weight or, if it is FP8, may rescale it per tensor. The activations are then scaled per
 * tensor too, or per row to be batch-invariant. */
void km_plan_per_head(km_planner *planner, unsigned forms, int64_t heads, int64_t n, int64_t k) {
    const unsigned fp8 = forms & KM_FORM_FP8 ? KM_FORM_ROW_SCALES | KM_FORM_ROW_QUANTIZER : 0;
    add_product(planner, KM_FORM_UNQUANTIZED | fp8, (product){.batch = heads, .n = n, .k = k});
    km_plan_quantizer(planner, fp8, k);
}

void km_plan_experts(km_planner *planner, km_module module, int64_t experts, int64_t hidden, int64_t inner,
                     const char *activation) {
    const unsigned forms = find_forms(planner, "the routed experts", &module, 2 * inner, hidden);
    char layer[160];
    snprintf(layer, sizeof layer,
             "\"experts\": %" PRId64 ", \"hidden\": %" PRId64 ", \"intermediate\": %" PRId64
             ", \"dtype\": \"%s\", \"activation\": \"%s\"",
             experts, hidden, inner, km_dtype_name(planner->options.dtype), activation);
    for (size_t i = 0; i < KM_COUNT(inputs); i++)
        if (forms & inputs[i].form)
            km_plan_entry(planner, "the routed experts", "moe",
                          "%s, \"weight_dtype\": \"%s\", \"scales\": \"%s\"", layer,
                          weight_dtype(planner, inputs[i].form), inputs[i].scales);
    for (unsigned form = KM_FORM_MXFP4; form < KM_FORM_END; form <<= 1)
        if (forms & form)
            km_plan_entry(planner, "the routed experts", "moe", "%s, %s", layer, km_four_bit_fields(form));
}

void km_plan_end_block(km_planner *planner, km_module module, const char *activation) {
    const bool left_out = planner->config.block_left_out;
    km_config_begin_block(&planner->config, NULL);
    if (!left_out)
        return;
    /* The checkpoint may name its modules in another way, so any of them may be unquantised. */
    const unsigned forms =
        km_module_forms(&planner->config, &planner->quantization, &module) | KM_FORM_UNQUANTIZED;
    add_product(planner, forms, (product){0});
    if (activation) {
        add_product(planner, forms, (product){.activation = activation});
        km_plan_gate(planner, forms, 0, activation);
    }
}

/* An open shape has about as many kernels as a layer. To keep them from more than doubling a plan, a model
 * with N products gets all the kernels of only the first N shapes below. A later shape gets the kernel for
 * one row, and the unaligned kernel, which serves any number of rows. */
void km_plan_open_shapes(km_planner *planner) {
    const char *const own = km_dtype_name(planner->options.dtype), *const fp8 = km_fp8_name(planner);
    const struct {
        bool wanted;
        const char *dtype, *out, *scales, *b_layout;
    } shapes[] = {
        {true, own, own, "tensor", "column"},
        {planner->forms & KM_FORM_FP8, fp8, own, "tensor", "column"},
        {planner->forms & KM_FORM_BLOCK_SCALES, fp8, own, "block", "column"},
        {true, "f16", "f16", "tensor", "row"},    /* SGLang starts cuBLAS with such a product */
        {true, "f32", "f32", "tensor", "column"}, /* some routers keep their weights in FP32 */
        {true, own, "f32", "tensor", "column"},
    };
    const km_field_text few_rows = {", \"max_m\": 1"};
    for (size_t i = 0, taken = 0; i < KM_COUNT(shapes); i++) {
        if (!shapes[i].wanted)
            continue;
        const km_field_text limit = taken++ < planner->products ? km_row_limit(planner, "max_m") : few_rows;
        km_plan_entry(planner, NULL, "gemm",
                      "\"open_shape\": true, \"dtype\": \"%s\", \"out_dtype\": \"%s\", \"scales\": \"%s\", "
                      "\"b_layout\": \"%s\"%s",
                      shapes[i].dtype, shapes[i].out, shapes[i].scales, shapes[i].b_layout, limit.text);
    }
    km_plan_quantizer(planner, planner->forms, 0);
}
