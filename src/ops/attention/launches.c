/* Turns attention's argument into launches: it decides which requests may be split by segments of keys, and
 * which kind of tile runs. No choice here changes a bit of the result. */
#include "ops/attention/attention.h"

#include "attention/params.h"
#include "base/util.h"

#include <string.h>

_Static_assert(sizeof(km_attention_params) <= KM_MAX_PARAMS_BYTES, "a call has room for the argument");

/* The workspace has at most this size, of which a little goes to aligning its pieces. */
enum { MOST_WORKSPACE_BYTES = 128000000, ALIGNMENT_BYTES = 512 };

enum { NOMINAL_SMS = 132, TALL_TILE_ROWS = 128 };

/* Where the tiles fill the GPU anyway, only decodes and verifications, up to this long, are split. */
enum { MOST_VERIFIED_QUERIES = 16 };

/* The merge has threads for this many rows at most, which keeps its grid within every vendor's limit. */
enum { MOST_MERGED_ROWS = 1 << 22 };

/* The most queries that a request may have and be split, or 0 if none is to be. */
static int64_t split_queries_of(const km_attention_params *p, km_attention_load load) {
    const int64_t sets_of_keys = (int64_t)p->batch * p->key_heads.value;
    const bool is_windowed = p->window < load.max_keys;
    if (km_min(p->window, load.max_keys) <= KM_SEGMENT_KEYS || (is_windowed && sets_of_keys >= NOMINAL_SMS))
        return 0;
    const int64_t most_tiles =
        (km_ceil_div(load.tokens * p->group.value, TALL_TILE_ROWS) + p->batch - 1) * p->key_heads.value;
    const int64_t queries =
        most_tiles < NOMINAL_SMS / 2 ? load.max_queries : km_min(load.max_queries, MOST_VERIFIED_QUERIES);
    const int64_t fewest_queries = load.tokens - (p->batch - 1) * load.max_queries;
    return fewest_queries > queries || queries * p->heads > MOST_MERGED_ROWS / p->batch ? 0 : queries;
}

/* Whole requests need no merge, and keep the memory busy as long as most SMs have one in every round. This is
 * how many as long as the longest it takes, or 0 if there are not so many. */
static int64_t even_requests_of(const km_attention_params *p, km_attention_load load) {
    const int64_t places = km_round_up((int64_t)p->batch * p->key_heads.value, NOMINAL_SMS);
    const int64_t requests = km_ceil_div(places * 4 / 5, p->key_heads.value);
    return requests <= p->batch && load.max_queries * p->group.value <= KM_MEDIUM_TILE_ROWS ? requests : 0;
}

/* Whether a call may fold segments whose sums have no room on the chip. Short tiles fold in registers. Only
 * the device knows the lengths of paged and packed requests. */
static bool needs_folded_sums(const int32_t *field, const km_attention_params *p, km_attention_load load) {
    const bool is_dense = !p->lengths.data && !p->starts.data;
    return km_max(field[KM_ATTENTION_HEAD_SIZE], field[KM_ATTENTION_VALUE_SIZE]) > KM_WIDEST_SHARED_FOLD &&
           load.max_queries * p->group.value > KM_SHORT_TILE_ROWS &&
           !(is_dense && p->bounds.keys <= KM_SEGMENT_KEYS);
}

void km_attention_take_workspace(km_sequence *sequence, km_attention_params *p, km_attention_load load) {
    const int64_t pitch = KM_PARTIAL_PITCH((int64_t)sequence->entry.field[KM_ATTENTION_VALUE_SIZE]);
    if (needs_folded_sums(sequence->entry.field, p, load))
        p->folded_sums = km_sequence_take(sequence, km_min(pitch, 256) * KM_MOST_ATTENTION_BLOCKS *
                                                        TALL_TILE_ROWS * (int64_t)sizeof(float));
    p->split_queries = (int)split_queries_of(p, load);
    p->whole_segments = (int)km_max(1, (int64_t)p->batch * p->key_heads.value / NOMINAL_SMS / 2);
    p->even_requests = (int)even_requests_of(p, load);

    /* A window may start anywhere in a segment. */
    const int64_t window_keys = (int64_t)p->window + p->split_queries + KM_SEGMENT_KEYS - 2;
    const int64_t segments = km_ceil_div(km_min(load.max_keys, window_keys), KM_SEGMENT_KEYS);
    const int64_t tokens = km_min(load.tokens, (int64_t)p->batch * p->split_queries);
    const int64_t room = km_max(MOST_WORKSPACE_BYTES - ALIGNMENT_BYTES - (int64_t)sequence->taken, 0);
    const int64_t rows = km_min(tokens * p->heads * segments, room / ((pitch + 2) * (int64_t)sizeof(float)));
    if (segments <= p->whole_segments || rows == 0) {
        p->split_queries = 0;
        return;
    }
    p->partial_rows = (unsigned)rows;
    p->partial_sums = km_sequence_take(sequence, rows * pitch * (int64_t)sizeof(float));
    p->partial_states = km_sequence_take(sequence, rows * (int64_t)sizeof(float[2]));
}

