/* kmint._native: the module's table, preloading, statistics and users' own kernels. kmint/_native.pyi has the
 * types. */
#include "binding.h"

#include "base/util.h"
#include "runtime/runtime.h"

static PyObject *preload(PyObject *module, PyObject *args) {
    (void)module;
    const char *manifest = NULL;
    int is_text = 0;
    if (!PyArg_ParseTuple(args, "yp", &manifest, &is_text))
        return NULL;
    kmint_context *context = km_py_context();
    if (!context)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const kmint_status status = (is_text ? kmint_preload_json : kmint_preload)(context, manifest);
    PyEval_RestoreThread(thread);
    return km_py_result(status);
}

static PyObject *stats(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    kmint_stats counts = {.size = sizeof counts};
    kmint_context *context = km_py_context();
    if (!context)
        return NULL;
    const kmint_status status = kmint_get_stats(context, &counts);
    if (status != KMINT_OK)
        return km_py_result(status);
#define COUNT(name) #name, (unsigned long long)counts.name
    return Py_BuildValue("{sKsKsKsKsKsKsKsKsKsKsdsK}", COUNT(loaded), COUNT(pack_hits), COUNT(cache_hits),
                         COUNT(remote_hits), COUNT(misses_absent), COUNT(misses_compiler),
                         COUNT(misses_damaged), COUNT(misses_unavailable), COUNT(compiled),
                         COUNT(store_failures), "compile_seconds", counts.compile_seconds, COUNT(fallbacks));
}

static const char kernel_capsule[] = "kmint.kernel";

static bool read_definitions(PyObject *constant_pairs, PyObject *header_pairs, kmint_constant *constants,
                             kmint_header *headers) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(constant_pairs); i++) {
        long long value = 0;
        if (!PyArg_Parse(PyTuple_GetItem(constant_pairs, i), "(sL)", &constants[i].name, &value))
            return false;
        constants[i].value = value;
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(header_pairs); i++)
        if (!PyArg_Parse(PyTuple_GetItem(header_pairs, i), "(ss)", &headers[i].name, &headers[i].text))
            return false;
    return true;
}

/* A list of each parameter's bytes, or None where the driver does not say. */
static PyObject *parameter_sizes(const kmint_kernel *kernel) {
    uint32_t bytes[1024];
    const int count = km_kernel_parameters(kernel, bytes, (int)KM_COUNT(bytes));
    if (count < 0 || count > (int)KM_COUNT(bytes))
        return Py_NewRef(Py_None);
    PyObject *sizes = PyList_New(count);
    for (int i = 0; sizes && i < count; i++) {
        PyObject *size = PyLong_FromUnsignedLong(bytes[i]);
        if (!size || PyList_SetItem(sizes, i, size) < 0)
            Py_CLEAR(sizes);
    }
    return sizes;
}

static PyObject *load_source(const kmint_kernel_source *source) {
    const kmint_kernel *kernel = NULL;
    kmint_context *context = km_py_context();
    if (!context)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const kmint_status status = kmint_kernel_load(context, source, &kernel);
    PyEval_RestoreThread(thread);
    if (status != KMINT_OK)
        return km_py_result(status);
    return Py_BuildValue("NN", PyCapsule_New((void *)kernel, kernel_capsule, NULL), parameter_sizes(kernel));
}

static PyObject *kernel_load(PyObject *module, PyObject *args) {
    (void)module;
    kmint_kernel_source source = {.size = sizeof source};
    PyObject *constant_pairs = NULL, *header_pairs = NULL;
    if (!PyArg_ParseTuple(args, "ssO!O!", &source.name, &source.text, &PyTuple_Type, &constant_pairs,
                          &PyTuple_Type, &header_pairs))
        return NULL;
    source.constant_count = (size_t)PyTuple_Size(constant_pairs);
    source.header_count = (size_t)PyTuple_Size(header_pairs);
    kmint_constant *constants = PyMem_Calloc(source.constant_count, sizeof *constants);
    kmint_header *headers = PyMem_Calloc(source.header_count, sizeof *headers);
    source.constants = constants;
    source.headers = headers;
    PyObject *kernel = NULL;
    if (!constants || !headers)
        PyErr_NoMemory();
    else if (read_definitions(constant_pairs, header_pairs, constants, headers))
        kernel = load_source(&source);
    PyMem_Free(constants);
    PyMem_Free(headers);
    return kernel;
}

