/* Launches products, and the reference kernels that check them. */
#include "gemm_rig.h"

#include "base/dtype.h"
#include "base/util.h"

#include <signal.h>
#include <unistd.h>

KM_EMBED(reference_text, "gpu/gemm_reference.cu");
KM_EMBED(reference_header, "gpu/gemm_reference.h");

_Static_assert((int)REF_POISON == (int)KM_POISON, "the reference kernels know poison when they see it");

enum { THREADS = 256, MOST_BLOCKS = 1024, PATIENCE_SECONDS = 20 };

static kmint_context *context;
static const kmint_kernel *fill_kernel, *count_touched, *compare_bits, *check_product;
static ref_report *device_report;
static km_buffer awaited; /* describes the product that the host is waiting for */

static const kmint_kernel *load(const char *name) {
    const kmint_header header = {"gemm_reference.h", reference_header};
    const kmint_kernel_source source = {
        .size = sizeof source, .name = name, .text = reference_text, .headers = &header, .header_count = 1};
    const kmint_kernel *kernel = NULL;
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
    return kernel;
}

static void report_hang(int signal) {
    static const char heading[] = "This product never finished:\n";
    (void)signal;
    (void)!write(STDERR_FILENO, heading, sizeof heading - 1);
    (void)!write(STDERR_FILENO, awaited.data, awaited.size);
    _exit(1);
}

kmint_context *rig_start(void) {
    context = km_gpu_start();
    fill_kernel = load("fill");
    count_touched = load("count_touched");
    compare_bits = load("compare_bits");
    check_product = load("check_product");
    device_report = km_gpu_alloc(sizeof *device_report);
    cr_assert(signal(SIGALRM, report_hang) != SIG_ERR);
    return context;
}

static int64_t elements(const ref_view *view) {
    return view->shape[0] * view->shape[1] * view->shape[2];
}

static void launch(const kmint_kernel *kernel, int64_t items, const void **arguments, void *stream) {
    const kmint_launch_args args = {.size = sizeof args,
                                    .grid = {(uint32_t)km_min(km_ceil_div(items, THREADS), MOST_BLOCKS)},
                                    .block = {THREADS},
                                    .arguments = (void **)arguments};
    KM_ASSERT_OK(kmint_kernel_launch(kernel, &args, stream));
}

void rig_fill(const ref_fill *fill, void *stream) {
    /* A delayed fill leaves room on the GPU for the kernel that starts early. */
    launch(fill_kernel, km_min(elements(&fill->to), fill->delay_cycles ? 8 * THREADS : INT64_MAX),
           (const void *[]){fill}, stream);
}

void rig_launch(const rig *made, void *stream) {
    if (kmint_gemm(context, &made->args, stream) == KMINT_OK)
        return;
    km_buffer message = {0};
    km_buffer_printf(&message, "%s", kmint_last_error());
    cr_assert_fail("%s\n%s", km_buffer_text(&message), rig_describe(made).data);
}

/* Waits for the product, naming it if it faults or hangs, then clears the report. */
static void begin_check(const rig *made) {
    awaited = rig_describe(made);
    alarm(PATIENCE_SECONDS);
    const int result = km_gpu_function("cuCtxSynchronize")();
    alarm(0);
    cr_assert_eq(result, 0, "CUDA error %d after\n%s", result, awaited.data);
    km_buffer_free(&awaited);

    km_gpu_fill(device_report, 0, sizeof *device_report);
    ref_view guarded = made->operands[ROLE_OUT].buffer;
    guarded.data = (char *)guarded.data - KM_GUARD_BYTES;
    guarded.shape[2] += 2 * KM_GUARD_BYTES / km_max(km_dtype_bytes(made->args.out.dtype), 1);
    launch(count_touched, elements(&guarded), (const void *[]){&guarded, (void *)&device_report}, NULL);
}

static ref_report end_check(void) {
    ref_report report;
    km_gpu_download(&report, device_report, sizeof report);
    return report;
}

static void expect_clean(const rig *made, const ref_report *report, const char *fault) {
    const uint64_t written = (uint64_t)elements(&made->operands[ROLE_OUT].fill.to) - report->unwritten;
    const bool clean = report->wrong == 0 && report->touched == written;
    km_buffer text = clean ? (km_buffer){0} : rig_describe_report(made, report);
    cr_expect(clean, "%s\n%s", report->wrong ? fault : "memory outside the output's elements was written",
              km_buffer_text(&text));
    km_buffer_free(&text);
}

/* See "Accuracy" in docs/numerics.md. */
static double allowed_c(const product *p) {
    if (p->values == REF_INTEGERS)
        return 0;
    if (!km_dtype_is_fp8(p->types.a))
        return (double)(p->k + 1) * 0x1p-23;
    /* Far below the worst case: these are what cuBLASLt and DeepGEMM also reach on such inputs. */
    return p->values == REF_SAME_SIGN ? 2e-3 : 1e-3;
}

ref_report rig_measure(const rig *made) {
    const operand *operands = made->operands;
    const ref_product checked = {
        .a = operands[ROLE_A].fill.to,
        .b = operands[ROLE_B].fill.to,
        .out = operands[ROLE_OUT].fill.to,
        .bias = operands[ROLE_BIAS].fill.to,
        .a_scale = operands[ROLE_A_SCALE].fill.to,
        .b_scale = operands[ROLE_B_SCALE].fill.to,
        .columns_per_scale = made->product.types.scaling == PER_BLOCK ? 128 : 1,
        .c = allowed_c(&made->product),
    };
    begin_check(made);
    launch(check_product, 16 * elements(&checked.out), (const void *[]){&checked, (void *)&device_report},
           NULL);
    return end_check();
}

ref_report rig_expect_accurate(const rig *made) {
    const ref_report report = rig_measure(made);
    expect_clean(made, &report, "the output differs from the reference");
    return report;
}

void rig_expect_bits_of(const rig *window, const rig *whole) {
    const ref_fill *part = &window->operands[ROLE_OUT].fill;
    const ref_fill *all = &whole->operands[ROLE_OUT].fill;
    ref_view wanted = all->to;
    for (int i = 0; i < 3; i++) {
        const int64_t skipped = part->first[i] - all->first[i];
        cr_assert(skipped >= 0 && skipped + part->to.shape[i] <= wanted.shape[i], "the window lies outside");
        wanted.data =
            (char *)wanted.data + skipped * wanted.strides[i] * km_dtype_bytes(whole->args.out.dtype);
    }
    begin_check(window);
    launch(compare_bits, elements(&part->to), (const void *[]){&part->to, &wanted, (void *)&device_report},
           NULL);
    const ref_report report = end_check();
    expect_clean(window, &report, "the bits differ from those of the whole product");
}

rig rig_run(product wanted) {
    const rig made = rig_make(wanted);
    rig_launch(&made, NULL);
    rig_expect_accurate(&made);
    return made;
}

float expect_accurate(product wanted) {
    const rig made = rig_make(wanted);
    rig_launch(&made, NULL);
    const ref_report report = rig_expect_accurate(&made);
    rig_free(&made);
    return report.largest_c;
}

void expect_same_bits(product window, const rig *whole) {
    const rig made = rig_make(window);
    rig_launch(&made, NULL);
    rig_expect_bits_of(&made, whole);
    rig_free(&made);
}
