/* From PyTorch's tensors, device and stream to kmint's, without building against PyTorch.
 *
 * The package attaches a few Python callables that work with any PyTorch. Where PyTorch also offers DLPack's
 * exchange table, that reads an ordinary GPU tensor much sooner, and `describe` reads only the others. */
#include "binding.h"

#include "base/util.h"

/* The parts of DLPack 1.x's ABI that are used here. */
typedef struct dlpack_tensor {
    char *data;
    int32_t device_type, device;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct dlpack_exchange {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*view)(void *object, dlpack_tensor *tensor);
} dlpack_exchange;

enum { DLPACK_CUDA = 2, DLPACK_ROCM = 10 };

static const struct {
    const char *name;
    uint8_t code, bits;
} dtypes[] = {
    [KMINT_F32] = {"float32", 2, 32},
    [KMINT_F16] = {"float16", 2, 16},
    [KMINT_BF16] = {"bfloat16", 4, 16},
    [KMINT_E4M3] = {"float8_e4m3fn", 10, 8},
    [KMINT_E5M2] = {"float8_e5m2", 12, 8},
    [KMINT_E4M3FNUZ] = {"float8_e4m3fnuz", 11, 8},
    [KMINT_E5M2FNUZ] = {"float8_e5m2fnuz", 13, 8},
    [KMINT_I64] = {"int64", 0, 64},
    [KMINT_I32] = {"int32", 0, 32},
    [KMINT_U8] = {"uint8", 1, 8},
    [KMINT_BOOL] = {"bool", 6, 8},
};

static struct {
    PyObject *all; /* the tuple of arguments, which keeps the other members alive */
    PyObject *tensor_type, *describe, *set_device, *restore_device, *stream, *allocate;
    const dlpack_exchange *exchange;
} torch;

PyObject *km_py_attach(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule = NULL;
    if (!PyArg_ParseTuple(args, "O!OOOOOO", &PyType_Type, &torch.tensor_type, &capsule, &torch.describe,
                          &torch.set_device, &torch.restore_device, &torch.stream, &torch.allocate))
        return NULL;
    Py_XDECREF(torch.all);
    torch.all = Py_NewRef(args);
    static const char name[] = "dlpack_exchange_api";
    const dlpack_exchange *table =
        PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
    torch.exchange = table && table->major == 1 && table->view ? table : NULL;
    return Py_NewRef(Py_None);
}

PyObject *km_py_dtypes(void) {
    PyObject *numbers = PyDict_New();
    for (size_t i = KMINT_F32; numbers && i < KM_COUNT(dtypes); i++) {
        PyObject *number = PyLong_FromSize_t(i);
        if (!number || PyDict_SetItemString(numbers, dtypes[i].name, number) < 0)
            Py_CLEAR(numbers);
        Py_XDECREF(number);
    }
    return numbers;
}

/* False, with no exception, for whatever it cannot read. */
static bool view_by_exchange(PyObject *object, km_py_view *seen) {
    dlpack_tensor tensor;
    if (!torch.exchange || !PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor_type))
        return false;
    if (torch.exchange->view(object, &tensor) != 0) {
        PyErr_Clear();
        return false;
    }
    if ((tensor.device_type != DLPACK_CUDA && tensor.device_type != DLPACK_ROCM) || tensor.lanes != 1)
        return false;
    for (int i = KMINT_F32; i < (int)KM_COUNT(dtypes); i++) {
        if (dtypes[i].code != tensor.code || dtypes[i].bits != tensor.bits)
            continue;
        seen->data = tensor.byte_offset ? tensor.data + tensor.byte_offset : tensor.data;
        seen->device = tensor.device;
        seen->dtype = i;
        seen->rank = tensor.rank;
        seen->shape = tensor.shape;
        seen->strides = tensor.strides;
        return true;
    }
    return false;
}

static bool read_sizes(PyObject *tuple, int count, int64_t *sizes) {
    for (int i = 0; i < count; i++) {
        PyObject *size = PyTuple_GetItem(tuple, i);
        if (!size || ((sizes[i] = PyLong_AsLongLong(size)) == -1 && PyErr_Occurred()))
            return false;
    }
    return true;
}

static bool view_by_callable(const km_py_call *call, PyObject *object, const char *name, km_py_view *seen) {
    if (!torch.all) {
        PyErr_Format(PyExc_RuntimeError, "%s: PyTorch is not attached", call->op);
        return false;
    }
    PyObject *parts = PyObject_CallFunction(torch.describe, "ssO", call->op, name, object);
    PyObject *address = NULL, *shape = NULL, *strides = NULL;
    bool ok = parts && PyArg_ParseTuple(parts, "O!liO!O", &PyLong_Type, &address, &seen->device, &seen->dtype,
                                        &PyTuple_Type, &shape, &strides);
    if (ok && PyTuple_Size(shape) > KM_PY_MOST_DIMENSIONS) {
        PyErr_Format(PyExc_ValueError, "%s: %s has %zd dimensions; it may have %d", call->op, name,
                     PyTuple_Size(shape), KM_PY_MOST_DIMENSIONS);
        ok = false;
    }
    if (ok) {
        seen->data = PyLong_AsVoidPtr(address);
        seen->rank = (int)PyTuple_Size(shape);
        seen->shape = seen->storage[0];
        seen->strides = seen->storage[1];
        ok = read_sizes(shape, seen->rank, seen->storage[0]) &&
             read_sizes(strides, seen->rank, seen->storage[1]);
    }
    Py_XDECREF(parts);
    return ok;
}

