/* One plan: loading its kernel, inserting it in a table, and launching it. */
#include "runtime/context.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

_Static_assert(sizeof(km_problem) == sizeof(uint64_t[KM_TABLE_KEY_WORDS]), "a problem is a plan's key");

km_table_key km_plan_key(uint64_t device_context, const km_problem *problem) {
    km_table_key key = {.device_context = device_context};
    memcpy(key.words, problem, sizeof *problem);
    return key;
}

static kmint_status load_recipe(kmint_context *context, const km_device *device, const km_problem *entry,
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

typedef struct loaded_recipe {
    km_table_item item;
    const kmint_kernel *kernel;
} loaded_recipe;

/* Hundreds of buckets of M choose the same few recipes, and only the first of each builds a unit. */
kmint_status km_plan_load(kmint_context *context, const km_device *device, const km_problem *entry,
                          km_request request, km_plan *plan) {
    const XXH128_hash_t hash = XXH3_128bits(&plan->recipe, offsetof(km_recipe, state));
    const km_table_key key = {plan->item.key.device_context, {hash.low64, hash.high64}};
    const loaded_recipe *known = (const loaded_recipe *)km_table_find(&context->recipes, &key);
    if (known) {
        plan->kernel = known->kernel;
        return KMINT_OK;
    }
    KM_TRY(load_recipe(context, device, entry, request, plan));
    loaded_recipe *made = malloc(sizeof *made);
    if (!made)
        return km_out_of_memory();
    *made = (loaded_recipe){.item.key = key, .kernel = plan->kernel};
    if (km_table_insert(&context->recipes, &made->item) != &made->item)
        free(made);
    return KMINT_OK;
}

kmint_status km_plan_insert(km_table *table, const km_plan *draft, km_plan **plan) {
    km_plan *made = malloc(sizeof *made);
    if (!made)
        return km_out_of_memory();
    *made = *draft;
    *plan = (km_plan *)km_table_insert(table, &made->item);
    if (*plan != made)
        free(made);
    return KMINT_OK;
}

static bool same_but_for_base(const km_tensor_map *x, const km_tensor_map *y) {
    enum { START = offsetof(km_tensor_map, element_bytes) };
    return memcmp((const char *)x + START, (const char *)y + START, sizeof *x - START) == 0;
}

static kmint_status encode_tensor_maps(const km_driver *driver, km_cached_maps *cached, km_call *call) {
    const int known = atomic_load_explicit(&cached->count, memory_order_acquire);
    for (int i = 0; i < call->tensor_map_count; i++) {
        const km_tensor_map *map = &call->tensor_maps[i];
        unsigned char *encoded = call->params + (size_t)i * KM_TENSOR_MAP_BYTES;
        if (i < known && same_but_for_base(map, &cached->maps[i])) {
            memcpy(encoded, cached->encoded[i], KM_TENSOR_MAP_BYTES);
            KM_TRY(driver->move_tensor_map(encoded, map->base));
        } else {
            KM_TRY(driver->encode_tensor_map(map, encoded));
        }
    }
    if (known == 0 && !atomic_exchange(&cached->claimed, true)) {
        memcpy(cached->maps, call->tensor_maps, sizeof cached->maps);
        memcpy(cached->encoded, call->params, sizeof cached->encoded);
        atomic_store_explicit(&cached->count, call->tensor_map_count, memory_order_release);
    }
    return KMINT_OK;
}

kmint_status km_plan_launch(const km_plan *plan, km_call *call, void *stream) {
    const kmint_kernel *kernel = plan->kernel;
    call->tensor_map_count = 0;
    plan->op->pack(&plan->recipe, kernel->driver->capacity(&kernel->function, stream), call);
    /* The cast is safe: the cached maps change what a launch costs, not what it does. */
    if (call->tensor_map_count > 0)
        KM_TRY(encode_tensor_maps(kernel->driver, (km_cached_maps *)&plan->cached, call));
    void *arguments[] = {call->params};
    return kernel->driver->launch(&kernel->function, call->grid, &plan->recipe.block, arguments, stream);
}

static void free_item(km_table_item *item, void *unused) {
    (void)unused;
    free(item);
}

void km_plans_free(kmint_context *context) {
    km_table_each(&context->plans, free_item, NULL);
    km_table_each(&context->fallbacks, free_item, NULL);
    km_table_each(&context->recipes, free_item, NULL);
}
