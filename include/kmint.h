/* kmint: just-in-time GPU kernels whose bits do not depend on the batch.
 *
 * An op's first call with a new shape or dtype finds its kernel in the cache, or compiles it, and loads it.
 * After that a call is only a launch: no lock, allocation, I/O or synchronisation. Ops run asynchronously
 * on `stream` (a CUstream, cudaStream_t or hipStream_t; NULL is the default stream) in the calling thread's
 * current device context, and may be captured in a graph, the first call included.
 *
 * Ownership: kmint keeps no pointer that it is given, except the log callback and its argument.
 * Threads:   any number of threads may share a kmint_context; only kmint_destroy must run alone.
 * Structs:   set `size` to the struct's sizeof. Zero is the default of every other field. Structs grow only
 *            at the end, and a program that was built with an older, shorter one keeps working.
 */
#ifndef KMINT_H
#define KMINT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KMINT_API __attribute__((visibility("default")))

/* ---- Versions and errors ---- */

typedef enum kmint_status {
    KMINT_OK = 0,
    KMINT_ERROR_INVALID,     /* an argument or a file breaks a rule */
    KMINT_ERROR_UNSUPPORTED, /* well formed, but not offered for this dtype or architecture */
    KMINT_ERROR_NO_DEVICE,   /* no driver, no GPU or no current device context */
    KMINT_ERROR_NO_COMPILER, /* a kernel is not cached, and NVRTC or hipRTC was not found */
    KMINT_ERROR_COMPILE,     /* the compiler failed; the message holds its log */
    KMINT_ERROR_NOT_CACHED,  /* a kernel is not cached, and compiling is forbidden */
    KMINT_ERROR_DRIVER,      /* the driver refused to load or launch */
    KMINT_ERROR_CACHE,       /* the cache could not be read or written; ops never return this */
    KMINT_ERROR_MEMORY
} kmint_status;

/* The message of this thread's latest failure. It is valid until the thread's next kmint call. */
KMINT_API const char *kmint_last_error(void);

KMINT_API const char *kmint_version(void);

/* Changes whenever any bit of any op's result does. */
KMINT_API int kmint_numerics_version(void);

/* ---- Contexts ---- */

typedef enum kmint_log_level {
    KMINT_LOG_DEFAULT = 0,
    KMINT_LOG_OFF,
    KMINT_LOG_WARNING, /* cache faults and missing kernels that kmint worked around */
    KMINT_LOG_INFO,    /* also each compile */
    KMINT_LOG_DEBUG    /* also each hit and load */
} kmint_log_level;

/* Receives one line, without its newline, on any thread. It must not call kmint. */
typedef void (*kmint_log_fn)(void *user, kmint_log_level level, const char *line);

typedef enum kmint_compile_mode {
    KMINT_COMPILE_DEFAULT = 0,
    KMINT_COMPILE_ON_MISS, /* only the kernels that a call or a preload needs */
    KMINT_COMPILE_NEVER,
    KMINT_COMPILE_AHEAD /* also, in the background, a missed shape's kernels for other batch sizes */
} kmint_compile_mode;

/* A field left zero takes its value from the environment variable named beside it. */
typedef struct kmint_options {
    size_t size;
    const char *cache;          /* KMINT_CACHE: the writable cache's folder */
    const char *packs;          /* KMINT_PACKS: colon-separated pack files; "" for none */
    const char *remote;         /* KMINT_REMOTE: a redis:// URL; "" for none */
    uint64_t cache_bytes;       /* KMINT_CACHE_SIZE: the cache's cap; 2 GiB by default */
    kmint_compile_mode compile; /* KMINT_COMPILE; ahead by default */
    kmint_log_level log_level;  /* KMINT_LOG; warnings by default */
    kmint_log_fn log;           /* standard error by default */
    void *log_user;
} kmint_options;

/* Cache settings and loaded kernels. One context serves every device; a process may hold several. */
typedef struct kmint_context kmint_context;

/* `options` may be NULL. Touches neither the GPU nor the compiler. */
KMINT_API kmint_status kmint_create(const kmint_options *options, kmint_context **context);

/* Unloads the context's kernels: finish their launches and destroy graphs that hold them first. */
KMINT_API void kmint_destroy(kmint_context *context);

/* Loads every kernel of a manifest onto the current device, compiling the missing ones on all cores. Loading
 * waits for all running kernels, so a server should call this before it serves. Unlike a call, this fails
 * where a kernel is missing and cannot be compiled, even if a more general one is there. */
KMINT_API kmint_status kmint_preload(kmint_context *context, const char *manifest_path);
KMINT_API kmint_status kmint_preload_json(kmint_context *context, const char *manifest_text);

/* Counts since kmint_create. Repeated calls of a loaded kernel count nowhere. */
typedef struct kmint_stats {
    size_t size;
    uint64_t loaded; /* kernels loaded onto a device */
    uint64_t pack_hits;
    uint64_t cache_hits;
    uint64_t remote_hits;
    uint64_t misses_absent;      /* no entry has the key */
    uint64_t misses_compiler;    /* only another build of the compiler made one */
    uint64_t misses_damaged;     /* the entry failed its checksum */
    uint64_t misses_unavailable; /* the cache could not be opened or read */
    uint64_t compiled;
    uint64_t store_failures; /* compiled, but not written to the cache */
    double compile_seconds;
    uint64_t fallbacks; /* manifest entries whose missing kernels a slower, general one has stood in for */
} kmint_stats;