bool km_py_try_view(PyObject *object, km_py_view *seen) {
    if (torch.exchange)
        return view_by_exchange(object, seen);
    const bool ok = view_by_callable(&(km_py_call){.op = ""}, object, "", seen);
    PyErr_Clear();
    return ok;
}

/* Makes the first `count` dimensions the tensor's first one. False if no one stride walks them. */
static bool fold(const km_py_view *seen, int count, kmint_tensor4 *tensor) {
    int64_t size = 1, stride = 0;
    bool regular = true;
    for (int i = count - 1; i >= 0; i--) {
        if (size == 1)
            stride = seen->strides[i];
        else
            regular &= seen->shape[i] == 1 || seen->strides[i] == size * stride;
        size *= seen->shape[i];
    }
    tensor->shape[0] = size;
    tensor->strides[0] = stride;
    return regular || size == 0 || seen->shape[seen->rank - 1] == 0;
}

/* Fills in a tensor of `rank` dimensions, the first of which stands for all those that are left over. */
static bool reshape(const km_py_view *seen, int rank, kmint_tensor4 *tensor) {
    const bool folded = rank != seen->rank;
    const int kept = folded      ? rank - 1
                     : rank <= 4 ? rank
                                 : 0; /* the library refuses a higher rank by itself */
    *tensor = (kmint_tensor4){.data = seen->data, .dtype = (kmint_dtype)seen->dtype, .rank = rank};
    for (int back = 1; back <= kept; back++) {
        tensor->shape[rank - back] = seen->shape[seen->rank - back];
        tensor->strides[rank - back] = seen->strides[seen->rank - back];
    }
    return !folded || fold(seen, seen->rank - kept, tensor);
}

bool km_py_read(km_py_call *call, PyObject *object, const km_operand *operand, bool fold_fully,
                void *member) {
    const char *name = operand->name;
    km_py_view seen;
    if (!view_by_exchange(object, &seen) && !view_by_callable(call, object, name, &seen))
        return false;
    if (!call->first_name) {
        call->first_name = name;
        call->device = seen.device;
    } else if (seen.device != call->device) {
        PyErr_Format(PyExc_ValueError,
                     "%s: %s is on cuda:%ld but %s is on cuda:%ld; they must share a device", call->op,
                     call->first_name, call->device, name, seen.device);
        return false;
    }

    int rank = seen.rank;
    if (operand->use & KM_FOLDS && rank >= operand->least_rank - 1)
        rank = fold_fully || rank < operand->least_rank ? operand->least_rank
                                                        : (int)km_min(rank, operand->most_rank);
    kmint_tensor4 t;
    if (!reshape(&seen, rank, &t)) {
        PyErr_Format(PyExc_ValueError, "%s: %s's rows are unevenly spaced; one stride must walk them",
                     call->op, name);
        return false;
    }
    if (operand->dimensions == 4)
        *(kmint_tensor4 *)member = t;
    else
        *(kmint_tensor *)member = (kmint_tensor){t.data,
                                                 t.dtype,
                                                 t.rank,
                                                 {t.shape[0], t.shape[1], t.shape[2]},
                                                 {t.strides[0], t.strides[1], t.strides[2]}};
    return true;
}

PyObject *km_py_allocate(const km_py_call *call, size_t bytes) {
    return PyObject_CallFunction(torch.allocate, "nl", (Py_ssize_t)bytes, call->device);
}

/* Null on failure. */
static PyObject *call_with_device(PyObject *callable, long device) {
    PyObject *number = PyLong_FromLong(device);
    PyObject *result = number ? PyObject_CallFunctionObjArgs(callable, number, NULL) : NULL;
    Py_XDECREF(number);
    return result;
}

bool km_py_enter(km_py_call *call, void **stream) {
    if (!call->first_name) {
        PyErr_Format(PyExc_TypeError, "%s: every tensor is None", call->op);
        return false;
    }
    PyObject *handle = call_with_device(torch.stream, call->device);
    PyObject *previous = handle ? call_with_device(torch.set_device, call->device) : NULL;
    if (previous) {
        *stream = PyLong_AsVoidPtr(handle);
        call->previous_device = PyLong_AsLong(previous);
    }
    Py_XDECREF(handle);
    Py_XDECREF(previous);
    return !PyErr_Occurred();
}

bool km_py_leave(const km_py_call *call) {
    if (call->previous_device == call->device)
        return true;
    PyObject *result = call_with_device(torch.restore_device, call->previous_device);
    const bool restored = result != NULL;
    Py_XDECREF(result);
    return restored;
}
