/* Runs a described product through kmint_gemm on random operands, and checks every element on the GPU.
 *
 * An operand's values depend only on their position. So a product with other layouts, or a window onto a
 * larger one, has the same operands and must have the same bits. */
#pragma once

#include "gemm_reference.h"
#include "support/gpu.h"

/* Flags. With none, a, out and their scales are packed row-major, and b is a packed [N, K] weight. */
enum {
    TRANSPOSED = 1,
    PADDED = 2,       /* rows start at multiples of 16 elements, with a gap after each */
    ODD_STRIDE = 4,   /* the row stride is odd */
    OFFSET = 8,       /* the address is aligned to one element only */
    SPREAD = 16,      /* no stride is 1 */
    INTERLEAVED = 32, /* the batch stride is smaller than the row stride */
    SHARED = 64,      /* the batch stride is 0 */
    REPEATED = 128,   /* the row stride is 0 */
    FAR = 256         /* the outermost stride takes offsets past 2^31 */
};

typedef enum scaling { PER_TENSOR, PER_ROW, PER_COLUMN, PER_ROW_AND_COLUMN, PER_BLOCK } scaling;

/* Zero means: BF16 for a, a's dtype for b, the usual one for out, and no bias. */
typedef struct dtypes {
    kmint_dtype a, b, out, bias;
    scaling scaling;
} dtypes;

typedef struct product {
    int64_t m, n, k;
    int64_t batch; /* 0 for tensors of rank 2 */
    dtypes types;
    int a_layout, b_layout, out_layout;
    int small_layout;  /* of the bias and the scales */
    ref_values values; /* REF_INTEGERS makes every sum exact, and then the output must be too */
    bool open_shape;
    int64_t first_batch, first_m, first_n; /* where the window starts */
} product;

typedef enum role { ROLE_A, ROLE_B, ROLE_A_SCALE, ROLE_B_SCALE, ROLE_BIAS, ROLE_OUT, ROLES } role;

typedef struct operand {
    ref_fill fill;   /* its view, with b as [batch, N, K], and its values */
    ref_view buffer; /* all of its memory */
} operand;

typedef struct rig {
    product product;
    operand operands[ROLES];
    kmint_gemm_args args;
} rig;

/* km_gpu_start, and loads the reference kernels. */
kmint_context *rig_start(void);

/* Allocates the operands and fills the inputs. All other memory, the output's too, holds poison. */
rig rig_make(product wanted);
void rig_free(const rig *made);

void rig_fill(const ref_fill *fill, void *stream);
void rig_poison(const rig *made, role which);
void rig_set_bits(const rig *made, role which, int64_t row, int64_t column, uint32_t bits);

void rig_launch(const rig *made, void *stream);

/* These wait for all streams first. The first only reports how the output differs from FP64. */
ref_report rig_measure(const rig *made);
ref_report rig_expect_accurate(const rig *made);
void rig_expect_bits_of(const rig *window, const rig *whole);

/* Makes, launches and checks a product. */
rig rig_run(product wanted);

/* The same, and frees it. Returns the least c that it would have met. */
float expect_accurate(product wanted);

/* Makes and launches a window onto `whole`, compares their bits and frees it. */
void expect_same_bits(product window, const rig *whole);

/* gemm_message.c: the call, its problem and its recipe; and what a report found. The caller frees them. */
km_buffer rig_describe(const rig *made);
km_buffer rig_describe_report(const rig *made, const ref_report *report);
