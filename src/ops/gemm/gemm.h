/* A matrix product, dense or grouped: its call, its problem and its recipe. Five ops share all of this. gemm
 * and grouped_matmul are public; bmm_fp8 and gemm_4bit name the dense problems of those formats, and
 * moe_matmul the grouped ones with gathered rows.
 */
#pragma once

#include "ops/gemm/packed.h"

enum {
    KM_GEMM_BATCH, /* zero for 1; in a grouped problem, the experts, up to the next power of two */
    KM_GEMM_N,     /* in an open-shape problem, a bucket */
    KM_GEMM_K,
    KM_GEMM_DTYPE,
    KM_GEMM_B_DTYPE,   /* zero for the same as a's */
    KM_GEMM_OUT_DTYPE, /* zero for km_gemm_default_out */
    KM_GEMM_A_LAYOUT,  /* zero where K is the contiguous dimension */
    KM_GEMM_B_LAYOUT,
    KM_GEMM_SCALES,
    KM_GEMM_OPEN_SHAPE,
    KM_GEMM_ACTIVATION,
    KM_GEMM_B_FORMAT, /* this and the next are a km_packing */
    KM_GEMM_B_GROUP,
    KM_GEMM_MAX_M,
    KM_GEMM_M, /* the largest of its bucket; zero in an unaligned problem, which serves every M */
    KM_GEMM_UNALIGNED,
    KM_GEMM_TINY
};

enum { KM_SCALES_TENSOR, KM_SCALES_ROW, KM_SCALES_BLOCK };

/* One layer's aligned problems may choose among this many kernels. Its unaligned one makes 12. */
enum { KM_GEMM_MENU = 11 };

/* The last bucket, which also holds every larger M. */
enum { KM_GEMM_LARGEST_M = 16384 };

/* A wave of large tiles covers about this many rows by as many columns. */
enum { KM_GEMM_BAND_ROWS = 2048 };

/* The most groups that the grouped schedule's table holds. */
enum { KM_GEMM_MAX_GROUPS = 1024 };

/* A call. A dense one sets only the first three members. */
typedef struct km_product {
    const char *op;       /* the name in messages */
    kmint_gemm_args gemm; /* with groups, its tensors have the shapes of kmint_grouped_matmul_args */
    km_packing packing;   /* if b is packed, it comes from km_view_packed_weight */
    bool grouped;
    kmint_tensor offsets, counts;
    int64_t expected_rows;
    /* For `moe`, whose offsets come from its sort: */
    bool gather;
    const int32_t *a_index; /* with `gather`: for each row of out, its row of a and of a's scales */
    km_choices choices;     /* may replace offsets and a_index, except in FP8; no more than the groups */
    bool k_major_only;      /* any other b takes the unaligned kernel, which an entry of moe covers */
    bool offsets_are_ready; /* see groups_are_ready in km_gemm_params */
} km_product;

/* A problem with its defaults spelt out. */
typedef struct km_gemm_shape {
    int64_t batch, m, n, k; /* buckets, except N and K of a closed shape; K is 0 in an open one */
    kmint_dtype a, b, out;
    int scaling; /* of FP8 operands: a KM_SCALING_* */
    bool a_k_major, b_k_major;
    bool open;
    /* False: each operand has a stride of 1 along its major dimension, and its address and other strides are
     * multiples of 16 bytes. Only a batch, or a dimension of size 1, has a stride of 0, and K is not 0.
     * True: none of that is known, the majors mean nothing and M is 0. */
    bool unaligned;
    bool tiny;      /* N and K are very small, and rows many; it is also marked as unaligned */
    bool patches;   /* a is a convolution's patches */
    int activation; /* nonzero for the gate, whose output has N / 2 columns */
    /* The batch is groups, whose rows only the device knows. M is then the rows that all of them are expected
     * to have together, and the batch is a power of two. */
    bool grouped;
    bool gather;        /* an index picks the rows of a */
    km_packing packing; /* a packed b is K-major and aligned, and `b` is the dtype that it expands to */
} km_gemm_shape;

/* How many rows of b go into a column of the output. A gate has two branches, gate and up. */
static inline int km_gemm_branches(const km_gemm_shape *shape) {
    return shape->activation ? 2 : 1;
}

