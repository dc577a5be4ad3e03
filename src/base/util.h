/* Integer helpers and clocks. */
#pragma once

#include <stdint.h>
#include <time.h>

#define KM_COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline int64_t km_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t km_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t km_ceil_div(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline int64_t km_round_up(int64_t value, int64_t step) {
    return km_ceil_div(value, step) * step;
}

/* The smallest power of two that is at least `value`. */
static inline int64_t km_ceil_pow2(int64_t value) {
    return value <= 1 ? 1 : INT64_C(1) << (64 - __builtin_clzll((uint64_t)value - 1));
}

/* Seconds on a monotonic clock. */
static inline double km_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Microseconds since 1970. */
static inline int64_t km_wall_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}
