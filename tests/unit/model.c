/* Deriving a model's problems from small configs, one for each way in which real ones differ. */
#include "model/model.h"

#include "base/dtype.h"
#include "base/util.h"
#include "manifest/manifest.h"
#include "ops/gemm/gemm.h"
#include "ops/rows/teams/quantize.h"
#include "support/program.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

TestSuite(model, .init = km_enter_scratch, .fini = km_leave_scratch);

#define SIZES                                                                                                \
    "'hidden_size': 512, 'num_attention_heads': 8, 'num_key_value_heads': 2, 'intermediate_size': 1280, "    \
    "'vocab_size': 1000, 'num_hidden_layers': 4, 'torch_dtype': 'bfloat16'"
#define LLAMA(fields) "{'model_type': 'llama', " SIZES ", " fields "}"
#define QUANTIZED(fields) LLAMA("'quantization_config': {" fields "}")
#define HEAD " 1024x512 1024x512>f32"
#define PLAIN "768x512 512x512 2560x512 512x1280" HEAD

static char manifest[16384], notes[4096];

static void write_json(const char *path, const char *text) {
    char *json = km_double_quoted(text);
    km_write_file(path, json);
    free(json);
}

static void assert_planned(const char *entry) {
    char *json = km_double_quoted(entry);
    km_assert_contains(manifest, json);
    free(json);
}

/* A product is [batch*]NxK[:dtype][:block][>out], and a dynamic quantiser is qK[:block]. Open shapes and the
 * other ops are model_layers.c's to test. */
static void summarise(const km_problem *entry, km_buffer *text) {
    if (entry->op == KM_OP_QUANTIZE_FP8 && entry->field[KM_QUANTIZE_COLUMNS] &&
        entry->field[KM_QUANTIZE_SCALES] <= KM_SCALE_PER_BLOCK)
        km_buffer_printf(text, " q%d%s", entry->field[KM_QUANTIZE_COLUMNS],
                         entry->field[KM_QUANTIZE_SCALES] ? ":block" : "");
    if (entry->op != KM_OP_GEMM && entry->op != KM_OP_BMM_FP8)
        return;
    const km_gemm_shape shape = km_gemm_shape_of(entry);
    if (shape.open || shape.activation)
        return;
    km_buffer_printf(text, shape.batch > 1 ? " %d*" : " ", (int)shape.batch);
    km_buffer_printf(text, "%dx%d", (int)shape.n, (int)shape.k);
    if (shape.a != KMINT_BF16)
        km_buffer_printf(text, ":%s%s", km_dtype_name(shape.a),
                         shape.scaling == KM_SCALING_BLOCK ? ":block" : "");
    if (entry->field[KM_GEMM_OUT_DTYPE])
        km_buffer_printf(text, ">%s", km_dtype_name(shape.out));
}

/* Also fills `manifest` and `notes`. */
static void assert_shapes(const char *config, km_model_options options, const char *wanted) {
    write_json("config.json", config);
    km_workload workload = {0};
    km_buffer noted = {0}, shapes = {0}, printed = {0};
    KM_ASSERT_OK(km_model_read(".", &options, &workload, &noted));
    for (size_t i = 0; i < workload.entry_count; i++)
        summarise(&workload.entries[i], &shapes);
    km_manifest_print(&workload, &printed);
    snprintf(manifest, sizeof manifest, "%s", printed.data);
    snprintf(notes, sizeof notes, "%s", km_buffer_text(&noted));
    cr_assert_str_eq(shapes.data + 1, wanted, "%s\ngave   %s\nwanted %s", config, shapes.data + 1, wanted);
    km_buffer_free(&noted);
    km_buffer_free(&shapes);
    km_buffer_free(&printed);
    km_workload_free(&workload);
}

static const km_model_options defaults;

