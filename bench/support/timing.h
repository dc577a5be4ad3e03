/* Times contenders as CUDA graphs that walk over copies of the large operand, with their replays
 * interleaved. */
#pragma once

#include "device.h"

#include <stdbool.h>

typedef struct bench_contender {
    /* Queues one call on bench_stream(), reading the given copy of the large operand. */
    void (*call)(void *user, int copy);
    void *user;
    double microseconds; /* the result: the median replay's time per call */
} bench_contender;

typedef struct bench_method {
    int copies;       /* from bench_copies */
    bool after_plain; /* a plain kernel precedes every call, and its time counts */
    /* For sweeps: three replays of a 0.2 ms graph in place of nine of 1 ms, and the contenders share one walk
     * over the copies. */
    bool quick;
} bench_method;

void bench_time(bench_contender *contenders, int count, bench_method method);

/* Sorts the values. */
double bench_median(double *values, int count);
