/* The rotary embedding on the emulator has the bits of its formula, in every layout. */
#include "emulator.h"

#include "base/util.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_TOKENS = 1200, QUERY_HEADS = 5, KEY_HEADS = 2, VALUES = QUERY_HEADS + KEY_HEADS };
enum { HEADS = VALUES + KEY_HEADS, LENGTH = 9, SLOTS = 7, UNWRITTEN = 77 };

static int64_t wide_positions[MOST_TOKENS], wide_slots[MOST_TOKENS];
static int32_t narrow_positions[MOST_TOKENS], narrow_slots[MOST_TOKENS];

/* Some positions are outside the table, and most slots outside the cache. */
static void fill_indices(void) {
    static const int32_t positions[] = {3, 0, LENGTH - 1, LENGTH, -1}, slots[] = {SLOTS - 1, -1, SLOTS, 2, 0};
    for (size_t i = 0; i < MOST_TOKENS; i++) {
        wide_positions[i] = narrow_positions[i] = positions[i % KM_COUNT(positions)];
        wide_slots[i] = narrow_slots[i] = i < KM_COUNT(slots) ? slots[i] : -1;
    }
}

TestSuite(emulated_rotary, .init = fill_indices);

typedef struct shape {
    int64_t tokens, width, rotary_width;
} shape;

static void *random_values(kmint_dtype dtype, int64_t count, uint64_t seed) {
    void *data = km_emulated_memory((size_t)(count * km_dtype_bytes(dtype)));
    for (int64_t i = 0; i < count; i++)
        km_put(data, dtype, (size_t)i, km_random_normal(&seed));
    return data;
}

static kmint_tensor heads_of(char *fused, kmint_dtype dtype, shape s, int64_t first, int64_t heads) {
    return (kmint_tensor){fused + first * s.width * km_dtype_bytes(dtype),
                          dtype,
                          3,
                          {s.tokens, heads, s.width},
                          {HEADS * s.width, s.width, 1}};
}

/* Element `i` of the fused tensor after the call. Its last heads, the values, stay as they are. */
static double expected(const kmint_rotary_args *args, const void *before, int64_t i) {
    const kmint_dtype dtype = args->query.dtype;
    const int64_t width = args->query.shape[2], pairs = args->table.shape[1] / 2;
    const int64_t column = i % width, position = wide_positions[i / width / HEADS];
    const float own = (float)km_get(before, dtype, (size_t)i);
    if (column >= 2 * pairs || i / width % HEADS >= VALUES)
        return own;
    if (position < 0 || position >= LENGTH)
        return NAN;
    const bool is_second = args->interleaved ? column % 2 : column >= pairs;
    const int64_t apart = args->interleaved ? 1 : pairs,
                  pair = args->interleaved ? column / 2 : column % pairs;
    const float other = (float)km_get(before, dtype, (size_t)(is_second ? i - apart : i + apart));
    const float *angle = (const float *)args->table.data + position * 2 * pairs + pair;
    const float cross = other * angle[pairs];
    return km_decode(dtype,
                     km_encode(dtype, fmaf(own, angle[0], is_second != args->inverse ? cross : -cross)));
}

static kmint_tensor new_cache(kmint_dtype dtype, int64_t width) {
    const int64_t slot = KEY_HEADS * width;
    void *data = km_emulated_memory((size_t)(SLOTS * slot * km_dtype_bytes(dtype)));
    for (int64_t i = 0; i < SLOTS * slot; i++)
        km_put(data, dtype, (size_t)i, UNWRITTEN);
    return (kmint_tensor){data, dtype, 3, {SLOTS, KEY_HEADS, width}, {slot, width, 1}};
}

static bool differ(double found, double wanted) {
    return isnan(wanted) ? !isnan(found) : found != wanted;
}

/* Counts the elements of a cache that are not those of `heads` in the tokens' slots, or unwritten elsewhere.
 */
