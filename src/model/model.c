/* A model's shapes on one rank, as SGLang and vLLM fuse and shard its layers. Blocks are recognised by their
 * fields; the model's name settles only what no field says. */
#include "base/dtype.h"
#include "base/util.h"
#include "model/planner.h"

#include <inttypes.h>
#include <string.h>

enum { DEFAULT_MAX_K = 64, VOCABULARY_PADDING = 64 };

typedef struct model {
    km_planner *planner;
    km_config *config;
    int64_t hidden;
    int64_t layers;
    int eagle; /* the generation of an EAGLE draft, 1 or 3; else 0 */
} model;

static int64_t shard(const model *m, const char *what, int64_t size, const char *option, int64_t ranks) {
    if (size % ranks != 0)
        km_config_refuse(m->config, "%s is %" PRId64 ", which does not divide by %s %" PRId64, what, size,
                         option, ranks);
    return km_max(size / ranks, 1);
}

static int64_t shard_heads(const model *m, const char *what, int64_t heads) {
    const km_model_options *options = &m->planner->options;
    return shard(m, what, heads, options->attention_tp == options->tp ? "--tp" : "--attention-tp",
                 options->attention_tp);
}

static unsigned plan_in_attention(const model *m, const char *what, const char *names, int64_t n, int64_t k) {
    return km_plan_linear(m->planner, what, (km_module){KM_IN_ATTENTION, names, 0, m->layers}, n, k);
}

/* DeepSeek's multi-head latent attention, which ignores head_dim. */
static void plan_latent_attention(const model *m, int64_t heads) {
    km_config *config = m->config;
    const int64_t latent = km_config_size(config, "kv_lora_rank", 0);
    const int64_t nope = km_config_size(config, "qk_nope_head_dim", 0);
    const int64_t rope = km_config_count(config, "qk_rope_head_dim");
    const int64_t value = km_config_size(config, "v_head_dim", 0);
    const int64_t query_rank = km_config_count(config, "q_lora_rank");
    if (!km_config_get(config, "qk_rope_head_dim"))
        km_config_refuse(config, "has latent attention but no \"qk_rope_head_dim\"");

    plan_in_attention(m, query_rank ? "q_a+kv_a" : "kv_a",
                      "q_a_proj kv_a_proj_with_mqa fused_qkv_a_proj_with_mqa", query_rank + latent + rope,
                      m->hidden);
    plan_in_attention(m, query_rank ? "q_b" : "q", query_rank ? "q_b_proj" : "q_proj", heads * (nope + rope),
                      query_rank ? query_rank : m->hidden);
    const unsigned forms = plan_in_attention(m, "kv_b", "kv_b_proj", heads * (nope + value), latent);
    plan_in_attention(m, "o", "o_proj", m->hidden, heads * value);
    km_plan_per_head(m->planner, forms, heads, latent, nope);
    km_plan_per_head(m->planner, forms, heads, value, latent);
}

static int64_t count_kv_heads(const model *m, int64_t all_heads) {
    const bool single = json_object_get_boolean(km_config_get(m->config, "multi_query")) &&
                        !json_object_get_boolean(km_config_get(m->config, "new_decoder_architecture"));
    const int64_t heads =
        single ? 1 : km_config_size(m->config, "num_key_value_heads num_kv_heads n_head_kv", all_heads);
    /* With fewer heads than ranks, each rank holds a copy of one. */
    return m->planner->options.attention_tp % heads == 0 ? 1 : shard_heads(m, "num_key_value_heads", heads);
}

static void plan_attention(const model *m) {
    km_config *config = m->config;
    const int64_t all_heads = km_config_size(config, "num_attention_heads n_head n_heads", 0);
    const int64_t heads = shard_heads(m, "num_attention_heads", all_heads);
    if (km_config_get(config, "kv_lora_rank q_lora_rank")) {
        plan_latent_attention(m, heads);
        return;
    }
    const int64_t kv_heads = count_kv_heads(m, all_heads);
    const int64_t head = km_config_size(config, "head_dim attention_head_dim kv_channels",
                                        m->hidden % all_heads == 0 ? m->hidden / all_heads : 0);
    const int64_t value = km_config_size(config, "v_head_dim", head);
    const bool gated = json_object_get_boolean(km_config_get(config, "attn_output_gate")) ||
                       km_word_in(config->type, "qwen3_next");
    /* An EAGLE-3 draft attends to the token's embedding and the target's hidden state side by side. */
    plan_in_attention(m, "qkv", "q_proj k_proj v_proj qkv_proj c_attn",
                      ((gated ? 2 : 1) * heads + kv_heads) * head + kv_heads * value,
                      m->eagle == 3 ? 2 * m->hidden : m->hidden);
    plan_in_attention(m, "o", "o_proj c_proj", m->hidden, heads * value);
}