Test(model, llama_shards_its_heads_and_copies_scarce_kv_heads) {
    assert_shapes(LLAMA("'head_dim': null, 'rope': [0, Infinity]"), defaults, PLAIN);
    cr_assert_str_empty(notes);
    assert_shapes(LLAMA(""), (km_model_options){.tp = 2},
                  "384x512 512x256 1280x512 512x640 512x512 512x512>f32");
    assert_shapes(LLAMA(""), (km_model_options){.tp = 8},
                  "192x512 512x64 320x512 512x160 128x512 128x512>f32");
    assert_shapes(LLAMA(""), (km_model_options){.tp = 8, .attention_tp = 1},
                  "768x512 512x512 320x512 512x160 128x512 128x512>f32");
    assert_shapes(LLAMA("'head_dim': 96.0"), defaults, "1152x512 512x768 2560x512 512x1280" HEAD);
}

Test(model, selection_runs_on_the_whole_vocabulary_within_the_options) {
    assert_shapes(LLAMA(""), (km_model_options){.tp = 4, .dtype = KMINT_F16, .max_k = 3, .max_m = 100},
                  "256x512:f16 512x128:f16 640x512:f16 512x320:f16 256x512:f16>f32");
    assert_planned("{'op': 'gemm', 'n': 640, 'k': 512, 'dtype': 'f16', 'max_m': 100}");
    assert_planned("{'op': 'argmax', 'columns': 1000, 'dtype': 'f16', 'max_rows': 100}");
    assert_planned("{'op': 'softmax_topk', 'columns': 1000, 'k': 3, 'dtype': 'f32', 'max_rows': 100}");
    assert_planned(
        "{'op': 'log_softmax', 'columns': 1000, 'dtype': 'f16', 'out_dtype': 'f32', 'max_rows': 100}");
    assert_planned("{'op': 'topk', 'columns': 9, 'k': 3, 'dtype': 'f32', 'max_rows': 100}");
    cr_assert_null(strstr(manifest, "\"columns\": 16,"));
}

Test(model, families_are_told_by_their_fields) {
    for (const char *const *type = (const char *[]){"mistral", "phi3", "qwen2", "novel", NULL}; *type;
         type++) {
        char config[512];
        snprintf(config, sizeof config, "{\"model_type\": \"%s\", \"hidden_act\": \"silu\", " SIZES "}",
                 *type);
        assert_shapes(config, defaults, PLAIN);
    }
    km_assert_contains(notes, "model_type \"novel\" is built as its fields suggest");

    assert_shapes("{'n_embd': 192, 'n_head': 3, 'n_inner': null, 'vocab_size': 257}", defaults,
                  "576x192 192x192 768x192 192x768 320x192 320x192>f32");
    km_assert_contains(notes, "assumed: the dtype is bf16");

    assert_shapes("{" SIZES ", 'attention_head_dim': 32, 'mlp_hidden_act': 'relu2', 'ssm_state_size': 16}",
                  defaults, "384x512 512x256 1280x512 512x1280" HEAD);
    km_assert_contains(notes, "left out: the state-space");

    assert_shapes("{" SIZES ", \"hidden_act\": \"gelu\"}", defaults,
                  "768x512 512x512 2560x512 1280x512 512x1280" HEAD);
    km_assert_contains(notes, "may be gated or not");
}

Test(model, a_nested_gemma_takes_its_familys_defaults_and_says_so) {
    assert_shapes(
        "{'model_type': 'gemma3', 'dtype': 'bfloat16', 'vision_config': {'hidden_size': 64}, 'text_config': "
        "{'model_type': 'gemma3_text', 'hidden_size': 640, 'intermediate_size': 1024}}",
        defaults, "4096x640 640x2048 2048x640 640x1024 262208x640 262208x640>f32");
    km_assert_contains(notes, "assumed: head_dim is 256, the default of gemma3_text");
    km_assert_contains(notes, "assumed: vocab_size is 262208");
    km_assert_contains(notes, "left out: the vision tower");
}

Test(model, only_a_nested_config_may_omit_its_main_sizes) {
    assert_shapes("{'text_config': {'model_type': 'llama'}}", defaults,
                  "12288x4096 4096x4096 22016x4096 4096x11008 32000x4096 32000x4096>f32");
    km_assert_contains(notes, "assumed: intermediate_size is 11008, the default of llama");
}

