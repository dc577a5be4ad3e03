/* What the parts of the extension module share. A function that returns false or NULL has set an exception.
 */
#pragma once

#include <Python.h> /* before any standard header */

#include "ops/op.h"

/* From Python 3.12 on, this macro takes no reference to None, and 3.10 and 3.11 need one. */
#undef Py_RETURN_NONE

/* The tensors of one call, which must share a GPU. */
typedef struct km_py_call {
    const char *op;
    const char *first_name; /* of the tensor that set `device` */
    long device;
    long previous_device;
} km_py_call;

enum { KM_PY_MOST_DIMENSIONS = 64 };

/* A tensor of any rank. */
typedef struct km_py_view {
    void *data;
    long device;
    int dtype, rank;
    const int64_t *shape, *strides;
    int64_t storage[2][KM_PY_MOST_DIMENSIONS];
} km_py_view;

/* context.c */

/* The process's context. It is made at first use, so the environment may still change after the import. */
kmint_context *km_py_context(void);

/* None, or the exception for a failure. */
PyObject *km_py_result(kmint_status status);

/* tensors.c */

PyObject *km_py_attach(PyObject *module, PyObject *args);

/* PyTorch's name of each dtype, with its number. */
PyObject *km_py_dtypes(void);

/* False, with no exception, for a tensor that no kernel can read. */
bool km_py_try_view(PyObject *object, km_py_view *seen);

/* Describes a tensor in `member`, which has the operand's type. A KM_FOLDS operand has its leading dimensions
 * merged until its rank is allowed, or with `fold_fully` until it is the least allowed. */
bool km_py_read(km_py_call *call, PyObject *object, const km_operand *operand, bool fold_fully, void *member);

/* A new tensor of so many bytes on the call's device. */
PyObject *km_py_allocate(const km_py_call *call, size_t bytes);

/* Makes the call's device current until km_py_leave, and gives PyTorch's current stream on it. */
bool km_py_enter(km_py_call *call, void **stream);
bool km_py_leave(const km_py_call *call);

/* ahead.c */

PyObject *km_py_has_compiled_ahead(PyObject *module, PyObject *unused);
PyObject *km_py_expect_layers(PyObject *module, PyObject *args);

/* call.c */

PyObject *km_py_prepare_calls(PyObject *module, PyObject *args);
PyObject *km_py_call_eagerly(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* ops.c */

/* Adds OPS, WORKSPACE_BYTES and KEYWORDS. */
bool km_py_add_ops(PyObject *module);

/* Returns the op of this name, and fills in its argument struct from the keywords of a call. */
const km_op *km_py_read_keywords(const char *name, PyObject *keywords, km_any_args *args);

/* replay.c */

PyObject *km_py_prepare_replays(PyObject *module, PyObject *args);
PyObject *km_py_call_key(PyObject *module, PyObject *positional, PyObject *keywords);
PyObject *km_py_recording(PyObject *module, PyObject *args);
PyObject *km_py_replaying(PyObject *module, PyObject *args);