/* Whether gate and up take every other row of b, and not its halves. */
static inline bool km_gemm_alternates(const km_gemm_shape *shape) {
    return shape->activation == KMINT_ACTIVATION_GPT_OSS;
}

/* A GEMM recipe's state starts with the function that packs its launches. */
typedef void (*km_gemm_packer)(const km_recipe *recipe, int sms, km_call *call);

static inline km_gemm_params *km_gemm_params_of(km_call *call) {
    return (km_gemm_params *)call->params;
}

/* ---- problem.c ---- */

/* The names of choices in manifests. */
extern const char *const km_gemm_scalings[], *const km_gemm_activations[];

/* Reads the shape's activation, N, scaling and packing. */
kmint_status km_gemm_check_gate(const char *op, const km_gemm_shape *shape);

/* Checks an activation and its limit, which it replaces by the default if it is zero. */
kmint_status km_check_activation(const char *op, kmint_activation activation, float *limit);

kmint_dtype km_gemm_default_out(kmint_dtype a);
kmint_status km_gemm_check_dtypes(kmint_dtype a, kmint_dtype b, kmint_dtype out);

/* What an activation is quantised to, for an FP8 weight of this dtype. */
kmint_dtype km_gemm_quantized_dtype(kmint_dtype weight);

int64_t km_gemm_m_bucket(const km_gemm_shape *shape, int64_t m);
km_problem km_gemm_problem(const km_gemm_shape *exact);
km_gemm_shape km_gemm_shape_of(const km_problem *problem);

/* ---- entries.c: the members of km_op that have these names ---- */

kmint_status km_gemm_complete(km_problem *entry);
kmint_status km_gemm_expand(const km_problem *entry, km_problem_visitor visit, void *user);
km_problem km_gemm_entry_of(const km_problem *problem);
bool km_gemm_generalize(km_problem *problem);

/* ---- describe.c ---- */

/* For operands that have passed km_check_operands. */
kmint_status km_gemm_describe(const km_product *product, km_call *call);

/* ---- scales.c ---- */

/* The ways in which a tensor can be read as an operand's scales. A small operand's may fit both. */
typedef struct km_scales {
    bool outer, block;
    km_gemm_view view;
} km_scales;

/* For a weight of [N, K] or [E, N, K], with scales in the same order. Refuses those that fit neither way. */
kmint_status km_read_weight_scales(const char *op, const char *name, const kmint_tensor *scale,
                                   const kmint_tensor *weight, km_scales *scales);

/* Sets the scales of params whose sizes are set, and gives their KM_SCALING_*. */
kmint_status km_gemm_describe_scales(const km_product *product, km_gemm_params *params, int *scaling);

/* ---- recipe.c ---- */

/* Appends a constant. */
void km_gemm_define(km_recipe *recipe, const char *name, int64_t value);

/* Appends the constants of templates/gemm/formats/packed.cuh. */
void km_gemm_define_packing(km_recipe *recipe, km_packing packing);

/* Appends the constants of templates/gemm/problem.cuh. An unaligned kernel is open-shape and has both majors
 * set, so that all layers share it. */
void km_gemm_define_shape(km_recipe *recipe, const km_gemm_shape *shape);

/* The shared memory that the schedule's table takes. */
int km_gemm_table_bytes(const km_gemm_shape *shape);

/* The `pack` of an op whose recipes are made here. */
void km_gemm_pack(const km_recipe *recipe, km_capacity capacity, km_call *call);

/* Sets the params that the dense schedule reads, for tiles of this size. `across_first` makes each band a
 * single row of tiles. */
void km_gemm_schedule_dense(km_gemm_params *params, int tile_m, int tile_n, bool across_first);

/* The same for the grouped schedule, where `tiles` is the most that any counts of rows can give. */
void km_gemm_schedule_grouped(km_gemm_params *params, int tile_m, int tile_n);

/* ---- tiny.c ---- */

/* Whether some batch and M make a problem's product tiny, and whether a call's is. */
bool km_gemm_may_be_tiny(const km_gemm_shape *shape);
bool km_gemm_is_tiny(const km_gemm_shape *exact);

void km_gemm_choose_tiny(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe);

/* ---- hopper/recipe.c and portable.c ---- */

void km_gemm_choose_hopper(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe);
void km_gemm_choose_portable(const km_gemm_shape *shape, const km_arch *arch, km_recipe *recipe);