static km_mlp_kind find_mlp_kind(km_config *config) {
    if (config->mlp != KM_MLP_UNKNOWN)
        return config->mlp;
    const char *activation =
        km_config_word(config, "mlp_hidden_act hidden_activation hidden_act activation_function");
    if (km_word_in(activation, "silu swish swiglu geglu") || km_config_get(config, "hidden_activation"))
        return KM_MLP_GATED;
    if (km_config_get(config, "n_embd") || km_word_in(km_config_word(config, "mlp_hidden_act"), "relu2"))
        return KM_MLP_PLAIN;
    km_config_note(config,
                   "assumed: the MLP may be gated or not, as its activation does not say; both are planned");
    return KM_MLP_UNKNOWN;
}

static void plan_mlp(const model *m, km_module module, const char *size_name, int64_t size) {
    const bool shared = module.group == KM_IN_SHARED_EXPERT;
    const km_mlp_kind kind = find_mlp_kind(m->config);
    const int64_t inner = shard(m, size_name, size, "--tp", m->planner->options.tp);
    module.names = "gate_proj up_proj gate_up_proj c_fc";
    if (kind != KM_MLP_PLAIN)
        km_plan_linear(m->planner, shared ? "the shared expert's gate_up" : "gate_up", module, 2 * inner,
                       m->hidden);
    if (kind != KM_MLP_GATED)
        km_plan_linear(m->planner, shared ? "the shared expert's up" : "up", module, inner, m->hidden);
    module.names = "down_proj c_proj";
    km_plan_linear(m->planner, shared ? "the shared expert's down" : "down", module, m->hidden, inner);
}

