/* nibblemm._native: the public C functions, one for one. Whatever may take long runs without the
 * GIL. The arguments keep every array alive meanwhile. */
#include "convert.h"
#include "drafts.h"
#include "linear.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)

/* Declares `context`, `stream` and `status`, and reads the first two and then the others. */
#define PARSE_CALL(types, ...)                                                                     \
    nmm_context *context = NULL;                                                                   \
    void *stream = NULL;                                                                           \
    nmm_status status = NMM_OK;                                                                    \
    if (!PyArg_ParseTuple(args, "O&O&" types, to_pointer, &context, to_pointer, &stream,           \
                          __VA_ARGS__))                                                            \
    return NULL

/* Runs Python's signal handlers, which only the main thread does. An exception stays set. */
static int32_t handler_raised(void *Py_UNUSED(argument)) {
    if (syscall(SYS_gettid) != getpid() || !PyGILState_GetThisThreadState()) return 0;
    PyGILState_STATE state = PyGILState_Ensure();
    int raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    PyGILState_Release(state);
    return raised;
}

/* By device. They are never destroyed: a captured CUDA graph may use their kernels until the
 * process ends. The GIL guards the dictionary. */
static PyObject *contexts;

FUNCTION(open_context) {
    nmm_context_options options = {.interrupted = handler_raised};
    if (!PyArg_ParseTuple(args, "s", &options.device)) return NULL;
    PyObject *known = PyDict_GetItemString(contexts, options.device);
    if (known) return Py_NewRef(known);
    nmm_context *context = NULL;
    nmm_status status = NMM_OK;
    WITHOUT_GIL(status = nmm_context_create(&options, &context));
    if (status != NMM_OK) return none_or_raise(status);
    known = PyDict_GetItemString(contexts, options.device);
    if (known) { /* another thread was quicker */
        nmm_context_destroy(context);
        return Py_NewRef(known);
    }
    PyObject *made = PyLong_FromVoidPtr(context);
    if (made && PyDict_SetItemString(contexts, options.device, made) < 0) Py_CLEAR(made);
    return made;
}

static PyObject *describe_member(const nmm_array *member) {
    return Py_BuildValue("iLL", (int)member->dtype, (long long)member->rows,
                         (long long)member->cols);
}

FUNCTION(describe_format) {
    const char *scheme = NULL;
    long long n = 0;
    long long k = 0;
    int dense_dtype = 0;
    int scale_dtype = 0;
    int has_perm = 0;
    int has_x_scale = 0;
    int has_smoothing = 0;
    int experts = 0;
    if (!PyArg_ParseTuple(args, "sLLiipppi", &scheme, &n, &k, &dense_dtype, &scale_dtype, &has_perm,
                          &has_x_scale, &has_smoothing, &experts))
        return NULL;
    nmm_format format = {0};
    nmm_status status = nmm_format_parse(scheme, n, k, (nmm_dtype)dense_dtype, &format);
    if (status != NMM_OK) return none_or_raise(status);
    if (scale_dtype) format.scale_dtype = (nmm_dtype)scale_dtype;
    format.has_perm = has_perm;
    format.has_x_scale = has_x_scale;
    format.has_smoothing = has_smoothing;
    format.experts = experts;
    nmm_format_info info = {0};
    status = nmm_format_describe(&format, &info);
    if (status != NMM_OK) return none_or_raise(status);
    const nmm_plain *p = &info.plain;
    return Py_BuildValue("y#siiiLKn(NNNNNNNNN)", (const char *)&format, (Py_ssize_t)sizeof format,
                         info.scheme, (int)info.scale_cols, format.hadamard, (int)info.x_code_dtype,
                         (long long)info.x_scale_cols, (unsigned long long)info.quantize_x_flags,
                         (Py_ssize_t)info.packed_bytes, describe_member(&p->codes),
                         describe_member(&p->scales), describe_member(&p->zeros),
                         describe_member(&p->table), describe_member(&p->perm),
                         describe_member(&p->x_scale), describe_member(&p->row_scales),
                         describe_member(&p->smoothing), describe_member(&p->super_scales));
}

FUNCTION(quantize) {
    nmm_array dense = {0};
    nmm_quantize_options options = {0};
    nmm_weight weight = {0};
    PARSE_CALL("O&O&O&", to_array, &dense, to_quantize_options, &options, to_weight, &weight);
    WITHOUT_GIL(status = nmm_quantize(context, &dense, &options, &weight, stream));
    return none_or_raise(status);
}

