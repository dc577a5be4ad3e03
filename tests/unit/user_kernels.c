/* Users' own kernels, with the real compiler and the fake driver. */
#include "jit/user/source.h"
#include "support/calls.h"
#include "support/fake_cuda/state.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static km_fake_cuda *fake;
static kmint_context *context;
static kmint_kernel_source source;
static const kmint_kernel *kernel;

static void start(void) {
    static const kmint_constant value = {"VALUE", 1};
    source = km_small_kernel(&value);
    fake = km_fake_cuda_install();
    context = km_test_context();
}

static void finish(void) {
    kmint_destroy(context);
}

TestSuite(user_kernels, .init = start, .fini = finish);

Test(user_kernels, launch_with_their_own_grid_and_arguments) {
    const kmint_kernel *again;
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &again));
    cr_assert(again == kernel && fake->loads == 1);

    void *to = km_fake_address(5);
    fake->argument_bytes = sizeof to;
    kmint_launch_args args = {.size = sizeof args,
                              .grid = {7, 0, 2},
                              .block = {64},
                              .shared_bytes = 200000,
                              .arguments = &(void *){&to}};
    KM_ASSERT_OK(kmint_kernel_launch(kernel, &args, NULL));
    const km_fake_launch *launch = fake->last_launch();
    cr_assert_str_eq(launch->entry, "store");
    cr_assert_arr_eq(launch->grid, ((uint32_t[]){7, 1, 2}), sizeof launch->grid);
    cr_assert_arr_eq(launch->block, ((uint32_t[]){64, 1, 1}), sizeof launch->block);
    cr_assert_arr_eq(launch->argument, &to, sizeof to);
    cr_assert(launch->shared_bytes == 200000 && !launch->dependent_launch);

    args.block[1] = 17;
    KM_ASSERT_FAILS(kmint_kernel_launch(kernel, &args, NULL), KMINT_ERROR_DRIVER, "block [64, 17, 1]");
    fake->reset_device(0);
    KM_ASSERT_FAILS(kmint_kernel_launch(kernel, &args, NULL), KMINT_ERROR_INVALID, "another device context");
    KM_ASSERT_FAILS(kmint_kernel_launch(NULL, &args, NULL), KMINT_ERROR_INVALID, "kernel is null");
    args.grid[0] = 0;
    KM_ASSERT_OK(kmint_kernel_launch(kernel, &args, NULL));
    cr_assert_eq(fake->launches, 1);
}

Test(user_kernels, constants_keep_their_values) {
    source.constants = (const kmint_constant[]){{"LEAST", INT64_MIN}, {"MOST", INT64_MAX}, {"LESS", -2}};
    source.constant_count = 3;
    source.text = "#if LESS >= 0\n#error\n#endif\n"
                  "static_assert(LEAST < 0 && LEAST + MOST == -1 && 1-LESS == 3);\n"
                  "extern \"C\" __global__ void store() {}";
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
}

Test(user_kernels, errors_point_at_the_users_lines_and_nothing_is_stored) {
    source.text = "#include \"my/helper.h\"\n\nextern \"C\" __global__ void store() { absent(); }\n";
    source.headers = &(kmint_header){"my/helper.h", "\nint broken = lacking;\n"};
    source.header_count = 1;
    for (int attempt = 0; attempt < 2; attempt++) {
        KM_ASSERT_FAILS(kmint_kernel_load(context, &source, &kernel), KMINT_ERROR_COMPILE,
                        "store.cu(3): error: identifier \"absent\"");
        cr_assert_not_null(strstr(kmint_last_error(), "my/helper.h(2): error"));
    }
    const kmint_stats stats = km_test_stats(context);
    cr_assert(!kernel && stats.misses_absent == 2 && stats.compiled == 0 && fake->loads == 0);
}

Test(user_kernels, a_name_that_the_source_lacks_is_a_compile_error) {
    source.text = "__global__ void store() {}";
    KM_ASSERT_FAILS(kmint_kernel_load(context, &source, &kernel), KMINT_ERROR_COMPILE,
                    "no extern \"C\" __global__ function named store");
}

/* Built-in kernels are compiled without these, to save time. */
Test(user_kernels, may_use_textures_and_the_runtimes_types) {
    source.text = "extern \"C\" __global__ void store(float *to, cudaTextureObject_t from) {\n"
                  "    *to = tex1Dfetch<float>(from, cudaSuccess);\n"
                  "}";
    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
}

Test(user_kernels, files_in_the_working_folder_are_not_included) {
    cr_assert_eq(chdir(km_test_folder()), 0);
    cr_assert_eq(system("touch near.h"), 0);
    source.text = "#include \"near.h\"\nextern \"C\" __global__ void store() {}";
    KM_ASSERT_FAILS(kmint_kernel_load(context, &source, &kernel), KMINT_ERROR_COMPILE, "near.h");
}

/* Loads the kernel in a forked child, and returns the status, or -1 if the message lacks `part`. */
static int status_in_child(const char *part) {
    const pid_t child = fork();
    if (child == 0) {
        const kmint_status status = kmint_kernel_load(context, &source, &kernel);
        const bool says_it = strstr(kmint_last_error(), part);
        kmint_destroy(context);
        _exit(says_it ? (int)status : 255);
    }
    int ending = 0;
    cr_assert(waitpid(child, &ending, 0) == child && WIFEXITED(ending));
    return (signed char)WEXITSTATUS(ending);
}

Test(user_kernels, a_child_may_use_the_gpu_until_its_parent_has) {
    const km_arch *arch;
    km_unit unit;
    km_buffer code = {0}, log = {0};
    KM_ASSERT_OK(km_arch_find("h100", &arch));
    KM_ASSERT_OK(km_unit_from_source(&source, arch, &unit));
    KM_ASSERT_OK(km_nvrtc.compile(&unit, &code, &log));
    km_unit_free(&unit);
    km_buffer_free(&code);
    km_buffer_free(&log);
    cr_assert_eq(fake->inits, 0, "compiling initialised the driver");
    cr_assert_eq(status_in_child(""), KMINT_OK);

    KM_ASSERT_OK(kmint_kernel_load(context, &source, &kernel));
    cr_assert_eq(km_test_stats(context).cache_hits, 1);
    cr_assert_eq(status_in_child("forked after its parent used CUDA"), KMINT_ERROR_NO_DEVICE);
}
