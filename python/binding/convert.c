#include "convert.h"

#include <string.h>

int to_pointer(PyObject *object, void *pointer) {
    void *address = PyLong_AsVoidPtr(object);
    memcpy(pointer, (const void *)&address, sizeof address);
    return address || !PyErr_Occurred();
}

int to_format(PyObject *object, void *format) {
    char *bytes = NULL;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(object, &bytes, &size) < 0) return 0;
    if (size != sizeof(nmm_format)) {
        PyErr_SetString(PyExc_ValueError, "the bytes are not those of a format");
        return 0;
    }
    memcpy(format, bytes, sizeof(nmm_format));
    return 1;
}

/* Reads a tuple's first items. It is on the path of every product, where parsing a format string
 * for each operand would show. */
static int read_integers(PyObject *tuple, int count, int64_t *values) {
    for (int i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        if (!item) return 0;
        values[i] = PyLong_AsLongLong(item);
        if (values[i] == -1 && PyErr_Occurred()) return 0;
    }
    return 1;
}

int to_array(PyObject *object, void *array) {
    if (object == Py_None) return 1;
    int64_t fields[6];
    if (!read_integers(object, 6, fields)) return 0;
    nmm_array *a = array;
    *a = (nmm_array){.dtype = (nmm_dtype)fields[1],
                     .rows = fields[2],
                     .cols = fields[3],
                     .row_stride = fields[4],
                     .col_stride = fields[5]};
    return to_pointer(PyTuple_GetItem(object, 0), (void *)&a->data);
}

int to_weight(PyObject *object, void *weight) {
    nmm_weight *w = weight;
    nmm_array bytes = {0};
    PyObject *packed = PyTuple_GetItem(object, 1);
    if (!packed || !to_format(PyTuple_GetItem(object, 0), &w->format) || !to_array(packed, &bytes))
        return 0;
    if (bytes.dtype != NMM_U8 || bytes.rows != 1 || bytes.col_stride > 1) {
        PyErr_SetString(PyExc_TypeError, "a packed weight must be a contiguous uint8 vector");
        return 0;
    }
    w->data = bytes.data;
    w->bytes = (size_t)bytes.cols;
    return 1;
}

int to_plain(PyObject *object, void *plain) {
    nmm_plain *p = plain;
    return PyArg_ParseTuple(object, "O&O&O&O&O&O&O&O&O&p|p", to_array, &p->codes, to_array,
                            &p->scales, to_array, &p->zeros, to_array, &p->table, to_array,
                            &p->perm, to_array, &p->x_scale, to_array, &p->row_scales, to_array,
                            &p->smoothing, to_array, &p->super_scales, &p->byte_codes,
                            &p->unchecked);
}

int to_quantize_options(PyObject *object, void *options) {
    nmm_quantize_options *o = options;
    return PyArg_ParseTuple(object, "O&O&O&O&O&p", to_array, &o->table, to_array, &o->perm,
                            to_array, &o->x_scale, to_array, &o->smoothing, to_array,
                            &o->importance, &o->search);
}

static PyObject *exception_for(nmm_status status) {
    switch (status) {
    case NMM_INVALID_ARGUMENT: return PyExc_ValueError;
    case NMM_OUT_OF_MEMORY: return PyExc_MemoryError;
    case NMM_IO_FAILED: return PyExc_OSError;
    default: return PyExc_RuntimeError;
    }
}

PyObject *none_or_raise(nmm_status status) {
    if (status == NMM_OK) return Py_BuildValue("");
    if (status == NMM_INTERRUPTED) return NULL; /* with what the signal's handler raised */
    /* Formatting forgives a message that was cut in the middle of a character. */
    return PyErr_Format(exception_for(status), "%s", nmm_last_error());
}
