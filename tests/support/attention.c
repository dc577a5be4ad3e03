#include "support/attention.h"

#include "base/dtype.h"
#include "base/util.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { QUERY, KEY, VALUE };
enum { PADDING = -1, ENTRY_SHIFT = 3 };

/* Which earlier tokens a token attends to. */
typedef struct pattern {
    int window; /* 0 for all of them */
    bool holes; /* every seventh is hidden */
    bool biased;
    float scale; /* 0 for the default */
} pattern;

/* How a call holds the sequence. */
typedef struct placement {
    const char *name;
    int first_query, queries; /* no count stands for a query at every key, padding too */
    int first_key;
    int before, after; /* keys of padding */
    bool packed;       /* the sequence comes twice */
    bool batched;      /* in a second entry it starts ENTRY_SHIFT keys later */
    bool causal;       /* the flag, rather than the mask, hides later keys */
    bool odd;          /* no row is contiguous */
    kmint_dtype mask;
    double hidden; /* in an additive mask */
    double stale;  /* in the keys and values of padding and holes */
} placement;

/* A query's or a key's place in the sequence. */
typedef struct token {
    int index, copy;
} token;

typedef struct trial {
    const km_attention_rig *rig;
    pattern pattern;
    float *inputs[3]; /* [heads, length, size] */
    uint32_t *bits;   /* of the output, [heads, length, value_size] */
} trial;

size_t km_tensor4_bytes(const kmint_tensor4 *tensor) {
    int64_t last = 0;
    for (int i = 0; i < tensor->rank; i++)
        last += (tensor->shape[i] - 1) * tensor->strides[i];
    return (size_t)((last + 1) * km_dtype_bytes(tensor->dtype));
}

/* Full of NaN. An ordinary one has its heads side by side in each row, as a projection leaves them. */
static kmint_tensor4 new_tensor(kmint_dtype dtype, int64_t batch, int64_t heads, int64_t rows,
                                int64_t columns, bool odd) {
    kmint_tensor4 tensor = {
        NULL, dtype, 4, {batch, heads, rows, columns}, {rows * heads * columns, columns, heads * columns, 1}};
    if (odd)
        memcpy(tensor.strides, (int64_t[]){1, batch * rows * columns + 1, batch, batch * rows},
               sizeof tensor.strides);
    cr_assert_eq(posix_memalign(&tensor.data, 16, km_tensor4_bytes(&tensor)), 0);
    memset(tensor.data, 0xff, km_tensor4_bytes(&tensor));
    return tensor;
}

/* The number of rows in all entries and heads, and where the i-th of them lies. */
typedef struct row {
    int entry, head, position;
    size_t offset;
} row;

static int64_t rows_of(const kmint_tensor4 *tensor) {
    return tensor->shape[0] * tensor->shape[1] * tensor->shape[2];
}

static row row_at(const kmint_tensor4 *tensor, int64_t i) {
    const int64_t *shape = tensor->shape, *strides = tensor->strides;
    const int64_t entry = i / shape[2] / shape[1], head = i / shape[2] % shape[1], position = i % shape[2];
    return (row){(int)entry, (int)head, (int)position,
                 (size_t)(entry * strides[0] + head * strides[1] + position * strides[2])};
}

static int size_of(const trial *t, int input) {
    return input == VALUE ? t->rig->value_size : t->rig->head_size;
}

static float *input_row(const trial *t, int input, int head, int index) {
    return t->inputs[input] +
           ((size_t)head * (size_t)t->rig->length + (size_t)index) * (size_t)size_of(t, input);
}

static bool is_hole(const trial *t, int key) {
    return t->pattern.holes && key % 7 == 3;
}

static bool sees(const trial *t, int query, int key) {
    return key <= query && (!t->pattern.window || query - key < t->pattern.window) && !is_hole(t, key);
}

/* Exact in every dtype. */
static double bias_of(const trial *t, int head, int query, int key) {
    return t->pattern.biased ? -0.25 * ((query - key) * (head + 1) % 16) : 0;
}

