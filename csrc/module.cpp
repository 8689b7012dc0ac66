// The Python module `_C`. Importing it registers the ops; no tensor crosses this file.
// It keeps to Python's stable ABI, so that one binary serves every Python from 3.10 on.
#include <pyconfig.h>
#ifndef Py_GIL_DISABLED  // a free-threaded Python has no stable ABI
#define Py_LIMITED_API 0x030a0000
#endif
#include <Python.h>

#include <stdexcept>

#include "core/activation.h"
#include "cpu/instruction_set.h"
#include "ops/trace.h"

namespace causal_conv {
namespace {

PyObject* to_python(const char* text) { return PyUnicode_FromString(text); }
PyObject* to_python(const std::string& text) { return to_python(text.c_str()); }
PyObject* to_python(const std::pair<std::string, std::string>& pair) {
  return Py_BuildValue("ss", pair.first.c_str(), pair.second.c_str());
}

PyObject* list_of(const auto& values) {
  PyObject* list = PyList_New(0);
  for (const auto& value : values) {
    PyObject* item = list ? to_python(value) : nullptr;
    if (!item || PyList_Append(list, item)) Py_CLEAR(list);
    Py_XDECREF(item);
  }
  return list;
}

PyObject* cpu_instruction_sets(PyObject*) { return list_of(cpu::instruction_sets()); }
PyObject* cpu_instruction_set(PyObject*) { return to_python(cpu::instruction_set()); }

PyObject* use_cpu_instruction_set(PyObject* name) {
  const char* text = PyUnicode_AsUTF8AndSize(name, nullptr);
  if (!text) return nullptr;
  cpu::use_instruction_set(text);
  return Py_NewRef(Py_None);
}

PyObject* open_trace(PyObject* dry_run) {
  ops::open_traces().push_back({PyObject_IsTrue(dry_run) == 1});
  return Py_NewRef(Py_None);
}

PyObject* close_trace(PyObject*) {
  if (ops::open_traces().empty()) throw std::logic_error("no trace is open");
  const auto trace = std::move(ops::open_traces().back());
  ops::open_traces().pop_back();
  return Py_BuildValue("NN", list_of(trace.kernels), list_of(trace.declined));
}

PyObject* switch_off_family(PyObject* name) {
  const char* text = name == Py_None ? "" : PyUnicode_AsUTF8AndSize(name, nullptr);
  if (!text) return nullptr;
  ops::switch_off_family(text);
  return Py_NewRef(Py_None);
}

// A C++ exception must not unwind through the interpreter.
template <PyObject* (*kFunction)(PyObject*)>
PyObject* guarded(PyObject*, PyObject* argument) {
  try {
    return kFunction(argument);
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef functions[] = {
    {"cpu_instruction_sets", guarded<cpu_instruction_sets>, METH_NOARGS, nullptr},
    {"cpu_instruction_set", guarded<cpu_instruction_set>, METH_NOARGS, nullptr},
    {"use_cpu_instruction_set", guarded<use_cpu_instruction_set>, METH_O, nullptr},
    {"open_trace", guarded<open_trace>, METH_O, nullptr},
    {"close_trace", guarded<close_trace>, METH_NOARGS, nullptr},
    {"switch_off_family", guarded<switch_off_family>, METH_O, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  if (module && (PyModule_AddStringConstant(module, "backend", CC_BACKEND) ||
                 PyModule_AddStringConstant(module, "architectures", CC_ARCHITECTURES) ||
                 PyModule_AddStringConstant(module, "compiler", CC_COMPILER) ||
                 PyModule_AddObject(module, "activations", list_of(kActivationNames)))) {
    Py_CLEAR(module);
  }
  return module;
}

}  // namespace causal_conv