Test(model, eagle_drafts_add_a_layer) {
    assert_shapes(LLAMA("'draft_vocab_size': 300"), defaults,
                  "768x1024 512x512 2560x512 512x1280 512x1536 320x512 320x512>f32");
    assert_planned("{'op': 'argmax', 'columns': 300, 'dtype': 'f32'}");
    assert_shapes(LLAMA("'architectures': ['LlamaForCausalLMEagle']"), defaults,
                  "768x512 512x512 2560x512 512x1280 512x1024" HEAD);
}

Test(model, experts_leave_the_router_and_whatever_is_dense) {
    assert_shapes(LLAMA("'num_local_experts': 24"), defaults, "768x512 512x512 24x512 24x512>f32" HEAD);
    assert_shapes(LLAMA("'num_experts': 24, 'mlp_only_layers': [2], 'shared_expert_intermediate_size': 96"),
                  defaults,
                  "768x512 512x512 2560x512 512x1280 1x512 1x512>f32 192x512 512x96 24x512 24x512>f32" HEAD);
}

#define LATENT                                                                                               \
    "'head_dim': 7, 'kv_lora_rank': 256, 'qk_nope_head_dim': 96, 'qk_rope_head_dim': 32, 'v_head_dim': 64, " \
    "'n_routed_experts': 24, 'n_shared_experts': 2, 'moe_intermediate_size': 160, 'first_k_dense_replace': " \
    "1"

Test(model, latent_attention_has_its_products_per_head) {
    assert_shapes(LLAMA(LATENT ", 'q_lora_rank': null"), (km_model_options){.tp = 2},
                  "288x512 512x512 640x256 512x256 4*256x96 4*64x256 1280x512 512x640 320x512 512x160 "
                  "24x512 24x512>f32 512x512>f32");
    assert_shapes(
        LLAMA(LATENT
              ", 'q_lora_rank': 384, 'quantization_config': {'quant_method': 'fp8', 'weight_block_size': "
              "[128, 128], 'modules_to_not_convert': ['model.layers.0.mlp', 'o_proj']}"),
        (km_model_options){.tp = 2},
        "672x512:e4m3:block q512:block 512x384:e4m3:block q384:block 640x256:e4m3:block q256:block 512x256 "
        "4*256x96 4*256x96:e4m3 q96 4*64x256 4*64x256:e4m3 q256 1280x512 512x640 "
        "320x512:e4m3:block 512x160:e4m3:block q160:block 24x512 24x512>f32 512x512 512x512>f32");
}

#define STATIC_FP8 "768x512:e4m3 512x512:e4m3 2560x512:e4m3 512x1280:e4m3" HEAD
#define DYNAMIC_FP8 "768x512:e4m3 q512 512x512:e4m3 2560x512:e4m3 512x1280:e4m3 q1280" HEAD
#define FP8_GROUP                                                                                            \
    "'weights': {'type': 'float', 'num_bits': 8, 'strategy': 'channel'}, 'input_activations': {'type': "     \
    "'float', 'num_bits': 8, 'strategy': 'token', 'dynamic': true}"

Test(model, quantisation_implies_dtypes_scales_and_quantisers) {
    assert_shapes(QUANTIZED("'quant_method': 'fp8', 'activation_scheme': 'static'"), defaults, STATIC_FP8);
    assert_shapes(QUANTIZED("'quant_method': 'fp8', 'activation_scheme': 'dynamic'"), defaults, DYNAMIC_FP8);
    assert_shapes(QUANTIZED("'quant_method': 'fbgemm_fp8'"), defaults, DYNAMIC_FP8);
    assert_shapes(QUANTIZED("'quant_method': 'compressed-tensors', 'ignore': ['lm_head'], 'config_groups': "
                            "{'group_0': {'targets': ['Linear'], " FP8_GROUP "}}"),
                  defaults, DYNAMIC_FP8);
    assert_shapes("{\"text_config\": " QUANTIZED("'quant_method': 'fbgemm_fp8'") "}", defaults, DYNAMIC_FP8);
    assert_shapes(QUANTIZED("'quant_method': 'fp8', 'activation_scheme': 'static'"),
                  (km_model_options){.fnuz = true},
                  "768x512:e4m3fnuz 512x512:e4m3fnuz 2560x512:e4m3fnuz 512x1280:e4m3fnuz" HEAD);

    write_json("hf_quant_config.json",
               "{'quantization': {'quant_algo': null, 'kv_cache_quant_algo': 'FP8'}}");
    assert_shapes(LLAMA(""), defaults, PLAIN);
    write_json("hf_quant_config.json",
               "{'quantization': {'quant_algo': 'FP8', 'exclude_modules': ['lm_head']}}");
    assert_shapes(LLAMA(""), defaults, STATIC_FP8);
    km_assert_contains(notes, "hf_quant_config.json");
}

