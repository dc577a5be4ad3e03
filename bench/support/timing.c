#include "timing.h"

#include "base/util.h"

#include <math.h>
#include <stdlib.h>

enum { REPLAYS = 9, QUICK_REPLAYS = 3, QUICK_MOST_CALLS = 64 };

/* Graphs run at least this long, so that their own launch hardly counts. */
static const double graph_microseconds = 1000;
static const double quick_graph_microseconds = 200;

typedef struct entrant {
    CUgraphExec graph;
    int calls;
    CUevent start[REPLAYS];
    CUevent end[REPLAYS];
} entrant;

static double elapsed_microseconds(const entrant *timed, int replay) {
    float milliseconds = 0;
    BENCH_CUDA(cuEventElapsedTime(&milliseconds, timed->start[replay], timed->end[replay]));
    return 1e3 * milliseconds;
}

/* A rough time per call, from an eager one less the usual cost of its launch. */
static double estimate(const bench_contender *contender, const entrant *timed, int copies) {
    contender->call(contender->user, 0); /* compiles and loads */
    BENCH_CUDA(cuEventRecord(timed->start[0], bench_stream()));
    contender->call(contender->user, copies - 1);
    BENCH_CUDA(cuEventRecord(timed->end[0], bench_stream()));
    bench_wait();
    return fmax(elapsed_microseconds(timed, 0) - 4, 1.5);
}

/* A quick graph may stop short of a whole walk, since the next contender carries it on. The last one ends it,
 * so that no copy comes round again while it is still in the L2 cache. */
static int count_calls(double microseconds, bench_method method, int first_copy, bool last) {
    if (!method.quick)
        return (int)km_round_up((int64_t)ceil(graph_microseconds / microseconds), method.copies);
    const int64_t calls = km_min((int64_t)ceil(quick_graph_microseconds / microseconds), QUICK_MOST_CALLS);
    return (int)(last ? km_round_up(first_copy + calls, method.copies) - first_copy : calls);
}

static void capture(const bench_contender *contender, bench_method method, int first_copy, entrant *timed) {
    CUgraph graph = NULL;
    BENCH_CUDA(cuStreamBeginCapture(bench_stream(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    for (int call = 0; call < timed->calls; call++) {
        if (method.after_plain)
            bench_plain_kernel();
        contender->call(contender->user, (first_copy + call) % method.copies);
    }
    BENCH_CUDA(cuStreamEndCapture(bench_stream(), &graph));
    BENCH_CUDA(cuGraphInstantiate(&timed->graph, graph, 0));
    BENCH_CUDA(cuGraphUpload(timed->graph, bench_stream()));
    BENCH_CUDA(cuGraphDestroy(graph));
}

static int ascending(const void *x, const void *y) {
    return (*(const double *)x > *(const double *)y) - (*(const double *)x < *(const double *)y);
}

double bench_median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return values[count / 2];
}

/* Returns the median time per call, and frees the graph and its events. */
static double finish(const entrant *timed, int replays) {
    double times[REPLAYS];
    for (int replay = 0; replay < replays; replay++) {
        times[replay] = elapsed_microseconds(timed, replay) / timed->calls;
        BENCH_CUDA(cuEventDestroy(timed->start[replay]));
        BENCH_CUDA(cuEventDestroy(timed->end[replay]));
    }
    BENCH_CUDA(cuGraphExecDestroy(timed->graph));
    return bench_median(times, replays);
}

void bench_time(bench_contender *contenders, int count, bench_method method) {
    const int replays = method.quick ? QUICK_REPLAYS : REPLAYS;
    entrant entrants[count];
    for (int i = 0, copy = 0; i < count; i++) {
        entrant *timed = &entrants[i];
        for (int replay = 0; replay < replays; replay++) {
            BENCH_CUDA(cuEventCreate(&timed->start[replay], CU_EVENT_DEFAULT));
            BENCH_CUDA(cuEventCreate(&timed->end[replay], CU_EVENT_DEFAULT));
        }
        timed->calls =
            count_calls(estimate(&contenders[i], timed, method.copies), method, copy, i == count - 1);
        capture(&contenders[i], method, copy, timed);
        copy = (copy + timed->calls) % method.copies;
    }
    /* An untimed replay lets the host get ahead, so that the GPU never waits for it between two events. */
    BENCH_CUDA(cuGraphLaunch(entrants[count - 1].graph, bench_stream()));
    for (int replay = 0; replay < replays; replay++)
        for (int i = 0; i < count; i++) {
            BENCH_CUDA(cuEventRecord(entrants[i].start[replay], bench_stream()));
            BENCH_CUDA(cuGraphLaunch(entrants[i].graph, bench_stream()));
            BENCH_CUDA(cuEventRecord(entrants[i].end[replay], bench_stream()));
        }
    bench_wait();
    for (int i = 0; i < count; i++)
        contenders[i].microseconds = finish(&entrants[i], replays);
}
