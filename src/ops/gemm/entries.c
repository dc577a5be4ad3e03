/* A product's manifest entries, and the problems that each one covers. */
#include "base/dtype.h"
#include "base/error.h"
#include "ops/gemm/gemm.h"

km_problem km_gemm_entry_of(const km_problem *problem) {
    km_problem entry = *problem;
    entry.field[KM_GEMM_M] = 0;
    entry.field[KM_GEMM_UNALIGNED] = entry.field[KM_GEMM_TINY] = 0;
    if (entry.field[KM_GEMM_OPEN_SHAPE]) {
        entry.field[KM_GEMM_BATCH] = 0;
        entry.field[KM_GEMM_N] = 0;
    }
    return entry;
}

static kmint_status check_entry(const char *op, const km_problem *entry, const km_gemm_shape *shape) {
    const int32_t *field = entry->field;
    if (!km_dtype_is_fp8(shape->a) && entry->op == KM_OP_BMM_FP8)
        return km_fail(KMINT_ERROR_INVALID,
                       "bmm_fp8: dtype is %s; it names the inputs' FP8 type, and out_dtype the output's",
                       km_dtype_name(shape->a));
    if (!km_dtype_is_fp8(shape->a) && field[KM_GEMM_SCALES])
        return km_fail(KMINT_ERROR_INVALID, "%s: scales is \"%s\" but dtype is %s; only FP8 has scales", op,
                       km_gemm_scalings[field[KM_GEMM_SCALES]], km_dtype_name(shape->a));
    KM_TRY(km_gemm_check_dtypes(shape->a, shape->b, shape->out));
    if (shape->open && (shape->n || shape->k || field[KM_GEMM_BATCH]))
        return km_fail(KMINT_ERROR_INVALID,
                       "gemm: open_shape covers every n, k and batch; they must be left out");
    const bool lacks_experts = shape->grouped && !field[KM_GEMM_BATCH];
    if (!shape->open && (lacks_experts || !shape->n || !shape->k))
        return km_fail(KMINT_ERROR_INVALID, "%s: %s is missing; it must be at least 1%s", op,
                       lacks_experts ? "experts"
                       : shape->n    ? "k"
                                     : "n",
                       shape->grouped ? "" : ", unless open_shape is set");
    if (!shape->packing.format && entry->op == KM_OP_GEMM_4BIT)
        return km_fail(KMINT_ERROR_INVALID, "gemm_4bit: b_format is missing");
    if (shape->packing.format && (km_dtype_bytes(shape->a) != 2 || shape->open || field[KM_GEMM_A_LAYOUT] ||
                                  field[KM_GEMM_B_LAYOUT] || (!shape->grouped && shape->batch > 1)))
        return km_fail(KMINT_ERROR_UNSUPPORTED,
                       "%s: a 4-bit weight takes a dtype of bf16 or f16, and no layout, batch or open_shape",
                       op);
    return KMINT_OK;
}

kmint_status km_gemm_complete(km_problem *entry) {
    int32_t *field = entry->field;
    if (!field[KM_GEMM_DTYPE])
        field[KM_GEMM_DTYPE] = entry->op == KM_OP_BMM_FP8 ? KMINT_E4M3 : KMINT_BF16;
    km_gemm_shape shape = km_gemm_shape_of(entry);
    const char *op = shape.grouped ? "grouped_matmul" : "gemm";
    KM_TRY(check_entry(op, entry, &shape));
    KM_TRY(km_check_packing(op, &shape.packing, shape.k));

    /* Where calls cannot tell two forms apart, neither do entries. */
    if (!shape.open) {
        shape.a_k_major |= shape.k == 1;
        shape.b_k_major |= shape.k == 1 || shape.n == 1;
        if (shape.scaling == KM_SCALING_BLOCK && shape.k <= KM_FP8_BLOCK)
            shape.scaling = KM_SCALING_OUTER;
    }
    KM_TRY(km_gemm_check_gate(op, &shape));
    const km_problem problem = km_gemm_problem(&shape);
    const int32_t max_m = field[KM_GEMM_MAX_M];
    *entry = km_gemm_entry_of(&problem);
    if (!shape.grouped && shape.batch > 1) /* a dense entry keeps the batch as it was written */
        field[KM_GEMM_BATCH] = (int32_t)shape.batch;
    field[KM_GEMM_MAX_M] = max_m;
    return KMINT_OK;
}

