/* How an op declares the members of its argument struct. The declaration drives the checks that all ops
 * share, the Python extension's keywords and the PyTorch operator's schema. */
#pragma once

#include "ops/tensor.h"

enum { KM_MAX_OPERANDS = 20, KM_MAX_SCALARS = 16 };

/* What an op does with an operand. Combine these with `|`. */
enum {
    KM_READ = 0,
    KM_WRITTEN = 1,   /* its elements must be distinct, and apart from those of every other operand */
    KM_OPTIONAL = 2,  /* it may be all zero, or None in Python */
    KM_WORKSPACE = 4, /* set by KM_WORKSPACE_OPERAND */
    /* For the Python extension, where making a view costs more than a launch does: */
    KM_FOLDS = 8, /* its leading dimensions are merged, or one is added, to give it a rank that it may have */
    KM_TRANSPOSES = 16 /* the keyword `transpose` exchanges its last two dimensions */
};

/* A set of dtypes. */
#define KM_DTYPE_SET(dtype) (1U << (dtype))
#define KM_HALF_DTYPES (KM_DTYPE_SET(KMINT_BF16) | KM_DTYPE_SET(KMINT_F16))
#define KM_FLOAT_DTYPES (KM_HALF_DTYPES | KM_DTYPE_SET(KMINT_F32))
#define KM_FP8_DTYPES                                                                                        \
    (KM_DTYPE_SET(KMINT_E4M3) | KM_DTYPE_SET(KMINT_E5M2) | KM_DTYPE_SET(KMINT_E4M3FNUZ) |                    \
     KM_DTYPE_SET(KMINT_E5M2FNUZ))

/* A kmint_tensor or a kmint_tensor4 in the struct. */
typedef struct km_operand {
    const char *name;
    uint16_t offset;
    uint8_t dimensions; /* that its type has room for: 3 or 4 */
    uint8_t least_rank, most_rank;
    uint8_t use;
    uint32_t dtypes; /* those that it may have; zero leaves the check to the op */
    /* For an output that can be computed in place: the inputs of which it may be the very same view. */
    const char *may_be[2];
} km_operand;

#define KM_MEMBER(type, member) (((type *)0)->member)

/* KM_OPERAND(kmint_row_args, out, 2, 2, KM_WRITTEN | KM_FOLDS, .dtypes = KM_FLOAT_DTYPES) */
#define KM_OPERAND(type, member, least, most, ...)                                                           \
    {                                                                                                        \
        .name = #member, .offset = offsetof(type, member),                                                   \
        .dimensions = sizeof KM_MEMBER(type, member).shape / sizeof(int64_t), .least_rank = (least),         \
        .most_rank = (most), .use = __VA_ARGS__                                                              \
    }

/* The scratch memory of an op that is several launches: a kmint_tensor named `workspace`. */
#define KM_WORKSPACE_OPERAND(type)                                                                           \
    KM_OPERAND(type, workspace, 1, 1, KM_WORKSPACE | KM_WRITTEN | KM_OPTIONAL,                               \
               .dtypes = KM_DTYPE_SET(KMINT_U8))

typedef enum km_scalar_kind {
    KM_SCALAR_FLAG,  /* an int32_t that is zero or not */
    KM_SCALAR_INT32, /* or an enum */
    KM_SCALAR_INT64,
    KM_SCALAR_FLOAT
} km_scalar_kind;

/* A number in the struct. The op checks its range. */
typedef struct km_scalar {
    const char *name;
    uint16_t offset;
    km_scalar_kind kind;
} km_scalar;

#define KM_FLAG(type, member)                                                                                \
    { #member, offsetof(type, member), KM_SCALAR_FLAG }
#define KM_INTEGER(type, member)                                                                             \
    {                                                                                                        \
#member, offsetof(type, member),                                                                     \
            sizeof KM_MEMBER(type, member) == 8 ? KM_SCALAR_INT64 : KM_SCALAR_INT32                          \
    }
#define KM_FLOAT(type, member)                                                                               \
    { #member, offsetof(type, member), KM_SCALAR_FLOAT }

static inline km_view km_operand_view(const km_operand *member, const void *args) {
    const void *tensor = (const char *)args + member->offset;
    return member->dimensions == 4 ? km_view_of_tensor4(tensor) : km_view_of_tensor(tensor);
}

/* Checks each operand's dtype, rank, sizes, strides and address, and that no output overlaps anything. A NULL
 * name ends `operands`. Messages read "<op>: <name> ...". */
kmint_status km_check_operands(const char *op, const km_operand *operands, const void *args);
