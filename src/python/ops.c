/* The ops as Python sees them. Each takes the members that its table declares, outputs included, as keywords,
 * and the library checks them. The GIL is released around every call, since any call may have to compile. */
#include "binding.h"

#include "base/util.h"
#include "ops/sequence.h"
#include "runtime/runtime.h"

#include <string.h>

/* Keywords that belong to the extension. They follow the op's operands and scalars. */
enum { FOLD, TRANSPOSE, OWN_KEYWORDS };
static const char *const own_keywords[OWN_KEYWORDS] = {"fold", "transpose"};

enum { MOST_KEYWORDS = KM_MAX_OPERANDS + KM_MAX_SCALARS + OWN_KEYWORDS };

typedef struct binding {
    const km_op *op;
    size_t size; /* of its argument struct */
    int operand_count, scalar_count;
    const km_operand *workspace;       /* or NULL */
    PyObject *keywords[MOST_KEYWORDS]; /* interned */
    PyMethodDef run, measure;
} binding;

#define BINDING(id, name, type) {.op = &km_op_##name, .size = sizeof(type)},
static binding bindings[] = {KM_OPS(BINDING, BINDING, KM_SKIP_OP)};

static int count_keywords(const binding *bound) {
    return bound->operand_count + bound->scalar_count + OWN_KEYWORDS;
}

/* Keywords in Python source are interned, so the first loop nearly always finds them. */
static int find_keyword(const binding *bound, PyObject *keyword) {
    for (int i = 0; i < count_keywords(bound); i++)
        if (keyword == bound->keywords[i])
            return i;
    for (int i = 0; i < count_keywords(bound); i++)
        if (PyUnicode_Compare(keyword, bound->keywords[i]) == 0)
            return i;
    PyErr_Format(PyExc_TypeError, "%s: there is no argument %R", bound->op->name, keyword);
    return -1;
}

/* Puts each keyword's value at its index. None counts as left out. */
static bool sort_keywords(const binding *bound, PyObject *positional, PyObject *keywords, PyObject **values) {
    if ((positional && PyTuple_Size(positional) != 0) || !keywords) {
        PyErr_Format(PyExc_TypeError, "%s: every argument must be a keyword", bound->op->name);
        return false;
    }
    PyObject *keyword = NULL, *value = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(keywords, &position, &keyword, &value);) {
        const int index = find_keyword(bound, keyword);
        if (index < 0)
            return false;
        values[index] = value == Py_None ? NULL : value;
    }
    return true;
}

static bool read_scalar(const char *op, const km_scalar *scalar, PyObject *value, void *member) {
    long long integer = 0;
    switch (scalar->kind) {
    case KM_SCALAR_FLAG: *(int32_t *)member = PyObject_IsTrue(value); break;
    case KM_SCALAR_FLOAT: *(float *)member = (float)PyFloat_AsDouble(value); break;
    case KM_SCALAR_INT64: *(int64_t *)member = PyLong_AsLongLong(value); break;
    case KM_SCALAR_INT32:
        integer = PyLong_AsLongLong(value);
        if (integer < INT32_MIN || integer > INT32_MAX)
            PyErr_Format(PyExc_ValueError, "%s: %s is %lld; it must fit in 32 bits", op, scalar->name,
                         integer);
        *(int32_t *)member = (int32_t)integer;
        break;
    }
    return !PyErr_Occurred();
}

static bool read_operand(km_py_call *call, const km_operand *operand, PyObject *value, PyObject *const *own,
                         void *member) {
    if (!km_py_read(call, value, operand, own[FOLD] == Py_True, member))
        return false;
    if (operand->use & KM_TRANSPOSES && own[TRANSPOSE] == Py_True)
        *(kmint_tensor *)member = kmint_transposed(*(kmint_tensor *)member);
    return true;
}

static bool read_args(const binding *bound, PyObject *positional, PyObject *keywords, km_py_call *call,
                      km_any_args *args) {
    const km_op *op = bound->op;
    PyObject *values[MOST_KEYWORDS] = {0};
    PyObject *const *scalars = values + bound->operand_count, *const *own = scalars + bound->scalar_count;
    if (!sort_keywords(bound, positional, keywords, values))
        return false;
    *call = (km_py_call){.op = op->name};
    memset(args, 0, bound->size);
    memcpy(args, &bound->size, sizeof bound->size);
    for (int i = 0; i < bound->operand_count; i++)
        if (values[i] &&
            !read_operand(call, &op->operands[i], values[i], own, (char *)args + op->operands[i].offset))
            return false;
    for (int i = 0; i < bound->scalar_count; i++)
        if (scalars[i] &&
            !read_scalar(op->name, &op->scalars[i], scalars[i], (char *)args + op->scalars[i].offset))
            return false;
    return true;
}

const km_op *km_py_read_keywords(const char *name, PyObject *keywords, km_any_args *args) {
    km_py_call call;
    for (const binding *bound = bindings; bound < bindings + KM_COUNT(bindings); bound++)
        if (strcmp(name, bound->op->name) == 0)
            return read_args(bound, NULL, keywords, &call, args) ? bound->op : NULL;
    PyErr_Format(PyExc_ValueError, "there is no op %s", name);
    return NULL;
}

static bool measure_workspace(const binding *bound, km_any_args args, size_t *bytes) {
    const kmint_status status = km_sequence_measure(bound->op, &args, bytes);
    if (status != KMINT_OK)
        km_py_result(status);
    return status == KMINT_OK;
}

