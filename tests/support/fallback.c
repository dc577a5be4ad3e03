#include "support/fallback.h"

#include "ops/sequence.h"
#include "runtime/runtime.h"
#include "support/test.h"

#include <limits.h>

void km_warm_fallbacks(const km_op *op, const void *args, int steps) {
    km_sequence sequence;
    KM_ASSERT_OK(km_sequence_describe(op, args, &sequence));
    kmint_context *context = km_test_context();
    for (int i = 0; i < sequence.count; i++) {
        km_problem *problem = &sequence.calls[i].problem;
        const km_op *part = km_op_at((km_op_id)problem->op);
        for (int step = 0; step < steps && part->generalize; step++)
            part->generalize(problem);
        KM_ASSERT_OK(km_preload_problem(context, problem, (km_request){0}));
    }
    kmint_destroy(context);
}

static void append_line(void *log, kmint_log_level level, const char *line) {
    (void)level;
    km_buffer_printf(log, "%s\n", line);
}

kmint_context *km_server_context(kmint_compile_mode compile, km_buffer *log) {
    char cache[PATH_MAX];
    snprintf(cache, sizeof cache, "%s/cache", km_test_folder());
    const kmint_options options = {.size = sizeof options,
                                   .cache = cache,
                                   .packs = "",
                                   .remote = "",
                                   .compile = compile,
                                   .log_level = KMINT_LOG_WARNING,
                                   .log = append_line,
                                   .log_user = log};
    kmint_context *context = NULL;
    KM_ASSERT_OK(kmint_create(&options, &context));
    return context;
}
