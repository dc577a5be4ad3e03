/* The recipes and grids of attention's tiles on Hopper, which are the portable ones. */
#include "ops/attention/attention.h"

void km_attention_choose_hopper(const int32_t *field, const km_arch *arch, km_recipe *recipe) {
    km_attention_choose_portable(field, arch, recipe);
}

void km_attention_pack_hopper(const km_recipe *recipe, km_capacity capacity, km_call *call) {
    km_attention_pack_portable(recipe, capacity, call);
}
