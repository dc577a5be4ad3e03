/* From a described product to operands in device memory. */
#include "base/dtype.h"
#include "base/util.h"
#include "gemm_rig.h"

enum { BLOCK = 128 };

/* Sets the strides of a view, and returns how many elements it spans. */
static int64_t lay_out(ref_view *view, int layout) {
    const int inner = layout & TRANSPOSED ? 1 : 2;
    const int rows = 3 - inner;
    const int middle = layout & INTERLEAVED ? 0 : rows;
    const int outer = rows - middle;
    long long *strides = view->strides;
    strides[inner] = layout & SPREAD ? 3 : 1;
    strides[middle] = km_max(view->shape[inner], 1) * strides[inner];
    if (layout & PADDED)
        strides[middle] = km_round_up(strides[middle], 16) + 48;
    if (layout & ODD_STRIDE)
        strides[middle] |= 1;
    strides[outer] = strides[middle] * km_max(view->shape[middle], 1);
    if (layout & FAR) {
        const int far = view->shape[outer] > 1 ? outer : middle;
        strides[far] += km_round_up((INT64_C(9) << 28) / km_max(view->shape[far] - 1, 1), 16);
    }
    if (layout & SHARED)
        strides[0] = 0;
    if (layout & REPEATED)
        strides[1] = 0;
    int64_t span = 1;
    for (int i = 0; i < 3; i++)
        span += km_max(view->shape[i] - 1, 0) * strides[i];
    return span;
}

typedef struct extent {
    int64_t first, size;
} extent;

static void add_operand(rig *made, role which, kmint_dtype dtype, const extent extents[3], int layout,
                        ref_values values) {
    operand *added = &made->operands[which];
    added->fill = (ref_fill){.to.dtype = (int)dtype, .seed = 1000 * (unsigned)which, .values = values};
    for (int i = 0; i < 3; i++) {
        added->fill.first[i] = extents[i].first;
        added->fill.to.shape[i] = extents[i].size;
    }
    const int64_t bytes = km_dtype_bytes(dtype);
    const int64_t offset = layout & OFFSET ? 1 : 0;
    const int64_t count = offset + lay_out(&added->fill.to, layout);
    added->buffer = (ref_view){km_gpu_alloc((size_t)(count * bytes)), (int)dtype, {1, 1, count}, {0, 0, 1}};
    added->fill.to.data = (char *)added->buffer.data + offset * bytes;
}

/* The operand's last `rank` dimensions. */
static kmint_tensor tensor_of(const rig *made, role which, int rank) {
    const ref_view *view = &made->operands[which].fill.to;
    kmint_tensor tensor = {.data = view->data, .dtype = (kmint_dtype)view->dtype, .rank = rank};
    for (int i = 0; i < rank; i++) {
        tensor.shape[i] = view->shape[3 - rank + i];
        tensor.strides[i] = view->strides[3 - rank + i];
    }
    return tensor;
}

/* Returns the scale of a or of b, whose `rows` are rows, columns or blocks of columns. */
static kmint_tensor add_scale(rig *made, role which, bool per_row, extent rows) {
    const product *p = &made->product;
    const bool block = p->types.scaling == PER_BLOCK;
    const extent one = {0, 1};
    const extent batch = {p->first_batch, km_max(p->batch, 1)};
    const extent k_blocks = {0, km_ceil_div(p->k, BLOCK)};
    add_operand(made, which, KMINT_F32,
                (extent[]){per_row ? batch : one, per_row ? rows : one, block ? k_blocks : one},
                p->small_layout, p->values == REF_INTEGERS ? REF_POWERS_OF_TWO : REF_SCALES);
    const kmint_tensor scale = tensor_of(made, which, !per_row ? which == ROLE_B_SCALE : p->batch ? 3 : 2);

    /* The reference reads every scale as if it were per block. */
    long long *strides = made->operands[which].fill.to.strides;
    if (!block)
        strides[2] = 0;
    if (!per_row)
        strides[0] = strides[1] = 0;
    return which == ROLE_B_SCALE && !block ? kmint_transposed(scale) : scale;
}

static void add_scales(rig *made) {
    const product *p = &made->product;
    const scaling kind = p->types.scaling;
    const int64_t step = kind == PER_BLOCK ? BLOCK : 1;
    cr_assert_eq(p->first_n % step, 0, "a window must not split a block");
    made->args.b_scale_layout = kind == PER_BLOCK ? KMINT_SCALE_LAYOUT_NK : 0;
    made->args.a_scale =
        add_scale(made, ROLE_A_SCALE, kind != PER_TENSOR && kind != PER_COLUMN, (extent){p->first_m, p->m});
    made->args.b_scale = add_scale(made, ROLE_B_SCALE, kind != PER_TENSOR && kind != PER_ROW,
                                   (extent){p->first_n / step, km_ceil_div(p->n, step)});
}

static dtypes with_defaults(dtypes types) {
    types.a = types.a ? types.a : KMINT_BF16;
    types.b = types.b ? types.b : types.a;
    if (!types.out)
        types.out = km_dtype_is_fp8(types.a) ? KMINT_BF16 : types.a;
    return types;
}

rig rig_make(product wanted) {
    const dtypes types = wanted.types = with_defaults(wanted.types);
    rig made = {.product = wanted, .args = {.size = sizeof made.args, .open_shape = wanted.open_shape}};
    const extent batch = {wanted.first_batch, km_max(wanted.batch, 1)};
    const extent m = {wanted.first_m, wanted.m};
    const extent n = {wanted.first_n, wanted.n};
    const extent k = {0, wanted.k};
    const int rank = wanted.batch ? 3 : 2;
    add_operand(&made, ROLE_A, types.a, (extent[]){batch, m, k}, wanted.a_layout, wanted.values);
    add_operand(&made, ROLE_B, types.b, (extent[]){batch, n, k}, wanted.b_layout, wanted.values);
    add_operand(&made, ROLE_OUT, types.out, (extent[]){batch, m, n}, wanted.out_layout, REF_NORMAL);
    made.args.a = tensor_of(&made, ROLE_A, rank);
    made.args.b = kmint_transposed(tensor_of(&made, ROLE_B, rank));
    made.args.out = tensor_of(&made, ROLE_OUT, rank);
    if (types.bias) {
        add_operand(&made, ROLE_BIAS, types.bias, (extent[]){{0, 1}, {0, 1}, n}, wanted.small_layout,
                    REF_NORMAL);
        made.args.bias = tensor_of(&made, ROLE_BIAS, 1);
    }
    if (km_dtype_is_fp8(types.a))
        add_scales(&made);
    for (role which = 0; which < ROLE_OUT; which++)
        rig_fill(&made.operands[which].fill, NULL);
    km_gpu_wait(); /* the product may run on another stream */
    return made;
}

void rig_free(const rig *made) {
    for (role which = 0; which < ROLES; which++)
        if (made->operands[which].buffer.data)
            km_gpu_free(made->operands[which].buffer.data);
}

void rig_poison(const rig *made, role which) {
    const ref_view *buffer = &made->operands[which].buffer;
    km_gpu_fill(buffer->data, KM_POISON,
                (size_t)(buffer->shape[2] * km_dtype_bytes((kmint_dtype)buffer->dtype)));
}

void rig_set_bits(const rig *made, role which, int64_t row, int64_t column, uint32_t bits) {
    const ref_view *view = &made->operands[which].fill.to;
    const int bytes = km_dtype_bytes((kmint_dtype)view->dtype);
    char *element = (char *)view->data + (row * view->strides[1] + column * view->strides[2]) * bytes;
    km_gpu_upload(element, &bits, (size_t)bytes);
}