FUNCTION(fit_table) {
    nmm_format format = {0};
    nmm_array dense = {0};
    nmm_quantize_options options = {0};
    nmm_array table = {0};
    PARSE_CALL("O&O&O&O&", to_format, &format, to_array, &dense, to_quantize_options, &options,
               to_array, &table);
    WITHOUT_GIL(status = nmm_fit_table(context, &format, &dense, &options, &table, stream));
    return none_or_raise(status);
}

FUNCTION(pack) {
    nmm_plain plain = {0};
    nmm_weight weight = {0};
    PARSE_CALL("O&O&", to_plain, &plain, to_weight, &weight);
    WITHOUT_GIL(status = nmm_pack(context, &plain, &weight, stream));
    return none_or_raise(status);
}

FUNCTION(unpack) {
    nmm_weight weight = {0};
    nmm_plain plain = {0};
    PARSE_CALL("O&O&", to_weight, &weight, to_plain, &plain);
    WITHOUT_GIL(status = nmm_unpack(context, &weight, &plain, stream));
    return none_or_raise(status);
}

FUNCTION(dequantize) {
    nmm_weight weight = {0};
    nmm_array dense = {0};
    PARSE_CALL("O&O&", to_weight, &weight, to_array, &dense);
    WITHOUT_GIL(status = nmm_dequantize(context, &weight, &dense, stream));
    return none_or_raise(status);
}

FUNCTION(round_columns) {
    nmm_weight weight = {0};
    nmm_rounding r = {0};
    PARSE_CALL("O&O&O&O&O&O&", to_weight, &weight, to_array, &r.columns, to_array, &r.feedback,
               to_array, &r.targets, to_array, &r.errors, to_array, &r.codes);
    WITHOUT_GIL(status = nmm_round_columns(context, &weight, &r, stream));
    return none_or_raise(status);
}

FUNCTION(concat) {
    PyObject *list = NULL;
    nmm_weight joined = {0};
    PARSE_CALL("O!O&", &PyList_Type, &list, to_weight, &joined);
    Py_ssize_t count = PyList_Size(list);
    nmm_weight *parts = calloc((size_t)count + 1, sizeof *parts);
    if (!parts) return PyErr_NoMemory();
    Py_ssize_t read = 0;
    while (read < count && to_weight(PyList_GetItem(list, read), &parts[read])) read++;
    if (read == count) WITHOUT_GIL(status = nmm_concat(context, parts, count, &joined, stream));
    free(parts);
    return read == count ? none_or_raise(status) : NULL;
}

FUNCTION(quantize_activations) {
    nmm_weight weight = {0};
    nmm_array x = {0};
    nmm_array codes = {0};
    nmm_array scales = {0};
    PARSE_CALL("O&O&O&O&", to_weight, &weight, to_array, &x, to_array, &codes, to_array, &scales);
    WITHOUT_GIL(status = nmm_quantize_activations(context, &weight, &x, &codes, &scales, stream));
    return none_or_raise(status);
}

FUNCTION(tune) {
    nmm_problem problem = {0};
    nmm_plan_options options = {0};
    int x_dtype = 0;
    int y_dtype = 0;
    int effort = 0;
    long long m = 0;
    PARSE_CALL("O&iiLIid", to_format, &problem.format, &x_dtype, &y_dtype, &m, &options.flags,
               &effort, &options.tuning_seconds);
    problem.x_dtype = (nmm_dtype)x_dtype;
    problem.y_dtype = (nmm_dtype)y_dtype;
    problem.min_m = problem.max_m = m;
    options.effort = (nmm_effort)effort;
    nmm_plan_info info;
    WITHOUT_GIL(status = nmm_tune(context, &problem, &options, stream, &info));
    return status == NMM_OK ? PyUnicode_FromString(info.config) : none_or_raise(status);
}

/* The context keeps the kernels that the plan loaded. */
FUNCTION(prepare) {
    nmm_context *context = NULL;
    nmm_problem problem = {0};
    nmm_plan_options options = {0};
    int x_dtype = 0;
    int y_dtype = 0;
    long long min_m = 0;
    long long max_m = 0;
    if (!PyArg_ParseTuple(args, "O&O&iiLLI", to_pointer, &context, to_format, &problem.format,
                          &x_dtype, &y_dtype, &min_m, &max_m, &options.flags))
        return NULL;
    problem.x_dtype = (nmm_dtype)x_dtype;
    problem.y_dtype = (nmm_dtype)y_dtype;
    problem.min_m = min_m;
    problem.max_m = max_m;
    nmm_plan *plan = NULL;
    nmm_status status = NMM_OK;
    WITHOUT_GIL(status = nmm_plan_create(context, &problem, &options, &plan));
    nmm_plan_destroy(plan);
    return none_or_raise(status);
}

