/* Reads the dialects of transformers (fp8, fbgemm_fp8, gptq, awq, mxfp4), compressed-tensors and ModelOpt. */
#include "model/quantization.h"

#include "base/dtype.h"
#include "base/util.h"

#include <string.h>
#include <unistd.h>

enum { MOST_GROUPS = 16, PER_TOKEN = KM_FORM_ROW_SCALES | KM_FORM_ROW_QUANTIZER };

static void read_file_beside(km_config *config, km_quantization *quantization) {
    static const char *const names[] = {"hf_quant_config.json", "quantization_config.json",
                                        "quantize_config.json", "quant_config.json"};
    const char *slash = strrchr(config->path.data, '/');
    for (size_t i = 0; i < KM_COUNT(names) && !quantization->file && config->status == KMINT_OK; i++) {
        km_buffer path = {0};
        km_buffer_printf(&path, "%.*s%s", slash ? (int)(slash - config->path.data) + 1 : 0, config->path.data,
                         names[i]);
        if (access(km_buffer_text(&path), F_OK) == 0) {
            config->status = km_json_read(path.data, KM_LAST_REPEAT_WINS, &quantization->file);
            km_config_note(config, "assumed: %s, beside it, describes this model", names[i]);
        }
        km_buffer_free(&path);
    }
    quantization->settings = quantization->file;
}

static bool is_fp8(json_object *arguments) {
    return km_word_in(km_member_word(arguments, "type"), "float") &&
           json_object_get_int(km_member(arguments, "num_bits")) == 8;
}

void km_quantization_read(km_config *config, km_quantization *quantization) {
    *quantization =
        (km_quantization){.settings = km_config_get(config, "quantization_config compression_config")};
    if (!quantization->settings)
        read_file_beside(config, quantization);
    json_object *inner = km_member(quantization->settings, "quantization quantization_config");
    if (inner)
        quantization->settings = inner;
    json_object *settings = quantization->settings;
    if (settings && !json_object_is_type(settings, json_type_object))
        km_config_refuse(config, "the quantisation config is %s; it must be an object",
                         km_json_quote(settings).text);

    const char *method = km_member_word(settings, "quant_algo quant_method");
    snprintf(quantization->method, sizeof quantization->method, "%s", *method ? method : "an unnamed method");
    quantization->fp8_kv_cache = km_word_in(km_member_word(settings, "kv_cache_quant_algo"), "fp8") ||
                                 is_fp8(km_member(settings, "kv_cache_scheme"));
    /* ModelOpt writes a null algorithm where it quantised only the KV cache. */
    const bool only_kv_cache = json_object_object_get_ex(settings, "quant_algo", NULL) &&
                               !km_member(settings, "quant_algo config_groups");
    if (config->status != KMINT_OK ||
        (settings && (only_kv_cache || json_object_object_length(settings) == 0)))
        quantization->settings = NULL;

    const char *format = km_word_in(method, "fp8") ? km_member_word(settings, "fmt") : "";
    quantization->fp8 = *format ? km_dtype_parse(format) : KMINT_E4M3;
    if (!km_dtype_is_fp8(quantization->fp8))
        km_config_refuse(config, "\"fmt\" is \"%.40s\"; it must be e4m3 or e5m2", format);
}

void km_quantization_free(km_quantization *quantization) {
    json_object_put(quantization->file);
}

static unsigned block_forms(json_object *block) {
    const bool usual = json_object_is_type(block, json_type_array) && json_object_array_length(block) == 2 &&
                       json_object_get_double(json_object_array_get_idx(block, 0)) == 128 &&
                       json_object_get_double(json_object_array_get_idx(block, 1)) == 128;
    return usual ? KM_FORM_BLOCK_SCALES : KM_FORM_OTHER;
}

const char *km_four_bit_fields(unsigned form) {
#define FORMAT(name) "\"weight_format\": \"" name "\""
#define GROUPS(name)                                                                                         \
    FORMAT(name), FORMAT(name) ", \"group\": 32", FORMAT(name) ", \"group\": 64",                            \
        FORMAT(name) ", \"group\": 128"
    static const char *const fields[] = {FORMAT("mxfp4"), FORMAT("nvfp4"), GROUPS("int4"),
                                         GROUPS("int4_zeros")};
    return fields[__builtin_ctz(form / KM_FORM_MXFP4)];
}

/* `group` is -1 for all of K. */
static unsigned int4_form(int group, bool zeros) {
    static const int groups[] = {-1, 32, 64, 128};
    for (size_t i = 0; i < KM_COUNT(groups); i++)
        if (group == groups[i])
            return (unsigned)(zeros ? KM_FORM_INT4_ZEROS : KM_FORM_INT4) << i;
    return KM_FORM_OTHER;
}

