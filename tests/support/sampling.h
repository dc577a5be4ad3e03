/* What the sampler must give, by a sort in FP64 on the host. */
#pragma once

#include "support/hard_rows.h"

typedef struct km_draw {
    int64_t seed;
    int32_t position, top_k;
    float temperature, top_p, min_p;
} km_draw;

/* A menu of settings: both of the kernel's methods, every filter, and the values that turn each off. */
enum { KM_DRAW_KINDS = 16 };

/* Settings for `rows` rows, of which each run of `period` has the next kind. The caller frees them. */
km_draw *km_draws_make(int64_t rows, int64_t period, uint64_t seed);

/* Arguments that read their settings from `draws`, which may be on the device, and write packed outputs. */
kmint_sample_args km_sample_args(kmint_tensor input, const km_draw *draws, int64_t *tokens,
                                 float *log_probabilities);

/* How many rows have a token or a log-probability that rounding cannot explain. `args` gives the row count
 * and the options; the other pointers are on the host. `report` prints each such row. */
int km_count_wrong_draws(const logits *source, const kmint_sample_args *args, const km_draw *draws,
                         const int64_t *tokens, const float *log_probabilities, bool report);