/* Whether each row is contiguous, and starts on a multiple of 16 bytes. */
static bool has_aligned_rows(const km_attention_view *view, kmint_dtype dtype) {
    const uint64_t strides = (uint64_t)(view->batch_stride | view->head_stride | view->row_stride);
    return view->column_stride == 1 &&
           ((uintptr_t)view->data | strides * (uint64_t)km_dtype_bytes(dtype)) % 16 == 0;
}

static bool is_aligned(const int32_t *field, const km_attention_params *p) {
    const kmint_dtype dtype = (kmint_dtype)field[KM_ATTENTION_DTYPE], cache = km_attention_cache_dtype(field);
    const bool has_tail = p->query_columns < field[KM_ATTENTION_HEAD_SIZE];
    return km_attention_has_whole_packets(field) && has_aligned_rows(&p->query, dtype) &&
           has_aligned_rows(&p->key, cache) && has_aligned_rows(&p->value, cache) &&
           has_aligned_rows(&p->out, dtype) &&
           (!has_tail || (p->query_columns % 8 == 0 && has_aligned_rows(&p->query_tail, dtype)));
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b ? common_divisor(b, a % b) : a;
}

/* False if 32 bits cannot number every row of these keys or values. */
static bool number_rows(const km_attention_params *p, const km_attention_view *view, kmint_dtype dtype,
                        km_row_numbering *numbering) {
    const bool is_paged = p->lengths.data != NULL;
    const int64_t batches = is_paged ? (int64_t)p->last_page + 1 : p->batch;
    const int64_t rows = is_paged ? (int64_t)p->page_size.value : p->bounds.keys;
    const int64_t unit = km_max(common_divisor(view->batch_stride, view->row_stride), 1);
    const int64_t unit_bytes = unit * km_dtype_bytes(dtype);
    const int64_t batch_units = view->batch_stride / unit, row_units = view->row_stride / unit;
    *numbering = (km_row_numbering){(unsigned)unit_bytes, (unsigned)batch_units, (unsigned)row_units};
    return unit_bytes <= INT32_MAX && (batches - 1) * batch_units + (rows - 1) * row_units < UINT32_MAX;
}

static km_attention_kernel choose_tiles(const int32_t *field, km_attention_params *p,
                                        km_attention_load load) {
    const kmint_dtype cache = km_attention_cache_dtype(field);
    const int64_t rows = load.max_queries * p->group.value;
    const bool is_unusual = p->bounds.keys == 0 || p->scale <= 0 || p->key_repeats != p->value_repeats;
    if ((!p->folded_sums && needs_folded_sums(field, p, load)) || is_unusual || !is_aligned(field, p) ||
        !number_rows(p, &p->key, cache, &p->key_rows) || !number_rows(p, &p->value, cache, &p->value_rows))
        return rows <= 2 * (int64_t)KM_SHORT_TILE_ROWS ? KM_ATTENTION_GENERAL_SHORT_TILES
                                                       : KM_ATTENTION_GENERAL_TILES;
    if (rows <= KM_SHORT_TILE_ROWS)
        return KM_ATTENTION_SHORT_TILES;
    return rows <= KM_MEDIUM_TILE_ROWS ? KM_ATTENTION_MEDIUM_TILES : KM_ATTENTION_TALL_TILES;
}

void km_attention_add_kernel(km_sequence *sequence, const km_attention_params *p, km_attention_kernel kernel,
                             kmint_dtype mask_dtype) {
    km_call *call = &sequence->calls[sequence->count++];
    call->empty = false;
    call->problem = sequence->entry;
    call->problem.op = KM_OP_ATTENTION_PART;
    call->problem.field[KM_ATTENTION_MASK_DTYPE] = mask_dtype;
    call->problem.field[KM_ATTENTION_KERNEL] = kernel;
    memcpy(call->params, p, sizeof *p);
}

void km_attention_add_launches(km_sequence *sequence, km_attention_params *p, km_attention_load load) {
    km_attention_add_kernel(sequence, p, choose_tiles(sequence->entry.field, p, load), KMINT_DTYPE_NONE);
    if (p->split_queries > 0)
        km_attention_add_kernel(sequence, p, KM_ATTENTION_MERGE, KMINT_DTYPE_NONE);
}