static PyObject *list_of_names(char (*names)[NMM_NAME_BYTES], int64_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (int64_t i = 0; list && i < count; i++) {
        PyObject *name = PyUnicode_FromString(names[i]);
        if (!name || PyList_SetItem(list, (Py_ssize_t)i, name) < 0) Py_CLEAR(list);
    }
    return list;
}

FUNCTION(list_configs) {
    nmm_context *context = NULL;
    nmm_problem problem = {.y_dtype = NMM_F32};
    int x_dtype = 0;
    long long m = 0;
    nmm_plan_options options = {0};
    if (!PyArg_ParseTuple(args, "O&O&iLI", to_pointer, &context, to_format, &problem.format,
                          &x_dtype, &m, &options.flags))
        return NULL;
    problem.x_dtype = (nmm_dtype)x_dtype;
    problem.min_m = problem.max_m = m;
    int64_t count = 0;
    nmm_status status = nmm_list_configs(context, &problem, &options, NULL, 0, &count);
    if (status != NMM_OK) return none_or_raise(status);
    char(*names)[NMM_NAME_BYTES] = calloc((size_t)count + 1, NMM_NAME_BYTES);
    if (!names) return PyErr_NoMemory();
    status = nmm_list_configs(context, &problem, &options, names, count, &count);
    PyObject *list = status == NMM_OK ? list_of_names(names, count) : none_or_raise(status);
    free(names);
    return list;
}

FUNCTION(estimate_time) {
    nmm_context *context = NULL;
    nmm_problem problem = {.x_dtype = NMM_BF16, .y_dtype = NMM_BF16};
    long long m = 0;
    if (!PyArg_ParseTuple(args, "O&O&L", to_pointer, &context, to_format, &problem.format, &m))
        return NULL;
    problem.min_m = problem.max_m = m;
    double microseconds = 0;
    nmm_status status = nmm_estimate_time(context, &problem, &microseconds);
    return status == NMM_OK ? PyFloat_FromDouble(microseconds) : none_or_raise(status);
}

#define ENTRY(name)                                                                                \
    { #name, name, METH_VARARGS, NULL }

static PyMethodDef functions[] = {
    ENTRY(open_context), ENTRY(describe_format),
    ENTRY(quantize),     ENTRY(fit_table),
    ENTRY(pack),         ENTRY(unpack),
    ENTRY(dequantize),   ENTRY(round_columns),
    ENTRY(concat),       {"linear", (PyCFunction)(void (*)(void))linear, METH_FASTCALL, NULL},
    ENTRY(moe),          ENTRY(quantize_activations),
    ENTRY(list_configs), ENTRY(estimate_time),
    ENTRY(set_demand),   ENTRY(tune),
    ENTRY(prepare),      ENTRY(open_draft),
    ENTRY(close_draft),  {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "nibblemm._native",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    contexts = PyDict_New();
    PyObject *module = contexts ? PyModule_Create(&definition) : NULL;
    if (module && (add_operand_rules(module) < 0 || add_features(module) < 0 ||
                   PyModule_AddStringConstant(module, "VERSION", nmm_version()) < 0 ||
                   PyModule_AddIntConstant(module, "PACKED_VERSION", nmm_packed_version()) < 0 ||
                   PyModule_AddIntConstant(module, "MEASURE", NMM_MEASURE) < 0 ||
                   PyModule_AddIntConstant(module, "EXHAUSTIVE", NMM_EXHAUSTIVE) < 0 ||
                   PyModule_AddIntConstant(module, "OVERLAP", NMM_OVERLAP) < 0 ||
                   PyModule_AddIntConstant(module, "ALIGNED_X", NMM_ALIGNED_X) < 0 ||
                   PyModule_AddIntConstant(module, "BATCH_INVARIANT", NMM_BATCH_INVARIANT) < 0 ||
                   PyModule_AddIntConstant(module, "FAST_ACCUMULATION", NMM_FAST_ACCUMULATION) < 0))
        Py_CLEAR(module);
    return module;
}
