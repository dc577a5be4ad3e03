/* An op is one constant table of pure functions: nothing here touches a GPU, a compiler or a file.
 *
 * A km_problem plays two parts. As an *entry* it is a line of a manifest, and stands for every M. As a
 * *problem* it has its buckets filled in, and names exactly one recipe on each architecture. */
#pragma once

#include "jit/recipe.h"

typedef enum km_op_id {
    KM_OP_GEMM,
    KM_OP_BMM_FP8,
    KM_OP_QUANTIZE_FP8,
    KM_OP_ARGMAX,
    KM_OP_TOPK,
    KM_OP_SOFTMAX_TOPK,
    KM_OP_LOG_SOFTMAX,
    KM_OP_ROW_MEAN,
    KM_OP_COUNT
} km_op_id;

enum { KM_MAX_FIELDS = 15, KM_MAX_PARAMS_BYTES = 768, KM_MAX_TENSOR_MAPS = 3 };

/* Free of padding, with unused fields zero, so it is hashed and compared as bytes. */
typedef struct km_problem {
    int32_t op;
    int32_t field[KM_MAX_FIELDS]; /* in the order of the op's field list */
} km_problem;

typedef enum km_field_kind { KM_FIELD_SIZE, KM_FIELD_DTYPE, KM_FIELD_FLAG, KM_FIELD_CHOICE } km_field_kind;

/* Zero means "not given", and is never printed. */
typedef struct km_field {
    const char *name;
    km_field_kind kind;
    bool derived;               /* set in problems only: a manifest cannot name it */
    int32_t largest;            /* of a size */
    const char *const *choices; /* of a choice, NULL-terminated; the value is the index */
} km_field;

/* One call on its way to a launch. It lives on the stack, and is not zeroed first. */
typedef struct km_call {
    /* The kernel's one argument. The runtime encodes tensor_maps[i] into its i-th KM_TENSOR_MAP_BYTES. */
    _Alignas(128) unsigned char params[KM_MAX_PARAMS_BYTES];
    km_problem problem;
    bool empty; /* there is nothing to compute, and nothing else here is set */
    uint32_t grid[3];
    int tensor_map_count;
    km_tensor_map tensor_maps[KM_MAX_TENSOR_MAPS];
} km_call;

typedef kmint_status (*km_problem_visitor)(const km_problem *problem, void *user);

typedef struct km_op {
    const char *name;
    const km_field *fields; /* a NULL name ends them; an empty one marks a slot that this op leaves unused */

    /* Checks an entry and makes it canonical, so that equal entries have equal bytes. It may change `op`. */
    kmint_status (*complete)(km_problem *entry);
    /* Visits every problem that a call covered by the entry can produce, and stops at a failure. */
    kmint_status (*expand)(const km_problem *entry, km_problem_visitor visit, void *user);
    /* A canonical entry that covers the problem at every M or row count. */
    km_problem (*entry_of)(const km_problem *problem);

    /* Validates the op's public argument struct, whose size has been checked. Sets `problem`, `empty` and
     * the part of `params` that needs no recipe. */
    kmint_status (*describe)(const void *args, km_call *call);
    /* `recipe` arrives zeroed. */
    kmint_status (*choose)(const km_problem *problem, const km_arch *arch, km_recipe *recipe);
    /* Sets the rest of `params`, the grid and the tensor maps for a device with `sms` multiprocessors. */
    void (*pack)(const km_recipe *recipe, int sms, km_call *call);
} km_op;

const km_op *km_op_at(km_op_id id);

/* Appends an entry or a problem as a one-line JSON object, in the form that manifests use. */
void km_problem_print(const km_problem *problem, km_buffer *text);
