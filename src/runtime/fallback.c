/* Serving a call whose own kernel is not stored, on a host that cannot compile it.
 *
 * A more general kernel takes the call's sizes at run time, and gives the same bits. Its plan goes in a table
 * of its own. Preloading never looks there, so it still reports the missing kernel, or loads it for later
 * calls once it has been warmed. */
#include "runtime/context.h"

#include <stdlib.h>

/* True only the first time for each entry, whichever device or bucket of rows it comes from. */
static bool is_first_of_entry(kmint_context *context, const km_problem *entry) {
    const uint64_t any_device_context = UINT64_MAX;
    km_table_item *mark = malloc(sizeof *mark);
    if (!mark)
        return true;
    mark->key = km_plan_key(any_device_context, entry);
    if (km_table_insert(&context->fallbacks, mark) == mark)
        return true;
    free(mark);
    return false;
}

static void report(kmint_context *context, const km_problem *general, const char *miss) {
    km_buffer text = {0};
    km_problem_print(general, &text);
    km_log(km_jit_logger(context->jit), KMINT_LOG_WARNING,
           "falling back to %s, which is slower but gives the same bits, because %s", km_buffer_text(&text),
           miss);
    km_buffer_free(&text);
    km_jit_count_fallback(context->jit);
}

/* Generalises the draft's problem step by step, until one's kernel loads. False if none does. */
static bool load_general(kmint_context *context, const km_device *device, const km_problem *entry,
                         km_plan *draft) {
    while (draft->op->generalize(&draft->problem)) {
        draft->recipe = (km_recipe){0};
        if (draft->op->choose(&draft->problem, device->arch, &draft->recipe) == KMINT_OK &&
            km_plan_load(context, device, entry, (km_request){0}, draft) == KMINT_OK)
            return true;
    }
    return false;
}

kmint_status km_plan_fall_back(kmint_context *context, const km_device *device, const km_problem *entry,
                               km_plan draft, kmint_status miss, km_plan **plan) {
    km_buffer message = {0};
    km_buffer_printf(&message, "%s", kmint_last_error());
    const km_problem own = draft.problem;
    const bool served = draft.op->generalize && !km_jit_can_compile(context->jit, device) &&
                        load_general(context, device, entry, &draft);
    if (!served)
        km_set_error("%s", km_buffer_text(&message));
    else if (is_first_of_entry(context, entry))
        report(context, &draft.problem, km_buffer_text(&message));
    km_buffer_free(&message);
    draft.problem = own; /* `plan --seen` must list the call's own shape */
    return served ? km_plan_insert(&context->fallbacks, &draft, plan) : miss;
}
