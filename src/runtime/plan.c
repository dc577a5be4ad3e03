/* The registry of plans: from a problem to its launch. */
#include "ops/sequence.h"
#include "runtime/context.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(km_problem) == sizeof(uint64_t[KM_TABLE_KEY_WORDS]), "a problem is a plan's key");

km_table_key km_plan_key(uint64_t device_context, const km_problem *problem) {
    km_table_key key = {.device_context = device_context};
    memcpy(key.words, problem, sizeof *problem);
    return key;
}

kmint_status km_plan_load(kmint_context *context, const km_device *device, const km_problem *entry,
                          km_request request, km_plan *plan) {
    km_unit unit;
    KM_TRY(km_unit_from_recipe(&plan->recipe, device->arch, &unit));
    km_buffer problem_text = {0}, entry_text = {0};
    km_problem_print(&plan->problem, &problem_text);
    km_problem_print(entry, &entry_text);

    request.unit = &unit;
    request.problem = problem_text.data;
    request.entry = entry_text.data;
    kmint_status status = km_buffer_status(problem_text.failed ? &problem_text : &entry_text);
    if (status == KMINT_OK)
        status = km_kernel_get(context, plan->item.key.device_context, device, request, &plan->kernel);
    km_buffer_free(&problem_text);
    km_buffer_free(&entry_text);
    km_unit_free(&unit);
    return status;
}

kmint_status km_plan_file(km_table *table, const km_plan *draft, km_plan **plan) {
    km_plan *made = malloc(sizeof *made);
    if (!made)
        return km_out_of_memory();
    *made = *draft;
    *plan = (km_plan *)km_table_insert(table, &made->item);
    if (*plan != made)
        free(made);
    return KMINT_OK;
}

/* What a plan is made for. */
typedef struct plan_request {
    const km_problem *problem;
    const km_recipe *recipe; /* NULL for the op's own choice */
    const km_problem *whole; /* the entry of the sequence that the problem is a part of, or NULL */
    bool for_call;           /* only a call may fall back, or have its entry compiled ahead */
    km_request kernel;       /* what its kernel's request starts from */
} plan_request;

typedef struct missed_entry {
    kmint_context *context;
    const km_device *device;
    const km_problem *entry;
} missed_entry;

static kmint_status compile_ahead(void *user) {
    const missed_entry *missed = user;
    km_compile_ahead(missed->context, missed->device, missed->entry);
    return KMINT_OK;
}

__attribute__((cold)) static kmint_status add_plan(kmint_context *context, const km_table_key *key,
                                                   plan_request request, km_plan **plan) {
    const km_problem *problem = request.problem;
    km_plan draft = {.item.key = *key, .op = km_op_at((km_op_id)problem->op), .problem = *problem};
    if (draft.op->compose)
        return km_plan_file(&context->plans, &draft, plan);
    km_device device;
    KM_TRY(context->driver->describe(&device));
    if (request.recipe)
        draft.recipe = *request.recipe;
    else
        KM_TRY(draft.op->choose(problem, device.arch, &draft.recipe));
    const km_problem entry = request.whole ? *request.whole : draft.op->entry_of(problem);
    missed_entry missed = {context, &device, &entry};
    if (request.for_call)
        request.kernel = (km_request){.before_compile = compile_ahead, .user = &missed};
    const kmint_status status = km_plan_load(context, &device, &entry, request.kernel, &draft);
    if (status == KMINT_OK)
        return km_plan_file(&context->plans, &draft, plan);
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
                            (plan_request){problem, .whole = &sequence->entry, .for_call = true}, &found));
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

static bool same_but_for_base(const km_tensor_map *x, const km_tensor_map *y) {
    enum { START = offsetof(km_tensor_map, element_bytes) };
    return memcmp((const char *)x + START, (const char *)y + START, sizeof *x - START) == 0;
}

static kmint_status encode_tensor_maps(const km_driver *driver, km_first_maps *first, km_call *call) {
    const int known = atomic_load_explicit(&first->count, memory_order_acquire);
    for (int i = 0; i < call->tensor_map_count; i++) {
        const km_tensor_map *map = &call->tensor_maps[i];
        unsigned char *encoded = call->params + (size_t)i * KM_TENSOR_MAP_BYTES;
        if (i < known && same_but_for_base(map, &first->maps[i])) {
            memcpy(encoded, first->encoded[i], KM_TENSOR_MAP_BYTES);
            KM_TRY(driver->move_tensor_map(encoded, map->base));
        } else {
            KM_TRY(driver->encode_tensor_map(map, encoded));
        }
    }
    if (known == 0 && !atomic_exchange(&first->claimed, true)) {
        memcpy(first->maps, call->tensor_maps, sizeof first->maps);
        memcpy(first->encoded, call->params, sizeof first->encoded);
        atomic_store_explicit(&first->count, call->tensor_map_count, memory_order_release);
    }
    return KMINT_OK;
}

kmint_status km_plan_launch(const km_plan *plan, km_call *call, void *stream) {
    const kmint_kernel *kernel = plan->kernel;
    call->tensor_map_count = 0;
    plan->op->pack(&plan->recipe, kernel->driver->capacity(&kernel->function, stream), call);
    /* Callers hold plans as constant: the first maps change no launch, only its cost. */
    if (call->tensor_map_count > 0)
        KM_TRY(encode_tensor_maps(kernel->driver, (km_first_maps *)&plan->first, call));
    void *arguments[] = {call->params};
    return kernel->driver->launch(&kernel->function, call->grid, &plan->recipe.block, arguments, stream);
}

static void free_plan(km_table_item *item, void *unused) {
    (void)unused;
    free(item);
}

void km_plans_free(kmint_context *context) {
    km_table_each(&context->plans, free_plan, NULL);
    km_table_each(&context->fallbacks, free_plan, NULL);
}