KMINT_API kmint_status kmint_get_stats(const kmint_context *context, kmint_stats *stats);

/* ---- Tensors ---- */

typedef enum kmint_dtype {
    KMINT_DTYPE_NONE = 0,
    KMINT_F32,
    KMINT_F16,
    KMINT_BF16,
    KMINT_E4M3, /* OCP FP8, PyTorch's float8_e4m3fn */
    KMINT_E5M2,
    KMINT_E4M3FNUZ, /* gfx942's FP8 */
    KMINT_E5M2FNUZ,
    KMINT_I64,
    KMINT_I32,
    KMINT_U8,
    KMINT_BOOL /* one byte, 0 or 1 */
} kmint_dtype;

/* A view of device memory. Strides count elements and are not negative. An all-zero tensor stands for an
 * optional operand that is absent. This is a value that other structs embed, so it never grows. */
typedef struct kmint_tensor {
    void *data;
    kmint_dtype dtype;
    int32_t rank; /* 0 to 3 */
    int64_t shape[3];
    int64_t strides[3];
} kmint_tensor;

/* The same, with room for four dimensions. */
typedef struct kmint_tensor4 {
    void *data;
    kmint_dtype dtype;
    int32_t rank; /* 0 to 4 */
    int64_t shape[4];
    int64_t strides[4];
} kmint_tensor4;

static inline kmint_tensor kmint_vector(const void *data, kmint_dtype dtype, int64_t length) {
    kmint_tensor vector = {(void *)data, dtype, 1, {length, 0, 0}, {1, 0, 0}};
    return vector;
}

/* A packed row-major matrix. */
static inline kmint_tensor kmint_matrix(const void *data, kmint_dtype dtype, int64_t rows, int64_t columns) {
    kmint_tensor matrix = {(void *)data, dtype, 2, {rows, columns, 0}, {columns, 1, 0}};
    return matrix;
}

/* `batch` packed row-major matrices, one after another. */
static inline kmint_tensor kmint_matrices(const void *data, kmint_dtype dtype, int64_t batch, int64_t rows,
                                          int64_t columns) {
    kmint_tensor matrices = {(void *)data, dtype, 3, {batch, rows, columns}, {rows * columns, columns, 1}};
    return matrices;
}

/* The same memory with its last two dimensions exchanged. */
static inline kmint_tensor kmint_transposed(kmint_tensor tensor) {
    kmint_tensor view = tensor;
    if (tensor.rank == 2 || tensor.rank == 3) {
        const int last = tensor.rank - 1;
        view.shape[last] = tensor.shape[last - 1];
        view.shape[last - 1] = tensor.shape[last];
        view.strides[last] = tensor.strides[last - 1];
        view.strides[last - 1] = tensor.strides[last];
    }
    return view;
}

/* The function that gates: activation(gate) * up. The two clamped kinds take min(gate, limit), and up clamped
 * to within limit of zero. A `limit` of zero stands for the model's own, and the other kinds take none. */
typedef enum kmint_activation {
    KMINT_ACTIVATION_NONE = 0,
    KMINT_ACTIVATION_SILU,
    KMINT_ACTIVATION_GELU_TANH,
    KMINT_ACTIVATION_GELU,         /* the exact form */
    KMINT_ACTIVATION_CLAMPED_SILU, /* DeepSeek-V4's, whose limit is 10 */
    /* gate * sigmoid(1.702 * gate) * (up + 1), clamped at 7. Gate and up are not the two halves: they
     * alternate, gate first, as in gpt-oss's checkpoints. */
    KMINT_ACTIVATION_GPT_OSS
} kmint_activation;

/* ---- Matrix products ---- */

/* Which of the last two dimensions of b's scales runs along N. */
typedef enum kmint_scale_layout {
    KMINT_SCALE_LAYOUT_DEFAULT =
        0,                 /* as their shape and strides show; where these leave a doubt, they are refused */
    KMINT_SCALE_LAYOUT_NK, /* as a checkpoint holds them, beside its [N, K] weight */
    KMINT_SCALE_LAYOUT_KN  /* as b's own dimensions, and as torch._scaled_mm takes them */
} kmint_scale_layout;

/* out = a @ b + bias, summed in FP32 and rounded once.
 *
 * Any strides are honoured, and each size may be anything from 0 to 2^31 - 1024. An operand of rank 2, or
 * with a batch of 1, is shared by the whole batch. `out` must overlap neither itself nor an input.
 *
 *   a and b          out                 scales
 *   BF16 or FP16     the same, or FP32   none
 *   FP32             FP32                none
 *   FP8, any pair    BF16, FP16 or FP32  both, in FP32
 *
 * Scales are read on the device at each launch. Those of rank 2 may have a leading batch dimension.
 *
 *   scaling          a_scale              b_scale
 *   per tensor       [] or [1]            [] or [1]
 *   per row, column  [M] or [M, 1]        [N], [1, N] or [N, 1]   (either pairs with a per-tensor scale)
 *   per block        [M, ceil(K / 128)]   [ceil(N / 128), ceil(K / 128)], or its transpose
 *
 * Square block scales are read as [N, K] if they are laid out as b is: with K contiguous in both, or N in
 * both. Otherwise set b_scale_layout.
 */
