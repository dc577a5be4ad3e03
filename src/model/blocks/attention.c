/* Grouped-query and latent attention, with their projections. */
#include "model/blocks/blocks.h"

#define HEADS "num_attention_heads n_head n_heads"
#define KV_HEADS "num_key_value_heads num_kv_heads n_head_kv"
#define HEAD_SIZE "head_dim attention_head_dim kv_channels"
#define LATENT_RANKS "kv_lora_rank q_lora_rank"

static const km_block_fields fields = {.name = "the attention layers",
                                       .stems = "head kv query qk attn attention lora block_config",
                                       .understood = HEADS " " KV_HEADS " " HEAD_SIZE " " LATENT_RANKS
                                                           " qk_nope_head_dim qk_head_dim v_head_dim "
                                                           "global_head_dim multi_query attn_output_gate",
                                       .remedy = KM_SERVED_BY_OPEN_SHAPES
                                       ", but attention itself needs its own entry"};

static int64_t shard_heads(const km_model *m, const char *what, int64_t heads) {
    const km_model_options *options = &m->planner->options;
    return km_config_shard(m->config, what, heads,
                           options->attention_tp == options->tp ? "--tp" : "--attention-tp",
                           options->attention_tp);
}

static unsigned plan_in_attention(const km_model *m, const char *what, const char *names, int64_t n,
                                  int64_t k) {
    return km_plan_linear(m->planner, what, (km_module){KM_IN_ATTENTION, names, 0, m->layers}, n, k);
}

/* DeepSeek's multi-head latent attention, which ignores head_dim. */
static void plan_latent_attention(const km_model *m, int64_t heads) {
    km_config *config = m->config;
    const int64_t latent = km_config_size(config, "kv_lora_rank", 0);
    const int64_t nope = km_config_size(config, "qk_nope_head_dim", 0);
    const int64_t rope = km_config_count(config, "qk_rope_head_dim");
    const int64_t value = km_config_size(config, "v_head_dim", 0);
    const int64_t query_rank = km_config_count(config, "q_lora_rank");
    if (!km_config_get(config, "qk_rope_head_dim"))
        km_config_lacks(config, "qk_rope_head_dim");

    plan_in_attention(m, query_rank ? "q_a+kv_a" : "kv_a",
                      "q_a_proj kv_a_proj_with_mqa fused_qkv_a_proj_with_mqa", query_rank + latent + rope,
                      m->hidden);
    plan_in_attention(m, query_rank ? "q_b" : "q", query_rank ? "q_b_proj" : "q_proj", heads * (nope + rope),
                      query_rank ? query_rank : m->hidden);
    const unsigned forms = plan_in_attention(m, "kv_b", "kv_b_proj", heads * (nope + value), latent);
    plan_in_attention(m, "o", "o_proj", m->hidden, heads * value);
    km_plan_per_head(m->planner, forms, heads, latent, nope);
    km_plan_per_head(m->planner, forms, heads, value, latent);
    /* With kv_b absorbed by those two, the keys are the latent and rotary columns, and the values the latent.
     */
    km_plan_paged_attention(m->planner, latent + rope, latent, false);
}

static int64_t count_kv_heads(const km_model *m, int64_t all_heads) {
    const bool single = json_object_get_boolean(km_config_get(m->config, "multi_query")) &&
                        !json_object_get_boolean(km_config_get(m->config, "new_decoder_architecture"));
    const int64_t heads = single ? 1 : km_config_size(m->config, KV_HEADS, all_heads);
    /* With fewer heads than ranks, each rank holds a copy of one. */
    return m->planner->options.attention_tp % heads == 0 ? 1 : shard_heads(m, "num_key_value_heads", heads);
}

static void plan_grouped_query_attention(const km_model *m, int64_t all_heads, int64_t heads) {
    km_config *config = m->config;
    const int64_t kv_heads = count_kv_heads(m, all_heads);
    const int64_t head =
        km_config_size(config, HEAD_SIZE, m->hidden % all_heads == 0 ? m->hidden / all_heads : 0);
    const int64_t own_value = km_config_count(config, "v_head_dim"), value = own_value ? own_value : head;
    const bool gated = json_object_get_boolean(km_config_get(config, "attn_output_gate")) ||
                       km_word_in(config->type, "qwen3_next qwen3_5_text qwen3_5_moe_text");
    /* An EAGLE-3 draft attends to the token's embedding and the target's hidden state side by side. */
    plan_in_attention(m, "qkv", "q_proj k_proj v_proj qkv_proj c_attn",
                      ((gated ? 2 : 1) * heads + kv_heads) * head + kv_heads * value,
                      m->eagle == 3 ? 2 * m->hidden : m->hidden);
    plan_in_attention(m, "o", "o_proj c_proj", m->hidden, heads * value);
    /* Gemma-2's config class caps scores unless told not to. */
    json_object *softcap = NULL;
    const bool named = json_object_object_get_ex(config->text, "attn_logit_softcapping", &softcap);
    km_plan_paged_attention(m->planner, head, value,
                            named ? json_object_get_double(softcap) > 0 : km_word_in(config->type, "gemma2"));
}

void km_plan_attention(const km_model *m) {
    km_config *config = m->config;
    km_config_begin_block(config, &fields);
    /* These families have latent attention unless their config turns it off with a null. */
    if (km_word_in(config->type, "deepseek_v2 deepseek_v3") &&
        !json_object_object_get_ex(config->text, "kv_lora_rank", NULL))
        km_config_leave_block_out(config, "there is no", "kv_lora_rank");
    const int64_t all_heads = km_config_size(config, HEADS, 0);
    const int64_t heads = shard_heads(m, "num_attention_heads", all_heads);
    if (km_config_get(config, LATENT_RANKS))
        plan_latent_attention(m, heads);
    else
        plan_grouped_query_attention(m, all_heads, heads);
    km_plan_end_block(m->planner, (km_module){KM_IN_ATTENTION, "q_proj o_proj c_attn", 0, m->layers}, NULL);
    /* One kernel serves every shape, and a config need not say that it rotates, so nearly all get it. */
    if (!km_word_in(config->type, "gpt2 gpt_bigcode"))
        km_plan_rotary(m->planner);
}
