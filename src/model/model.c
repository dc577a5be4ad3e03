/* A model as a whole: its options, its blocks, its head, and what is left out. Blocks are recognised by their
 * fields; the model's name settles only what no field says. */
#include "base/dtype.h"
#include "base/util.h"
#include "model/blocks/blocks.h"

#include <inttypes.h>
#include <string.h>

enum { DEFAULT_MAX_K = 64, VOCABULARY_PADDING = 64 };

static void plan_head(const km_model *m) {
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
                   km_config_shard(m->config, "the vocabulary, rounded up to a multiple of 64,",
                                   km_round_up(vocabulary, VOCABULARY_PADDING), "--tp",
                                   m->planner->options.tp),
                   m->hidden);
    km_plan_selection(m->planner, vocabulary);
}

/* Families differ in which heads and ranks they norm, so beside the hidden size any width is planned. */
static void plan_norms(const km_model *m) {
    if (!km_config_get(m->config, "rms_norm_eps") &&
        km_config_get(m->config, "layer_norm_eps layer_norm_epsilon") &&
        !km_word_in(m->config->type, "nemotron_h"))
        return;
    km_plan_norm(m->planner, m->planner->forms, m->hidden);
    km_plan_norm(m->planner, m->planner->forms, 0);
}

static void note_omissions(const km_model *m) {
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
        {"compress_ratios", "the compressors of keys and values"},
        {"hc_mult", "the hyper-connections"},
        {"index_n_heads", "the sparse attention's indexer"},
        {"hidden_size_per_layer_input", "the projections of per-layer embeddings"},
    };
    km_config *config = m->config;
    for (size_t i = 0; i < KM_COUNT(parts); i++) {
        json_object *field = km_config_get(config, parts[i].fields);
        if (field && strcmp(json_object_get_string(field), "0") != 0)
            km_config_note(config, "left out: %s", parts[i].what);
    }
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
    options->ep = options->ep ? options->ep : 1;
    options->max_k = options->max_k ? options->max_k : DEFAULT_MAX_K;
    options->dtype = options->dtype ? options->dtype : find_dtype(config);
    if (options->tp % options->attention_tp != 0)
        km_config_refuse(config, "--tp is %d, which does not divide by --attention-tp %d", options->tp,
                         options->attention_tp);
    if (options->tp % options->ep != 0 && options->ep % options->tp != 0)
        km_config_refuse(config, "--tp is %d and --ep is %d; one must divide by the other", options->tp,
                         options->ep);
    if (json_object_get_boolean(km_config_get(config, "is_encoder_decoder")))
        km_config_refuse(config,
                         "is an encoder-decoder model, whose shapes kmint cannot derive; record them with "
                         "`kmint plan --seen`");

    km_model m = {.planner = planner, .config = config, .eagle = find_eagle(config)};
    m.hidden = km_config_size(config, "hidden_size n_embd d_model", 0);
    /* The count only tells which layers a list of modules can name. Without it, any may be left unnamed. */
    m.layers = km_min(km_config_size(config, "num_hidden_layers n_layer n_layers num_layers", KM_MAX_LAYERS),
                      KM_MAX_LAYERS);
    km_quantization_read(config, &planner->quantization);
    km_plan_attention(&m);
    km_plan_feed_forward(&m);
    plan_norms(&m);
    plan_head(&m);
    km_plan_open_shapes(planner);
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
