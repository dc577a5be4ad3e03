#include "manifest/kernels.h"

#include "base/error.h"
#include "jit/user/source.h"
#include "manifest/array.h"

#include <stddef.h>
#include <string.h>

static kmint_status choose(const km_listed_kernel *kernel, km_recipe *recipe) {
    memset(recipe, 0, sizeof *recipe);
    return km_op_at((km_op_id)kernel->problem.op)->choose(&kernel->problem, kernel->arch, recipe);
}

static kmint_status build_unit(const km_listed_kernel *kernel, km_unit *unit) {
    *unit = (km_unit){0};
    if (kernel->source)
        return km_unit_from_source(kernel->source, kernel->arch, unit);
    km_recipe recipe;
    KM_TRY(choose(kernel, &recipe));
    return km_unit_from_recipe(&recipe, kernel->arch, unit);
}

kmint_status km_listed_kernel_request(const km_listed_kernel *kernel, km_unit *unit, km_request *request) {
    *request = (km_request){
        .unit = unit, .key = kernel->key, .problem = kernel->problem_text, .entry = kernel->entry_text};
    return build_unit(kernel, unit);
}

static kmint_status add_texts(km_listed_kernel *kernel) {
    km_buffer problem = {0};
    km_buffer entry = {0};
    if (kernel->source) {
        km_buffer_printf(&problem, "{\"op\": \"" KM_USER_KERNEL_OP "\", \"name\": \"%s\"}",
                         kernel->source->name);
    } else {
        const km_problem covering = km_op_at((km_op_id)kernel->problem.op)->entry_of(&kernel->problem);
        km_problem_print(&kernel->problem, &problem);
        km_problem_print(&covering, &entry);
    }
    kernel->problem_text = problem.data;
    kernel->entry_text = entry.data;
    return problem.failed || entry.failed ? km_out_of_memory() : KMINT_OK;
}

static kmint_status add_kernel(km_kernel_list *list, km_listed_kernel kernel) {
    km_unit unit;
    KM_TRY(build_unit(&kernel, &unit));
    kernel.key = km_unit_key(&unit);
    km_unit_free(&unit);
    bool added = false;
    KM_TRY(km_key_set_add(&list->keys, kernel.key, &added));
    if (!added)
        return KMINT_OK;
    km_listed_kernel *kernels = km_array_grow(list->kernels, list->count, sizeof kernel);
    if (!kernels)
        return km_out_of_memory();
    list->kernels = kernels;
    kernels[list->count] = kernel;
    return add_texts(&kernels[list->count++]);
}

typedef struct destination {
    km_kernel_list *list;
    const km_arch *arch;
} destination;

static kmint_status add_problem(const km_problem *problem, void *user) {
    const destination *to = user;
    const km_listed_kernel kernel = {.arch = to->arch, .problem = *problem};
    /* Many buckets of M choose the same template and constants, and so the same key. Comparing recipes,
     * without their launch-only state, spares building a unit for each. */
    km_recipe recipe;
    bool added = false;
    KM_TRY(choose(&kernel, &recipe));
    KM_TRY(km_key_set_add_bytes(&to->list->recipes, &recipe, offsetof(km_recipe, state), (uintptr_t)to->arch,
                                &added));
    return added ? add_kernel(to->list, kernel) : KMINT_OK;
}

kmint_status km_kernel_list_add_problem(km_kernel_list *list, const km_problem *problem,
                                        const km_arch *arch) {
    return add_problem(problem, &(destination){list, arch});
}

kmint_status km_kernel_list_add(km_kernel_list *list, const km_workload *workload, const km_arch *arch) {
    KM_TRY(km_workload_expand(workload, add_problem, &(destination){list, arch}));
    for (size_t i = 0; i < workload->user_kernel_count; i++)
        KM_TRY(add_kernel(list,
                          (km_listed_kernel){.arch = arch,
                                             .source = &workload->user_kernels[i].source,
                                             .origin = km_buffer_text(&workload->user_kernels[i].origin)}));
    return KMINT_OK;
}

void km_kernel_list_free(km_kernel_list *list) {
    for (size_t i = 0; i < list->count; i++) {
        free(list->kernels[i].problem_text);
        free(list->kernels[i].entry_text);
    }
    free(list->kernels);
    km_key_set_free(&list->keys);
    km_key_set_free(&list->recipes);
    *list = (km_kernel_list){0};
}
