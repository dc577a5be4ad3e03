/* Real models' calls, at every M, from packs alone.
 *
 * Each test bakes its own pack, unless KMINT_TEST_PACKS names a folder with one that was baked elsewhere. */
#include "support/gpu.h"
#include "support/program.h"
#include "support/served_model.h"

#include <stdio.h>
#include <stdlib.h>

TestSuite(served, .fini = km_leave_scratch);

static void *zeros(size_t bytes) {
    void *memory = km_gpu_alloc(bytes);
    km_gpu_fill(memory, 0, bytes);
    return memory;
}

static void serve(const char *name, const char *config, int tp, const km_served_model *model) {
    km_gpu_start();
    km_enter_scratch();
    const char *target = km_gpu_device()->arch->name;
    const char *baked = getenv("KMINT_TEST_PACKS");
    char pack[4096];
    snprintf(pack, sizeof pack, "%s/%s.pack", baked ? baked : ".", name);
    if (!baked) {
        km_write_file("config.json", config);
        km_exited(km_shell("kmint pack --model . --tp %d --target %s -o %s", tp, target, pack), 0);
    }

    /* FP32 logits are the largest operand, and lm_head the largest weight. */
    const size_t logits = 4 * (size_t)KM_SERVED_LARGEST_M * (size_t)model->vocabulary;
    const km_server server = {zeros(logits),    zeros((size_t)1 << 30), km_gpu_alloc(logits),
                              zeros(1 << 24),   km_gpu_alloc(1 << 24),  .call = km_server_launch,
                              .target = target, .wait = km_gpu_wait};
    km_assert_served_from_packs(model, server, pack);
    km_gpu_free(server.results);
    km_gpu_free(server.small_results);
}

Test(served, llama_8b) {
    const km_served_model model = {{{6144, 4096, KM_LAYER_BF16},
                                    {4096, 4096, KM_LAYER_BF16},
                                    {28672, 4096, KM_LAYER_BF16},
                                    {4096, 14336, KM_LAYER_BF16},
                                    {128256, 4096, KM_LAYER_SCORES}},
                                   .vocabulary = 128256};
    serve(
        "llama",
        "{\"model_type\": \"llama\", \"dtype\": \"bfloat16\", \"hidden_size\": 4096, \"vocab_size\": 128256,"
        " \"num_attention_heads\": 32, \"num_key_value_heads\": 8, \"intermediate_size\": 14336}",
        1, &model);
}

Test(served, deepseek_v3_on_8_ranks) {
    const km_served_model model = {{{2112, 7168, KM_LAYER_BLOCK_FP8},
                                    {3072, 1536, KM_LAYER_BLOCK_FP8},
                                    {4096, 512, KM_LAYER_BLOCK_FP8},
                                    {7168, 2048, KM_LAYER_BLOCK_FP8},
                                    {4608, 7168, KM_LAYER_BLOCK_FP8},
                                    {7168, 2304, KM_LAYER_BLOCK_FP8},
                                    {512, 7168, KM_LAYER_BLOCK_FP8},
                                    {7168, 256, KM_LAYER_BLOCK_FP8},
                                    {256, 7168, KM_LAYER_SCORES},
                                    {16160, 7168, KM_LAYER_SCORES}},
                                   .vocabulary = 129280,
                                   .heads = 16,
                                   .latent = 512,
                                   .nope = 128,
                                   .rope = 64,
                                   .value = 128};
    serve(
        "deepseek",
        "{\"model_type\": \"deepseek_v3\", \"dtype\": \"bfloat16\", \"hidden_size\": 7168,"
        " \"vocab_size\": 129280, \"num_attention_heads\": 128, \"q_lora_rank\": 1536, \"kv_lora_rank\": 512,"
        " \"qk_nope_head_dim\": 128, \"qk_rope_head_dim\": 64, \"v_head_dim\": 128, \"intermediate_size\": "
        "18432,"
        " \"first_k_dense_replace\": 3, \"n_routed_experts\": 256, \"n_shared_experts\": 1,"
        " \"moe_intermediate_size\": 2048,"
        " \"quantization_config\": {\"quant_method\": \"fp8\", \"weight_block_size\": [128, 128]}}",
        8, &model);
}