Test(model, other_quantisation_is_left_out_by_name) {
    assert_shapes(QUANTIZED("'quant_method': 'awq', 'bits': 3"), defaults, &HEAD[1]);
    km_assert_contains(notes, "left out: gate_up (N 2560, K 512), where its quantisation (awq)");
    assert_shapes(QUANTIZED("'quant_method': 'fp8', 'weight_block_size': [64, 64]"), defaults, &HEAD[1]);
    assert_shapes(
        QUANTIZED("'quant_method': 'mxfp4', 'modules_to_not_convert': ['model.layers.*.self_attn']"),
        defaults, "768x512 512x512" HEAD);
    cr_assert_null(strstr(notes, "qkv"));
    assert_shapes(
        QUANTIZED(
            "'quant_method': 'compressed-tensors', 'config_groups': {'a': {'targets': ['Linear'], 'weights': "
            "{'type': 'int', 'num_bits': 4}}, 'b': {'targets': ['re:.*down_proj$'], " FP8_GROUP "}}"),
        defaults, "512x1280:e4m3 q1280" HEAD);
}

Test(model, mixed_precision_quantises_only_the_listed_modules) {
    assert_shapes(
        QUANTIZED("'quant_algo': 'MIXED_PRECISION', 'quantized_layers': {'model.layers.1.self_attn.o_proj': "
                  "{'quant_algo': 'FP8'}, 'mlp.down_proj': {'quant_algo': 'INT8'}}"),
        defaults, "768x512 512x512 512x512:e4m3 2560x512" HEAD);
    km_assert_contains(notes, "left out: down");
}

Test(model, excluded_modules_are_found_by_name_or_pattern) {
#define EXCLUDING(names)                                                                                     \
    QUANTIZED("'quant_method': 'fp8', 'activation_scheme': 'static', 'ignored_layers': [" names "]")
#define ATTENTION "768x512:e4m3 512x512:e4m3 "
    assert_shapes(EXCLUDING("'model.layers.0.mlp.gate', 're:.*mlp.gate$', 'model.layers.14.mlp', 'proj'"),
                  defaults, STATIC_FP8);
    assert_shapes(EXCLUDING("'model.layers.3.mlp.down_proj'"), defaults,
                  ATTENTION "2560x512:e4m3 512x1280 512x1280:e4m3" HEAD);
    assert_shapes(EXCLUDING("'*mlp*'"), defaults, ATTENTION "2560x512 512x1280" HEAD);
    assert_shapes(EXCLUDING("'re:model\\\\.layers\\\\.\\\\d+\\\\.mlp\\\\.(?:gate|up)_proj'"), defaults,
                  ATTENTION "2560x512 512x1280:e4m3" HEAD);
    assert_shapes(EXCLUDING("'re:(?!.*mlp).*'"), defaults,
                  "768x512 512x512 2560x512:e4m3 512x1280:e4m3" HEAD);
    assert_shapes(EXCLUDING("'re:.*layers[.][0-3]{1,2}[.]mlp', 're:layers'"), defaults,
                  ATTENTION "2560x512 512x1280" HEAD);
    cr_assert_str_empty(notes);
    assert_shapes(
        EXCLUDING("'re:(mlp'"), defaults,
        "768x512 768x512:e4m3 512x512 512x512:e4m3 2560x512 2560x512:e4m3 512x1280 512x1280:e4m3" HEAD);
    km_assert_contains(notes, "which kmint cannot evaluate");
    assert_shapes(EXCLUDING("'re:((((((.*)+)+)+)+)+)+[xz]', '*'"), defaults, PLAIN);
    km_assert_contains(notes, "which kmint cannot evaluate");
}

