/* Seeded random numbers, and every floating-point dtype on the host. */
#pragma once

#include <kmint.h>

/* `state` starts as any seed. */
uint64_t km_random(uint64_t *state);

/* From `least` to `most`, both included. */
int64_t km_random_between(uint64_t *state, int64_t least, int64_t most);

/* Mean 0 and deviation 1. */
double km_random_normal(uint64_t *state);

/* The bits of the nearest value, ties to even. FP32, FP16 and BF16 overflow to infinity; FP8 saturates. */
uint32_t km_encode(kmint_dtype dtype, double value);
double km_decode(kmint_dtype dtype, uint32_t bits);

/* The same, on element `index` of an array. */
void km_put(void *array, kmint_dtype dtype, size_t index, double value);
double km_get(const void *array, kmint_dtype dtype, size_t index);