/* Gives a call that brings no workspace one from PyTorch's allocator. Returns that tensor, or None. */
static PyObject *add_workspace(const binding *bound, km_py_call *call, km_any_args *args) {
    kmint_tensor *workspace =
        bound->workspace ? (kmint_tensor *)((char *)args + bound->workspace->offset) : NULL;
    size_t bytes = 0;
    if (workspace && !km_tensor_given(workspace) && !measure_workspace(bound, *args, &bytes))
        return NULL;
    if (bytes == 0)
        return Py_NewRef(Py_None);
    PyObject *memory = km_py_allocate(call, bytes);
    if (memory && !km_py_read(call, memory, bound->workspace, false, workspace))
        Py_CLEAR(memory);
    return memory;
}

static PyObject *launch(km_py_call *call, const km_op *op, const km_any_args *args) {
    kmint_context *context = km_py_context();
    void *stream = NULL;
    if (!context || !km_py_enter(call, &stream))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const kmint_status status = km_run(context, op, args, stream);
    PyEval_RestoreThread(thread);
    return km_py_leave(call) ? km_py_result(status) : NULL;
}

/* `self` is the binding's index. */
static PyObject *run(PyObject *self, PyObject *positional, PyObject *keywords) {
    const binding *bound = &bindings[PyLong_AsSize_t(self)];
    km_py_call call;
    km_any_args args;
    if (!read_args(bound, positional, keywords, &call, &args))
        return NULL;
    PyObject *workspace = add_workspace(bound, &call, &args);
    PyObject *result = workspace ? launch(&call, bound->op, &args) : NULL;
    Py_XDECREF(workspace); /* the allocator reuses it only behind this stream's launches */
    return result;
}

static PyObject *measure(PyObject *self, PyObject *positional, PyObject *keywords) {
    const binding *bound = &bindings[PyLong_AsSize_t(self)];
    km_py_call call;
    km_any_args args;
    size_t bytes = 0;
    if (!read_args(bound, positional, keywords, &call, &args) || !measure_workspace(bound, args, &bytes))
        return NULL;
    return PyLong_FromSize_t(bytes);
}

/* Takes the reference to `value`, which is NULL after a failure. */
static bool put(PyObject *dict, const char *name, PyObject *value) {
    const bool ok = value && PyDict_SetItemString(dict, name, value) == 0;
    Py_XDECREF(value);
    return ok;
}

static bool add_keyword(binding *bound, PyObject *kinds, const char *name, const char *kind) {
    const Py_ssize_t index = PyDict_Size(kinds);
    bound->keywords[index] = PyUnicode_InternFromString(name);
    return bound->keywords[index] && put(kinds, name, PyUnicode_FromString(kind));
}

/* Fills in the binding, and `kinds` with the kind of each keyword. */
static bool declare(binding *bound, PyObject *kinds) {
    static const char *const scalar_kinds[] = {[KM_SCALAR_FLAG] = "bool",
                                               [KM_SCALAR_INT32] = "int",
                                               [KM_SCALAR_INT64] = "int",
                                               [KM_SCALAR_FLOAT] = "float"};
    bool ok = true;
    bound->operand_count = bound->scalar_count = 0;
    for (const km_operand *operand = bound->op->operands; ok && operand->name; operand++) {
        const char *kind = operand->use & KM_WRITTEN ? "output" : "input";
        if (operand->use & KM_WORKSPACE)
            bound->workspace = operand;
        ok = add_keyword(bound, kinds, operand->name, operand == bound->workspace ? "workspace" : kind);
        bound->operand_count++;
    }
    for (const km_scalar *scalar = bound->op->scalars; ok && scalar && scalar->name; scalar++) {
        ok = add_keyword(bound, kinds, scalar->name, scalar_kinds[scalar->kind]);
        bound->scalar_count++;
    }
    for (int i = 0; ok && i < OWN_KEYWORDS; i++)
        ok = add_keyword(bound, kinds, own_keywords[i], "bool");
    return ok;
}

static PyObject *new_function(binding *bound, PyMethodDef *definition, PyCFunctionWithKeywords function) {
    *definition = (PyMethodDef){bound->op->name, (PyCFunction)(void (*)(void))function,
                                METH_VARARGS | METH_KEYWORDS, NULL};
    PyObject *index = PyLong_FromSsize_t(bound - bindings);
    PyObject *made = index ? PyCFunction_NewEx(definition, index, NULL) : NULL;
    Py_XDECREF(index);
    return made;
}

/* Adds an empty dict, which the module owns. */
static PyObject *add_dict(PyObject *module, const char *name) {
    PyObject *dict = PyDict_New();
    return put(PyModule_GetDict(module), name, dict) ? dict : NULL;
}

bool km_py_add_ops(PyObject *module) {
    PyObject *ops = add_dict(module, "OPS");
    PyObject *workspaces = ops ? add_dict(module, "WORKSPACE_BYTES") : NULL;
    PyObject *keywords = workspaces ? add_dict(module, "KEYWORDS") : NULL;
    bool ok = keywords != NULL;
    for (binding *bound = bindings; ok && bound < bindings + KM_COUNT(bindings); bound++) {
        const char *name = bound->op->name;
        PyObject *kinds = PyDict_New();
        ok = put(keywords, name, kinds) && declare(bound, kinds) &&
             put(ops, name, new_function(bound, &bound->run, run)) &&
             (!bound->workspace || put(workspaces, name, new_function(bound, &bound->measure, measure)));
    }
    return ok;
}