static PyObject *kernel_launch(PyObject *module, PyObject *args) {
    (void)module;
    kmint_launch_args launch = {.size = sizeof launch};
    PyObject *capsule = NULL, *values = NULL, *handle = NULL;
    if (!PyArg_ParseTuple(args, "O(III)(III)IO!O", &capsule, &launch.grid[0], &launch.grid[1],
                          &launch.grid[2], &launch.block[0], &launch.block[1], &launch.block[2],
                          &launch.shared_bytes, &PyTuple_Type, &values, &handle))
        return NULL;
    const kmint_kernel *kernel = PyCapsule_GetPointer(capsule, kernel_capsule);
    void *stream = kernel ? PyLong_AsVoidPtr(handle) : NULL;
    if (PyErr_Occurred())
        return NULL;
    const Py_ssize_t count = PyTuple_Size(values);
    launch.arguments = PyMem_Calloc((size_t)count, sizeof *launch.arguments);
    if (!launch.arguments)
        return PyErr_NoMemory();
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = (launch.arguments[i] = PyBytes_AsString(PyTuple_GetItem(values, i))) != NULL;
    kmint_status status = KMINT_OK;
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        status = kmint_kernel_launch(kernel, &launch, stream);
        PyEval_RestoreThread(thread);
    }
    PyMem_Free(launch.arguments);
    return ok ? km_py_result(status) : NULL;
}

static PyObject *packed_row_bytes(PyObject *module, PyObject *args) {
    (void)module;
    int format = 0, group = 0;
    long long k = 0;
    int64_t bytes = 0;
    if (!PyArg_ParseTuple(args, "iiL", &format, &group, &k))
        return NULL;
    const kmint_status status = kmint_packed_row_bytes((kmint_weight_format)format, group, k, &bytes);
    return status == KMINT_OK ? PyLong_FromLongLong(bytes) : km_py_result(status);
}

static PyMethodDef functions[] = {
    {"attach", km_py_attach, METH_VARARGS, NULL},
    {"prepare_calls", km_py_prepare_calls, METH_VARARGS, NULL},
    {"call_eagerly", (PyCFunction)(void (*)(void))km_py_call_eagerly, METH_FASTCALL, NULL},
    {"prepare_replays", km_py_prepare_replays, METH_VARARGS, NULL},
    {"call_key", (PyCFunction)(void (*)(void))km_py_call_key, METH_VARARGS | METH_KEYWORDS, NULL},
    {"recording", km_py_recording, METH_VARARGS, NULL},
    {"replaying", km_py_replaying, METH_VARARGS, NULL},
    {"preload", preload, METH_VARARGS, NULL},
    {"has_compiled_ahead", km_py_has_compiled_ahead, METH_NOARGS, NULL},
    {"expect_layers", km_py_expect_layers, METH_VARARGS, NULL},
    {"stats", stats, METH_NOARGS, NULL},
    {"packed_row_bytes", packed_row_bytes, METH_VARARGS, NULL},
    {"kernel_load", kernel_load, METH_VARARGS, NULL},
    {"kernel_launch", kernel_launch, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kmint._native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) { // NOLINT(bugprone-reserved-identifier): Python chooses the name
    PyObject *module = PyModule_Create(&definition);
    PyObject *dtypes = module ? km_py_dtypes() : NULL;
    if (!dtypes || !km_py_add_ops(module) || PyModule_AddObjectRef(module, "DTYPES", dtypes) < 0 ||
        PyModule_AddStringConstant(module, "VERSION", kmint_version()) < 0 ||
        PyModule_AddIntConstant(module, "NUMERICS_VERSION", kmint_numerics_version()) < 0)
        Py_CLEAR(module);
    Py_XDECREF(dtypes);
    return module;
}
