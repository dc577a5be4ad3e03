/* What a fused or grouped kernel must equal in every bit: the dense product, act_and_mul and the quantiser,
 * run one by one on the emulator. The results of the first two are checked against FP64 on the way. */
#pragma once

#include "../emulator.h"

typedef enum scaling { NO_SCALES, PER_ROW, PER_BLOCK } scaling;

typedef struct setting {
    const char *target;
    kmint_dtype dtype;  /* of activations and results */
    kmint_dtype weight; /* the same, or FP8 */
    scaling scaling;
    kmint_activation activation;
} setting;

/* [E, N, K], with a bias of [E, N] and, in FP8, scales of [E, N, 1] or per block. */
typedef struct weights {
    kmint_tensor values, scales, bias;
} weights;

/* The left operand of a product: activations, or their FP8 codes and scales. */
typedef struct activations {
    kmint_tensor values, scales;
} activations;

/* Packed tensors, which last until free_tensors. A new one holds bytes of 0xff. */
kmint_tensor new_matrix(kmint_dtype dtype, int64_t rows, int64_t columns);
kmint_tensor random_matrix(kmint_dtype dtype, int64_t rows, int64_t columns);
weights random_weights(const setting *s, int64_t experts, int64_t n, int64_t k);
void free_tensors(void);

/* Views. Each leaves an absent tensor absent. */
kmint_tensor rows_of(kmint_tensor matrix, int64_t first, int64_t count);
kmint_tensor cut_into(int64_t batch, kmint_tensor matrix);

activations prepare(const setting *s, kmint_tensor x);

/* Writes a times one expert's weight to `out`, with the gate if `out` has half as many columns. */
void multiply_by_parts(const setting *s, activations a, const weights *w, int64_t expert, kmint_tensor out);

/* For two packed matrices. */
void expect_same_bytes(kmint_tensor found, kmint_tensor wanted, const char *what, km_emulation emulation);
