/* A baked pack serves all of a model's calls. The fake driver loads and launches them. */
#include "base/error.h"
#include "base/util.h"
#include "manifest/kernels.h"
#include "model/model.h"
#include "support/fake_cuda/state.h"
#include "support/numbers.h"
#include "support/program.h"
#include "support/served_model.h"
#include "support/test.h"

#include <inttypes.h>

TestSuite(cli_served, .init = km_enter_scratch, .fini = km_leave_scratch);

/* Nothing is read or written at these addresses. */
static km_server imaginary_server(void) {
    char *const base = (char *)(UINT64_C(1) << 46);
    const size_t apart = (size_t)1 << 40;
    return (km_server){base,
                       base + apart,
                       base + 2 * apart,
                       base + 3 * apart,
                       base + 4 * apart,
                       .call = km_server_launch,
                       .target = "sm_90a"};
}

Test(cli_served, from_a_models_pack_and_from_a_recorded_one) {
    /* Layers that share shapes keep the compiling short: qkv with gate_up and lm_head, and o with down. */
    km_write_file("config.json",
                  "{\"model_type\": \"llama\", \"torch_dtype\": \"bfloat16\", \"hidden_size\": 128,"
                  " \"num_attention_heads\": 4, \"num_key_value_heads\": 2, \"head_dim\": 32,"
                  " \"intermediate_size\": 128, \"vocab_size\": 251, \"num_hidden_layers\": 2}");
    km_exited(km_shell("kmint pack --model . --tp 2 --target h100 -o model.pack"), 0);
    const km_served_model model = {
        {{128, 128, KM_LAYER_BF16}, {128, 64, KM_LAYER_BF16}, {128, 128, KM_LAYER_SCORES}},
        .vocabulary = 251};
    const km_fake_cuda *driver = km_fake_cuda_install();
    km_assert_served_from_packs(&model, imaginary_server(), "model.pack");
    cr_assert_eq(driver->launches, (2 * (512 + 200 + 1) + 21) * 9);
}

typedef struct coverage {
    const km_arch *arch;
    km_kernel_list planned;
    km_key_set problems; /* already looked up */
} coverage;

/* Takes a call as far as its key, as the runtime does, and looks for that in the plan. */
static kmint_status find_in_plan(km_op_id op, const void *args, void *user) {
    coverage *c = user;
    km_call call;
    bool added = false;
    KM_TRY(km_op_at(op)->describe(args, &call));
    KM_TRY(km_key_set_add_bytes(&c->problems, &call.problem, sizeof call.problem, 0, &added));
    if (!added)
        return KMINT_OK;
    km_recipe recipe = {0};
    km_unit unit;
    KM_TRY(km_op_at((km_op_id)call.problem.op)->choose(&call.problem, c->arch, &recipe));
    KM_TRY(km_unit_from_recipe(&recipe, c->arch, &unit));
    KM_TRY(km_key_set_add(&c->planned.keys, km_unit_key(&unit), &added));
    km_unit_free(&unit);
    if (added) {
        km_buffer text = {0};
        km_problem_print(&call.problem, &text);
        cr_assert_fail("the plan for %s lacks the kernel of %s", c->arch->name, text.data);
    }
    return KMINT_OK;
}

static void assert_planned(const km_served_model *model, int32_t tp, const char *target) {
    coverage c = {0};
    km_workload workload = {0};
    km_buffer notes = {0};
    KM_ASSERT_OK(km_arch_find(target, &c.arch));
    KM_ASSERT_OK(km_model_read("config.json", &(km_model_options){.tp = tp}, &workload, &notes));
    KM_ASSERT_OK(km_kernel_list_add(&c.planned, &workload, c.arch));
    km_server server = imaginary_server();
    server.call = find_in_plan;
    server.user = &c;
    km_serve_every_m(model, &server);
    km_key_set_free(&c.problems);
    km_kernel_list_free(&c.planned);
    km_workload_free(&workload);
    km_buffer_free(&notes);
}

Test(cli_served, random_fp8_models_with_latent_attention_have_every_key_in_their_plan) {
    uint64_t seed = 11;
    for (const char *const *target = (const char *[]){"h100", "a100", "mi250", NULL}; *target; target++) {
        const int32_t tp = 1 << km_random_between(&seed, 0, 3);
        const int64_t hidden = 128 * km_random_between(&seed, 2, 60), heads = km_random_between(&seed, 2, 24);
        const int64_t dense = 128 * km_random_between(&seed, 1, 40),
                      shared = 128 * km_random_between(&seed, 1, 4);
        const int64_t vocabulary = km_random_between(&seed, 1000, 200000);
        km_buffer config = {0};
        km_buffer_printf(
            &config,
            "{\"hidden_size\": %" PRId64 ", \"num_attention_heads\": %" PRId64
            ", \"intermediate_size\": %" PRId64 ", \"moe_intermediate_size\": %" PRId64
            ", \"vocab_size\": %" PRId64 ", \"hidden_act\": \"silu\", \"kv_lora_rank\": 256,"
            " \"q_lora_rank\": 384, \"qk_nope_head_dim\": 96, \"qk_rope_head_dim\": 32, \"v_head_dim\": 64,"
            " \"first_k_dense_replace\": 1, \"n_routed_experts\": 48, \"n_shared_experts\": 1,"
            " \"quantization_config\": {\"quant_method\": \"fp8\", \"weight_block_size\": [128, 128]}}",
            hidden, heads * tp, dense * tp, shared * tp, vocabulary);
        km_write_file("config.json", config.data);
        km_buffer_free(&config);
        const km_served_model model = {{{384 + 256 + 32, hidden, KM_LAYER_BLOCK_FP8},
                                        {heads * 128, 384, KM_LAYER_BLOCK_FP8},
                                        {heads * 160, 256, KM_LAYER_BLOCK_FP8},
                                        {hidden, heads * 64, KM_LAYER_BLOCK_FP8},
                                        {2 * dense, hidden, KM_LAYER_BLOCK_FP8},
                                        {hidden, dense, KM_LAYER_BLOCK_FP8},
                                        {2 * shared, hidden, KM_LAYER_BLOCK_FP8},
                                        {hidden, shared, KM_LAYER_BLOCK_FP8},
                                        {48, hidden, KM_LAYER_SCORES},
                                        {km_round_up(vocabulary, 64) / tp, hidden, KM_LAYER_SCORES}},
                                       vocabulary,
                                       heads,
                                       .latent = 256,
                                       .nope = 96,
                                       .rope = 32,
                                       .value = 64};
        assert_planned(&model, tp, *target);
    }
}