typedef struct kmint_gemm_args {
    size_t size;
    kmint_tensor a;    /* [M, K] or [batch, M, K] */
    kmint_tensor b;    /* [K, N] or [batch, K, N]; for a linear layer, the transposed [N, K] weight */
    kmint_tensor out;  /* [M, N] or [batch, M, N] */
    kmint_tensor bias; /* optional: [N] in BF16, FP16 or FP32 */
    kmint_tensor a_scale;
    kmint_tensor b_scale;
    int32_t open_shape; /* nonzero where N or K follows the data: a few kernels then serve all their values,
                           with the same bits */
    int32_t unused;     /* padding in release 0.1.0, and so never read */
    kmint_scale_layout b_scale_layout;
    /* Optional: out is activation(gate) * up, with N / 2 columns, where the gate is the product's first half.
     * Both halves are first rounded to out's dtype. With block scales, N must be a multiple of 256. */
    kmint_activation activation;
    float limit; /* of a clamped activation */
} kmint_gemm_args;

KMINT_API kmint_status kmint_gemm(kmint_context *context, const kmint_gemm_args *args, void *stream);

/* kmint_gemm for FP8 operands with nothing but their scales. */
KMINT_API kmint_status kmint_bmm_fp8(kmint_context *context, kmint_tensor a, kmint_tensor b,
                                     kmint_tensor a_scale, kmint_tensor b_scale, kmint_tensor out,
                                     void *stream);

/* Quantises each row, or each group of 128 columns, with the scale that maps its largest magnitude to the
 * FP8 type's largest value, so that input is about out * scales. The shape of `scales` chooses which. */
typedef struct kmint_quantize_args {
    size_t size;
    kmint_tensor input;  /* [rows, K] or [batch, rows, K] in BF16, FP16 or FP32 */
    kmint_tensor out;    /* the same shape in FP8 */
    kmint_tensor scales; /* FP32: the same shape with a last size of 1 or ceil(K / 128) */
    /* In place of `scales`: an FP32 [] or [1] that is read at each launch. Values beyond its range saturate.
     */
    kmint_tensor static_scale;
    int32_t ue8m0; /* nonzero rounds `scales` up to powers of two */
} kmint_quantize_args;

KMINT_API kmint_status kmint_quantize_fp8(kmint_context *context, const kmint_quantize_args *args,
                                          void *stream);

/* ---- 4-bit weights ---- */

/* What a code stands for. Each value is rounded once, to the dtype of the input that it multiplies. */
typedef enum kmint_weight_format {
    KMINT_WEIGHT_UNPACKED = 0,
    KMINT_WEIGHT_INT4, /* (code - 8) * scale; scales in BF16 or FP16, for groups of 32, 64, 128 or all of K */
    KMINT_WEIGHT_INT4_ZEROS, /* (code - zero) * scale, likewise */
    KMINT_WEIGHT_MXFP4,      /* e2m1(code) * 2^(scale - 127); scales in U8, for groups of 32; 255 is NaN */
    KMINT_WEIGHT_NVFP4       /* e2m1(code) * scale; scales in E4M3, for groups of 16 */
} kmint_weight_format;

/* Packs a weight of [N, K], or experts of [E, N, K], for kmint_linear and kmint_moe. K is a multiple of 16,
 * and of the group. The layout is kmint's own and may change with a release, so pack at load and store
 * nothing. */
typedef struct kmint_pack_weight_args {
    size_t size;
    kmint_tensor codes;  /* U8 [..., N, K / 2], with even k in the low nibble */
    kmint_tensor scales; /* [..., N, K / group] */
    kmint_tensor zeros;  /* for KMINT_WEIGHT_INT4_ZEROS: U8 in the shape of `scales`, from 0 to 15 */
    /* U8 [..., N rounded up to a multiple of 8, kmint_packed_row_bytes], contiguous and aligned to 16 bytes
     */
    kmint_tensor out;
    kmint_weight_format format;
} kmint_pack_weight_args;

KMINT_API kmint_status kmint_pack_weight(kmint_context *context, const kmint_pack_weight_args *args,
                                         void *stream);
KMINT_API kmint_status kmint_packed_row_bytes(kmint_weight_format format, int32_t group, int64_t k,
                                              int64_t *bytes);

/* ---- Layers ---- */

/* These two compute in FP32 and round once, to the input's dtype. They write that result to `out`, or what
 * kmint_quantize_fp8 would make of it to `codes`, or both. Their tensors may have any strides. */

/* out = x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset), where x is the input, or the rounded sum of
 * the input and the residual. `out` and `residual_out` may each be the very view of `input` or of `residual`.
 */
typedef struct kmint_rms_norm_args {
    size_t size;
    kmint_tensor input;        /* [rows, K] or [batch, rows, K] in BF16, FP16 or FP32 */
    kmint_tensor weight;       /* optional: [K] in any of those */
    kmint_tensor out;          /* the input's shape and dtype */
    kmint_tensor residual;     /* optional: the same */
    kmint_tensor residual_out; /* optional: the same, for x */
    kmint_tensor codes; /* FP8; with `scales` or `static_scale`, and `ue8m0`, as in kmint_quantize_args */
    kmint_tensor scales;
    kmint_tensor static_scale;
    float epsilon;
    float weight_offset; /* 1 for Gemma */
    int32_t ue8m0;
    /* Optional, in `weight`'s dtype: it takes that one's place for the last `key_heads` rows of each batch.
     * So one launch norms the query and key heads of a [tokens, heads, K] input. */
    kmint_tensor key_weight;
    int64_t key_heads;
} kmint_rms_norm_args;