static token key_at(const trial *t, const placement *place, int entry, int position) {
    const int period = place->before + t->rig->length - place->first_key;
    position -= entry * ENTRY_SHIFT;
    if (position < 0 || position / period > place->packed || position % period < place->before)
        return (token){PADDING, 0};
    return (token){position % period - place->before + place->first_key, position / period};
}

static token query_at(const trial *t, const placement *place, int entry, int position) {
    return place->queries ? (token){place->first_query + position, 0} : key_at(t, place, entry, position);
}

static void fill_input(const trial *t, const placement *place, int input, const kmint_tensor4 *tensor) {
    for (int64_t i = 0; i < rows_of(tensor); i++) {
        const row at = row_at(tensor, i);
        const int index = (input == QUERY ? query_at : key_at)(t, place, at.entry, at.position).index;
        const bool stale = index == PADDING || (input != QUERY && is_hole(t, index));
        for (int column = 0; column < size_of(t, input); column++)
            km_put(tensor->data, tensor->dtype, at.offset + (size_t)(column * tensor->strides[3]),
                   stale ? place->stale : input_row(t, input, at.head, index)[column]);
    }
}

static void fill_mask(const trial *t, const placement *place, const kmint_tensor4 *mask) {
    for (int64_t i = 0; i < rows_of(mask); i++) {
        const row at = row_at(mask, i);
        const token query = query_at(t, place, at.entry, at.position);
        for (int position = 0; position < mask->shape[3]; position++) {
            const token key = key_at(t, place, at.entry, position);
            const bool visible =
                key.index != PADDING &&
                (place->causal || (key.copy == query.copy && sees(t, query.index, key.index)));
            const size_t offset = at.offset + (size_t)(position * mask->strides[3]);
            if (mask->dtype == KMINT_BOOL)
                ((uint8_t *)mask->data)[offset] = visible;
            else
                km_put(mask->data, mask->dtype, offset,
                       visible ? bias_of(t, at.head, query.index, key.index) : place->hidden);
        }
    }
}

/* The caller frees the output's data. */
static kmint_tensor4 attend(const trial *t, const placement *place) {
    const km_attention_rig *rig = t->rig;
    const int batch = 1 + place->batched;
    const int keys = (1 + place->packed) * (place->before + rig->length - place->first_key) + place->after;
    const int queries = place->queries ? place->queries : keys;
    kmint_attention_args args = {
        .size = sizeof args,
        .query = new_tensor(rig->dtype, batch, rig->heads, queries, rig->head_size, place->odd),
        .key = new_tensor(rig->dtype, batch, rig->key_heads, keys, rig->head_size, place->odd),
        .value = new_tensor(rig->dtype, batch, rig->key_heads, keys, rig->value_size, place->odd),
        .out = new_tensor(rig->dtype, batch, rig->heads, queries, rig->value_size, place->odd),
        .causal = place->causal,
        .scale = t->pattern.scale};
    fill_input(t, place, QUERY, &args.query);
    fill_input(t, place, KEY, &args.key);
    fill_input(t, place, VALUE, &args.value);
    if (place->mask) {
        args.mask = new_tensor(place->mask, batch, t->pattern.biased ? rig->heads : 1,
                               place->causal ? 1 : queries, keys, place->odd);
        fill_mask(t, place, &args.mask);
    }
    rig->run(rig, args);
    free(args.query.data);
    free(args.key.data);
    free(args.value.data);
    free(args.mask.data);
    return args.out;
}

static uint32_t bits_at(const kmint_tensor4 *out, row at, int column) {
    const size_t bytes = (size_t)km_dtype_bytes(out->dtype);
    uint32_t bits = 0;
    memcpy(&bits, (const char *)out->data + (at.offset + (size_t)(column * out->strides[3])) * bytes, bytes);
    return bits;
}

static uint32_t *known_bits(const trial *t, int head, int query) {
    return t->bits + ((size_t)head * (size_t)t->rig->length + (size_t)query) * (size_t)t->rig->value_size;
}