static int count_miscached(const kmint_tensor *cache, const kmint_tensor *heads) {
    int wrong = 0;
    for (int64_t i = 0, slot = cache->strides[0]; cache->data && i < SLOTS * slot; i++) {
        double wanted = UNWRITTEN;
        for (int token = 0; token < heads->shape[0]; token++)
            if (wide_slots[token] == i / slot)
                wanted = km_get(heads->data, heads->dtype, (size_t)(token * heads->strides[0] + i % slot));
        wrong += differ(km_get(cache->data, cache->dtype, (size_t)i), wanted);
    }
    return wrong;
}

static void check(const char *target, kmint_dtype dtype, shape s, int variant) {
    const int64_t count = s.width * HEADS * s.tokens;
    const bool in_place = variant & 2;
    char *before = random_values(dtype, count, 1), *after = random_values(dtype, count, 1);
    for (int64_t i = 0; !in_place && i < count; i++)
        if (i / s.width % HEADS < VALUES)
            km_put(after, dtype, (size_t)i, UNWRITTEN);
    char *input = in_place ? after : before;
    kmint_rotary_args args = {.size = sizeof args,
                              .query = heads_of(input, dtype, s, 0, QUERY_HEADS),
                              .key = heads_of(input, dtype, s, QUERY_HEADS, KEY_HEADS),
                              .positions = in_place ? kmint_vector(wide_positions, KMINT_I64, s.tokens)
                                                    : kmint_vector(narrow_positions, KMINT_I32, s.tokens),
                              .table = kmint_matrix(random_values(KMINT_F32, LENGTH * s.rotary_width, 2),
                                                    KMINT_F32, LENGTH, s.rotary_width),
                              .query_out = heads_of(after, dtype, s, 0, QUERY_HEADS),
                              .key_out = heads_of(after, dtype, s, QUERY_HEADS, KEY_HEADS),
                              .interleaved = variant & 1,
                              .inverse = variant >> 2 & 1};
    if (variant & 8) {
        args.value = heads_of(input, dtype, s, VALUES, KEY_HEADS);
        args.slots = args.inverse ? kmint_vector(wide_slots, KMINT_I64, s.tokens)
                                  : kmint_vector(narrow_slots, KMINT_I32, s.tokens);
        args.key_cache = new_cache(dtype, s.width);
        args.value_cache = new_cache(dtype, s.width);
    }
    km_emulate(KM_OP_ROTARY, &args, (km_emulation){.target = target, .reversed = args.inverse});
    int wrong =
        count_miscached(&args.key_cache, &args.key_out) + count_miscached(&args.value_cache, &args.value);
    for (int64_t i = 0; i < count; i++)
        wrong += differ(km_get(after, dtype, (size_t)i), expected(&args, before, i));
    cr_expect_eq(wrong, 0, "%s, %ld of %ld columns, variant %d: %d wrong", target, s.rotary_width, s.width,
                 variant, wrong);
    free(before);
    free(after);
    free(args.table.data);
    free(args.key_cache.data);
    free(args.value_cache.data);
}

static void check_shapes(const char *target, kmint_dtype dtype) {
    /* Whole runs; idle lanes and unturned columns; partial runs; a single pair; several steps. */
    static const shape shapes[] = {{5, 128, 128}, {5, 192, 48}, {5, 80, 20},
                                   {5, 21, 18},   {5, 2, 2},    {5, 1056, 1040}};
    for (size_t i = 0; i < KM_COUNT(shapes); i++)
        for (int variant = 0; variant < 16; variant++)
            check(target, dtype, shapes[i], variant);
    /* With this many tokens, a team takes several heads. */
    for (int variant = 1; variant < 16; variant += 3) {
        check(target, dtype, (shape){MOST_TOKENS, 24, 16}, variant);
        check(target, dtype, (shape){MOST_TOKENS, 21, 18}, variant);
    }
}

Test(emulated_rotary, warp_32) {
    check_shapes("sm_80", KMINT_BF16);
}

Test(emulated_rotary, warp_64) {
    check_shapes("gfx942", KMINT_F32);
}
