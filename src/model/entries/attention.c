/* The entries of attention itself. Heads, windows, sinks and page sizes are run-time arguments. */
#include "base/dtype.h"
#include "base/util.h"
#include "model/planner.h"

#include <inttypes.h>

void km_plan_paged_attention(km_planner *planner, int64_t head_size, int64_t value_size, bool softcap) {
    const km_model_options *options = &planner->options;
    kmint_dtype fp8 = options->kv_cache_dtype;
    if (!fp8 && planner->quantization.fp8_kv_cache)
        fp8 = KMINT_E4M3;
    if (fp8 && options->fnuz)
        km_config_note(&planner->config,
                       "left out: attention over an FP8 KV cache, which is fnuz on this target");
    const kmint_dtype caches[] = {options->dtype, options->fnuz ? KMINT_DTYPE_NONE : fp8};
    for (size_t i = 0; i < KM_COUNT(caches) && caches[i]; i++)
        km_plan_entry(planner, "paged attention", "paged_attention",
                      "\"head_size\": %" PRId64 ", \"value_size\": %" PRId64
                      ", \"dtype\": \"%s\", \"cache_dtype\": \"%s\", \"softcap\": %s",
                      head_size, value_size, km_dtype_name(options->dtype), km_dtype_name(caches[i]),
                      softcap ? "true" : "false");
}

void km_plan_rotary(km_planner *planner) {
    km_plan_entry(planner, "the rotary embedding", "rotary", "\"dtype\": \"%s\"",
                  km_dtype_name(planner->options.dtype));
}