/* The weights and the result are each rounded once to the dtype. FP32's error is that of its logits. */
static int count_inaccurate(const trial *t, int head, int query) {
    const km_attention_rig *rig = t->rig;
    const int key_head = head / (rig->heads / rig->key_heads);
    const double scale = t->pattern.scale != 0 ? t->pattern.scale : 1 / sqrt(rig->head_size);
    double sums[256] = {0}, sizes[256] = {0}, total = 0;
    double largest = -INFINITY;
    for (int key = 0; key <= query; key++) {
        if (!sees(t, query, key))
            continue;
        const float *q = input_row(t, QUERY, head, query), *k = input_row(t, KEY, key_head, key);
        const float *v = input_row(t, VALUE, key_head, key);
        double score = 0;
        for (int i = 0; i < rig->head_size; i++)
            score += (double)q[i] * k[i];
        const double logit = score * scale + bias_of(t, head, query, key);
        const double earlier = exp(fmin(largest - logit, 0)), weight = exp(fmin(logit - largest, 0));
        largest = fmax(largest, logit);
        total = total * earlier + weight;
        for (int i = 0; i < rig->value_size; i++) {
            sums[i] = sums[i] * earlier + weight * v[i];
            sizes[i] = sizes[i] * earlier + weight * fabs((double)v[i]);
        }
    }
    const double unit = rig->dtype == KMINT_BF16 ? 0x1p-8 : rig->dtype == KMINT_F16 ? 0x1p-11 : 0x1p-17;
    int wrong = 0;
    for (int i = 0; i < rig->value_size; i++) {
        const double error = km_decode(rig->dtype, known_bits(t, head, query)[i]) - sums[i] / total;
        wrong += !(fabs(error) <= unit * (sizes[i] + 2 * fabs(sums[i])) / total + 1e-7);
    }
    return wrong;
}

/* Some keys are long, so that a row's largest logit grows in leaps. */
static void draw_inputs(trial *t) {
    uint64_t state = (uint64_t)t->rig->length;
    for (int input = QUERY; input <= VALUE; input++) {
        const size_t size = (size_t)size_of(t, input),
                     count = (size_t)(t->rig->heads * t->rig->length) * size;
        t->inputs[input] = malloc(count * sizeof(float));
        for (size_t i = 0; i < count; i++) {
            const double value = km_random_normal(&state) * (input == KEY && i / size % 19 == 18 ? 6 : 1);
            t->inputs[input][i] = (float)km_decode(t->rig->dtype, km_encode(t->rig->dtype, value));
        }
    }
}

static void record(const trial *t, const placement *alone) {
    const kmint_tensor4 out = attend(t, alone);
    int wrong = 0;
    for (int64_t i = 0; i < rows_of(&out); i++) {
        const row at = row_at(&out, i);
        for (int column = 0; column < t->rig->value_size; column++)
            known_bits(t, at.head, at.position)[column] = bits_at(&out, at, column);
        wrong += count_inaccurate(t, at.head, at.position);
    }
    cr_expect_eq(wrong, 0, "%s: %d values are too far from FP64", alone->name, wrong);
    free(out.data);
}

/* A query of padding that a boolean mask leaves no key must give zeros. */
static void compare(const trial *t, const placement *place) {
    const kmint_tensor4 out = attend(t, place);
    int wrong = 0;
    for (int64_t i = 0; i < rows_of(&out); i++) {
        const row at = row_at(&out, i);
        const int query = query_at(t, place, at.entry, at.position).index;
        if (query == PADDING && (place->causal || place->mask != KMINT_BOOL))
            continue;
        for (int column = 0; column < t->rig->value_size; column++)
            wrong +=
                bits_at(&out, at, column) != (query == PADDING ? 0 : known_bits(t, at.head, query)[column]);
    }
    cr_expect_eq(wrong, 0, "%s: %d values differ from those of the sequence alone", place->name, wrong);
    free(out.data);
}

/* The first placement is the sequence alone. */
static void check(const km_attention_rig *rig, pattern seen, const placement *places, size_t count) {
    trial t = {.rig = rig, .pattern = seen};
    t.bits = calloc((size_t)rig->heads * (size_t)(rig->length * rig->value_size), sizeof *t.bits);
    draw_inputs(&t);
    record(&t, places);
    for (size_t i = 1; i < count; i++)
        compare(&t, places + i);
    for (int input = QUERY; input <= VALUE; input++)
        free(t.inputs[input]);
    free(t.bits);
}

