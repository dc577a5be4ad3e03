/* What a model's plan holds beside its linear layers: experts, norms, gates, the sampler and open shapes. */
#include "manifest/kernels.h"
#include "manifest/manifest.h"
#include "model/model.h"
#include "support/program.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

TestSuite(model_layers, .init = km_enter_scratch, .fini = km_leave_scratch);

#define MODEL(fields)                                                                                        \
    "{'model_type': 'llama', 'hidden_size': 512, 'num_attention_heads': 8, 'intermediate_size': 1024, "      \
    "'vocab_size': 1000, 'num_hidden_layers': 4, 'dtype': 'bfloat16', " fields "}"
#define EXPERTS "'n_routed_experts': 32, 'moe_intermediate_size': 768, "
#define BLOCK_FP8(fields)                                                                                    \
    "'quantization_config': {'quant_method': 'fp8', 'weight_block_size': [128, 128], " fields "}"
#define OPEN "'op': 'gemm', 'open_shape': true, "

static km_workload planned;
static km_buffer notes;

static void plan(const char *config, km_model_options options) {
    char *json = km_double_quoted(config);
    km_write_file("config.json", json);
    free(json);
    km_workload_free(&planned);
    km_buffer_free(&notes);
    KM_ASSERT_OK(km_model_read(".", &options, &planned, &notes));
}

static size_t count_of(km_op_id op) {
    size_t count = 0;
    for (size_t i = 0; i < planned.entry_count; i++)
        count += planned.entries[i].op == (int32_t)op;
    return count;
}

/* Entries are compared in their canonical form, whatever fields they spell out. */
static bool has(const char *fields) {
    char text[256];
    snprintf(text, sizeof text, "{%s}", fields);
    char *json = km_double_quoted(text);
    km_workload wanted = {0};
    KM_ASSERT_OK(km_manifest_parse_entry("test", json, &wanted));
    bool found = false;
    for (size_t i = 0; i < planned.entry_count; i++)
        found |= memcmp(&planned.entries[i], wanted.entries, sizeof *wanted.entries) == 0;
    km_workload_free(&wanted);
    free(json);
    return found;
}

static void assert_noted(const char *part) {
    km_assert_contains(km_buffer_text(&notes), part);
}

static const km_model_options defaults;

Test(model_layers, a_dense_model_has_its_norm_its_gate_and_the_sampler) {
    plan(MODEL(""), (km_model_options){.tp = 2});
    cr_expect(has("'op': 'rms_norm', 'columns': 512") && has("'op': 'rms_norm', 'open_shape': true"));
    cr_expect(has("'op': 'gemm', 'n': 1024, 'k': 512, 'activation': 'silu'"));
    cr_expect(has("'op': 'act_and_mul', 'columns': 512"));
    cr_expect(has("'op': 'sample', 'columns': 1000") &&
              has("'op': 'sample', 'columns': 1000, 'dtype': 'bf16'"));
    cr_expect_eq(count_of(KM_OP_MOE) + count_of(KM_OP_ROUTE) + count_of(KM_OP_QUANTIZE_FP8), 0);

    plan(MODEL("'model_type': 'gemma2'"), defaults);
    cr_expect(has("'op': 'gemm', 'n': 2048, 'k': 512, 'activation': 'gelu_tanh'"));
    cr_expect(has("'op': 'act_and_mul', 'columns': 1024, 'activation': 'gelu_tanh'"));

    plan(MODEL("'model_type': 'gpt2', 'layer_norm_epsilon': 1e-5"), defaults);
    cr_expect_eq(count_of(KM_OP_RMS_NORM) + count_of(KM_OP_ACT_AND_MUL) + count_of(KM_OP_ROTARY), 0);

    plan(MODEL("'hidden_act': 'relu'"), defaults);
    cr_expect_eq(count_of(KM_OP_ACT_AND_MUL), 0);
    assert_noted("left out: the gate, as its activation is \"relu\"");
}

