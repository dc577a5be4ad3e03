/* The path of an eager call, which would take longer in Python than the launch does. */
#include "binding.h"

static struct {
    PyObject *all; /* the tuple of arguments, which keeps the other members alive */
    PyTypeObject *tensor, *parameter;
    PyObject *empty, *is_meta, *is_neg;
} torch;

PyObject *km_py_prepare_calls(PyObject *module, PyObject *args) {
    (void)module;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyType_Type, &torch.tensor, &PyType_Type, &torch.parameter,
                          &torch.empty))
        return NULL;
    torch.is_meta = PyUnicode_InternFromString("is_meta");
    torch.is_neg = PyUnicode_InternFromString("is_neg");
    if (!torch.is_meta || !torch.is_neg)
        return NULL;
    Py_XDECREF(torch.all);
    torch.all = Py_NewRef(args);
    return Py_NewRef(Py_None);
}

/* Releases `answer`. NULL, for a call that failed, counts as true. */
static bool is_not_false(PyObject *answer) {
    const bool is_false = answer == Py_False;
    Py_XDECREF(answer);
    return !is_false;
}

/* Whether this is a tensor that a kernel cannot just read: a subclass, a meta tensor or a negated view. */
static bool needs_dispatcher(PyObject *value) {
    if (Py_TYPE(value) != torch.tensor && Py_TYPE(value) != torch.parameter)
        return PyObject_TypeCheck(value, torch.tensor);
    return is_not_false(PyObject_GetAttr(value, torch.is_meta)) ||
           is_not_false(PyObject_CallMethodObjArgs(value, torch.is_neg, NULL));
}

/* Appends the output to `results` if it was passed, after allocating it if it is only described. */
static bool add_result(PyObject *name, PyObject *keywords, PyObject *results) {
    PyObject *output = PyDict_GetItem(keywords, name);
    if (!output || output == Py_None)
        return true;
    if (!PyTuple_CheckExact(output))
        return PyList_Append(results, output) == 0;
    PyObject *made = PyObject_CallFunctionObjArgs(torch.empty, output, NULL);
    const bool ok = made && PyDict_SetItem(keywords, name, made) == 0 && PyList_Append(results, made) == 0;
    Py_XDECREF(made);
    return ok;
}

PyObject *km_py_call_eagerly(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (!torch.all || count != 3 || !PyTuple_CheckExact(args[1]) || !PyDict_CheckExact(args[2]))
        return PyErr_Format(PyExc_TypeError,
                            "call_eagerly needs prepare_calls, then a function, a tuple and a dict");
    PyObject *function = args[0], *outputs = args[1], *keywords = args[2], *value = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(keywords, &position, NULL, &value);)
        if (needs_dispatcher(value))
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);

    PyObject *results = PyList_New(0), *nothing = PyTuple_New(0);
    bool ok = results && nothing;
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(outputs); i++)
        ok = add_result(PyTuple_GetItem(outputs, i), keywords, results);
    PyObject *returned = ok ? PyObject_Call(function, nothing, keywords) : NULL;
    if (!returned)
        Py_CLEAR(results);
    Py_XDECREF(returned);
    Py_XDECREF(nothing);
    return results;
}
