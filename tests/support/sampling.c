#include "support/sampling.h"

#include "base/util.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>

/* The share of a row's probability by which FP32 and fixed point may move a boundary. */
static const double rounding = 1e-6;

km_draw *km_draws_make(int64_t rows, int64_t period, uint64_t seed) {
    static const struct {
        int32_t top_k;
        float temperature, top_p, min_p;
    } menu[KM_DRAW_KINDS] = {
        {50, 0.8F, 0.9F, 0}, {0, 1, 0.9F, 0},       {1 << 30, 1.3F, 1, 0}, {1000, 2, 0.7F, 0.02F},
        {7, 0, 0.5F, 0.5F},  {-1, 0.6F, 0.3F, 0},   {150, 3, 0.8F, 0.3F},  {0, 1.5F, 0.95F, 0.001F},
        {3000, 100, 2, -1},  {0, 1e-30F, 0.99F, 0}, {0, 1, 0, 0},          {0, 1, NAN, 7},
        {0, NAN, 1, 0},      {257, 1, 0.999F, NAN}, {0, 1, 0.9999999F, 0}, {2, -1, 1, 0},
    };
    km_draw *draws = calloc((size_t)rows, sizeof *draws);
    cr_assert_not_null(draws);
    for (int64_t row = 0; row < rows; row++) {
        const int64_t kind = row / period % KM_DRAW_KINDS;
        draws[row] = (km_draw){(int64_t)km_random(&seed), (int32_t)(row % 5) - 1, menu[kind].top_k,
                               menu[kind].temperature,    menu[kind].top_p,       menu[kind].min_p};
    }
    return draws;
}

kmint_sample_args km_sample_args(kmint_tensor input, const km_draw *draws, int64_t *tokens,
                                 float *log_probabilities) {
    const int64_t rows = input.shape[0];
#define MEMBER(name, dtype)                                                                                  \
    {                                                                                                        \
        (void *)&draws->name, dtype, 1, {rows}, {                                                            \
            sizeof *draws / sizeof draws->name                                                               \
        }                                                                                                    \
    }
    return (kmint_sample_args){.size = sizeof(kmint_sample_args),
                               .logits = input,
                               .seeds = MEMBER(seed, KMINT_I64),
                               .positions = MEMBER(position, KMINT_I32),
                               .temperature = MEMBER(temperature, KMINT_F32),
                               .top_k = MEMBER(top_k, KMINT_I32),
                               .top_p = MEMBER(top_p, KMINT_F32),
                               .min_p = MEMBER(min_p, KMINT_F32),
                               .tokens = kmint_vector(tokens, KMINT_I64, rows),
                               .log_probabilities = kmint_vector(log_probabilities, KMINT_F32, rows)};
}

/* Philox4x64-10, as NumPy uses it. */
static double uniform(km_draw draw) {
    __extension__ typedef unsigned __int128 wide;
    const wide counter = (wide)(uint64_t)(int64_t)draw.position + 1;
    uint64_t x[4] = {(uint64_t)counter, (uint64_t)(counter >> 64)}, key[2] = {(uint64_t)draw.seed};
    for (int round = 0; round < 10; round++) {
        const wide first = (wide)x[0] * 0xd2e7470ee14c6c93, second = (wide)x[2] * 0xca5a826395121157;
        x[0] = (uint64_t)(second >> 64) ^ x[1] ^ key[0];
        x[1] = (uint64_t)second;
        x[2] = (uint64_t)(first >> 64) ^ x[3] ^ key[1];
        x[3] = (uint64_t)first;
        key[0] += 0x9e3779b97f4a7c15;
        key[1] += 0xbb67ae8584caa73b;
    }
    return (double)x[0] * 0x1p-64;
}

typedef struct entry {
    double value, weight;
    int64_t column;
} entry;

static int best_first(const void *x, const void *y) {
    const entry *a = x, *b = y;
    if (!isnan(a->value) != !isnan(b->value))
        return isnan(a->value) ? -1 : 1;
    return a->value > b->value ? -1 : a->value < b->value ? 1 : (int)(a->column - b->column);
}

/* Sets the weights and returns their sum. */
static double weigh(entry *sorted, int64_t columns, double temperature) {
    double sum = 0;
    for (int64_t i = 0; i < columns; i++)
        sum += sorted[i].weight = exp((sorted[i].value - sorted[0].value) / temperature);
    return sum;
}