typedef struct expansion {
    km_problem_visitor visit;
    void *user;
    int64_t max_m;
} expansion;

/* The unaligned problem in each layout, all of which share one kernel, and likewise the tiny ones. Then each
 * bucket of M. */
static kmint_status expand_m(const expansion *to, km_gemm_shape shape) {
    for (int layouts = 0; layouts < (km_gemm_may_be_tiny(&shape) ? 8 : 4); layouts++) {
        km_gemm_shape unaligned = shape;
        unaligned.unaligned = true;
        unaligned.tiny = layouts & 4;
        unaligned.a_k_major = layouts & 1 || shape.grouped || shape.packing.format;
        unaligned.b_k_major = layouts & 2 || shape.packing.format;
        const km_problem problem = km_gemm_problem(&unaligned);
        KM_TRY(to->visit(&problem, to->user));
    }
    const bool only_unaligned = shape.activation && (!shape.b_k_major || shape.n % 16);
    const int64_t last = only_unaligned ? 0 : km_gemm_m_bucket(&shape, to->max_m);
    for (shape.m = 0; shape.m < last;) {
        shape.m = km_gemm_m_bucket(&shape, shape.m + 1);
        const km_problem problem = km_gemm_problem(&shape);
        KM_TRY(to->visit(&problem, to->user));
    }
    return KMINT_OK;
}

/* For an open shape, each bucket of the batch and of N as well. */
static kmint_status expand_sizes(const expansion *to, km_gemm_shape shape) {
    if (!shape.open)
        return expand_m(to, shape);
    const int64_t last_n = km_gemm_m_bucket(&shape, KM_LARGEST_SIZE);
    for (shape.batch = 1; shape.batch <= 256; shape.batch *= 16)
        for (shape.n = km_gemm_m_bucket(&shape, 1); shape.n <= last_n; shape.n *= 2)
            KM_TRY(expand_m(to, shape));
    return KMINT_OK;
}

static kmint_status expand_layouts(const expansion *to, km_gemm_shape shape) {
    KM_TRY(expand_sizes(to, shape));
    if (shape.a_k_major)
        return KMINT_OK;
    /* The one row of a packed column-major a is contiguous along K. */
    shape.a_k_major = true;
    return expand_sizes(&(expansion){to->visit, to->user, 1}, shape);
}

kmint_status km_gemm_expand(const km_problem *entry, km_problem_visitor visit, void *user) {
    const int32_t max_m = entry->field[KM_GEMM_MAX_M];
    const expansion to = {visit, user, max_m ? max_m : KM_LARGEST_SIZE};
    km_gemm_shape shape = km_gemm_shape_of(entry);
    KM_TRY(expand_layouts(&to, shape));
    if (!shape.open || shape.scaling != KM_SCALING_BLOCK)
        return KMINT_OK;
    shape.scaling = KM_SCALING_OUTER; /* for a K of one block */
    return expand_layouts(&to, shape);
}

/* First the open shape in the same layouts, then the unaligned kernel, which takes any. Groups and packed
 * weights have no open shape, and one with a size of 1 is itself unaligned. */
bool km_gemm_generalize(km_problem *problem) {
    km_gemm_shape shape = km_gemm_shape_of(problem);
    if (shape.tiny) {
        problem->field[KM_GEMM_TINY] = false;
        return true;
    }
    if (shape.unaligned)
        return false;
    const bool stays_closed = shape.grouped || shape.packing.format;
    shape.unaligned = stays_closed || shape.open || shape.n == 1 || shape.k == 1;
    shape.open = !stays_closed;
    *problem = km_gemm_problem(&shape);
    return true;
}
