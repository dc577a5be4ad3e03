#include "emulator.h"

#include "jit/unit.h"
#include "machine.h"
#include "ops/sequence.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef void (*kernel_function)(const void *params);

void *km_emulated_memory(size_t bytes) {
    void *memory = NULL;
    cr_assert_eq(posix_memalign(&memory, 16, bytes), 0);
    return memset(memory, 0xff, bytes);
}

static void write_text(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    cr_assert(file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s", path);
}

/* Writes the changed copy of a header where the compiler looks first. */
static void plant(const km_unit *unit, const km_mutation *mutation) {
    for (const kmint_header *header = unit->headers; header < unit->headers + unit->header_count; header++) {
        const char *at = strstr(header->text, mutation->from);
        if (!at || strcmp(header->name, mutation->file) != 0)
            continue;
        km_buffer text = {0}, path = {0};
        km_buffer_printf(&text, "%.*s%s%s", (int)(at - header->text), header->text, mutation->to,
                         at + strlen(mutation->from));
        km_buffer_printf(&path, "%s/%s", km_test_folder(), header->name);
        for (char *slash = path.data + strlen(km_test_folder()); (slash = strchr(slash + 1, '/'));
             *slash = '/') {
            *slash = '\0';
            mkdir(path.data, 0700);
        }
        write_text(path.data, text.data);
        km_buffer_free(&text);
        km_buffer_free(&path);
        return;
    }
    cr_assert_fail("%s no longer holds \"%s\"", mutation->file, mutation->from);
}

static void compile(const km_unit *unit, const char *library) {
    km_buffer source = {0}, path = {0};
    km_buffer_printf(&source,
                     "%s\ntemplate <typename P> static void call(void (*kernel)(P), const void *params) {\n"
                     "    kernel(*static_cast<const P *>(params));\n}\n"
                     "extern \"C\" void run(const void *params) { call(%s, params); }\n",
                     km_buffer_text(&unit->source), unit->entry);
    km_buffer_printf(&path, "%s/unit.cpp", km_test_folder());
    write_text(path.data, source.data);
    km_buffer_free(&source);
    km_buffer_free(&path);

    setenv("KM_FOLDER", km_test_folder(), 1);
    setenv("KM_SOURCE", KM_SOURCE_DIR, 1);
    setenv("KM_LIBRARY", library, 1);
    const int status = system(
        "cd \"$KM_SOURCE\" && " KM_KERNEL_COMPILER
        " -std=c++17 -Og -g1 -shared -fPIC -fno-exceptions -Wno-psabi"
        " -fno-strict-aliasing -ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error"
        " -I \"$KM_FOLDER\" -I tests/emulator/nvidia -I templates -include tests/emulator/hip.cuh"
        " \"$KM_FOLDER/unit.cpp\" -lm -o \"$KM_LIBRARY\"");
    cr_assert_eq(status, 0, "%s did not compile for the host", unit->entry);
}

/* Each unit is compiled once in a test, so a test may plant at most one fault. */
static kernel_function load(const km_recipe *recipe, const km_arch *arch, const km_mutation *mutation) {
    km_unit unit;
    KM_ASSERT_OK(km_unit_from_recipe(recipe, arch, &unit));
    km_buffer path = {0};
    km_buffer_printf(&path, "%s/%s%s.so", km_test_folder(), km_key_format(km_unit_key(&unit)).hex,
                     mutation ? "-mutant" : "");
    void *library = dlopen(path.data, RTLD_NOW | RTLD_NOLOAD);
    if (!library) {
        if (mutation)
            plant(&unit, mutation);
        compile(&unit, path.data);
        library = dlopen(path.data, RTLD_NOW);
    }
    cr_assert_not_null(library, "%s", dlerror());
    km_buffer_free(&path);
    km_unit_free(&unit);
    kernel_function kernel;
    *(void **)&kernel = dlsym(library, "run");
    return kernel;
}

static void run_grid(const km_emulated_block *block, const uint32_t grid[3], size_t shared_bytes) {
    km_grid_size = (km_index){grid[0], grid[1], grid[2]};
    const uint32_t blocks = grid[0] * grid[1] * grid[2];
    for (uint32_t i = 0; i < blocks; i++) {
        const uint32_t index = block->reversed ? blocks - 1 - i : i;
        km_block_index = (km_index){index % grid[0], index / grid[0] % grid[1], index / grid[0] / grid[1]};
        km_block_memory = km_emulated_memory(shared_bytes);
        cr_assert(km_run_block(block), "only some lanes of a warp in block %u reached a warp's instruction",
                  index);
        free(km_block_memory);
    }
}

static void launch(km_call *call, const km_arch *arch, km_emulation emulation) {
    if (emulation.rebucket)
        emulation.rebucket(&call->problem, emulation.how);
    const km_op *described = km_op_at((km_op_id)call->problem.op);
    km_recipe recipe = {0};
    KM_ASSERT_OK(described->choose(&call->problem, arch, &recipe));
    cr_assert_leq(recipe.block.shared_bytes, (uint32_t)arch->shared_bytes);
    cr_assert_leq(recipe.block.cluster, 1, "clusters are not emulated");
    described->pack(&recipe, (km_capacity){arch->sms, 1}, call);

    const km_emulated_block block = {load(&recipe, arch, emulation.mutation), call->params,
                                     (int)recipe.block.threads[0], arch->warp, emulation.reversed};
    run_grid(&block, call->grid, recipe.block.shared_bytes);
}

void km_emulate(km_op_id op, const void *args, km_emulation emulation) {
    const km_arch *arch;
    KM_ASSERT_OK(km_arch_find(emulation.target, &arch));
    km_sequence sequence;
    KM_ASSERT_OK(km_sequence_describe(km_op_at(op), args, &sequence));
    for (int i = 0; i < sequence.count; i++)
        launch(&sequence.calls[i], arch, emulation);
}
