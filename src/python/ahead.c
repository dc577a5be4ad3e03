/* Lets batch-invariant mode name the layers that a model has yet to run, so that they are compiled ahead. */
#include "binding.h"

#include "runtime/runtime.h"

PyObject *km_py_has_compiled_ahead(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    const kmint_context *context = km_py_context();
    return context ? PyBool_FromLong(km_has_compiled_ahead(context)) : NULL;
}

PyObject *km_py_expect_layers(PyObject *module, PyObject *args) {
    (void)module;
    int dtype = 0;
    long long rows = 0;
    km_layer current;
    PyObject *shapes = NULL;
    if (!PyArg_ParseTuple(args, "iL(ii)O!", &dtype, &rows, &current.k, &current.n, &PyTuple_Type, &shapes))
        return NULL;
    kmint_context *context = km_py_context();
    if (!context)
        return NULL;
    const Py_ssize_t count = PyTuple_Size(shapes);
    km_layer *layers = PyMem_Calloc((size_t)count, sizeof *layers);
    if (!layers)
        return PyErr_NoMemory();
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = PyArg_Parse(PyTuple_GetItem(shapes, i), "(ii)", &layers[i].k, &layers[i].n);
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        km_expect_layers(context, (kmint_dtype)dtype, rows, current, layers, (size_t)count);
        PyEval_RestoreThread(thread);
    }
    PyMem_Free(layers);
    return ok ? Py_NewRef(Py_None) : NULL;
}