KMINT_API kmint_status kmint_rms_norm(kmint_context *context, const kmint_rms_norm_args *args, void *stream);

/* out = activation(gate) * up, where each row of the input is `gate` and then `up`. */
typedef struct kmint_act_and_mul_args {
    size_t size;
    kmint_tensor input; /* [rows, 2 * I] or [batch, rows, 2 * I] in BF16, FP16 or FP32 */
    kmint_tensor out;   /* the input's rows and dtype, and I columns */
    kmint_tensor codes; /* as in kmint_rms_norm_args, like the next two and `ue8m0` */
    kmint_tensor scales;
    kmint_tensor static_scale;
    kmint_activation activation; /* SiLU by default */
    int32_t ue8m0;
    float limit; /* of a clamped activation; it is rounded to the input's dtype */
} kmint_act_and_mul_args;

KMINT_API kmint_status kmint_act_and_mul(kmint_context *context, const kmint_act_and_mul_args *args,
                                         void *stream);

/* The gradient of kmint_act_and_mul's input, given that of its result. It is computed in FP32 and rounded
 * once. A value that the limit clamped gets zero. */
typedef struct kmint_act_and_mul_backward_args {
    size_t size;
    kmint_tensor input;    /* as in kmint_act_and_mul_args, like `activation` and `limit` */
    kmint_tensor gradient; /* the input's rows and dtype, and I columns */
    kmint_tensor out;      /* the input's shape and dtype */
    kmint_activation activation;
    float limit;
} kmint_act_and_mul_backward_args;

KMINT_API kmint_status kmint_act_and_mul_backward(kmint_context *context,
                                                  const kmint_act_and_mul_backward_args *args, void *stream);

/* out = input @ weight.T + bias for an FP8 weight, as kmint_quantize_fp8 and then kmint_gemm. The input is
 * quantised by `input_scale` if there is one, per 128 columns for block scales, and otherwise per row. For
 * a 16-bit weight, or an input that is FP8 already, call kmint_gemm.
 *
 * With a `weight_format`, the weight is what kmint_pack_weight wrote, and the result has the bits of
 * kmint_gemm on the expanded weight. `weight_scale` is then absent, or NVFP4's global scale, per tensor or
 * per row, which multiplies the FP32 sum. `out` has the input's dtype or FP32, and with an activation N is a
 * multiple of 16. */
typedef struct kmint_linear_args {
    size_t size;
    kmint_tensor input;          /* [M, K] in BF16 or FP16 */
    kmint_tensor weight;         /* [N, K] in FP8 */
    kmint_tensor weight_scale;   /* FP32: [] or [1], [N] or [N, 1], or [ceil(N / 128), ceil(K / 128)] */
    kmint_tensor out;            /* [M, N] in BF16, FP16 or FP32; with an activation, [M, N / 2] */
    kmint_tensor workspace;      /* a vector of KMINT_U8, aligned to 16 bytes, which needs no clearing */
    kmint_tensor bias;           /* optional: [N] */
    kmint_tensor input_scale;    /* optional: a static scale, [] or [1] in FP32 */
    kmint_activation activation; /* as in kmint_gemm_args */
    int32_t open_shape;          /* likewise */
    int32_t ue8m0;               /* as in kmint_quantize_args */
    int32_t unused;              /* padding in release 0.2.0, and so never read */
    float limit;                 /* as in kmint_gemm_args */
    /* For a packed weight, what it was packed from: */
    kmint_weight_format weight_format;
    int32_t weight_group;           /* for INT4: 32, 64 or 128, or zero for all of K */
    kmint_dtype weight_scale_dtype; /* for INT4: the dtype of its scales, which must be the input's */
} kmint_linear_args;

KMINT_API kmint_status kmint_linear(kmint_context *context, const kmint_linear_args *args, void *stream);

/* The bytes of workspace that the call needs. It reads no address, and the size never falls as M rises. */
KMINT_API kmint_status kmint_linear_workspace(const kmint_linear_args *args, size_t *bytes);

/* ---- Mixtures of experts ---- */

/* A product for each of up to 1024 groups of rows, with that group's b. Only the device reads how many rows
 * each has. Every element has the bits of kmint_gemm's, whose dtypes these are. Rows that are in no group are
 * not written.
 *
 * Give either `offsets` or `counts`. Values below 0 or above M count as 0 and M, and an offset below an
 * earlier one makes its group empty.
 *
 *   scaling          a_scale                      b_scale
 *   per tensor       [] or [1]                    [], [1] or [E]
 *   per row, column  a's shape with K as 1        [E, N] or [E, N, 1]
 *   per block        with K as ceil(K / 128)      [E, ceil(N / 128), ceil(K / 128)]
 *
 * A per-tensor scale also pairs with one per row or column.
 */
typedef struct kmint_grouped_matmul_args {
    size_t size;
    kmint_tensor a;       /* with offsets [M, K], sorted by group; with counts [E, M, K] */
    kmint_tensor b;       /* [E, K, N] */
    kmint_tensor out;     /* [M, N] or [E, M, N]; with an activation, N / 2 in place of N */
    kmint_tensor offsets; /* I32 [E]: the row at which each group ends, and the next begins */
    kmint_tensor counts;  /* I32 [E]: how many of its M rows each group has */
    kmint_tensor bias;    /* optional: [E, N] in BF16, FP16 or FP32 */
    kmint_tensor a_scale;
    kmint_tensor b_scale;
    int64_t expected_rows; /* of all groups together, if far fewer than a holds; it only affects speed */
    kmint_activation activation; /* as in kmint_gemm_args */
    int32_t unused;              /* padding in release 0.2.0, and so never read */
    float limit;                 /* as in kmint_gemm_args */
} kmint_grouped_matmul_args;

