/* A model's config.json, read field by field.
 *
 * Reading never stops: the first fault is kept in `status` and later reads give harmless values, so the code
 * that derives shapes reads as formulas and is checked once, at its end. */
#pragma once

#include "base/buffer.h"
#include "manifest/json_file.h"

#include <stdio.h>

typedef enum km_mlp_kind { KM_MLP_UNKNOWN, KM_MLP_GATED, KM_MLP_PLAIN } km_mlp_kind;

/* A part of the model that can be left out, and how to tell which fields describe it. Each list is of words
 * separated by spaces. */
typedef struct km_block_fields {
    const char *name;       /* for notes */
    const char *stems;      /* a field whose name holds one of these is about this block */
    const char *understood; /* the fields among those that kmint reads, or knows not to need */
    const char *remedy;     /* what serves the block if it is left out */
} km_block_fields;

typedef struct km_config {
    km_buffer path;
    json_object *root;
    json_object *text;       /* the language model's part: `root`, or an object within it */
    const char *defaults[2]; /* what the family gives to omitted fields: in any config, and in a nested one */
    const char *type;        /* model_type; "" if there is none */
    km_mlp_kind mlp;         /* known only where the family is */
    int64_t pattern_trials;  /* work spent so far on matching module names; see module_names.c */
    const km_block_fields *block; /* the part of the model that is being planned, if it may be left out */
    bool block_left_out;
    km_buffer *notes;
    kmint_status status;
} km_config;

/* `path` names the file or its folder. The config needs km_config_close after a failure too. */
kmint_status km_config_open(const char *path, km_buffer *notes, km_config *config);
void km_config_close(km_config *config);

/* `names` lists a field's spellings, separated by spaces. A null is the same as an absent field. */

/* NULL if absent. */
json_object *km_config_get(const km_config *config, const char *names);

/* "" if absent or no string. */
const char *km_config_word(const km_config *config, const char *names);

/* A count that may be zero, and is if absent. */
int64_t km_config_count(km_config *config, const char *names);

/* A positive size. If absent, the family's default, with a note; else `fallback`; if that is 0, the config
 * lacks it. */
int64_t km_config_size(km_config *config, const char *names, int64_t fallback);

/* One rank's part of `size`. If it does not divide, the config is refused in the words `what` and `option`.
 */
int64_t km_config_shard(km_config *config, const char *what, int64_t size, const char *option, int64_t ranks);

/* Says which block the following reads are for; NULL for none. In a family that kmint does not know, the
 * block is left out if it has a field that is not understood and may change a shape. */
void km_config_begin_block(km_config *config, const km_block_fields *block);

/* Names the block in the notes as left out, because the config has or lacks `field`, as `fault` says. */
void km_config_leave_block_out(km_config *config, const char *fault, const char *field);

/* Reports that a field is missing. In a family that kmint knows, that is a fault. In another, it means a
 * block of a new kind, which is left out. */
void km_config_lacks(km_config *config, const char *names);

/* False after a fault, and in a block that is left out. The sizes that were read then mean nothing. */
bool km_config_is_planning(const km_config *config);

/* Records a fault in the config, unless there is one already. */
__attribute__((format(printf, 2, 3))) void km_config_refuse(km_config *config, const char *format, ...);

/* Adds a line to the notes, unless they have it. */
__attribute__((format(printf, 2, 3))) void km_config_note(km_config *config, const char *format, ...);

/* The first of `names` that `object`, which may be any value, has as a member; or NULL. */
json_object *km_member(json_object *object, const char *names);
const char *km_member_word(json_object *object, const char *names);

/* Whether `word`, in any case, is among the space-separated `words`. */
bool km_word_in(const char *word, const char *words);
