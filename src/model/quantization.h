/* The forms in which a checkpoint's quantisation config leaves its linear layers. */
#pragma once

#include "model/module_names.h"

/* A *form* is a way in which a linear layer is stored and run. A layer has a set of them: several if the
 * model's layers are quantised differently, or if engines run the same checkpoint differently. */
enum {
    KM_FORM_UNQUANTIZED = 1 << 0,
    KM_FORM_TENSOR_SCALES = 1 << 1,
    KM_FORM_ROW_SCALES = 1 << 2,
    KM_FORM_BLOCK_SCALES = 1 << 3,
    KM_FORM_ROW_QUANTIZER = 1 << 4,    /* activations are scaled per token as they come */
    KM_FORM_STATIC_QUANTIZER = 1 << 5, /* the checkpoint holds the activations' scale */
    KM_FORM_OTHER = 1 << 6,            /* INT8, act-order, FP8 weights alone: no product of kmint's */
    KM_FORM_MXFP4 = 1 << 7,
    KM_FORM_NVFP4 = 1 << 8,
    KM_FORM_INT4 = 1 << 9, /* shifted left by 1, 2 or 3 for groups of 32, 64 or 128, and not all of K */
    KM_FORM_INT4_ZEROS = 1 << 13, /* with zero points; shifted likewise */
    KM_FORM_END = 1 << 17,
    KM_FORM_FP8 = KM_FORM_TENSOR_SCALES | KM_FORM_ROW_SCALES | KM_FORM_BLOCK_SCALES
};

typedef struct km_quantization {
    json_object *settings; /* NULL for an unquantised model */
    json_object *file;     /* owns `settings` if they come from a file beside the config */
    char method[64];       /* for notes */
    kmint_dtype fp8;
    bool fp8_kv_cache; /* the checkpoint has scales for one */
} km_quantization;

/* Faults go to the config. */
void km_quantization_read(km_config *config, km_quantization *quantization);
void km_quantization_free(km_quantization *quantization);

/* One of the forms from KM_FORM_MXFP4 on, as the fields of a manifest entry. */
const char *km_four_bit_fields(unsigned form);

unsigned km_module_forms(km_config *config, const km_quantization *quantization, const km_module *module);
