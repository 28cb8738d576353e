/* The product. Every layer's every call comes through here, so it parses no format string. */
#ifndef NMM_BINDING_LINEAR_H
#define NMM_BINDING_LINEAR_H

#include "convert.h"

/* (call, workspace) gives 0, or the bytes of a workspace that it needs and lacks. */
PyObject *linear(PyObject *module, PyObject *const *args, Py_ssize_t count);
/* (effort, seconds), for later products. */
PyObject *set_demand(PyObject *module, PyObject *args);
/* Sets OPERAND_RULES. Negative if it raises. */
int add_operand_rules(PyObject *module);
int add_features(PyObject *module);
/* With no workspace, it only returns the size of one. */
PyObject *moe(PyObject *module, PyObject *args);

#endif
