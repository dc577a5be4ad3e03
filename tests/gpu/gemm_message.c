/* What a failed GEMM test says: enough to find the kernel, and the part of its tile, that went wrong. */
#include "base/dtype.h"
#include "base/util.h"
#include "gemm_rig.h"
#include "ops/gemm/gemm.h"
#include "ops/tensor.h"

static void print_tensor(km_buffer *text, const char *name, const kmint_tensor *tensor) {
    if (tensor->data)
        km_buffer_printf(text, "%s: %s %s, strides %s, address %% 16 = %d\n", name,
                         km_dtype_name(tensor->dtype), km_shape_text(tensor).text,
                         km_strides_text(tensor).text, (int)((uintptr_t)tensor->data % 16));
}

km_buffer rig_describe(const rig *made) {
    static const char *const values[] = {"normal", "same-sign", "integer"};
    const kmint_gemm_args *args = &made->args;
    km_buffer text = {0};
    print_tensor(&text, "a", &args->a);
    print_tensor(&text, "b", &args->b);
    print_tensor(&text, "out", &args->out);
    print_tensor(&text, "bias", &args->bias);
    print_tensor(&text, "a_scale", &args->a_scale);
    print_tensor(&text, "b_scale", &args->b_scale);
    km_buffer_printf(&text, "%s values; ", values[made->product.values]);

    km_call call;
    km_recipe recipe = {0};
    if (km_op_gemm.describe(args, &call) != KMINT_OK || call.empty ||
        km_op_gemm.choose(&call.problem, km_gpu_device()->arch, &recipe) != KMINT_OK)
        return text;
    km_problem_print(&call.problem, &text);
    km_buffer_printf(&text, "\n%s", recipe.template_name);
    for (const kmint_constant *constant = recipe.constants; constant->name; constant++)
        km_buffer_printf(&text, " %s=%lld", constant->name, (long long)constant->value);
    km_buffer_printf(&text, "\n");
    return text;
}

km_buffer rig_describe_report(const rig *made, const ref_report *report) {
    static const char *const dimensions[] = {"batches", "rows", "columns"};
    km_buffer text = rig_describe(made);
    km_buffer_printf(&text,
                     "%llu elements are wrong, %llu of them unwritten; %llu in the buffer were written\n",
                     report->wrong, report->unwritten, report->touched);
    if (!report->wrong)
        return text;
    for (int i = 0; i < 3; i++)
        km_buffer_printf(&text, "%s %u to %u; ", dimensions[i], ~report->inverted_start[i],
                         report->end[i] - 1);
    km_buffer_printf(&text, "modulo 64, rows %016llx and columns %016llx; c = %.2e\n", report->residues[0],
                     report->residues[1], report->largest_c);
    for (int i = 0; i < km_min((int64_t)report->wrong, REF_EXAMPLES); i++) {
        const ref_mismatch *example = &report->examples[i];
        km_buffer_printf(&text, "[%lld, %lld, %lld] is %.9g, not %.9g within %.2g\n", example->at[0],
                         example->at[1], example->at[2], example->found, example->wanted, example->tolerance);
    }
    return text;
}
