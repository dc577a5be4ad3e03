/* The argument of the kernel that copies a tensor. Both the host and the template include this file. */
#pragma once

#include "primitives/divisor.h"

/* A block copies a tile of KM_COPY_TILE elements, whose sides are powers of two. Adjacent threads never
 * run along a side that is longer than KM_COPY_THREADS. */
enum { KM_COPY_THREADS = 256, KM_COPY_TILE = 4096 };

/* The host sorts the dimensions. The input's elements lie closest along 0, a tile spans 0 and 1, and the
 * output's elements lie closest along one of those two; but if either is very short, that one is 0. Strides
 * count elements. */
typedef struct km_copy_view {
    void *data;
    unsigned sizes[4];
    long long strides[4];
} km_copy_view;

typedef struct km_copy_params {
    km_copy_view input, out;
    unsigned tile_shifts[2]; /* the base-2 logarithms of a tile's sides */
    unsigned transposes;     /* adjacent threads write along dimension 1 */
    unsigned tiles;
    km_divisor tiles_along[3];
} km_copy_params;
