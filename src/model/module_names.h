/* Which of a model's layers the lists in a quantisation config name. */
#pragma once

#include "model/config.h"

enum { KM_MAX_LAYERS = 512 };

typedef enum km_module_group {
    KM_IN_ATTENTION,
    KM_IN_MLP,
    KM_IN_SHARED_EXPERT,
    KM_IN_EXPERTS,
    KM_OUTSIDE_LAYERS
} km_module_group;

/* A linear layer that recurs through the model. */
typedef struct km_module {
    km_module_group group;
    /* Its names in checkpoints, separated by spaces: the parts that engines fuse, and other spellings. */
    const char *names;
    int64_t first_layer;
    int64_t end_layer;
} km_module;

typedef enum km_match { KM_NOT_MATCHED, KM_PERHAPS_MATCHED, KM_MATCHED } km_match;

/* Raises `matches[layer]` wherever the pattern names the module or one that holds it. It is a dotted name or
 * a run of its parts, a shell pattern, or "re:" and a Python regular expression. */
void km_match_pattern(km_config *config, const char *pattern, const km_module *module,
                      km_match matches[KM_MAX_LAYERS]);

/* The same for each item of a JSON list, which may be NULL. */
void km_match_module(km_config *config, json_object *patterns, const km_module *module,
                     km_match matches[KM_MAX_LAYERS]);
