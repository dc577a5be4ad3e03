/* Repeats a recorded call of batch-invariant mode with no Python in between: one lookup, then the call's
 * allocations and launches. kmint/_mode/replay.py makes the recordings. */
#include "binding.h"

#include "runtime/runtime.h"

#include <string.h>

/* A call with a longer key or more tensors is never replayed. */
enum { KEY_BYTES = 2048, MOST_TENSORS = 16, MOST_ALLOCATIONS = 16 };

static struct {
    PyObject *all; /* the tuple of arguments, which keeps the other members alive */
    PyTypeObject *tensor, *parameter, *dtype;
    PyObject *empty_strided;
    PyObject *observers; /* each returns true while something must see every operator */
} torch;

PyObject *km_py_prepare_replays(PyObject *module, PyObject *args) {
    (void)module;
    if (!PyArg_ParseTuple(args, "O!O!O!OO!", &PyType_Type, &torch.tensor, &PyType_Type, &torch.parameter,
                          &PyType_Type, &torch.dtype, &torch.empty_strided, &PyTuple_Type, &torch.observers))
        return NULL;
    Py_XDECREF(torch.all);
    torch.all = Py_NewRef(args);
    return Py_NewRef(Py_None);
}

/* ---- A call's key ---- */

/* A call's arguments, split into what its launches may depend on, and the addresses of its tensors. */
typedef struct arguments {
    size_t key_bytes;
    int tensors;
    long device;
    char key[KEY_BYTES];
    char *addresses[MOST_TENSORS + MOST_ALLOCATIONS]; /* a replay appends those of its allocations */
} arguments;

static bool append(arguments *given, const void *bytes, size_t count) {
    if (count > KEY_BYTES - given->key_bytes)
        return false;
    if (count > 0)
        memcpy(given->key + given->key_bytes, bytes, count);
    given->key_bytes += count;
    return true;
}

static bool append_word(arguments *given, int64_t word) {
    return append(given, &word, sizeof word);
}

static bool append_tensor(arguments *given, PyObject *tensor) {
    km_py_view seen;
    if (given->tensors == MOST_TENSORS || !km_py_try_view(tensor, &seen) || !seen.data ||
        (given->tensors > 0 && seen.device != given->device))
        return false;
    given->device = seen.device;
    given->addresses[given->tensors++] = seen.data;
    const uint8_t kind[] = {(uint8_t)seen.dtype, (uint8_t)seen.rank, (uint8_t)seen.device,
                            (uint8_t)((uintptr_t)seen.data % 16)};
    const size_t bytes = (size_t)seen.rank * sizeof(int64_t);
    return append(given, kind, sizeof kind) && append(given, seen.shape, bytes) &&
           append(given, seen.strides, bytes);
}

/* False, with no exception, for a value that a key cannot hold. */
static bool append_value(arguments *given, PyObject *value, bool may_nest) {
    PyTypeObject *type = Py_TYPE(value);
    if (type == torch.tensor || type == torch.parameter)
        return append(given, "t", 1) && append_tensor(given, value);
    if (value == Py_None || type == &PyBool_Type || type == torch.dtype) /* these are singletons */
        return append(given, "o", 1) && append_word(given, (intptr_t)value);
    if (type == &PyLong_Type) {
        int overflow = 0;
        const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && append(given, "i", 1) && append_word(given, number);
    }
    if (type == &PyFloat_Type) {
        const double number = PyFloat_AsDouble(value);
        return append(given, "f", 1) && append(given, &number, sizeof number);
    }
    if (type == &PyUnicode_Type) {
        Py_ssize_t bytes = 0;
        const char *text = PyUnicode_AsUTF8AndSize(value, &bytes);
        PyErr_Clear();
        return text && append(given, "s", 1) && append_word(given, bytes) &&
               append(given, text, (size_t)bytes);
    }
    if (type != &PyList_Type || !may_nest)
        return false;
    bool ok = append(given, "[", 1);
    for (Py_ssize_t i = 0; ok && i < PyList_Size(value); i++)
        ok = append_value(given, PyList_GetItem(value, i), false);
    return ok && append(given, "]", 1);
}

