/* Loaded kernels, and the entry points for users' own. */
#include "runtime/context.h"

#include "jit/user/source.h"
#include "manifest/stored.h"

#include <stdlib.h>
#include <string.h>

static void free_kernel(km_table_item *item, void *unused) {
    (void)unused;
    kmint_kernel *kernel = (kmint_kernel *)item;
    if (kernel->function.handle)
        kernel->driver->unload(&kernel->function);
    free(kernel);
}

void km_kernels_free(kmint_context *context) {
    km_table_each(&context->kernels, free_kernel, NULL);
}

/* The table's kernel for a key, which may not be loaded yet. NULL when memory runs out. */
static kmint_kernel *find_or_insert_kernel(kmint_context *context, const km_table_key *key,
                                           const km_device *device) {
    km_table_item *item = km_table_find(&context->kernels, key);
    if (item)
        return (kmint_kernel *)item;
    kmint_kernel *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    *made = (kmint_kernel){
        .item.key = *key, .loading = PTHREAD_MUTEX_INITIALIZER, .driver = context->driver, .device = *device};
    item = km_table_insert(&context->kernels, &made->item);
    if (item != &made->item)
        free(made);
    return (kmint_kernel *)item;
}

typedef struct loading {
    const km_request *request;
    const kmint_kernel *kernel;
    km_function function;
} loading;

static kmint_status load_code(const void *code, size_t size, void *user) {
    loading *job = user;
    const km_request *request = job->request;
    /* In a stored record the code starts at any byte, but a driver reads it as an aligned ELF file. */
    km_buffer aligned = {0};
    km_buffer_append(&aligned, code, size);
    kmint_status status = km_buffer_status(&aligned);
    if (status == KMINT_OK)
        status = job->kernel->driver->load(aligned.data, size, request->unit->entry, &job->function);
    km_buffer_free(&aligned);
    if (status != KMINT_OK)
        km_set_error("%s; it is %s, for %s on %s", kmint_last_error(), km_key_format(request->key).hex,
                     request->problem, job->kernel->device.name);
    return status;
}

static kmint_status load(kmint_context *context, const km_request *request, kmint_kernel *kernel) {
    loading job = {.request = request, .kernel = kernel};
    KM_TRY(km_jit_load(context->jit, request, load_code, &job));
    kernel->function = job.function;
    atomic_fetch_add(&context->loaded, 1);
    km_log(km_jit_logger(context->jit), KMINT_LOG_DEBUG, "loaded %s on %s: %s",
           km_key_format(request->key).hex, kernel->device.name, request->problem);
    return KMINT_OK;
}

kmint_status km_kernel_get(kmint_context *context, uint64_t device_context, const km_device *device,
                           km_request request, const kmint_kernel **kernel) {
    request.key = km_unit_key(request.unit);
    request.driver_version = device->driver_version;
    request.is_current = km_record_is_current;
    km_table_key key = {.device_context = device_context};
    memcpy(key.words, &request.key, sizeof request.key);
    kmint_kernel *shared = find_or_insert_kernel(context, &key, device);
    if (!shared)
        return km_out_of_memory();

    /* Only threads that want this very kernel wait here. After a failure the next one tries again. */
    pthread_mutex_lock(&shared->loading);
    const kmint_status status = shared->function.handle ? KMINT_OK : load(context, &request, shared);
    pthread_mutex_unlock(&shared->loading);
    *kernel = status == KMINT_OK ? shared : NULL;
    return status;
}

kmint_status km_user_kernel_get(kmint_context *context, const kmint_kernel_source *source, km_request request,
                                const kmint_kernel **kernel) {
    uint64_t device_context;
    km_device device;
    km_unit unit;
    KM_TRY(km_context_enter(context, NULL, &device_context));
    KM_TRY(context->driver->describe(&device));
    KM_TRY(km_unit_from_source(source, device.arch, &unit));

    char problem[320];
    snprintf(problem, sizeof problem, "{\"op\": \"kernel\", \"name\": \"%s\"}", unit.entry);
    request.unit = &unit;
    request.problem = problem;
    const kmint_status status = km_kernel_get(context, device_context, &device, request, kernel);
    km_unit_free(&unit);
    return status;
}

kmint_status kmint_kernel_load(kmint_context *context, const kmint_kernel_source *source,
                               const kmint_kernel **kernel) {
    KM_TRY(km_check_pointer(__func__, "kernel", kernel));
    *kernel = NULL;
    KM_TRY(km_check_pointer(__func__, "context", context));
    kmint_kernel_source whole;
    KM_TRY(km_read_struct(__func__, "source", source, &whole, sizeof whole));
    /* `plan --seen` does not list users' kernels, so the advice after a long wait is to write a manifest. */
    const km_request request = {.manifest = "YOUR_MANIFEST"};
    return km_user_kernel_get(context, &whole, request, kernel);
}

int km_kernel_parameters(const kmint_kernel *kernel, uint32_t *bytes, int most) {
    return kernel->driver->parameters ? kernel->driver->parameters(&kernel->function, bytes, most) : -1;
}

static uint32_t or_one(uint32_t size) {
    return size ? size : 1;
}

kmint_status kmint_kernel_launch(const kmint_kernel *kernel, const kmint_launch_args *args, void *stream) {
    KM_TRY(km_check_pointer(__func__, "kernel", kernel));
    kmint_launch_args whole;
    KM_TRY(km_read_struct(__func__, "args", args, &whole, sizeof whole));
    args = &whole;
    if (args->grid[0] == 0)
        return KMINT_OK;

    uint64_t device_context;
    KM_TRY(kernel->driver->current(stream, &device_context));
    if (device_context != kernel->item.key.device_context)
        return km_fail(KMINT_ERROR_INVALID,
                       "%s: the kernel was loaded in another device context than this thread's current one; "
                       "call kmint_kernel_load on each device",
                       __func__);

    const uint32_t grid[3] = {args->grid[0], or_one(args->grid[1]), or_one(args->grid[2])};
    const km_block block = {
        .threads = {or_one(args->block[0]), or_one(args->block[1]), or_one(args->block[2])},
        .shared_bytes = args->shared_bytes};
    const kmint_status status =
        kernel->driver->launch(&kernel->function, grid, &block, args->arguments, stream);
    if (status != KMINT_OK)
        km_set_error("%s; its grid is [%u, %u, %u] and its block [%u, %u, %u] with %u shared bytes, where a "
                     "block may have 1024 threads and %d bytes",
                     kmint_last_error(), grid[0], grid[1], grid[2], block.threads[0], block.threads[1],
                     block.threads[2], block.shared_bytes, kernel->device.arch->shared_bytes);
    return status;
}
