/* The exported ops. Each describes its call, finds the plans and launches them. */
#include "ops/sequence.h"
#include "runtime/context.h"

static kmint_status run_single(kmint_context *context, const km_op *op, const void *args, void *stream) {
    km_call call;
    KM_TRY(op->describe(args, &call));
    if (call.empty)
        return KMINT_OK;
    const km_plan *plan;
    KM_TRY(km_plan_for_call(context, &call.problem, stream, &plan));
    return km_plan_launch(plan, &call, stream);
}

static kmint_status run_sequence(kmint_context *context, const km_op *op, const void *args, void *stream) {
    km_sequence sequence;
    KM_TRY(km_sequence_describe(op, args, &sequence));
    if (sequence.count == 0)
        return KMINT_OK;
    /* Every kernel is loaded first, so that a miss launches nothing. */
    const km_plan *plans[KM_MAX_LAUNCHES];
    KM_TRY(km_plans_for_sequence(context, &sequence, stream, plans));
    for (int i = 0; i < sequence.count; i++)
        KM_TRY(km_plan_launch(plans[i], &sequence.calls[i], stream));
    return KMINT_OK;
}

kmint_status km_run(kmint_context *context, const km_op *op, const void *args, void *stream) {
    return op->compose ? run_sequence(context, op, args, stream) : run_single(context, op, args, stream);
}

/* As km_read_struct, but also refuses a size that ends inside a tensor, which no release's struct has had. */
static kmint_status read_args(const char *function, const km_op *op, const void *given, void *whole,
                              size_t size) {
    KM_TRY(km_read_struct(function, "args", given, whole, size));
    const size_t stated = *(const size_t *)given;
    for (const km_operand *operand = op->operands; operand->name; operand++) {
        const size_t bytes = operand->dimensions == 4 ? sizeof(kmint_tensor4) : sizeof(kmint_tensor);
        if (stated > operand->offset && stated < operand->offset + bytes)
            return km_refuse_size(function, "args", stated, size);
    }
    return KMINT_OK;
}

static kmint_status check_and_run(const char *function, const km_op *op, kmint_context *context,
                                  const void *args, size_t size, void *stream) {
    KM_TRY(km_check_pointer(function, "context", context));
    KM_TRY(km_check_pointer(function, "args", args));
    if (*(const size_t *)args == size)
        return km_run(context, op, args, stream);
    km_any_args whole;
    KM_TRY(read_args(function, op, args, &whole, size));
    return km_run(context, op, &whole, stream);
}

#define ENTRY_POINT(id, name, type)                                                                          \
    kmint_status kmint_##name(kmint_context *context, const type *args, void *stream) {                      \
        return check_and_run(__func__, &km_op_##name, context, args, sizeof *args, stream);                  \
    }

#define ENTRY_POINTS(id, name, type)                                                                         \
    ENTRY_POINT(id, name, type)                                                                              \
    kmint_status kmint_##name##_workspace(const type *args, size_t *bytes) {                                 \
        km_any_args whole;                                                                                   \
        KM_TRY(km_check_pointer(__func__, "bytes", bytes));                                                  \
        KM_TRY(read_args(__func__, &km_op_##name, args, &whole, sizeof *args));                              \
        return km_sequence_measure(&km_op_##name, &whole, bytes);                                            \
    }

KM_OPS(ENTRY_POINT, ENTRY_POINTS, KM_SKIP_OP)

kmint_status kmint_bmm_fp8(kmint_context *context, kmint_tensor a, kmint_tensor b, kmint_tensor a_scale,
                           kmint_tensor b_scale, kmint_tensor out, void *stream) {
    const kmint_gemm_args args = {
        .size = sizeof args, .a = a, .b = b, .out = out, .a_scale = a_scale, .b_scale = b_scale};
    return check_and_run(__func__, &km_op_gemm, context, &args, sizeof args, stream);
}