KMINT_API kmint_status kmint_grouped_matmul(kmint_context *context, const kmint_grouped_matmul_args *args,
                                            void *stream);

/* A whole layer of up to 1024 experts. For each of a token's choices, in order,
 *
 *     y = (activation(x @ gate.T) * (x @ up.T)) @ down.T        sum = fma(weight, y, sum)
 *
 * where gate, up, their product and y round to x's dtype, and the FP32 sum rounds once. A choice that is
 * negative, or E or more, adds nothing, whatever its weight.
 *
 * FP8 weights need scales: [E] per tensor, [E, N] or [E, N, 1] per row, or [E, ceil(N / 128), ceil(K / 128)]
 * per block, for a weight of [E, N, K]. Activations are then quantised per 128 columns for block scales, and
 * otherwise per row or by the static scales.
 *
 * Packed weights are as in kmint_linear_args. Their only scales are NVFP4's global ones, [E] or [E, N]. */
typedef struct kmint_moe_args {
    size_t size;
    kmint_tensor x;       /* [tokens, h] in BF16 or FP16 */
    kmint_tensor gate_up; /* [E, 2 I, h], the gate's rows first; in x's dtype or FP8 */
    kmint_tensor down;    /* [E, h, I], in the same dtype */
    kmint_tensor weights; /* [tokens, k] in FP32 */
    kmint_tensor experts; /* [tokens, k] in I32 or I64 */
    kmint_tensor out;     /* [tokens, h] in x's dtype; it may be x itself */
    kmint_tensor workspace;
    kmint_tensor gate_up_scale;
    kmint_tensor down_scale;
    kmint_tensor gate_up_bias;        /* optional: [E, 2 I] */
    kmint_tensor down_bias;           /* optional: [E, h] */
    kmint_tensor gate_up_input_scale; /* optional, both or neither: static scales, [] or [1] */
    kmint_tensor down_input_scale;
    int32_t ue8m0;                     /* nonzero rounds the activations' own scales up to powers of two */
    float scale;                       /* multiplies the FP32 sum before it is rounded; zero stands for 1 */
    kmint_activation activation;       /* SiLU by default */
    int32_t all_experts;               /* on all ranks together, if more than E; it only affects speed */
    float limit;                       /* as in kmint_gemm_args */
    kmint_weight_format weight_format; /* of both weights, like the next two; as in kmint_linear_args */
    int32_t weight_group;
    kmint_dtype weight_scale_dtype;
} kmint_moe_args;

KMINT_API kmint_status kmint_moe(kmint_context *context, const kmint_moe_args *args, void *stream);
KMINT_API kmint_status kmint_moe_workspace(const kmint_moe_args *args, size_t *bytes);

/* ---- Selection and row reductions ---- */

/* The order is that of a stable descending sort of a row: NaN first, and equal values by lowest index. */
typedef struct kmint_select_args {
    size_t size;
    kmint_tensor input;   /* [rows, columns] in FP32, BF16 or FP16: 1 to 2^24 columns, column stride 1 */
    kmint_tensor indices; /* I64 or I32: [rows, k], with k from 1 to 2048; [rows] for kmint_argmax */
    kmint_tensor values;  /* [rows, k]: the input's dtype for kmint_topk, FP32 for kmint_softmax_topk */
    /* For kmint_softmax_topk alone: */
    kmint_tensor temperature;  /* optional: [rows] in FP32; zero or below is greedy */
    int32_t log_probabilities; /* nonzero for the logarithms of the probabilities */
} kmint_select_args;

KMINT_API kmint_status kmint_argmax(kmint_context *context, const kmint_select_args *args, void *stream);
KMINT_API kmint_status kmint_topk(kmint_context *context, const kmint_select_args *args, void *stream);

/* The k best columns with their probabilities under a softmax of the whole row. */
KMINT_API kmint_status kmint_softmax_topk(kmint_context *context, const kmint_select_args *args,
                                          void *stream);

typedef struct kmint_row_args {
    size_t size;
    /* As in kmint_select_args. kmint_row_mean takes any strides. So does a softmax of at most 512 columns,
     * which also takes [batch, rows, columns]. */
    kmint_tensor input;
    kmint_tensor out;   /* the input's dtype or FP32, and its shape; [rows] for kmint_row_mean */
    int32_t open_shape; /* nonzero where the column count follows the data, as in kmint_gemm_args */
} kmint_row_args;

KMINT_API kmint_status kmint_log_softmax(kmint_context *context, const kmint_row_args *args, void *stream);
KMINT_API kmint_status kmint_softmax(kmint_context *context, const kmint_row_args *args, void *stream);

/* The bits of kmint_row_sum with the column count as its divisor. */
KMINT_API kmint_status kmint_row_mean(kmint_context *context, const kmint_row_args *args, void *stream);

/* ---- The rotary embedding ---- */

/* Turns pairs of each head's columns by the angles of the token's position, in FP32, and rounds once. Columns
 * past the table's width are copied. A position outside the table gives NaN. Any strides are honoured. */