static void plan_dense_mlp(const model *m, int64_t end_layer) {
    /* Where both are given, as in Llama 4, the plain name is an expert's size. */
    static const char dense_names[] = "intermediate_size_mlp dense_intermediate_size";
    const char *names = km_config_get(m->config, dense_names)
                            ? dense_names
                            : "intermediate_size n_inner ffn_hidden_size ffn_dim";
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

static void plan_shared_expert(const model *m, int64_t first_layer) {
    km_config *config = m->config;
    int64_t size = km_config_count(
        config,
        "shared_expert_intermediate_size moe_shared_expert_intermediate_size shared_intermediate_size");
    /* Qwen weighs its shared expert with a gate of one output. */
    if (size && km_config_get(config, "shared_expert_intermediate_size"))
        km_plan_scores(m->planner, 1, m->hidden);
    const int64_t count =
        km_word_in(config->type, "llama4_text")
            ? 1
            : km_config_count(config, "n_shared_experts num_shared_experts moe_num_shared_experts");
    if (!size && count)
        size = count * km_config_size(config, "moe_intermediate_size intermediate_size", 0);
    if (size)
        plan_mlp(m, (km_module){KM_IN_SHARED_EXPERT, NULL, first_layer, m->layers},
                 "the shared experts' size", size);
}

static void plan_feed_forward(const model *m) {
    km_config *config = m->config;
    const int64_t experts =
        km_config_count(config, "n_routed_experts num_experts num_local_experts moe_num_experts");
    const int64_t leading =
        km_config_count(config, "first_k_dense_replace num_dense_layers moe_layer_start_index");
    if (experts <= 1 || leading >= m->layers) {
        plan_dense_mlp(m, m->layers);
        return;
    }
    const int64_t dense_end = interleaves_dense_layers(config) ? m->layers : leading;
    if (dense_end > 0)
        plan_dense_mlp(m, dense_end);
    plan_shared_expert(m, leading);
    km_plan_scores(m->planner, experts, m->hidden);
    km_config_note(
        config, "left out: the %" PRId64 " routed experts, which engines run in grouped kernels of their own",
        experts);
}

static void plan_head(const model *m) {
    if (m->eagle) {
        const int64_t k =
            m->eagle == 3 ? 3 * km_config_size(m->config, "target_hidden_size", m->hidden) : 2 * m->hidden;
        km_plan_linear(m->planner, "the draft's fc", (km_module){KM_OUTSIDE_LAYERS, "fc", 0, 1}, m->hidden,
                       k);
    }
    const int64_t vocabulary = km_config_size(
        m->config,
        km_config_get(m->config, "draft_vocab_size") ? "draft_vocab_size" : "vocab_size padded_vocab_size",
        0);
    km_plan_scores(m->planner,
                   shard(m, "the vocabulary, rounded up to a multiple of 64,",
                         km_round_up(vocabulary, VOCABULARY_PADDING), "--tp", m->planner->options.tp),
                   m->hidden);
    km_plan_selection(m->planner, vocabulary);
}

static void note_omissions(const model *m) {
    static const struct {
        const char *fields, *what;
    } parts[] = {
        {"vision_config vision_encoder visual", "the vision tower and its projector"},
        {"audio_config audio_processor", "the audio tower"},
        {"ssm_state_size mamba_d_state mamba_num_heads state_size", "the state-space (Mamba) layers"},
        {"linear_num_value_heads linear_attn_config", "the linear-attention layers"},
        {"swa_head_dim swa_num_key_value_heads global_head_dim num_attention_heads_per_layer "
         "attention_other_setting",
         "the attention layers whose heads differ from the others'"},
        {"moe_latent_size", "the projections to and from the experts' latent space"},

        {"index_n_heads", "the sparse attention's indexer"},
        {"hidden_size_per_layer_input", "the projections of per-layer embeddings"},
    };
    km_config *config = m->config;
    for (size_t i = 0; i < KM_COUNT(parts); i++)
        if (km_config_get(config, parts[i].fields))
            km_config_note(config, "left out: %s", parts[i].what);
    if (km_config_count(config, "num_nextn_predict_layers") > 0)
        km_config_note(config,
                       "left out: eh_proj (N %" PRId64 ", K %" PRId64
                       "), which runs only in multi-token prediction",
                       m->hidden, 2 * m->hidden);
    if (m->layers == 1 && !m->eagle)
        km_config_note(config,
                       "assumed: this one-layer model is no EAGLE draft, which would add a layer (N %" PRId64
                       ", K %" PRId64 ")",
                       m->hidden, 2 * m->hidden);
    if (config->mlp == KM_MLP_UNKNOWN)
        km_config_note(config,
                       "assumed: model_type \"%.60s\" is built as its fields suggest; `kmint plan --seen` "
                       "shows what an engine really runs",
                       config->type);
}

static kmint_dtype find_dtype(km_config *config) {
    json_object *named = km_config_get(config, "dtype torch_dtype");
    if (!named) {
        km_config_note(config, "assumed: the dtype is bf16, as the config names none; --dtype sets another");
        return KMINT_BF16;
    }
    const kmint_dtype dtype = km_dtype_parse(km_config_word(config, "dtype torch_dtype"));
    if (!km_dtype_is_float(dtype))
        km_config_refuse(config,
                         "the dtype is %s; it must be bfloat16, float16 or float32, or be set with --dtype",
                         km_json_quote(named).text);
    if (dtype == KMINT_F32)
        km_config_note(config,
                       "assumed: the model runs in f32, as the config says; most engines narrow that, and "
                       "--dtype follows them");
    return dtype;
}

static int find_eagle(const km_config *config) {
    json_object *named = km_config_get(config, "architectures speculators_model_type");
    const char *names = json_object_to_json_string(named);
    if (km_config_get(config, "draft_vocab_size") || strcasestr(names, "eagle3"))
        return 3;
    return strcasestr(names, "eagle") && !km_config_get(config, "vision_config");
}

static void plan_model(km_planner *planner) {
    km_config *config = &planner->config;
    km_model_options *options = &planner->options;
    options->tp = options->tp ? options->tp : 1;
    options->attention_tp = options->attention_tp ? options->attention_tp : options->tp;
    options->max_k = options->max_k ? options->max_k : DEFAULT_MAX_K;
    options->dtype = options->dtype ? options->dtype : find_dtype(config);
    if (options->tp % options->attention_tp != 0)
        km_config_refuse(config, "--tp is %d, which does not divide by --attention-tp %d", options->tp,
                         options->attention_tp);
    if (json_object_get_boolean(km_config_get(config, "is_encoder_decoder")))
        km_config_refuse(config,
                         "is an encoder-decoder model, whose shapes kmint cannot derive; record them with "
                         "`kmint plan --seen`");

    model m = {.planner = planner, .config = config, .eagle = find_eagle(config)};
    m.hidden = km_config_size(config, "hidden_size n_embd d_model", 0);
    /* The count only tells which layers a list of modules can name. Without it, any may be left unnamed. */
    m.layers = km_min(km_config_size(config, "num_hidden_layers n_layer n_layers num_layers", KM_MAX_LAYERS),
                      KM_MAX_LAYERS);
    km_quantization_read(config, &planner->quantization);
    plan_attention(&m);
    plan_feed_forward(&m);
    plan_head(&m);
    note_omissions(&m);
}

kmint_status km_model_read(const char *path, const km_model_options *options, km_workload *workload,
                           km_buffer *notes) {
    km_planner planner = {.options = *options, .workload = workload};
    kmint_status status = km_config_open(path, notes, &planner.config);
    if (status == KMINT_OK) {
        plan_model(&planner);
        status = planner.config.status;
    }
    km_quantization_free(&planner.quantization);
    km_config_close(&planner.config);
    return status;
}
