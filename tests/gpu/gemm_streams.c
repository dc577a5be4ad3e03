/* Products in graphs, on two streams at once, and right behind the kernel that writes their operands. */
#include "base/util.h"
#include "gemm_rig.h"

/* One for each kind of kernel. */
static const product products[] = {
    {8, 4096, 1024, .types.bias = KMINT_BF16},
    {1024, 4096, 512, .types.bias = KMINT_BF16},
    {40, 300, 333, .types.bias = KMINT_BF16},
    {100, 512, 256, .types = {KMINT_F32, .bias = KMINT_F32}},
    {16, 512, 128, .batch = 16, .types = {KMINT_E4M3, .bias = KMINT_BF16}},
    {1024, 4096, 512, .types = {KMINT_E4M3, .bias = KMINT_BF16, .scaling = PER_ROW_AND_COLUMN}},
    {8, 4096, 1024, .types = {KMINT_E4M3, .bias = KMINT_BF16, .scaling = PER_BLOCK}},
    {1024, 4096, 512, .types = {KMINT_E4M3, .bias = KMINT_BF16, .scaling = PER_BLOCK}},
};

Test(gemm_streams, a_first_call_inside_a_capture_has_the_eager_bits_cold_and_warm) {
    rig_start();
    void *stream = km_gpu_stream();
    for (size_t i = 0; i < KM_COUNT(products); i++) {
        const rig eager = rig_run(products[i]);
        for (uint64_t warm = 0; warm < 2; warm++) {
            kmint_context *context = km_test_context();
            const rig captured = rig_make(products[i]);
            km_gpu_capture_begin(stream);
            KM_ASSERT_OK(kmint_gemm(context, &captured.args, stream));
            km_gpu_graph_launch(km_gpu_capture_end(stream), stream);
            rig_expect_bits_of(&captured, &eager);
            cr_expect_eq(km_test_stats(context).compiled, 1 - warm);
            cr_expect_eq(km_test_stats(context).cache_hits, warm);
            rig_free(&captured);
            kmint_destroy(context);
        }
        rig_free(&eager);
    }
}

/* Queues the work directly, or through a graph. */
static void queue(void (*work)(const rig *, void *), const rig *rigs, void *stream, bool in_graph) {
    if (in_graph)
        km_gpu_capture_begin(stream);
    work(rigs, stream);
    if (in_graph)
        km_gpu_graph_launch(km_gpu_capture_end(stream), stream);
}

static void launch_side_by_side(const rig pair[2], void *stream) {
    static void *other;
    other = other ? other : km_gpu_stream();
    km_gpu_stream_after(other, stream);
    for (int i = 0; i < 50; i++) {
        rig_launch(&pair[0], stream);
        rig_launch(&pair[1], other);
    }
    km_gpu_stream_after(stream, other);
}

Test(gemm_streams, two_streams_at_once) {
    rig_start();
    void *stream = km_gpu_stream();
    for (size_t i = 0; i < 2 * KM_COUNT(products); i++) {
        /* The same kernel on other rows, then another kernel. */
        product second = products[(i + 1) / 2 % KM_COUNT(products)];
        second.first_m = 5000;
        const rig pair[] = {rig_make(products[i / 2]), rig_make(second)};
        for (int in_graph = 0; in_graph < 2; in_graph++) {
            queue(launch_side_by_side, pair, stream, in_graph);
            for (int j = 0; j < 2; j++) {
                rig_expect_accurate(&pair[j]);
                rig_poison(&pair[j], ROLE_OUT);
            }
        }
        rig_free(&pair[0]);
        rig_free(&pair[1]);
    }
}

static void launch_behind_late_fill(const rig *made, void *stream) {
    for (role which = 0; which < ROLES; which++)
        if (made->operands[which].fill.delay_cycles)
            rig_fill(&made->operands[which].fill, stream);
    rig_launch(made, stream);
}

/* The kernel ahead lets the product start at once, and writes only much later. A product that read too soon
 * would find poison; one that wrote too soon would be overwritten. */
Test(gemm_streams, an_operand_written_by_the_kernel_just_before) {
    rig_start();
    void *stream = km_gpu_stream();
    for (size_t i = 0; i < KM_COUNT(products); i++) {
        rig made = rig_run(products[i]);
        for (int variant = 0; variant < 2 * ROLES; variant++) {
            const role late = (role)(variant / 2);
            if (!made.operands[late].buffer.data)
                continue;
            rig_poison(&made, late);
            rig_poison(&made, ROLE_OUT);
            made.operands[late].fill.delay_cycles = 500000;
            queue(launch_behind_late_fill, &made, stream, variant % 2);
            made.operands[late].fill.delay_cycles = 0;
            rig_expect_accurate(&made);
        }
        rig_free(&made);
    }
}

enum { LINKS = 4 };

static void launch_chain(const rig chain[LINKS], void *stream) {
    for (int i = 0; i < LINKS; i++)
        rig_launch(&chain[i], stream);
}

/* A product's own stores, which may be asynchronous, must land before the next one reads them. */
Test(gemm_streams, each_product_reads_the_output_of_the_one_before) {
    rig_start();
    void *stream = km_gpu_stream();
    for (int64_t m = 16; m <= 2048; m *= 128) {
        rig chain[LINKS];
        for (int i = 0; i < LINKS; i++)
            chain[i] = rig_make((product){m, 2048, 2048, .first_n = 2048 * (int64_t)i});
        for (int i = 1; i < LINKS; i++)
            chain[i].operands[ROLE_A].fill.to.data = chain[i].args.a.data = chain[i - 1].args.out.data;
        for (int in_graph = 0; in_graph < 2; in_graph++) {
            for (int i = 0; i < LINKS; i++)
                rig_poison(&chain[i], ROLE_OUT);
            queue(launch_chain, chain, stream, in_graph);
            for (int i = 0; i < LINKS; i++)
                rig_expect_accurate(&chain[i]);
        }
    }
}