/* The key as bytes, or None for a call that must not be replayed. */
static PyObject *read_key(PyObject *positional, PyObject *keywords, arguments *given) {
    if (!torch.all)
        return PyErr_Format(PyExc_TypeError, "a replay needs prepare_replays");
    for (Py_ssize_t i = 0; i < PyTuple_Size(torch.observers); i++) {
        PyObject *answer = PyObject_CallNoArgs(PyTuple_GetItem(torch.observers, i));
        const int is_observed = answer ? PyObject_IsTrue(answer) : -1;
        Py_XDECREF(answer);
        if (is_observed != 0)
            return is_observed < 0 ? NULL : Py_NewRef(Py_None);
    }
    given->key_bytes = 0;
    given->tensors = 0;
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(positional); i++)
        ok = append_value(given, PyTuple_GetItem(positional, i), true);
    PyObject *name = NULL, *value = NULL;
    for (Py_ssize_t position = 0; ok && keywords && PyDict_Next(keywords, &position, &name, &value);)
        ok = append(given, "=", 1) && append_value(given, name, false) && append_value(given, value, true);
    return ok && given->tensors > 0 ? PyBytes_FromStringAndSize(given->key, (Py_ssize_t)given->key_bytes)
                                    : Py_NewRef(Py_None);
}

PyObject *km_py_call_key(PyObject *module, PyObject *positional, PyObject *keywords) {
    (void)module;
    arguments given;
    return read_key(positional, keywords, &given);
}

/* ---- Recordings ---- */

/* An operand of a recorded launch, which starts `offset` bytes into one of the call's addresses. */
typedef struct operand_source {
    uint16_t member; /* the operand's offset in the argument struct */
    int address;
    Py_ssize_t offset;
} operand_source;

typedef struct recorded_launch {
    const km_op *op;
    km_any_args args;
    int operands;
    operand_source sources[KM_MAX_OPERANDS];
} recorded_launch;

typedef struct recording {
    PyObject *allocations; /* a tuple of arguments for empty_strided; the call's results come first */
    int results;           /* the length of the tuple that the call returns, or 0 if it returns a tensor */
    Py_ssize_t count;
    recorded_launch launches[];
} recording;

static const char recording_capsule[] = "kmint.recording";

static void free_recording(PyObject *capsule) {
    recording *recorded = PyCapsule_GetPointer(capsule, recording_capsule);
    Py_DECREF(recorded->allocations);
    PyMem_Free(recorded);
}

static bool read_launch(PyObject *described, recorded_launch *launch) {
    const char *name = NULL;
    PyObject *keywords = NULL, *sources = NULL;
    if (!PyArg_Parse(described, "(sO!O!)", &name, &PyDict_Type, &keywords, &PyDict_Type, &sources) ||
        !(launch->op = km_py_read_keywords(name, keywords, &launch->args)))
        return false;
    for (const km_operand *operand = launch->op->operands; operand->name; operand++) {
        PyObject *place = PyDict_GetItemString(sources, operand->name);
        if (!place)
            continue;
        operand_source *source = &launch->sources[launch->operands++];
        source->member = operand->offset;
        if (!PyArg_Parse(place, "(in)", &source->address, &source->offset))
            return false;
    }
    return true;
}

PyObject *km_py_recording(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *allocations = NULL, *launches = NULL;
    int results = 0;
    if (!PyArg_ParseTuple(args, "O!O!i", &PyTuple_Type, &allocations, &PyList_Type, &launches, &results))
        return NULL;
    if (PyTuple_Size(allocations) > MOST_ALLOCATIONS)
        return Py_NewRef(Py_None);
    const Py_ssize_t count = PyList_Size(launches);
    recording *made = PyMem_Calloc(1, sizeof *made + (size_t)count * sizeof *made->launches);
    if (!made)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(made, recording_capsule, free_recording);
    if (!capsule) {
        PyMem_Free(made);
        return NULL;
    }
    *made = (recording){Py_NewRef(allocations), results, count};
    for (Py_ssize_t i = 0; capsule && i < count; i++)
        if (!read_launch(PyList_GetItem(launches, i), &made->launches[i]))
            Py_CLEAR(capsule);
    return capsule;
}

