/* Dense MLPs and mixtures of experts. */
#include "base/util.h"
#include "model/blocks/blocks.h"

#include <inttypes.h>
#include <string.h>

#define ACTIVATION_FIELDS "mlp_hidden_act hidden_activation hidden_act activation_function"
#define EXPERTS "n_routed_experts num_experts num_local_experts moe_num_experts"
#define SHARED_EXPERTS "n_shared_experts num_shared_experts moe_num_shared_experts"
#define MLP_SIZE "intermediate_size n_inner ffn_hidden_size ffn_dim"
#define DENSE_SIZE "intermediate_size_mlp dense_intermediate_size"
#define EXPERT_SIZE "moe_intermediate_size expert_intermediate_size"
#define SHARED_SIZE                                                                                          \
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size shared_intermediate_size"

static const char understood[] =
    EXPERTS " " SHARED_EXPERTS " " MLP_SIZE " " DENSE_SIZE " " EXPERT_SIZE " " SHARED_SIZE
            " num_expert_group enable_moe_block swiglu_limit moe_k";
static const km_block_fields mlp_fields = {"the feed-forward layers",
                                           "ffn ff_ mlp intermediate inner glu expert moe block_config",
                                           understood, KM_SERVED_BY_OPEN_SHAPES};
static const km_block_fields expert_fields = {"the routed experts", "expert moe", understood,
                                              "`kmint plan --seen` records what an engine runs"};

static km_mlp_kind find_mlp_kind(km_config *config) {
    if (config->mlp != KM_MLP_UNKNOWN)
        return config->mlp;
    const char *activation = km_config_word(config, ACTIVATION_FIELDS);
    if (km_word_in(activation, "silu swish swiglu geglu") ||
        km_config_get(config, "hidden_activation swiglu_limit"))
        return KM_MLP_GATED;
    if (km_config_get(config, "n_embd") || km_word_in(km_config_word(config, "mlp_hidden_act"), "relu2"))
        return KM_MLP_PLAIN;
    km_config_note(config,
                   "assumed: the MLP may be gated or not, as its activation does not say; both are planned");
    return KM_MLP_UNKNOWN;
}

/* kmint's name for the gate's activation. NULL, with a note, if kmint has no such gate. */
static const char *find_activation(km_config *config) {
    const char *named = km_config_word(config, ACTIVATION_FIELDS);
    /* Every Gemma runs tanh-GELU, whatever its config says. */
    if (strncmp(config->type, "gemma", 5) == 0 || km_word_in(named, "gelu_pytorch_tanh gelu_new gelu_tanh"))
        return "gelu_tanh";
    if (km_word_in(config->type, "gpt_oss"))
        return "gpt_oss";
    const bool clamped = json_object_get_double(km_config_get(config, "swiglu_limit")) > 0;
    if (km_config_get(config, "swiglu_alpha"))
        named = "SiLU with a swiglu_alpha";
    else if (!*named || km_word_in(named, "silu swish swiglu"))
        return clamped ? "clamped_silu" : "silu";
    else if (km_word_in(named, "gelu") && !clamped)
        return "gelu";
    km_config_note(config, "left out: the gate, as its activation is \"%.40s\"; kmint's are SiLU and GELU",
                   named);
    return NULL;
}

static void plan_mlp(const km_model *m, km_module module, const char *size_name, int64_t size) {
    const bool shared = module.group == KM_IN_SHARED_EXPERT;
    const km_mlp_kind kind = find_mlp_kind(m->config);
    const char *activation = kind == KM_MLP_PLAIN ? NULL : find_activation(m->config);
    const int64_t inner = km_config_shard(m->config, size_name, size, "--tp", m->planner->options.tp);
    unsigned up_forms = 0;
    module.names = "gate_proj up_proj gate_up_proj c_fc";
    if (kind != KM_MLP_PLAIN)
        up_forms = km_plan_linear(m->planner, shared ? "the shared expert's gate_up" : "gate_up", module,
                                  2 * inner, m->hidden);
    if (kind != KM_MLP_GATED)
        km_plan_linear(m->planner, shared ? "the shared expert's up" : "up", module, inner, m->hidden);
    module.names = "down_proj c_proj";
    const unsigned down_forms =
        km_plan_linear(m->planner, shared ? "the shared expert's down" : "down", module, m->hidden, inner);
    if (activation) {
        km_plan_fused_gate(m->planner, up_forms, 2 * inner, m->hidden, activation);
        km_plan_gate(m->planner, down_forms, inner, activation);
    }
}

static void plan_dense_mlp(const km_model *m, int64_t end_layer) {
    /* Where both are given, as in Llama 4, the plain name is an expert's size. */
    const char *names = km_config_get(m->config, DENSE_SIZE) ? DENSE_SIZE : MLP_SIZE;
    const int64_t usual = km_config_get(m->config, "n_embd") ? 4 * m->hidden : 0;
    plan_mlp(m, (km_module){.group = KM_IN_MLP, .end_layer = end_layer}, "intermediate_size",
             km_config_size(m->config, names, usual));
}

