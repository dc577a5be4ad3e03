/* The exported ops. Each describes its call, finds the plan and launches it. */
#include "runtime/context.h"

static kmint_status run(const char *function, km_op_id op, kmint_context *context, const void *args,
                        size_t size, void *stream) {
    KM_TRY(km_check_pointer(function, "context", context));
    KM_TRY(km_check_struct(function, "args", args, size));
    km_call call;
    KM_TRY(km_op_at(op)->describe(args, &call));
    if (call.empty)
        return KMINT_OK;
    const km_plan *plan;
    KM_TRY(km_plan_for_call(context, &call.problem, stream, &plan));
    return km_plan_launch(plan, &call, stream);
}

kmint_status kmint_gemm(kmint_context *context, const kmint_gemm_args *args, void *stream) {
    return run(__func__, KM_OP_GEMM, context, args, sizeof *args, stream);
}

kmint_status kmint_bmm_fp8(kmint_context *context, kmint_tensor a, kmint_tensor b, kmint_tensor a_scale,
                           kmint_tensor b_scale, kmint_tensor out, void *stream) {
    const kmint_gemm_args args = {
        .size = sizeof args, .a = a, .b = b, .out = out, .a_scale = a_scale, .b_scale = b_scale};
    return run(__func__, KM_OP_BMM_FP8, context, &args, sizeof args, stream);
}

kmint_status kmint_quantize_fp8(kmint_context *context, const kmint_quantize_args *args, void *stream) {
    return run(__func__, KM_OP_QUANTIZE_FP8, context, args, sizeof *args, stream);
}

kmint_status kmint_argmax(kmint_context *context, const kmint_select_args *args, void *stream) {
    return run(__func__, KM_OP_ARGMAX, context, args, sizeof *args, stream);
}

kmint_status kmint_topk(kmint_context *context, const kmint_select_args *args, void *stream) {
    return run(__func__, KM_OP_TOPK, context, args, sizeof *args, stream);
}

kmint_status kmint_softmax_topk(kmint_context *context, const kmint_select_args *args, void *stream) {
    return run(__func__, KM_OP_SOFTMAX_TOPK, context, args, sizeof *args, stream);
}

kmint_status kmint_log_softmax(kmint_context *context, const kmint_row_args *args, void *stream) {
    return run(__func__, KM_OP_LOG_SOFTMAX, context, args, sizeof *args, stream);
}

kmint_status kmint_row_mean(kmint_context *context, const kmint_row_args *args, void *stream) {
    return run(__func__, KM_OP_ROW_MEAN, context, args, sizeof *args, stream);
}
