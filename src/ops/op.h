/* An op is one constant table of pure functions: nothing here touches a GPU, a compiler or a file.
 *
 * A km_problem plays two parts. As an *entry* it is a line of a manifest, and stands for every M. As a
 * *problem* it has its buckets filled in, and names exactly one recipe on each architecture. */
#pragma once

#include "jit/recipe.h"
#include "ops/list.h"
#include "ops/operand.h"

#define KM_OP_ID(id, name, args) KM_OP_##id,
typedef enum km_op_id { KM_OPS(KM_OP_ID, KM_OP_ID, KM_OP_ID) KM_OP_COUNT } km_op_id;

/* Room for the argument struct of any op that has an entry point. */
#define KM_OP_ARGS(id, name, args) args name;
typedef union km_any_args {
    KM_OPS(KM_OP_ARGS, KM_OP_ARGS, KM_SKIP_OP)
} km_any_args;

enum { KM_MAX_FIELDS = 23, KM_MAX_PARAMS_BYTES = 1024, KM_MAX_TENSOR_MAPS = 4 };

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

typedef struct km_sequence km_sequence; /* ops/sequence.h */

typedef kmint_status (*km_problem_visitor)(const km_problem *problem, void *user);

typedef struct km_op {
    const char *name;
    const km_field *fields; /* a NULL name ends them; an empty one marks a slot that this op leaves unused */
    /* The members of its argument struct. A NULL name ends each list, and `scalars` may be NULL. */
    const km_operand *operands;
    const km_scalar *scalars;

    /* Checks an entry and makes it canonical, so that equal entries have equal bytes. It may change `op`. */
    kmint_status (*complete)(km_problem *entry);
    /* Visits every problem that a call covered by the entry can produce, and stops at a failure. */
    kmint_status (*expand)(const km_problem *entry, km_problem_visitor visit, void *user);
    /* A canonical entry that covers the problem at every M or row count. */
    km_problem (*entry_of)(const km_problem *problem);

    /* An op of one launch has `describe`, `choose` and `pack`. `describe` validates the argument struct,
     * starting with km_check_operands, and sets `problem`, `empty` and the part of `params` that needs no
     * recipe. */
    kmint_status (*describe)(const void *args, km_call *call);
    /* Picks the template and its constants. `recipe` arrives zeroed. */
    kmint_status (*choose)(const km_problem *problem, const km_arch *arch, km_recipe *recipe);
    /* Sets the rest of `params`, the grid and the tensor maps. */
    void (*pack)(const km_recipe *recipe, km_capacity capacity, km_call *call);
    /* Optional. Replaces a problem with the next more general one, or returns false if there is none. The
     * general problem's recipe must accept every call of the original, and give the same bits. */
    bool (*generalize)(km_problem *problem);

    /* An op of several launches has this instead. It validates the arguments likewise, appends each launch
     * and sets the sequence's `entry`. Its `expand` visits its parts' problems, and its `entry_of` takes an
     * entry, from which it drops any limit on the row count. */
    kmint_status (*compose)(const void *args, km_sequence *sequence);
} km_op;

#define KM_OP_TABLE(id, name, args) extern const km_op km_op_##name;
KM_OPS(KM_OP_TABLE, KM_OP_TABLE, KM_OP_TABLE)

/* For the layers above. An op names another's table directly, as km_op_gemm. */
const km_op *km_op_at(km_op_id id);

/* For ops' own messages. Unlike km_op_at, it makes no op depend on the others' tables. */
#define KM_OP_NAME(id, name, args) #name,
static inline const char *km_op_name(int32_t id) {
    static const char *const names[] = {KM_OPS(KM_OP_NAME, KM_OP_NAME, KM_OP_NAME)};
    return names[id];
}

/* `expand` and `entry_of` for an op without buckets, whose entry is its one problem. */
static inline kmint_status km_expand_as_is(const km_problem *entry, km_problem_visitor visit, void *user) {
    return visit(entry, user);
}

static inline km_problem km_entry_as_is(const km_problem *problem) {
    return *problem;
}

/* A grid of at least so many blocks, which the kernel numbers blockIdx.y * gridDim.x + blockIdx.x. HIP allows
 * under 2^32 threads along each dimension of a grid. */
static inline void km_spread_blocks(int64_t blocks, km_call *call) {
    enum { WIDEST_GRID = 1 << 22 };
    call->grid[0] = (uint32_t)(blocks < WIDEST_GRID ? blocks : WIDEST_GRID);
    call->grid[1] = (uint32_t)((blocks + WIDEST_GRID - 1) / WIDEST_GRID);
    call->grid[2] = 1;
}

/* Appends an entry or a problem as a one-line JSON object, in the form that manifests use. */
void km_problem_print(const km_problem *problem, km_buffer *text);