void km_check_causal_attention(const km_attention_rig *rig) {
    const int last = rig->length - 1;
    const placement places[] = {
        {"causal", .causal = true},
        {"right padding", .after = 5, .causal = true, .stale = NAN},
        {"padding", .before = 21, .after = 7, .batched = true, .mask = KMINT_BOOL, .stale = NAN},
        {"causal with padded keys", .before = 5, .causal = true, .mask = KMINT_BOOL, .stale = INFINITY},
        {"packing", .packed = true, .before = 2, .mask = KMINT_BOOL, .stale = 60000},
        {"packing in a batch", .packed = true, .after = 3, .batched = true, .mask = KMINT_BOOL, .stale = NAN},
        {"a chunk", .first_query = last / 2, .queries = 19, .before = 9, .mask = KMINT_BOOL},
        {"decoding", .first_query = last, .queries = 1},
        {"a static cache", .first_query = last - 3, .queries = 1, .before = 13, .after = 99, .batched = true,
         .mask = KMINT_BOOL, .stale = NAN},
        {"odd strides", .before = 1, .after = 3, .batched = true, .odd = true, .mask = KMINT_BOOL},
    };
    check(rig, (pattern){0}, places, KM_COUNT(places));
}

void km_check_windowed_attention(const km_attention_rig *rig) {
    const int window = rig->length / 2, last = rig->length - 1;
    const placement places[] = {
        {"a window", .mask = KMINT_BOOL},
        {"a padded window", .before = 11, .mask = KMINT_BOOL, .stale = NAN},
        {"a window's last keys", .first_query = last, .queries = 1, .first_key = rig->length - window},
        {"a chunk of a window", .first_query = last - 2, .queries = 3, .first_key = 5, .mask = KMINT_BOOL},
    };
    check(rig, (pattern){.window = window}, places, KM_COUNT(places));
}

void km_check_attention_with_holes(const km_attention_rig *rig) {
    const int last = rig->length - 1;
    const placement places[] = {
        {"holes", .mask = KMINT_BOOL},
        {"large values in holes", .before = 6, .mask = KMINT_BOOL, .stale = -60000},
        {"NaN in holes", .first_query = last - 8, .queries = 9, .before = 3, .mask = KMINT_BOOL,
         .stale = NAN},
        {"NaN in the holes of a padded prompt", .after = 3, .mask = KMINT_BOOL, .stale = NAN},
        {"infinity in holes", .first_query = last, .queries = 1, .mask = KMINT_BOOL, .stale = INFINITY},
    };
    check(rig, (pattern){.holes = true}, places, KM_COUNT(places));
}

void km_check_additive_attention(const km_attention_rig *rig) {
    const double lowest = km_decode(rig->dtype, km_encode(rig->dtype, -INFINITY) - 1);
    const placement unbiased[] = {
        {"causal", .causal = true},
        {"the lowest value", .before = 7, .mask = rig->dtype, .hidden = lowest},
        {"-10000", .before = 10, .mask = rig->dtype, .hidden = -10000},
    };
    check(rig, (pattern){0}, unbiased, KM_COUNT(unbiased));
    const placement biased[] = {
        {"a bias", .mask = rig->dtype, .hidden = -INFINITY},
        {"a padded bias", .before = 7, .after = 3, .batched = true, .mask = rig->dtype, .hidden = lowest},
        {"a bias in FP32", .first_query = rig->length - 1, .queries = 1, .before = 1, .mask = KMINT_F32,
         .hidden = -1e9, .stale = NAN},
    };
    check(rig, (pattern){.biased = true}, biased, KM_COUNT(biased));
}

void km_check_attention_scales(const km_attention_rig *rig) {
    const placement places[] = {
        {"causal", .causal = true},
        {"decoding", .first_query = rig->length - 1, .queries = 1},
        {"packing", .packed = true, .after = 3, .batched = true, .mask = KMINT_BOOL},
    };
    check(rig, (pattern){.scale = -0.2F}, places, KM_COUNT(places));
    check(rig, (pattern){.scale = 1e12F}, places, KM_COUNT(places));
}