typedef struct kmint_rotary_args {
    size_t size;
    kmint_tensor query;     /* [tokens, heads, width] in BF16, FP16 or FP32 */
    kmint_tensor key;       /* optional: [tokens, key_heads, width] in the same dtype */
    kmint_tensor positions; /* [tokens] in I64 or I32 */
    kmint_tensor table;     /* [length, rotary_width] in FP32: a position's cosines, and then its sines */
    kmint_tensor query_out; /* like `query`, or its very view */
    kmint_tensor key_out;   /* likewise, if there is a key */
    int32_t interleaved; /* nonzero pairs adjacent columns; zero pairs column i with i + rotary_width / 2 */
    int32_t inverse;     /* nonzero turns by the opposite angles, which gives the gradient */
    /* Optional, all four or none: the same launch also writes each token's turned key and its value to its
     * slot of a KV cache. A slot outside the cache is skipped. One that several tokens share is undefined. */
    kmint_tensor value;       /* like `key` */
    kmint_tensor slots;       /* [tokens] in I64 or I32 */
    kmint_tensor key_cache;   /* [slots, key_heads, width] in the key's dtype */
    kmint_tensor value_cache; /* likewise */
} kmint_rotary_args;

KMINT_API kmint_status kmint_rotary(kmint_context *context, const kmint_rotary_args *args, void *stream);

/* ---- Attention ---- */

/* out = softmax(query @ key^T * scale + mask) @ value, for each entry of the batch and each head.
 *
 * A query's output keeps its bits whatever hidden keys come before its first visible one or after its last,
 * and whatever the other queries are. One that sees no key gives zeros. Any strides are honoured. query, key,
 * value and out share a dtype: BF16, FP16 or FP32. Head sizes are from 1 to 256. */
typedef struct kmint_attention_args {
    size_t size;
    kmint_tensor4 query; /* [batch, heads, queries, head_size] */
    kmint_tensor4
        key; /* [batch, key_heads, keys, head_size]; each serves heads / key_heads successive heads */
    kmint_tensor4 value; /* [batch, value_heads, keys, value_size], likewise */
    kmint_tensor4 out;   /* [batch, heads, queries, value_size] */
    /* Optional: [batch, heads, queries, keys], where any size may be 1. BOOL is true for a visible key. FP32
     * or the query's dtype is added, and hides a key where it is more than 8192 below its row's largest
     * value. */
    kmint_tensor4 mask;
    /* U8, of the size that kmint_attention_workspace gives. A call without a mask may leave it out, and is
     * then slower, with the same bits. */
    kmint_tensor workspace;
    int32_t causal; /* nonzero hides from query i the keys after key i, with or without a mask */
    float scale;    /* zero for 1 / sqrt(head_size) */
    /* Optional, and only without a mask: FP32 [batch, heads, queries], for the natural logarithm of each
     * softmax's denominator, which a backward pass needs. */
    kmint_tensor log_sums;
} kmint_attention_args;

KMINT_API kmint_status kmint_attention_workspace(const kmint_attention_args *args, size_t *bytes);
KMINT_API kmint_status kmint_attention(kmint_context *context, const kmint_attention_args *args,
                                       void *stream);

/* Causal attention for a batch of requests whose keys and values lie in pages. A token's output has the same
 * bits in a prefill, in any chunk of one, in a decode, at any page size, in any batch and on any share of the
 * heads. Only the device reads the requests, so one captured graph serves every batch. Any strides are
 * honoured.
 *
 * Request r has the queries from query_starts[r] up to query_starts[r + 1], which are the last of its
 * lengths[r] tokens. Its key i is slot i % page_size of page page_table[r, i / page_size]. Rows of `out` that
 * are in no request are not written, and a query that sees no key gives zeros. Starts and lengths are clamped
 * to what `query` and a row of the table hold, and a page that does not exist reads as the last one.
 *
 * The widths head_size and value_size are from 1 to 256, or else MLA's 576 and 512, for which value_cache
 * must be a view of key_cache's first columns. */
typedef struct kmint_paged_attention_args {
    size_t size;
    kmint_tensor query;      /* [tokens, heads, head_size] in BF16 or FP16 */
    kmint_tensor4 key_cache; /* [pages, page_size, key_heads, head_size] in the query's dtype, E4M3 or E5M2 */
    kmint_tensor4 value_cache; /* the same, with value_size columns */
    kmint_tensor page_table;   /* I32 [batch, the most pages of a request] */
    kmint_tensor query_starts; /* I32 [batch + 1] */
    kmint_tensor lengths;      /* I32 [batch] */
    kmint_tensor out;          /* [tokens, heads, value_size] in the query's dtype */
    kmint_tensor workspace;  /* U8, of the size that kmint_paged_attention_workspace gives: at most 128 MB */
    kmint_tensor sinks;      /* optional: [heads] in FP32, BF16 or FP16; a logit that has no value */
    kmint_tensor query_tail; /* optional: the query's last columns, which `query` then lacks */
    kmint_tensor
        key_scale; /* optional, for an FP8 cache: a positive FP32 [] or [1] that multiplies the keys */
    kmint_tensor value_scale; /* likewise */
    int64_t max_queries;      /* the most of one request, or zero if unknown; it only affects speed */
    int64_t window;           /* the most keys that a query sees, counting its own; zero for no limit */
    float scale;              /* positive; zero for 1 / sqrt(head_size) */
    float softcap;            /* if not zero, a logit x becomes softcap * tanh(x / softcap) */
} kmint_paged_attention_args;

