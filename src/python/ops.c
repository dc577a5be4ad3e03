/* The ops as Python sees them: each takes its tensors, outputs included, and then flags. The library checks
 * them. The GIL is released around every call, since any call may have to compile. */
#include "binding.h"

typedef struct operand {
    const char *name;
    int rank; /* as km_py_read takes it */
    kmint_tensor *tensor;
} operand;

typedef enum op { GEMM, QUANTIZE_FP8, ARGMAX, TOPK, SOFTMAX_TOPK, LOG_SOFTMAX, ROW_MEAN } op;

static bool read_flags(PyObject *const *args, Py_ssize_t count, Py_ssize_t tensors, long *flags) {
    if (count != tensors + 1) {
        PyErr_Format(PyExc_TypeError, "got %zd arguments; there must be %zd tensors and flags", count,
                     tensors);
        return false;
    }
    *flags = PyLong_AsLong(args[tensors]);
    return *flags != -1 || !PyErr_Occurred();
}

static bool read_operands(km_py_call *call, PyObject *const *args, const operand *operands) {
    for (int i = 0; operands[i].name; i++)
        if (!km_py_read(call, args[i], operands[i].name, operands[i].rank, operands[i].tensor))
            return false;
    return true;
}

static kmint_status launch(op which, kmint_context *context, const void *args, void *stream) {
    switch (which) {
    case GEMM: return kmint_gemm(context, args, stream);
    case QUANTIZE_FP8: return kmint_quantize_fp8(context, args, stream);
    case ARGMAX: return kmint_argmax(context, args, stream);
    case TOPK: return kmint_topk(context, args, stream);
    case SOFTMAX_TOPK: return kmint_softmax_topk(context, args, stream);
    case LOG_SOFTMAX: return kmint_log_softmax(context, args, stream);
    default: return kmint_row_mean(context, args, stream);
    }
}

static PyObject *run(km_py_call *call, op which, const void *args) {
    kmint_context *context = km_py_context();
    void *stream = NULL;
    if (!context || !km_py_enter(call, &stream))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const kmint_status status = launch(which, context, args, stream);
    PyEval_RestoreThread(thread);
    return km_py_leave(call) ? km_py_result(status) : NULL;
}

static PyObject *gemm(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    long flags = 0;
    if (!read_flags(args, count, 6, &flags))
        return NULL;
    km_py_call call = {.op = "gemm"};
    kmint_gemm_args gemm = {.size = sizeof gemm, .open_shape = (flags & KM_PY_OPEN_SHAPE) != 0};
    const int rank = flags & KM_PY_FOLD_ROWS ? 2 : 0;
    const operand operands[] = {{"a", rank, &gemm.a},
                                {"b", 0, &gemm.b},
                                {"bias", 0, &gemm.bias},
                                {"a_scale", 0, &gemm.a_scale},
                                {"b_scale", 0, &gemm.b_scale},
                                {"out", rank, &gemm.out},
                                {0}};
    if (!read_operands(&call, args, operands))
        return NULL;
    if (flags & KM_PY_TRANSPOSE_B)
        gemm.b = kmint_transposed(gemm.b);
    return run(&call, GEMM, &gemm);
}

static PyObject *quantize_fp8(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    long flags = 0;
    if (!read_flags(args, count, 3, &flags))
        return NULL;
    km_py_call call = {.op = "quantize_fp8"};
    kmint_quantize_args quantize = {.size = sizeof quantize};
    const int rank = flags & KM_PY_FOLD_ROWS ? 2 : 0;
    const operand operands[] = {{"input", rank, &quantize.input},
                                {"out", rank, &quantize.out},
                                {"scales", rank, &quantize.scales},
                                {0}};
    return read_operands(&call, args, operands) ? run(&call, QUANTIZE_FP8, &quantize) : NULL;
}

static PyObject *selection(op which, const char *name, PyObject *const *args, Py_ssize_t count) {
    long flags = 0;
    if (!read_flags(args, count, 4, &flags))
        return NULL;
    km_py_call call = {.op = name};
    kmint_select_args select = {.size = sizeof select,
                                .log_probabilities = (flags & KM_PY_LOG_PROBABILITIES) != 0};
    const operand operands[] = {{"input", 2, &select.input},
                                {"temperature", 1, &select.temperature},
                                {"values", 2, &select.values},
                                {"indices", which == ARGMAX ? 1 : 2, &select.indices},
                                {0}};
    return read_operands(&call, args, operands) ? run(&call, which, &select) : NULL;
}

static PyObject *argmax(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return selection(ARGMAX, "argmax", args, count);
}

static PyObject *topk(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return selection(TOPK, "topk", args, count);
}

static PyObject *softmax_topk(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return selection(SOFTMAX_TOPK, "softmax_topk", args, count);
}

static PyObject *reduction(op which, const char *name, PyObject *const *args, Py_ssize_t count) {
    long flags = 0;
    if (!read_flags(args, count, 2, &flags))
        return NULL;
    km_py_call call = {.op = name};
    kmint_row_args row = {.size = sizeof row, .open_shape = (flags & KM_PY_OPEN_SHAPE) != 0};
    const operand operands[] = {{"input", 2, &row.input}, {"out", which == ROW_MEAN ? 1 : 2, &row.out}, {0}};
    return read_operands(&call, args, operands) ? run(&call, which, &row) : NULL;
}

static PyObject *log_softmax(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return reduction(LOG_SOFTMAX, "log_softmax", args, count);
}

static PyObject *row_mean(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return reduction(ROW_MEAN, "row_mean", args, count);
}

#define OP(name)                                                                                             \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }

PyMethodDef km_py_ops[] = {OP(gemm),         OP(quantize_fp8), OP(argmax),   OP(topk),
                           OP(softmax_topk), OP(log_softmax),  OP(row_mean), {0}};
