#include "ops/sequence.h"

#include "base/error.h"
#include "base/util.h"

#include <string.h>

enum { WORKSPACE_ALIGNMENT = 16, PIECE_ALIGNMENT = 256 };

/* Aligned, beyond all real memory, and far from the address of any other index. */
static char *made_up_address(size_t index) {
    return (char *)((uintptr_t)(index + 1) << 58); // NOLINT(performance-no-int-to-ptr): it is never followed
}

static size_t workspace_size(const kmint_tensor *workspace) {
    return workspace && workspace->data ? (size_t)workspace->shape[0] : 0;
}

bool km_sequence_has_room(const km_sequence *sequence) {
    return sequence->taken <= workspace_size(sequence->workspace);
}

void *km_sequence_take(km_sequence *sequence, int64_t bytes) {
    const size_t offset = (size_t)km_round_up((int64_t)sequence->taken, PIECE_ALIGNMENT);
    if (bytes > 0)
        sequence->taken = offset + (size_t)bytes;
    const bool fits = bytes > 0 && km_sequence_has_room(sequence);
    return (fits ? (char *)sequence->workspace->data : made_up_address(KM_MAX_OPERANDS)) + offset;
}

kmint_tensor km_sequence_matrix(km_sequence *sequence, kmint_dtype dtype, int64_t rows, int64_t columns) {
    return kmint_matrix(km_sequence_take(sequence, rows * columns * km_dtype_bytes(dtype)), dtype, rows,
                        columns);
}

kmint_status km_sequence_add(km_sequence *sequence, const km_op *op, const void *args) {
    if (sequence->count == KM_MAX_LAUNCHES)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "%s: a call may be at most %d launches", op->name,
                       KM_MAX_LAUNCHES);
    km_call *call = &sequence->calls[sequence->count];
    KM_TRY(op->describe(args, call));
    sequence->count += !call->empty;
    return KMINT_OK;
}

kmint_status km_expand_part(const km_op *op, km_problem part, km_problem_visitor visit, void *user) {
    KM_TRY(op->complete(&part));
    return op->expand(&part, visit, user);
}

static kmint_status compose(const km_op *op, const void *args, km_sequence *sequence) {
    sequence->count = 0;
    sequence->taken = 0;
    sequence->workspace = NULL;
    for (const km_operand *operand = op->operands; operand->name; operand++)
        if (operand->use & KM_WORKSPACE)
            sequence->workspace = (const kmint_tensor *)((const char *)args + operand->offset);
    const kmint_tensor *workspace = sequence->workspace;
    if (workspace_size(workspace) > 1 && workspace->rank == 1 &&
        (workspace->strides[0] != 1 || (uintptr_t)workspace->data % WORKSPACE_ALIGNMENT))
        return km_fail(
            KMINT_ERROR_INVALID,
            "%s: workspace is at %p with strides %s; it must be contiguous and aligned to %d bytes", op->name,
            workspace->data, km_strides_text(workspace).text, WORKSPACE_ALIGNMENT);
    return op->compose(args, sequence);
}

kmint_status km_sequence_describe(const km_op *op, const void *args, km_sequence *sequence) {
    if (!op->compose) {
        KM_TRY(op->describe(args, sequence->calls));
        sequence->count = !sequence->calls[0].empty;
        return KMINT_OK;
    }
    sequence->measuring = false;
    KM_TRY(compose(op, args, sequence));
    if (!km_sequence_has_room(sequence))
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: workspace has %zu bytes; this call needs %zu, as kmint_%s_workspace tells",
                       op->name, workspace_size(sequence->workspace), sequence->taken, op->name);
    return KMINT_OK;
}

kmint_status km_sequence_measure(const km_op *op, void *args, size_t *bytes) {
    for (size_t i = 0; op->operands[i].name; i++) {
        const km_operand *operand = &op->operands[i];
        char *tensor = (char *)args + operand->offset; /* either type starts with its address */
        const char *address = made_up_address(i);
        if (operand->use & KM_WORKSPACE)
            memset(tensor, 0, sizeof(kmint_tensor));
        else if (km_operand_view(operand, args).dtype != KMINT_DTYPE_NONE)
            memcpy(tensor, (const void *)&address, sizeof address);
    }
    km_sequence sequence;
    sequence.measuring = true;
    KM_TRY(compose(op, args, &sequence));
    *bytes = sequence.taken;
    return KMINT_OK;
}