KMINT_API kmint_status kmint_paged_attention_workspace(const kmint_paged_attention_args *args, size_t *bytes);
KMINT_API kmint_status kmint_paged_attention(kmint_context *context, const kmint_paged_attention_args *args,
                                             void *stream);

/* The same bits for whole sequences that are packed one after another, as a trainer has them. Sequence r is
 * the tokens from starts[r] up to starts[r + 1]. Members mean what they do in kmint_paged_attention_args. */
typedef struct kmint_varlen_attention_args {
    size_t size;
    kmint_tensor query;  /* [tokens, heads, head_size] in BF16 or FP16 */
    kmint_tensor key;    /* [tokens, key_heads, head_size] in the same dtype */
    kmint_tensor value;  /* [tokens, key_heads, value_size], likewise */
    kmint_tensor starts; /* I32 [batch + 1] */
    kmint_tensor out;    /* [tokens, heads, value_size] */
    kmint_tensor workspace;
    kmint_tensor sinks;
    int64_t max_length; /* of one sequence, or zero if unknown; it only affects speed */
    int64_t window;
    float scale;
    float softcap;
    kmint_tensor log_sums; /* optional: FP32 [heads, tokens], as in kmint_attention_args; a sink counts */
} kmint_varlen_attention_args;

KMINT_API kmint_status kmint_varlen_attention_workspace(const kmint_varlen_attention_args *args,
                                                        size_t *bytes);
KMINT_API kmint_status kmint_varlen_attention(kmint_context *context, const kmint_varlen_attention_args *args,
                                              void *stream);

/* ---- Sums along rows of any length ---- */

/* These add in FP32, in a balanced binary tree over the columns, so zeros at a row's end change no bit. Any
 * strides are honoured. One thread block takes a row or a slice, and one kernel serves every size. */
typedef struct kmint_sum_args {
    size_t size;
    kmint_tensor input; /* [rows, columns] or [batch, rows, columns] in FP32, BF16 or FP16; columns >= 1 */
    kmint_tensor out;   /* the input's dtype or FP32, and its shape; the last size is 1 for kmint_row_sum */
    int32_t squares;    /* for kmint_row_sum alone: nonzero to sum the squares of the elements */

    /* These too are for kmint_row_sum alone, and optional. Each element becomes, with a rounding in FP32 at
     * each step, (element - origin - center) * factor, and then its square or its magnitude. */
    kmint_tensor origin; /* the input's dtype and shape, with a last size of 1 */
    kmint_tensor center; /* FP32, in that shape */
    kmint_tensor factor; /* the input's dtype and shape */
    int32_t about_mean;  /* nonzero to take the mean of (element - origin) as the centre; not with slices */
    int32_t magnitudes;  /* nonzero to sum absolute values */
    float divisor;       /* of the finished sum; zero for 1 */
    int32_t root;        /* nonzero for the square root of that quotient */

    /* Optional, so that many blocks share a long row: a power of two from 16 up, which cuts each row into at
     * most 65535 slices of that many columns. kmint_row_sum then writes a column of `out` for each slice. If
     * those are FP32, their kmint_row_sum has the bits of the whole row's, and its `out` may be BF16 or FP16
     * too. kmint_cumsum needs them as `slice_sums`. */
    int64_t slice_columns;
    kmint_tensor slice_sums;
} kmint_sum_args;

KMINT_API kmint_status kmint_row_sum(kmint_context *context, const kmint_sum_args *args, void *stream);

/* Column i of `out` has the bits of kmint_row_sum over columns 0 to i. */
KMINT_API kmint_status kmint_cumsum(kmint_context *context, const kmint_sum_args *args, void *stream);

/* out = (input - mean) * rstd * weight + bias, where rstd = 1 / sqrt(variance + eps), for each row. */
typedef struct kmint_layer_norm_args {
    size_t size;
    kmint_tensor input;  /* as in kmint_sum_args */
    kmint_tensor weight; /* optional: [columns] in the input's dtype */
    kmint_tensor bias;   /* optional: the same */
    kmint_tensor out;    /* the input's shape, in its dtype or FP32 */
    kmint_tensor mean;   /* optional: FP32, the input's shape with a last size of 1 */
    kmint_tensor rstd;   /* optional: the same */
    float eps;
} kmint_layer_norm_args;

KMINT_API kmint_status kmint_layer_norm(kmint_context *context, const kmint_layer_norm_args *args,
                                        void *stream);

/* ---- Convolutions ---- */

/* One spatial dimension. Zero stands for 1, except in `padding`, so a missing dimension is all zeros. */
typedef struct kmint_convolution_axis {
    int32_t size; /* of the input */
    int32_t taps; /* of a filter */
    int32_t stride, padding, dilation;
} kmint_convolution_axis;

/* An output element has the bits of kmint_gemm for its patch of the input and its filter, with K in the order
 * of `weight`. Pixels and taps count through depth, height and width, the last fastest. The rows of `input`
 * and `weight` must be contiguous, and start and end at multiples of 16 bytes. */
typedef struct kmint_convolution_args {
    size_t size;
    kmint_tensor4 input; /* [images, pixels, groups, channels] in FP32, BF16 or FP16 */
    kmint_tensor weight; /* [groups, filters, taps * channels] in the input's dtype */
    kmint_tensor bias;   /* optional: [groups, filters] */
    kmint_tensor4 out;   /* [images, output pixels, groups, filters] in the input's dtype, with any strides */
    kmint_convolution_axis depth, height, width;
} kmint_convolution_args;