Test(model_layers, attention_follows_the_heads_the_softcap_and_the_kv_cache) {
#define PAGED "'op': 'paged_attention', "
    plan(MODEL("'attn_logit_softcapping': null"), (km_model_options){.tp = 2});
    cr_expect(has(PAGED "'head_size': 64") && count_of(KM_OP_PAGED_ATTENTION) == 1);
    cr_expect(has("'op': 'rotary', 'dtype': 'bf16'"));
    plan(MODEL("'head_dim': 192, 'v_head_dim': 128, 'attn_logit_softcapping': 50.0"), defaults);
    cr_expect(has(PAGED "'head_size': 192, 'value_size': 128, 'softcap': true"));
    plan(MODEL("'quantization_config': {'quant_algo': null, 'kv_cache_quant_algo': 'FP8'}"), defaults);
    cr_expect(has(PAGED "'head_size': 64") && has(PAGED "'head_size': 64, 'cache_dtype': 'e4m3'"));
    plan(MODEL("'kv_lora_rank': 512, 'qk_nope_head_dim': 128, 'qk_rope_head_dim': 64, 'v_head_dim': 128"),
         defaults);
    cr_expect(has(PAGED "'head_size': 576") && count_of(KM_OP_PAGED_ATTENTION) == 1);
    km_assert_contains(succeeds("kmint plan --model . --kv-cache-dtype fp8_e5m2")->out,
                       "\"cache_dtype\": \"e5m2\"");
    km_assert_contains(km_exited(km_shell("kmint plan --model . --kv-cache-dtype fp4"), 2)->err,
                       "e4m3, e5m2 or auto");

    plan(MODEL("'head_dim': 512"), defaults);
    cr_expect_eq(count_of(KM_OP_PAGED_ATTENTION), 0);
    assert_noted("left out: paged attention");
}

Test(model_layers, fp8_layers_get_their_input_from_the_norm_and_the_gate) {
    plan(MODEL(BLOCK_FP8("")), defaults);
    cr_expect(has("'op': 'rms_norm', 'columns': 512, 'scales': 'block'"));
    cr_expect(has("'op': 'act_and_mul', 'columns': 1024, 'scales': 'block'"));
    cr_expect(has("'op': 'linear', 'n': 2048, 'k': 512, 'scales': 'block', 'activation': 'silu'"));
    cr_expect(has("'op': 'bmm_fp8', 'n': 2048, 'k': 512, 'scales': 'block', 'activation': 'silu'"));

    plan(MODEL("'quantization_config': {'quant_method': 'fp8', 'activation_scheme': 'static'}"), defaults);
    cr_expect(has("'op': 'quantize_fp8', 'columns': 512, 'scales': 'static'"));
    cr_expect(has("'op': 'linear', 'n': 512, 'k': 1024, 'static_scale': true"));
    cr_expect(!has("'op': 'quantize_fp8', 'columns': 512, 'scales': 'row'"));
}