Test(model, patterns_that_backtrack_count_towards_the_limit) {
    km_buffer config = {0}, noted = {0};
    km_buffer_printf(&config, "{" SIZES ", 'quantization_config': {'quant_method': 'fp8', 'ignore': [");
    for (int i = 0; i < 2000; i++)
        km_buffer_printf(&config, "'re:(.*)+[#!]',");
    km_buffer_printf(&config, "]}}");
    write_json("config.json", config.data);
    km_workload workload = {0};
    KM_ASSERT_FAILS(km_model_read(".", &defaults, &workload, &noted), KMINT_ERROR_INVALID, "500000 trials");
    km_workload_free(&workload);
    km_buffer_free(&config);
    km_buffer_free(&noted);
}

Test(model, faults_name_the_file_the_field_and_the_rule) {
    static const struct {
        const char *config;
        km_model_options options;
        const char *message;
    } faults[] = {
        {LLAMA(""), {.tp = 3}, "config.json: num_attention_heads is 8, which does not divide by --tp 3"},
        {LLAMA("'num_key_value_heads': 3"),
         {.tp = 2},
         "num_key_value_heads is 3, which does not divide by --tp 2"},
        {LLAMA("'intermediate_size': 1001"), {.tp = 2}, "intermediate_size is 1001, which does not divide"},
        {LLAMA(""), {.tp = 2, .attention_tp = 4}, "--tp is 2, which does not divide by --attention-tp 4"},
        {LLAMA("'num_experts': 6"),
         {.tp = 4, .ep = 4},
         "routed experts is 6, which does not divide by --ep 4"},
        {LLAMA("'num_experts': 6"), {.tp = 2, .ep = 3}, "--tp is 2 and --ep is 3; one must divide"},
        {LLAMA("'hidden_size': -512"), {0}, "\"hidden_size\" is -512; it must be a whole number from 1"},
        {LLAMA("'hidden_size': Infinity"), {0}, "\"hidden_size\" is Infinity"},
        {LLAMA("'hidden_size': 500"), {0}, "has no \"head_dim\""},
        {LLAMA("'vocab_size': null"), {0}, "has no \"vocab_size\""},
        {LLAMA("'head_dim': 16777216, 'num_attention_heads': 4096"), {0}, "\"n\" is 68786585600"},
        {LLAMA("'torch_dtype': 'int8'"), {0}, "the dtype is \"int8\""},
        {LLAMA("'is_encoder_decoder': true"), {0}, "encoder-decoder"},
        {LLAMA("'q_lora_rank': 64"), {0}, "has no \"kv_lora_rank\""},
        {LLAMA("'kv_lora_rank': 64"), {0}, "has no \"qk_nope_head_dim\""},
        {LLAMA("'quantization_config': 'fp8'"), {0}, "it must be an object"},
        {QUANTIZED("'quant_method': 'fp8', 'ignored_layers': [3]"), {0}, "that must be a name"},
        {QUANTIZED("'quant_method': 'fp8'"), {.dtype = KMINT_F32}, "choose one with --dtype"},
        {"{'model_type': 'llama'}", {0}, "has no \"hidden_size\""},
        {"{\"problems\": []}", {0}, "is a manifest"},
    };
    for (size_t i = 0; i < KM_COUNT(faults); i++) {
        km_workload workload = {0};
        km_buffer noted = {0};
        write_json("config.json", faults[i].config);
        KM_ASSERT_FAILS(km_model_read("config.json", &faults[i].options, &workload, &noted),
                        KMINT_ERROR_INVALID, faults[i].message);
        km_workload_free(&workload);
        km_buffer_free(&noted);
    }
}
