/* From a problem to its plan: a look-up, or on a miss the making of one. */
#include "ops/sequence.h"
#include "runtime/context.h"

/* What a plan is made for. */
typedef struct plan_request {
    const km_problem *problem;
    const km_recipe *recipe;  /* NULL for the op's own choice */
    const km_sequence *whole; /* that the problem is a part of, or NULL */
    int part;                 /* which of its launches */
    bool for_call;            /* only a call may fall back, or have its entry compiled ahead */
    km_request kernel;        /* what its kernel's request starts from */
} plan_request;

typedef struct missed_entry {
    kmint_context *context;
    const km_device *device;
    const km_problem *entry;
    km_problem next[KM_MAX_LAUNCHES]; /* the call's later launches */
    size_t next_count;
} missed_entry;

static kmint_status compile_ahead(void *user) {
    const missed_entry *missed = user;
    km_compile_ahead(missed->context, missed->device, missed->entry, missed->next, missed->next_count);
    return KMINT_OK;
}

__attribute__((cold)) static kmint_status add_plan(kmint_context *context, const km_table_key *key,
                                                   plan_request request, km_plan **plan) {
    const km_problem *problem = request.problem;
    km_plan draft = {.item.key = *key, .op = km_op_at((km_op_id)problem->op), .problem = *problem};
    if (draft.op->compose)
        return km_plan_insert(&context->plans, &draft, plan);
    km_device device;
    KM_TRY(context->driver->describe(&device));
    if (request.recipe)
        draft.recipe = *request.recipe;
    else
        KM_TRY(draft.op->choose(problem, device.arch, &draft.recipe));
    const km_problem entry = request.whole ? request.whole->entry : draft.op->entry_of(problem);
    missed_entry missed = {context, &device, .entry = &entry};
    for (int i = request.part + 1; request.whole && i < request.whole->count; i++)
        missed.next[missed.next_count++] = request.whole->calls[i].problem;
    if (request.for_call)
        request.kernel = (km_request){.before_compile = compile_ahead, .user = &missed};
    const kmint_status status = km_plan_load(context, &device, &entry, request.kernel, &draft);
    if (status == KMINT_OK)
        return km_plan_insert(&context->plans, &draft, plan);
    return request.for_call ? km_plan_fall_back(context, &device, &entry, draft, status, plan) : status;
}

static km_plan *find_for_call(const kmint_context *context, const km_table_key *key) {
    km_table_item *item = km_table_find(&context->plans, key);
    return (km_plan *)(item ? item : km_table_find(&context->fallbacks, key));
}

static kmint_status use_plan(kmint_context *context, uint64_t device_context, const km_problem *problem,
                             const km_plan **plan) {
    const km_table_key key = km_plan_key(device_context, problem);
    km_plan *found = find_for_call(context, &key);
    const bool is_new = !found;
    if (is_new)
        KM_TRY(add_plan(context, &key, (plan_request){problem, .for_call = true}, &found));

    km_plan_use unused = KM_PLAN_UNUSED;
    if (atomic_load_explicit(&found->use, memory_order_relaxed) == unused)
        atomic_compare_exchange_strong(&found->use, &unused, KM_PLAN_USED);
    if (is_new)
        km_plan_record(context, found);
    *plan = found;
    return KMINT_OK;
}

kmint_status km_plan_for_call(kmint_context *context, const km_problem *problem, void *stream,
                              const km_plan **plan) {
    uint64_t device_context;
    KM_TRY(km_context_enter(context, stream, &device_context));
    return use_plan(context, device_context, problem, plan);
}

kmint_status km_plans_for_sequence(kmint_context *context, const km_sequence *sequence, void *stream,
                                   const km_plan **plans) {
    uint64_t device_context;
    KM_TRY(km_context_enter(context, stream, &device_context));
    for (int i = 0; i < sequence->count; i++) {
        const km_problem *problem = &sequence->calls[i].problem;
        const km_table_key key = km_plan_key(device_context, problem);
        km_plan *found = find_for_call(context, &key);
        if (!found)
            KM_TRY(add_plan(context, &key,
                            (plan_request){problem, .whole = sequence, .part = i, .for_call = true}, &found));
        plans[i] = found;
    }
    const km_plan *of_entry;
    return use_plan(context, device_context, &sequence->entry, &of_entry);
}

kmint_status km_preload_problem(kmint_context *context, const km_problem *problem, km_request request) {
    uint64_t device_context;
    KM_TRY(km_context_enter(context, NULL, &device_context));
    const km_table_key key = km_plan_key(device_context, problem);
    if (km_table_find(&context->plans, &key))
        return KMINT_OK;
    km_plan *plan;
    KM_TRY(add_plan(context, &key, (plan_request){problem, .kernel = request}, &plan));
    km_recorder_start(context);
    return KMINT_OK;
}

kmint_status km_plan_from_recipe(kmint_context *context, const km_problem *problem, const km_recipe *recipe,
                                 const km_plan **plan) {
    static atomic_int count;
    uint64_t device_context;
    KM_TRY(km_context_enter(context, NULL, &device_context));
    const km_problem of_no_op = {.op = KM_OP_COUNT, .field = {atomic_fetch_add(&count, 1)}};
    const km_table_key key = km_plan_key(device_context, &of_no_op);
    km_plan *made;
    KM_TRY(add_plan(context, &key, (plan_request){problem, .recipe = recipe}, &made));
    *plan = made;
    return KMINT_OK;
}