static bool is_off(json_object *flag) {
    return flag && !json_object_get_boolean(flag);
}

/* The weights of one of compressed-tensors' groups. Engines run FP4 with 16-bit activations before Blackwell,
 * whatever the checkpoint says of those. */
static unsigned four_bit_form(json_object *weights, json_object *inputs) {
    const bool per_row = km_word_in(km_member_word(weights, "strategy"), "channel");
    const int group = per_row ? -1 : json_object_get_int(km_member(weights, "group_size"));
    if (km_word_in(km_member_word(weights, "type"), "float"))
        return group == 16 ? KM_FORM_NVFP4 : group == 32 ? KM_FORM_MXFP4 : KM_FORM_OTHER;
    json_object *order = km_member(weights, "actorder");
    if (inputs || (order && km_word_in(json_object_get_string(order), "group dynamic true")))
        return KM_FORM_OTHER;
    return int4_form(group, is_off(km_member(weights, "symmetric")));
}

static unsigned gptq_or_awq_forms(json_object *settings, bool awq) {
    const int group = json_object_get_int(km_member(settings, "group_size q_group_size"));
    const bool act_order = group != -1 && json_object_get_boolean(km_member(settings, "desc_act"));
    if (json_object_get_int(km_member(settings, "bits w_bit")) != 4 || act_order)
        return KM_FORM_OTHER;
    /* GPTQ's "dynamic" gives some layers other settings, or none. Open shapes serve those that stay 16-bit.
     */
    json_object *overrides = km_member(settings, "dynamic");
    const bool mixed =
        json_object_is_type(overrides, json_type_object) && json_object_object_length(overrides) > 0;
    return int4_form(group, awq || is_off(km_member(settings, "sym"))) | (mixed ? KM_FORM_OTHER : 0);
}

/* One of compressed-tensors' config_groups. */
static unsigned group_forms(json_object *group) {
    json_object *weights = km_member(group, "weights");
    json_object *inputs = km_member(group, "input_activations");
    if (!weights)
        return KM_FORM_UNQUANTIZED;
    if (json_object_get_int(km_member(weights, "num_bits")) == 4)
        return four_bit_form(weights, inputs);
    if (!is_fp8(weights) || !is_fp8(inputs))
        return KM_FORM_OTHER;
    const char *strategy = km_member_word(weights, "strategy");
    if (km_word_in(strategy, "block"))
        return block_forms(km_member(weights, "block_structure"));
    if (*strategy && !km_word_in(strategy, "tensor channel"))
        return KM_FORM_OTHER;
    const unsigned fixed = km_word_in(strategy, "channel") ? KM_FORM_ROW_SCALES : KM_FORM_TENSOR_SCALES;
    if (km_word_in(km_member_word(inputs, "strategy"), "token"))
        return PER_TOKEN;
    return json_object_get_boolean(km_member(inputs, "dynamic")) ? fixed | PER_TOKEN
                                                                 : fixed | KM_FORM_STATIC_QUANTIZER;
}

/* One scheme, for all layers or for one of ModelOpt's quantized_layers. */
static unsigned method_forms(json_object *settings) {
    const char *method = km_member_word(settings, "quant_algo quant_method");
    if (km_word_in(method, "fbgemm_fp8 fp8_per_channel_per_token"))
        return PER_TOKEN;
    if (km_word_in(method, "fp8_pb_wo fp8_block_scales"))
        return KM_FORM_BLOCK_SCALES;
    if (km_word_in(method, "gptq gptq_marlin awq awq_marlin"))
        return gptq_or_awq_forms(settings, km_word_in(method, "awq awq_marlin"));
    if (km_word_in(method, "mxfp4"))
        return KM_FORM_MXFP4;
    if (km_word_in(method, "nvfp4 w4a16_nvfp4"))
        return KM_FORM_NVFP4;
    if (!km_word_in(method, "fp8"))
        return KM_FORM_OTHER;
    if (km_member(settings, "weight_block_size"))
        return block_forms(km_member(settings, "weight_block_size"));
    if (km_member(settings, "quant_algo") ||
        km_word_in(km_member_word(settings, "activation_scheme"), "static"))
        return KM_FORM_TENSOR_SCALES | KM_FORM_STATIC_QUANTIZER;
    /* Engines scale dynamic activations per tensor or per token, as the hardware suits them. */
    return KM_FORM_TENSOR_SCALES | PER_TOKEN;
}

