/* Attention on a GPU, between guard bands. The sequences are long enough to take tall tiles, while their
 * chunks and single queries take short ones. */
#include "support/attention.h"

#include "base/util.h"
#include "support/gpu.h"

static kmint_context *context;

static void run(const km_attention_rig *rig, kmint_attention_args args) {
    (void)rig;
    void *host_out = args.out.data;
    kmint_tensor4 *tensors[] = {&args.query, &args.key, &args.value, &args.out, &args.mask};
    const size_t count = KM_COUNT(tensors) - !args.mask.data;
    for (size_t i = 0; i < count; i++)
        tensors[i]->data = km_gpu_copy_of(tensors[i]->data, km_tensor4_bytes(tensors[i]));
    size_t bytes;
    KM_ASSERT_OK(kmint_attention_workspace(&args, &bytes));
    args.workspace = kmint_vector(km_gpu_alloc(bytes), KMINT_U8, (int64_t)bytes);
    KM_ASSERT_OK(kmint_attention(context, &args, NULL));
    km_gpu_download(host_out, args.out.data, km_tensor4_bytes(&args.out));
    km_gpu_free(args.workspace.data);
    for (size_t i = 0; i < count; i++)
        km_gpu_free(tensors[i]->data);
}

static void check_boolean_masks(km_attention_rig rig) {
    context = km_gpu_start();
    km_check_causal_attention(&rig);
    km_check_windowed_attention(&rig);
    km_check_attention_with_holes(&rig);
}

Test(attention, bf16) {
    check_boolean_masks((km_attention_rig){KMINT_BF16, 8, 2, 128, 128, 531, run, NULL});
}

Test(attention, additive_masks_and_scales) {
    context = km_gpu_start();
    km_check_additive_attention(&(km_attention_rig){KMINT_BF16, 8, 2, 128, 128, 531, run, NULL});
    km_check_attention_scales(&(km_attention_rig){KMINT_BF16, 8, 2, 128, 128, 531, run, NULL});
    km_check_additive_attention(&(km_attention_rig){KMINT_F16, 6, 6, 64, 64, 700, run, NULL});
}

Test(attention, f16_with_a_key_head_for_each_query_head) {
    check_boolean_masks((km_attention_rig){KMINT_F16, 2, 2, 64, 64, 1200, run, NULL});
}

Test(attention, f32) {
    check_boolean_masks((km_attention_rig){KMINT_F32, 14, 2, 64, 48, 300, run, NULL});
}

Test(attention, the_largest_heads) {
    check_boolean_masks((km_attention_rig){KMINT_BF16, 16, 8, 256, 256, 270, run, NULL});
}

Test(attention, odd_head_sizes) {
    check_boolean_masks((km_attention_rig){KMINT_F16, 12, 4, 72, 21, 350, run, NULL});
}