/* Whether dense layers stand among those with experts, and not only before them. */
static bool interleaves_dense_layers(km_config *config) {
    json_object *listed = km_config_get(config, "mlp_only_layers");
    if (json_object_is_type(listed, json_type_array) && json_object_array_length(listed) > 0)
        return true;
    const char *kinds =
        json_object_to_json_string(km_config_get(config, "mlp_layer_types layers_block_type"));
    if (strstr(kinds, "\"dense\"") || strstr(kinds, "\"mlp\""))
        return true;
    json_object *per_layer = km_config_get(config, "moe_layer_freq");
    if (json_object_is_type(per_layer, json_type_array))
        return strchr(json_object_to_json_string(per_layer), '0') != NULL;
    return json_object_get_boolean(km_config_get(config, "enable_moe_block")) ||
           strchr(km_config_word(config, "hybrid_override_pattern"), '-') ||
           km_config_count(config, "moe_layer_freq decoder_sparse_step interleave_moe_layer_step "
                                   "expert_layer_period moe_layer_interval") > 1;
}

static int64_t count_shared_experts(km_config *config) {
    return km_word_in(config->type, "llama4_text") ? 1 : km_config_count(config, SHARED_EXPERTS);
}

/* They run as one MLP. */
static void plan_shared_experts(const km_model *m, int64_t first_layer) {
    km_config *config = m->config;
    int64_t size = km_config_count(config, SHARED_SIZE);
    /* Qwen weighs its shared expert with a gate of one output. */
    if (size && km_config_get(config, "shared_expert_intermediate_size"))
        km_plan_scores(m->planner, 1, m->hidden);
    if (!size)
        size = count_shared_experts(config) * km_config_size(config, EXPERT_SIZE " intermediate_size", 0);
    plan_mlp(m, (km_module){KM_IN_SHARED_EXPERT, NULL, first_layer, m->layers}, "the shared experts' size",
             size);
}

/* The dense MLPs of the layers before `dense_end`, and the shared experts of those from `first_shared` on. */
static void plan_mlps(const km_model *m, int64_t dense_end, int64_t first_shared) {
    km_config *config = m->config;
    const bool shared =
        first_shared < m->layers && (km_config_count(config, SHARED_SIZE) || count_shared_experts(config));
    if (dense_end == 0 && !shared)
        return;
    km_config_begin_block(config, &mlp_fields);
    if (dense_end > 0)
        plan_dense_mlp(m, dense_end);
    if (shared)
        plan_shared_experts(m, first_shared);
    const char *activation = config->block_left_out ? find_activation(config) : NULL;
    km_plan_end_block(m->planner, (km_module){KM_IN_MLP, "up_proj down_proj c_fc", 0, m->layers}, activation);
}

static void plan_router(const km_model *m, int64_t experts) {
    km_plan_scores(m->planner, experts, m->hidden);
    const char *scoring = km_config_word(m->config, "scoring_func score_function");
    if (*scoring && !km_word_in(scoring, "softmax sigmoid"))
        km_config_note(
            m->config,
            "left out: the choice of experts, as its scores are \"%.40s\"; kmint's are softmax and sigmoid",
            scoring);
    else
        km_plan_routing(m->planner, experts,
                        km_max(km_config_count(m->config, "n_group num_expert_group"), 1));
}

/* The experts are divided among --ep ranks, and each is sharded over the --tp ranks that then remain. */
static void plan_routed_experts(const km_model *m, int64_t experts, int64_t first_layer) {
    km_config *config = m->config;
    const km_model_options *options = &m->planner->options;
    const int64_t local =
        km_config_shard(m->config, "the number of routed experts", experts, "--ep", options->ep);
    const int64_t size = km_config_size(config, EXPERT_SIZE " intermediate_size", 0);
    const int64_t ranks = km_max(options->tp / options->ep, 1);
    const char *activation = find_mlp_kind(config) == KM_MLP_PLAIN ? NULL : find_activation(config);
    if (!activation || size % ranks != 0) {
        km_config_note(config, "left out: the %" PRId64 " routed experts, %s", experts,
                       activation ? "whose size does not divide by --tp; give the engine's --ep"
                                  : "which have no gate that kmint knows");
        return;
    }
    const km_module module = {KM_IN_EXPERTS, "gate_proj up_proj gate_up_proj down_proj w1 w2 w3", first_layer,
                              m->layers};
    km_plan_experts(m->planner, module, local, m->hidden, size / ranks, activation);
    /* SGLang may run the shared experts as further routed ones. */
    if (options->ep == 1)
        km_plan_experts(m->planner, module, local + km_config_count(config, "n_shared_experts"), m->hidden,
                        size / ranks, activation);
}

void km_plan_feed_forward(const km_model *m) {
    km_config *config = m->config;
    const int64_t experts = km_config_count(config, EXPERTS);
    const int64_t leading =
        km_config_count(config, "first_k_dense_replace num_dense_layers moe_layer_start_index");
    if (experts <= 1 && m->planner->options.ep > 1)
        km_config_note(config, "assumed: --ep is for another model, as this one has no routed experts");
    if (experts <= 1 || leading >= m->layers) {
        plan_mlps(m, m->layers, m->layers);
        return;
    }
    plan_mlps(m, interleaves_dense_layers(config) ? m->layers : leading, leading);
    km_config_begin_block(config, &expert_fields);
    plan_router(m, experts);
    plan_routed_experts(m, experts, leading);
    km_config_begin_block(config, NULL);
}
