/* The one list of ops. A line gives an op its id, KM_OP_ID, and names its table, km_op_NAME. Manifests know
 * every op by that name. The kind of line says what else is made of it:
 *
 *   SINGLE    one launch: the entry point kmint_name, a function of the extension and a PyTorch operator
 *   SEQUENCE  several launches: the same, and kmint_name_workspace
 *   PART      nothing: only other ops' calls launch it
 */
#pragma once

#define KM_OPS(SINGLE, SEQUENCE, PART)                                                                       \
    SINGLE(GEMM, gemm, kmint_gemm_args)                                                                      \
    PART(BMM_FP8, bmm_fp8, kmint_gemm_args)                                                                  \
    PART(GEMM_4BIT, gemm_4bit, km_product)                                                                   \
    SINGLE(PACK_WEIGHT, pack_weight, kmint_pack_weight_args)                                                 \
    SINGLE(QUANTIZE_FP8, quantize_fp8, kmint_quantize_args)                                                  \
    SEQUENCE(ATTENTION, attention, kmint_attention_args)                                                     \
    SEQUENCE(PAGED_ATTENTION, paged_attention, kmint_paged_attention_args)                                   \
    SEQUENCE(VARLEN_ATTENTION, varlen_attention, kmint_varlen_attention_args)                                \
    PART(ATTENTION_PART, attention_part, km_attention_params)                                                \
    SINGLE(GROUPED_MATMUL, grouped_matmul, kmint_grouped_matmul_args)                                        \
    SEQUENCE(MOE, moe, kmint_moe_args)                                                                       \
    PART(MOE_SORT, moe_sort, km_sort_params)                                                                 \
    PART(MOE_SORT_AND_QUANTIZE, moe_sort_and_quantize, km_sort_and_quantize_args)                            \
    PART(MOE_MATMUL, moe_matmul, km_product)                                                                 \
    PART(MOE_COMBINE, moe_combine, km_combine_args)                                                          \
    SEQUENCE(LINEAR, linear, kmint_linear_args)                                                              \
    SINGLE(RMS_NORM, rms_norm, kmint_rms_norm_args)                                                          \
    SINGLE(ACT_AND_MUL, act_and_mul, kmint_act_and_mul_args)                                                 \
    SINGLE(ACT_AND_MUL_BACKWARD, act_and_mul_backward, kmint_act_and_mul_backward_args)                      \
    SINGLE(ROTARY, rotary, kmint_rotary_args)                                                                \
    SINGLE(SAMPLE, sample, kmint_sample_args)                                                                \
    SINGLE(ROUTE, route, kmint_route_args)                                                                   \
    SINGLE(ARGMAX, argmax, kmint_select_args)                                                                \
    SINGLE(TOPK, topk, kmint_select_args)                                                                    \
    SINGLE(SOFTMAX_TOPK, softmax_topk, kmint_select_args)                                                    \
    SINGLE(LOG_SOFTMAX, log_softmax, kmint_row_args)                                                         \
    SINGLE(ROW_SUM, row_sum, kmint_sum_args)                                                                 \
    SINGLE(CUMSUM, cumsum, kmint_sum_args)                                                                   \
    SINGLE(LAYER_NORM, layer_norm, kmint_layer_norm_args)                                                    \
    SINGLE(SOFTMAX, softmax, kmint_row_args)                                                                 \
    SINGLE(CONVOLUTION, convolution, kmint_convolution_args)                                                 \
    SINGLE(COPY, copy, kmint_copy_args)                                                                      \
    SINGLE(ROW_MEAN, row_mean, kmint_row_args)

/* For the kinds of line that a use of the list leaves out. */
#define KM_SKIP_OP(id, name, args)