static bool targets_every_linear(json_object *targets) {
    for (size_t i = 0; json_object_is_type(targets, json_type_array) && i < json_object_array_length(targets);
         i++)
        if (strcmp(json_object_to_json_string(json_object_array_get_idx(targets, i)), "\"Linear\"") == 0)
            return true;
    return !targets;
}

/* Each layer takes the forms of the groups that name it, else of those for every linear layer, else none. */
static void assign_groups(km_config *config, json_object *groups, const km_module *module, unsigned *forms) {
    if (json_object_object_length(groups) > MOST_GROUPS)
        km_config_refuse(config, "\"config_groups\" has more than %d groups, which is the limit",
                         MOST_GROUPS);
    unsigned general = 0;
    bool named[KM_MAX_LAYERS] = {0};
    km_for_members(group, groups) {
        json_object *targets = km_member(group.val, "targets");
        if (targets_every_linear(targets)) {
            general |= group_forms(group.val);
            continue;
        }
        km_match matches[KM_MAX_LAYERS] = {0};
        km_match_module(config, targets, module, matches);
        for (int64_t layer = module->first_layer; layer < module->end_layer; layer++) {
            forms[layer] |= matches[layer] != KM_NOT_MATCHED ? group_forms(group.val) : 0;
            named[layer] |= matches[layer] == KM_MATCHED;
        }
    }
    for (int64_t layer = module->first_layer; layer < module->end_layer; layer++)
        if (!named[layer])
            forms[layer] |= general ? general : KM_FORM_UNQUANTIZED;
}

/* ModelOpt's mixed precision lists each module that is quantised, with its scheme. */
static void assign_listed(km_config *config, json_object *listed, const km_module *module, unsigned *forms) {
    for (unsigned form = KM_FORM_TENSOR_SCALES; form < KM_FORM_END; form <<= 1) {
        km_match matches[KM_MAX_LAYERS] = {0};
        km_for_members(scheme, listed) {
            if (method_forms(scheme.val) & form)
                km_match_pattern(config, scheme.key, module, matches);
        }
        for (int64_t layer = module->first_layer; layer < module->end_layer; layer++)
            forms[layer] |= matches[layer] != KM_NOT_MATCHED ? form : 0;
    }
    for (int64_t layer = module->first_layer; layer < module->end_layer; layer++)
        forms[layer] = forms[layer] ? forms[layer] : KM_FORM_UNQUANTIZED;
}

/* As DeepSeek-V4 does, whose other layers are FP8. Other models say so under other names. */
static bool has_fp4_experts(const km_config *config, const km_quantization *quantization) {
    static const char *const names[] = {"expert_dtype", "routed_experts_quant_method", "store_dtype"};
    for (size_t i = 0; i < KM_COUNT(names); i++)
        if (km_word_in(km_member_word(quantization->settings, names[i]), "fp4 mxfp4"))
            return true;
    return km_word_in(km_config_word(config, "expert_dtype"), "fp4");
}

unsigned km_module_forms(km_config *config, const km_quantization *quantization, const km_module *module) {
    static const char *const exclusions[] = {
        "modules_to_not_convert", "ignored_layers", "ignore",
        "exclude_modules",        "exclude",        "llm_int8_skip_modules"};
    if (!quantization->settings)
        return KM_FORM_UNQUANTIZED;
    km_match excluded[KM_MAX_LAYERS] = {0};
    for (size_t i = 0; i < KM_COUNT(exclusions); i++)
        km_match_module(config, km_member(quantization->settings, exclusions[i]), module, excluded);

    unsigned forms[KM_MAX_LAYERS] = {0};
    json_object *groups = km_member(quantization->settings, "config_groups");
    json_object *listed = km_member(quantization->settings, "quantized_layers");
    unsigned common = 0;
    if (json_object_is_type(listed, json_type_object))
        assign_listed(config, listed, module, forms);
    else if (json_object_is_type(groups, json_type_object) &&
             !km_member(quantization->settings, "quant_algo"))
        assign_groups(config, groups, module, forms);
    else if (module->group == KM_IN_EXPERTS && has_fp4_experts(config, quantization))
        common = KM_FORM_MXFP4;
    else
        common = method_forms(quantization->settings);

    unsigned all = 0;
    for (int64_t layer = module->first_layer; layer < module->end_layer; layer++) {
        all |= excluded[layer] != KM_NOT_MATCHED ? KM_FORM_UNQUANTIZED : 0;
        all |= excluded[layer] != KM_MATCHED ? forms[layer] | common : 0;
    }
    return all;
}