KMINT_API kmint_status kmint_convolution(kmint_context *context, const kmint_convolution_args *args,
                                         void *stream);

/* Copies from any strides to any others, as to put a convolution's channels last. */
typedef struct kmint_copy_args {
    size_t size;
    kmint_tensor4 input; /* 1 to 4 dimensions, in FP32, BF16 or FP16 */
    kmint_tensor4 out;   /* the input's dtype and rank; where it is the larger, it gets zeros */
} kmint_copy_args;

KMINT_API kmint_status kmint_copy(kmint_context *context, const kmint_copy_args *args, void *stream);

/* ---- Sampling and routing ---- */

/* What top_p is a share of. */
typedef enum kmint_filter_order {
    KMINT_FILTER_SEQUENTIAL = 0, /* the tokens that top_k kept, as in transformers */
    KMINT_FILTER_JOINT,          /* the whole row, as in SGLang */
    KMINT_FILTER_MIN_P_FIRST     /* the tokens that both min_p and top_k kept, as in vLLM */
} kmint_filter_order;

/* The distribution under which a token's log-probability is given. A greedy row's is always the raw one. */
typedef enum kmint_log_probability_kind {
    KMINT_LOG_PROBABILITY_TEMPERED = 0, /* softmax(logits / temperature) */
    KMINT_LOG_PROBABILITY_RAW,          /* softmax(logits) */
    KMINT_LOG_PROBABILITY_FILTERED      /* the one that it was drawn from */
} kmint_log_probability_kind;

/* Draws one token from each row. The draw depends only on the row, its settings, its seed and its position.
 * Every tensor but `logits` is [rows], and is read on the device; a stride of 0 shares one value. */
typedef struct kmint_sample_args {
    size_t size;
    kmint_tensor logits;            /* as `input` in kmint_select_args */
    kmint_tensor seeds;             /* I64 or I32 */
    kmint_tensor positions;         /* I64 or I32 */
    kmint_tensor temperature;       /* optional, FP32: zero or below is greedy */
    kmint_tensor top_k;             /* optional, I64 or I32: zero or below is off */
    kmint_tensor top_p;             /* optional, FP32: 1 or above is off */
    kmint_tensor min_p;             /* optional, FP32: zero or below is off */
    kmint_tensor tokens;            /* I64 or I32 */
    kmint_tensor log_probabilities; /* optional, FP32 */
    kmint_filter_order filter_order;
    kmint_log_probability_kind log_probability_kind;
} kmint_sample_args;

KMINT_API kmint_status kmint_sample(kmint_context *context, const kmint_sample_args *args, void *stream);

typedef enum kmint_scoring { KMINT_SCORING_SOFTMAX = 0, KMINT_SCORING_SIGMOID } kmint_scoring;

/* Chooses each token's k experts, best first and equals by lowest index, and gives their scores as weights.
 */
typedef struct kmint_route_args {
    size_t size;
    kmint_tensor logits; /* [tokens, experts] in FP32, BF16 or FP16, with at most 1024 experts */
    kmint_tensor bias;   /* optional: [experts], added to the scores for the choice but not for the weights */
    kmint_tensor weights; /* FP32: [tokens, k + shared_experts], at most 32 wide */
    kmint_tensor experts; /* I32: the same shape */
    kmint_scoring scoring;
    int32_t groups;      /* optional: the experts form this many equal groups, at most 32 */
    int32_t top_groups;  /* with groups: the choice is among this many, the best by their best expert or, with
                            a  bias, by the sum of their two best */
    int32_t renormalize; /* nonzero to divide a token's weights by their sum */
    float scale;         /* multiplies the weights last; zero stands for 1 */
    int32_t
        shared_experts;  /* the last columns give every token this many more, numbered on from the others */
    float shared_weight; /* their weight, neither renormalised nor scaled; zero stands for 1 */
} kmint_route_args;

KMINT_API kmint_status kmint_route(kmint_context *context, const kmint_route_args *args, void *stream);

/* ---- Your own kernels ---- */

typedef struct kmint_constant {
    const char *name; /* an identifier, defined as a macro ahead of the source */
    int64_t value;
} kmint_constant;

typedef struct kmint_header {
    const char *name; /* as #include spells it */
    const char *text;
} kmint_header;

/* CUDA or HIP C++ that goes through the same cache as the built-in ops. The order of constants and of
 * headers does not matter. */
typedef struct kmint_kernel_source {
    size_t size;
    const char *name; /* of an extern "C" __global__ function */
    const char *text;
    const kmint_constant *constants;
    size_t constant_count;
    const kmint_header *headers;
    size_t header_count;
} kmint_kernel_source;

/* A kernel loaded on one device. Its context owns it. */
typedef struct kmint_kernel kmint_kernel;

/* Finds or compiles the kernel and loads it onto the current device. */
KMINT_API kmint_status kmint_kernel_load(kmint_context *context, const kmint_kernel_source *source,
                                         const kmint_kernel **kernel);

typedef struct kmint_launch_args {
    size_t size;
    uint32_t grid[3];  /* a zero y or z stands for 1; a zero x launches nothing */
    uint32_t block[3]; /* a zero stands for 1 */
    uint32_t shared_bytes;
    void **arguments; /* the address of each argument, as for cuLaunchKernel */
} kmint_launch_args;

KMINT_API kmint_status kmint_kernel_launch(const kmint_kernel *kernel, const kmint_launch_args *args,
                                           void *stream);

#ifdef __cplusplus
}
#endif

#endif
