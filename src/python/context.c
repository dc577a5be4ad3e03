/* The process's one kmint context, and the Python exception for each of its failures. */
#include "binding.h"

#include "runtime/runtime.h"

/* Never destroyed: graphs may hold its kernels until the process ends. The GIL guards the pointer. */
static kmint_context *context;

static void record_seen(void) {
    km_record_seen(context);
}

kmint_context *km_py_context(void) {
    if (context)
        return context;
    const kmint_status status = kmint_create(NULL, &context);
    if (status == KMINT_OK)
        Py_AtExit(record_seen);
    else
        km_py_result(status);
    return context;
}

static PyObject *exception_for(kmint_status status) {
    switch (status) {
    case KMINT_ERROR_INVALID: return PyExc_ValueError;
    case KMINT_ERROR_UNSUPPORTED: return PyExc_NotImplementedError;
    case KMINT_ERROR_MEMORY: return PyExc_MemoryError;
    default: return PyExc_RuntimeError;
    }
}

PyObject *km_py_result(kmint_status status) {
    if (status == KMINT_OK)
        return Py_NewRef(Py_None);
    /* %s replaces bytes that are not UTF-8, which a path or a compiler's log may hold. */
    return PyErr_Format(exception_for(status), "%s", kmint_last_error());
}