Test(model_layers, experts_are_divided_by_ep_and_sharded_by_the_rest_of_tp) {
    static const struct {
        km_model_options options;
        const char *entry;
    } cases[] = {{{0}, "'op': 'moe', 'experts': 32, 'hidden': 512, 'intermediate': 768"},
                 {{.tp = 4}, "'op': 'moe', 'experts': 32, 'hidden': 512, 'intermediate': 192"},
                 {{.tp = 4, .ep = 2}, "'op': 'moe', 'experts': 16, 'hidden': 512, 'intermediate': 384"},
                 {{.tp = 4, .ep = 4}, "'op': 'moe', 'experts': 8, 'hidden': 512, 'intermediate': 768"},
                 {{.ep = 8}, "'op': 'moe', 'experts': 4, 'hidden': 512, 'intermediate': 768"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        plan(MODEL(EXPERTS "'n_group': 4"), cases[i].options);
        cr_expect(has(cases[i].entry) && count_of(KM_OP_MOE) == 1, "%s", cases[i].entry);
        cr_expect(has("'op': 'route', 'experts': 32, 'groups': 4"));
        cr_expect(has("'op': 'route', 'experts': 32, 'groups': 4, 'dtype': 'bf16'"));
        cr_expect_str_empty(km_buffer_text(&notes));
    }
    plan(MODEL(EXPERTS "'n_shared_experts': 1"), defaults);
    cr_expect(has(cases[0].entry) && has("'op': 'moe', 'experts': 33, 'hidden': 512, 'intermediate': 768"));
}

Test(model_layers, the_program_takes_ep_and_checks_the_experts_kernels) {
    plan(MODEL(EXPERTS ""), defaults);
    km_assert_contains(km_exited(km_shell("kmint plan --model . --tp 4 --ep 2"), 0)->out,
                       "\"experts\": 16, \"hidden\": 512, \"intermediate\": 384");
    km_assert_contains(
        km_exited(km_shell("kmint check --model . --tp 4 --ep 2 --target h100 --json"), 1)->out,
        "moe_matmul");
}

Test(model_layers, experts_follow_the_quantisation) {
#define LAYER "'op': 'moe', 'experts': 32, 'hidden': 512, 'intermediate': 768"
    plan(MODEL(EXPERTS BLOCK_FP8("'ignored_layers': ['mlp.gate']")), defaults);
    cr_expect(has(LAYER ", 'weight_dtype': 'e4m3', 'scales': 'block'") && !has(LAYER));
    plan(MODEL(EXPERTS BLOCK_FP8("'ignored_layers': ['model.layers.2.mlp.experts']")),
         (km_model_options){.fnuz = true});
    cr_expect(has(LAYER ", 'weight_dtype': 'e4m3fnuz', 'scales': 'block'") && has(LAYER));
    plan(MODEL(EXPERTS "'quantization_config': {'quant_method': 'fp8', 'activation_scheme': 'static'}"),
         defaults);
    cr_expect(has(LAYER ", 'weight_dtype': 'e4m3', 'scales': 'static'") && count_of(KM_OP_MOE) == 1);
}

Test(model_layers, four_bit_checkpoints_get_their_format_and_group) {
#define TENSORS(weights)                                                                                     \
    "'quant_method': 'compressed-tensors', 'config_groups': {'g': {'weights': {'num_bits': 4, " weights "}}" \
    "}"
    static const char *const cases[][2] = {
        {"'quant_method': 'gptq', 'bits': 4, 'group_size': 128, 'sym': true", "'int4', 'group': 128"},
        {"'quant_method': 'gptq', 'bits': 4, 'group_size': -1, 'sym': false, 'desc_act': true",
         "'int4_zeros'"},
        {"'quant_method': 'awq', 'bits': 4, 'group_size': 64", "'int4_zeros', 'group': 64"},
        {"'quant_method': 'mxfp4'", "'mxfp4'"},
        {"'quant_algo': 'NVFP4'", "'nvfp4'"},
        {"'quant_algo': 'MIXED_PRECISION', 'quantized_layers': {'mlp': {'quant_algo': 'NVFP4'}}", "'nvfp4'"},
        {TENSORS("'type': 'int', 'group_size': 32, 'actorder': 'weight'"), "'int4', 'group': 32"},
        {TENSORS("'type': 'int', 'strategy': 'channel', 'symmetric': false"), "'int4_zeros'"},
        {TENSORS("'type': 'float', 'group_size': 16"), "'nvfp4'"},
        {TENSORS("'type': 'int', 'group_size': 128, 'actorder': 'group'"), NULL},
        {"'quant_method': 'gptq', 'bits': 4, 'group_size': 128, 'desc_act': true", NULL},
        {"'quant_method': 'gptq', 'bits': 8, 'group_size': 128", NULL}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        char text[512];
        snprintf(text, sizeof text, MODEL(EXPERTS "'first_k_dense_replace': 1, 'quantization_config': {%s}"),
                 cases[i][0]);
        plan(text, defaults);
        if (!cases[i][1]) {
            cr_expect_eq(count_of(KM_OP_LINEAR) + count_of(KM_OP_MOE), 0, "%s", cases[i][0]);
            assert_noted("is none that kmint runs");
            continue;
        }
        snprintf(text, sizeof text,
                 "'op': 'linear', 'n': 2048, 'k': 512, 'activation': 'silu', 'weight_format': %s",
                 cases[i][1]);
        cr_expect(has(text), "%s", cases[i][0]);
        snprintf(text, sizeof text, LAYER ", 'weight_format': %s", cases[i][1]);
        cr_expect(has(text) && count_of(KM_OP_MOE) == 1, "%s", cases[i][0]);
    }

    plan(
        MODEL(
            EXPERTS
            "'model_type': 'gpt_oss', 'swiglu_limit': 7.0, 'quantization_config': {'quant_method': 'mxfp4'}"),
        defaults);
    cr_expect(has(LAYER ", 'weight_format': 'mxfp4', 'activation': 'gpt_oss'"));
    plan(MODEL(EXPERTS "'expert_dtype': 'fp4', 'swiglu_limit': 10.0, " BLOCK_FP8("")), defaults);
    cr_expect(has(LAYER ", 'weight_format': 'mxfp4', 'activation': 'clamped_silu'"));
    plan(MODEL(EXPERTS BLOCK_FP8("'routed_experts_quant_method': 'mxfp4'")), defaults);
    cr_expect(has(LAYER ", 'weight_format': 'mxfp4'"));
    plan(MODEL("'intermediate_size': 1152, 'quantization_config': {'quant_method': 'awq', 'bits': 4, "
               "'group_size': 128}"),
         (km_model_options){.tp = 2});
    assert_noted("left out: a 4-bit layer"); /* down's shard cuts a group */
}

Test(model_layers, experts_that_kmint_cannot_run_are_named) {
    static const struct {
        const char *config, *note;
        int32_t tp;
    } cases[] = {
        {MODEL(EXPERTS BLOCK_FP8("")), "have 192 rows each; with block scales, they must be whole blocks", 4},
        {MODEL(EXPERTS "'moe_intermediate_size': 770"), "whose size does not divide by --tp", 4},
        {MODEL(EXPERTS "'swiglu_alpha': 1.7"), "32 routed experts, which have no gate that kmint knows", 1},
        {MODEL(EXPERTS "'quantization_config': {'quant_method': 'awq'}"),
         "the routed experts (N 1536, K 512)", 1}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        plan(cases[i].config, (km_model_options){.tp = cases[i].tp});
        cr_expect_eq(count_of(KM_OP_MOE), 0);
        assert_noted(cases[i].note);
    }
}

Test(model_layers, a_block_of_an_unknown_kind_is_named_and_the_rest_is_planned) {
    plan(MODEL(EXPERTS "'model_type': 'novel', 'q_lora_rank': 96, 'scoring_func': 'sqrtsoftplus'"),
         (km_model_options){.tp = 2});
    assert_noted("left out: the attention layers, as there is no \"kv_lora_rank\"");
    assert_noted("left out: the choice of experts, as its scores are \"sqrtsoftplus\"");
    cr_expect(has("'op': 'moe', 'experts': 32, 'hidden': 512, 'intermediate': 384"));
    cr_expect(has("'op': 'gemm', 'n': 512, 'k': 512") && has(OPEN "'dtype': 'bf16'"));
    cr_expect_eq(count_of(KM_OP_GEMM), 2 + 2 + 4, "only the router, lm_head and open shapes");

    plan("{'model_type': 'novel', 'hidden_size': 512, 'vocab_size': 1024, 'state_size': 16}", defaults);
    assert_noted("left out: the feed-forward layers");
    cr_expect(has("'op': 'gemm', 'n': 1024, 'k': 512"));
}

Test(model_layers, a_field_that_is_not_understood_leaves_its_block_to_open_shapes) {
#define NOVEL(fields) MODEL("'model_type': 'novel', 'hidden_act': 'silu', " fields)
#define QKV "'op': 'gemm', 'n': 1536, 'k': 512"
#define DOWN "'op': 'gemm', 'n': 512, 'k': 1024"
    plan(NOVEL("'add_qkv_bias': true, 'attention_dropout': 0.1, 'use_kv_trick': false, 'ffn_style': 'new', "
               "'full_attention_interval': 4"),
         defaults);
    cr_expect(has(QKV) && has(DOWN));

    plan(NOVEL("'multi_query_group_num': 2"), defaults);
    assert_noted("left out: the attention layers, as kmint does not understand \"multi_query_group_num\"");
    cr_expect(!has(QKV) && has(DOWN));

    plan(NOVEL(EXPERTS "'mlp_width': 96"), defaults);
    cr_expect(has(LAYER) && !strstr(km_buffer_text(&notes), "left out"));
    plan(NOVEL(EXPERTS "'zero_expert_num': 8"), defaults);
    assert_noted("left out: the routed experts, as kmint does not understand \"zero_expert_num\"");
    cr_expect_eq(count_of(KM_OP_MOE) + count_of(KM_OP_ROUTE), 0);

    plan(NOVEL("'use_double_wide_mlp': true, 'kv_groups': 2, " BLOCK_FP8("")), defaults);
    assert_noted("left out: the feed-forward layers, as kmint does not understand \"use_double_wide_mlp\"");
    cr_expect(!has(DOWN ", 'dtype': 'e4m3', 'scales': 'block'"));
    cr_expect(has(OPEN "'dtype': 'e4m3', 'scales': 'block'") &&
              has(OPEN "'dtype': 'bf16', 'activation': 'silu'"));
    cr_expect(has("'op': 'linear', 'open_shape': true, 'scales': 'block', 'activation': 'silu'"));
    cr_expect(has("'op': 'act_and_mul', 'open_shape': true, 'scales': 'block'"));
}

Test(model_layers, latent_attention_is_off_only_where_the_config_says_so) {
    plan(MODEL("'model_type': 'deepseek_v2', 'kv_lora_rank': null, 'qk_rope_head_dim': 0, 'v_head_dim': 0"),
         defaults);
    cr_expect(has(QKV));
    plan(MODEL("'model_type': 'deepseek_v2'"), defaults);
    cr_expect(!has(QKV));
    assert_noted("left out: the attention layers, as there is no \"kv_lora_rank\"");
}

Test(model_layers, excluding_a_dense_mlp_does_not_exclude_the_experts_beside_it) {
    plan(MODEL(EXPERTS "'enable_moe_block': true, " BLOCK_FP8("'ignore': ['model.layers.*.mlp*']")),
         defaults);
    cr_expect(has(DOWN) && has(LAYER ", 'weight_dtype': 'e4m3', 'scales': 'block'") && !has(LAYER));
}

Test(model_layers, open_shapes_cover_what_engines_add) {
    plan(MODEL(BLOCK_FP8("")), defaults);
    cr_expect(has(OPEN "'dtype': 'bf16'") && has(OPEN "'dtype': 'bf16', 'out_dtype': 'f32'"));
    cr_expect(has(OPEN "'dtype': 'f16', 'b_layout': 'row'") && has(OPEN "'dtype': 'f32'"));
    cr_expect(has(OPEN "'dtype': 'e4m3', 'scales': 'block'"));
    cr_expect(has("'op': 'quantize_fp8', 'open_shape': true, 'scales': 'block'"));
}

/* The kernels of the plan without its open shapes, and with them. */
static void assert_at_most_doubled(const char *target) {
    const km_arch *arch;
    km_workload fixed = {0};
    km_kernel_list kernels = {0};
    KM_ASSERT_OK(km_arch_find(target, &arch));
    for (size_t i = 0; i < planned.entry_count; i++) {
        km_buffer text = {0};
        km_problem_print(&planned.entries[i], &text);
        if (!strstr(text.data, "open_shape"))
            KM_ASSERT_OK(km_workload_add(&fixed, planned.entries[i]));
        km_buffer_free(&text);
    }
    KM_ASSERT_OK(km_kernel_list_add(&kernels, &fixed, arch));
    const size_t own = kernels.count;
    KM_ASSERT_OK(km_kernel_list_add(&kernels, &planned, arch));
    cr_expect(own < kernels.count && kernels.count <= 2 * own, "%s: %zu kernels became %zu", target, own,
              kernels.count);
    km_kernel_list_free(&kernels);
    km_workload_free(&fixed);
}

Test(model_layers, open_shapes_at_most_double_a_plan) {
    for (const char *const *target = (const char *[]){"h100", "a100", "mi250", NULL}; *target; target++) {
        plan(MODEL(BLOCK_FP8("")), defaults);
        assert_at_most_doubled(*target);
        plan(MODEL(""), (km_model_options){.max_m = 1, .max_k = 1});
        assert_at_most_doubled(*target);
        plan(MODEL("'quantization_config': {'quant_method': 'awq'}"), defaults);
        assert_at_most_doubled(*target);
    }
    cr_expect(has(OPEN "'dtype': 'bf16'") && has(OPEN "'dtype': 'f32', 'max_m': 1"));
}
