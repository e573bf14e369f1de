// Makes a Python module whose one attribute, `backend`, hands the CUDA back end to the ops.
#pragma once

#include <Python.h>

#include "cuda/backend.h"

namespace dyrelu::cuda {

inline PyObject* export_backend(const char* module_name, const Backend& exported) {
  static Backend backend = exported;
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, module_name, nullptr, -1};
  PyObject* module = PyModule_Create(&definition);
  if (!module) return nullptr;
  PyObject* capsule = PyCapsule_New(&backend, kBackendCapsule, nullptr);
  if (PyModule_AddObjectRef(module, "backend", capsule) < 0) Py_CLEAR(module);
  Py_XDECREF(capsule);
  return module;
}

}  // namespace dyrelu::cuda
