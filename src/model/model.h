/* From a Hugging Face config.json to the problems that one rank of a server runs. */
#pragma once

#include "manifest/workload.h"

/* Zero is each field's default. */
typedef struct km_model_options {
    int32_t tp;                 /* tensor-parallel ranks; 1 */
    int32_t attention_tp;       /* the ranks that share one layer's heads; `tp` */
    int32_t ep;                 /* the ranks that the routed experts are divided among; 1 */
    kmint_dtype dtype;          /* of activations and unquantised weights; the config's */
    kmint_dtype kv_cache_dtype; /* an FP8 type that the KV cache may have beside `dtype`; the checkpoint's */
    int32_t max_k;              /* the largest k of a selection; 64 */
    int32_t max_m;              /* the most rows in a call; no limit */
    bool fnuz;                  /* the target's FP8 is the fnuz kind, to which engines convert a checkpoint */
} km_model_options;

/* `path` names a config or its folder. `notes` gets a line for each thing that was assumed or left out. */
kmint_status km_model_read(const char *path, const km_model_options *options, km_workload *workload,
                           km_buffer *notes);