/* ---- Replays ---- */

/* A tuple of the recording's allocations, on the current device. Their addresses are appended to `given`. */
static PyObject *allocate(const recording *recorded, arguments *given) {
    const Py_ssize_t count = PyTuple_Size(recorded->allocations);
    PyObject *tensors = PyTuple_New(count);
    for (Py_ssize_t i = 0; tensors && i < count; i++) {
        PyObject *made = PyObject_Call(torch.empty_strided, PyTuple_GetItem(recorded->allocations, i), NULL);
        km_py_view seen;
        if (made && PyTuple_SetItem(tensors, i, made) == 0 && km_py_try_view(made, &seen))
            given->addresses[given->tensors + i] = seen.data;
        else
            Py_CLEAR(tensors);
    }
    return tensors;
}

static kmint_status launch_all(kmint_context *context, const recording *recorded, char *const *addresses,
                               void *stream) {
    kmint_status status = KMINT_OK;
    for (Py_ssize_t i = 0; status == KMINT_OK && i < recorded->count; i++) {
        const recorded_launch *launch = &recorded->launches[i];
        km_any_args args = launch->args;
        for (const operand_source *source = launch->sources; source < launch->sources + launch->operands;
             source++) {
            const char *address = addresses[source->address] + source->offset;
            /* Both types of tensor start with their address. */
            memcpy((char *)&args + source->member, (const void *)&address, sizeof address);
        }
        status = km_run(context, launch->op, &args, stream);
    }
    return status;
}

static PyObject *replay(const recording *recorded, arguments *given) {
    km_py_call call = {.op = "replay", .first_name = "its first tensor", .device = given->device};
    kmint_context *context = km_py_context();
    void *stream = NULL;
    if (!context || !km_py_enter(&call, &stream))
        return NULL;
    PyObject *tensors = allocate(recorded, given), *result = NULL;
    if (tensors) {
        PyThreadState *thread = PyEval_SaveThread();
        const kmint_status status = launch_all(context, recorded, given->addresses, stream);
        PyEval_RestoreThread(thread);
        result = status != KMINT_OK      ? km_py_result(status)
                 : recorded->results > 0 ? PyTuple_GetSlice(tensors, 0, recorded->results)
                                         : Py_NewRef(PyTuple_GetItem(tensors, 0));
        Py_DECREF(tensors); /* the allocator reuses them only behind this stream's launches */
    }
    PyObject *type = NULL, *error = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    if (!km_py_leave(&call))
        Py_CLEAR(result);
    if (type)
        PyErr_Restore(type, error, traceback);
    return result;
}

/* `self` is a tuple of the dict of recordings, and the function that takes a call which has none. */
static PyObject *replay_or_call(PyObject *self, PyObject *positional, PyObject *keywords) {
    arguments given;
    PyObject *key = read_key(positional, keywords, &given);
    if (!key)
        return NULL;
    PyObject *found = PyDict_GetItem(PyTuple_GetItem(self, 0), key);
    Py_DECREF(key);
    if (!PyCapsule_IsValid(found, recording_capsule))
        return PyObject_Call(PyTuple_GetItem(self, 1), positional, keywords);
    Py_INCREF(found); /* another thread may drop it from the dict during the launches */
    PyObject *result = replay(PyCapsule_GetPointer(found, recording_capsule), &given);
    Py_DECREF(found);
    return result;
}

PyObject *km_py_replaying(PyObject *module, PyObject *args) {
    static PyMethodDef definition = {"replay_or_call", (PyCFunction)(void (*)(void))replay_or_call,
                                     METH_VARARGS | METH_KEYWORDS, NULL};
    (void)module;
    PyObject *recordings = NULL, *function = NULL;
    return PyArg_ParseTuple(args, "O!O", &PyDict_Type, &recordings, &function)
               ? PyCFunction_NewEx(&definition, args, NULL)
               : NULL;
}