/* The kept tokens' total weight, and the part of it to the left of a token. */
typedef struct kept {
    double total, before, own;
} kept;

/* `slack` moves the boundaries of top-p and min-p, to keep more if it is positive. */
static kept keep(const entry *sorted, int64_t columns, km_draw draw, kmint_filter_order order, int64_t token,
                 double slack) {
    const int64_t k = draw.top_k > 0 ? km_min(draw.top_k, columns) : columns;
    const double least = (draw.min_p > 0 ? fmin(draw.min_p, 1) : 0) * (1 - slack);
    double whole = 0;
    for (int64_t i = 0; i < (order == KMINT_FILTER_JOINT ? columns : k); i++)
        whole += order == KMINT_FILTER_MIN_P_FIRST && i && sorted[i].weight < least ? 0 : sorted[i].weight;
    const double target = draw.top_p < 1 ? (draw.top_p + slack) * whole : INFINITY;
    kept found = {0};
    for (int64_t i = 0; i < k; i++) {
        if (i > 0 &&
            (found.total >= target || (sorted[i].weight < least && sorted[i].value < sorted[0].value)))
            break;
        found.total += sorted[i].weight;
        found.before += sorted[i].column < token ? sorted[i].weight : 0;
        found.own += sorted[i].column == token ? sorted[i].weight : 0;
    }
    return found;
}

static bool is_logarithm_within(double found, double low, double high) {
    const double tolerance = 2e-6 + 4e-7 * fabs(low);
    return found >= low - tolerance && found <= high + tolerance;
}

static bool is_right(entry *sorted, int64_t columns, const kmint_sample_args *args, km_draw draw,
                     int64_t token, double logit, double log_probability) {
    const double raw = logit - sorted[0].value - log(weigh(sorted, columns, 1));
    if (!isfinite(sorted[0].value) || isnan(draw.temperature))
        return token == sorted[0].column && isnan(log_probability);
    if (draw.temperature <= 0)
        return token == sorted[0].column && is_logarithm_within(log_probability, raw, raw);

    const double sum = weigh(sorted, columns, draw.temperature);
    const kept fewest = keep(sorted, columns, draw, args->filter_order, token, -rounding);
    const kept most = keep(sorted, columns, draw, args->filter_order, token, rounding);
    const double point = uniform(draw) * most.total;
    const double tolerance = rounding * most.total + 2 * (most.total - fewest.total);
    if (most.own == 0 || point < most.before - tolerance || point > most.before + most.own + tolerance)
        return false;
    switch (args->log_probability_kind) {
    case KMINT_LOG_PROBABILITY_RAW: return is_logarithm_within(log_probability, raw, raw);
    case KMINT_LOG_PROBABILITY_FILTERED:
        return is_logarithm_within(log_probability, log(most.own / most.total), log(most.own / fewest.total));
    default: return is_logarithm_within(log_probability, log(most.own / sum), log(most.own / sum));
    }
}

int km_count_wrong_draws(const logits *source, const kmint_sample_args *args, const km_draw *draws,
                         const int64_t *tokens, const float *log_probabilities, bool report) {
    const int64_t columns = source->columns, rows = args->logits.shape[0];
    entry *sorted = malloc((size_t)columns * sizeof *sorted);
    cr_assert_not_null(sorted);
    int wrong = 0;
    for (int64_t pattern = 0; pattern < km_min(source->distinct_rows, rows); pattern++) {
        for (int64_t column = 0; column < columns; column++)
            sorted[column] = (entry){logits_at(source, pattern, column), 0, column};
        qsort(sorted, (size_t)columns, sizeof *sorted, best_first);
        for (int64_t row = pattern; row < rows; row += source->distinct_rows) {
            const int64_t token = tokens[row];
            const km_draw draw = draws[row];
            if (token >= 0 && token < columns &&
                is_right(sorted, columns, args, draw, token, logits_at(source, row, token),
                         log_probabilities[row]))
                continue;
            wrong++;
            if (report)
                cr_log_error(
                    "pattern %ld of %ld columns, temperature %g, top-k %d, top-p %g, min-p %g: %ld, %.9g",
                    pattern, columns, draw.temperature, draw.top_k, draw.top_p, draw.min_p, token,
                    log_probabilities[row]);
        }
    }
    free(sorted);
    return wrong;
}
