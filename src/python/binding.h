/* What the parts of the extension module share. A function that returns false or NULL has set an exception.
 */
#pragma once

#include <Python.h>
#include <kmint.h>
#include <stdbool.h>

/* Headers from 3.12 on leave out its reference, which 3.10 and 3.11 still count. */
#undef Py_RETURN_NONE

/* The tensors of one call, which must share a GPU. */
typedef struct km_py_call {
    const char *op;
    const char *first_name; /* of the tensor that set `device` */
    long device;
    long previous_device;
} km_py_call;

/* module.c */

/* The process's context. It is made at first use, so the environment may still change after the import. */
kmint_context *km_py_context(void);

/* None, or the exception for a failure. */
PyObject *km_py_result(kmint_status status);

/* tensors.c */

PyObject *km_py_attach(PyObject *module, PyObject *args);

/* PyTorch's name of each dtype, with its number. */
PyObject *km_py_dtypes(void);

/* Describes a tensor, or leaves `tensor` alone for None. A `rank` of 1 or 2 folds the leading dimensions
 * into one; 0 keeps the tensor's own. */
bool km_py_read(km_py_call *call, PyObject *object, const char *name, int rank, kmint_tensor *tensor);

/* Makes the call's device current until km_py_leave, and gives PyTorch's current stream on it. */
bool km_py_enter(km_py_call *call, void **stream);
bool km_py_leave(const km_py_call *call);

/* ops.c */

enum { KM_PY_OPEN_SHAPE = 1, KM_PY_FOLD_ROWS = 2, KM_PY_TRANSPOSE_B = 4, KM_PY_LOG_PROBABILITIES = 8 };

extern PyMethodDef km_py_ops[];
