#include "linear.h"

#include "core/operands.h"

enum { CONTEXT, STREAM, WEIGHT, X, Y, OPERANDS, CONFIG, FLAGS, CALL_ITEMS };

/* Runs the product, unless it has no workspace and needs one: `missing` is then its size. */
static nmm_status run_or_ask(nmm_context *context, const nmm_call *call,
                             const nmm_plan_options *options, size_t *missing) {
    if (!call->workspace) {
        nmm_status status = nmm_linear_workspace(context, call, options, missing);
        if (status != NMM_OK || *missing) return status;
    }
    return nmm_linear(context, call, options);
}

/* Of nibblemm.tuning(). The GIL guards it. */
static nmm_plan_options demand;

PyObject *set_demand(PyObject *Py_UNUSED(module), PyObject *args) {
    int effort = 0;
    if (!PyArg_ParseTuple(args, "id", &effort, &demand.tuning_seconds)) return NULL;
    demand.effort = (nmm_effort)effort;
    return none_or_raise(NMM_OK);
}

static int to_operands(PyObject *list, nmm_operand listed[ROLES], int64_t *count) {
    *count = PyList_Size(list);
    if (*count > ROLES) PyErr_SetString(PyExc_ValueError, "there are more operands than roles");
    for (int i = 0; i < *count && !PyErr_Occurred(); i++) {
        PyObject *pair = PyList_GetItem(list, i), *array = PyTuple_GetItem(pair, 1);
        if (!array) return 0;
        listed[i] = (nmm_operand){.role = (nmm_role)PyLong_AsLong(PyTuple_GetItem(pair, 0))};
        (void)to_array(array, &listed[i].array);
    }
    return !PyErr_Occurred();
}

static int to_options(PyObject *config, PyObject *flags, nmm_plan_options *options) {
    options->flags = (uint32_t)PyLong_AsUnsignedLongMask(flags);
    if (PyErr_Occurred()) return 0;
    if (config == Py_None) return 1;
    if (PyUnicode_Check(config)) return PyArg_Parse(config, "s", &options->config);
    PyErr_Format(PyExc_TypeError, "config is %R; it must be a name, or None", config);
    return 0;
}

PyObject *linear(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "linear takes a call and a workspace");
    PyObject *item[CALL_ITEMS];
    for (int i = 0; i < CALL_ITEMS; i++) {
        item[i] = PyTuple_GetItem(args[0], i);
        if (!item[i]) return NULL;
    }
    nmm_context *context = NULL;
    nmm_weight weight = {0};
    nmm_operand listed[ROLES];
    nmm_call call = {.weight = &weight, .operands = listed};
    nmm_plan_options options = demand;
    nmm_array workspace = {0};
    if (!to_pointer(item[CONTEXT], (void *)&context) ||
        !to_pointer(item[STREAM], (void *)&call.stream) || !to_weight(item[WEIGHT], &weight) ||
        !to_array(item[X], &call.x) || !to_array(item[Y], &call.y) ||
        !to_operands(item[OPERANDS], listed, &call.operand_count) ||
        !to_options(item[CONFIG], item[FLAGS], &options) || !to_array(args[1], &workspace))
        return NULL;
    call.workspace = workspace.data;
    call.workspace_bytes = (size_t)workspace.cols;
    size_t missing = 0;
    nmm_status status = NMM_OK;
    WITHOUT_GIL(status = run_or_ask(context, &call, &options, &missing));
    return status == NMM_OK ? PyLong_FromSize_t(missing) : none_or_raise(status);
}

PyObject *moe(PyObject *Py_UNUSED(module), PyObject *args) {
    nmm_context *context = NULL;
    nmm_weight gate_up = {0};
    nmm_weight down = {0};
    nmm_moe_call call = {.gate_up = &gate_up, .down = &down};
    nmm_plan_options options = demand;
    nmm_array workspace = {0};
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&O&O&O&(Ifffp)IO&", to_pointer, &context, to_pointer,
                          &call.stream, to_weight, &gate_up, to_weight, &down, to_array, &call.x,
                          to_array, &call.y, to_array, &call.ids, to_array, &call.weights, to_array,
                          &call.gate_up_bias, to_array, &call.down_bias, &call.activation,
                          &call.limit, &call.alpha, &call.beta, &call.weights_on_input,
                          &options.flags, to_array, &workspace))
        return NULL;
    call.workspace = workspace.data;
    call.workspace_bytes = (size_t)workspace.cols;
    size_t missing = 0;
    nmm_status status = NMM_OK;
    WITHOUT_GIL(status = call.workspace ? nmm_moe(context, &call, &options)
                                        : nmm_moe_workspace(context, &call, &options, &missing));
    return status == NMM_OK ? PyLong_FromSize_t(missing) : none_or_raise(status);
}

int add_features(PyObject *module) {
    PyObject *flags = PyDict_New();
    for (int i = 0; feature_at(i); i++) {
        PyObject *flag = flags ? PyLong_FromUnsignedLong(feature_at(i)->flag) : NULL;
        if (!flag || PyDict_SetItemString(flags, feature_at(i)->tag, flag) < 0) Py_CLEAR(flags);
        Py_XDECREF(flag);
    }
    int result = PyModule_AddObjectRef(module, "FEATURES", flags);
    Py_XDECREF(flags);
    return result;
}

int add_operand_rules(PyObject *module) {
    PyObject *rules = PyDict_New();
    EACH_ROLE(role) {
        const operand_rule *rule = &operand_rules[role];
        PyObject *row = rules ? Py_BuildValue("iIN", role, rule->feature.flag,
                                              PyBool_FromLong(rule->rows == AXIS_M))
                              : NULL;
        if (!row || PyDict_SetItemString(rules, rule->name, row) < 0) Py_CLEAR(rules);
        Py_XDECREF(row);
    }
    int result = PyModule_AddObjectRef(module, "OPERAND_RULES", rules);
    Py_XDECREF(rules);
    return result;
}
