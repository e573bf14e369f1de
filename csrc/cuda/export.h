// Makes a Python module whose one attribute, `backend`, hands the CUDA kernels to the ops.
#pragma once

#include <Python.h>

#include "cuda/backend.h"

namespace dyrelu::cuda {

inline PyObject* export_backend(const char* module_name, const char* device_type,
                                decltype(Backend::sweep) run_sweep) {
  // Launches cost more than a second reading saves, so passes take all the samples at once.
  static Backend backend{device_type, run_sweep, fold, multiply, softmax, 1 << 24, 0};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, module_name, nullptr, -1};
  PyObject* module = PyModule_Create(&definition);
  if (!module) return nullptr;
  PyObject* capsule = PyCapsule_New(&backend, kBackendCapsule, nullptr);
  if (PyModule_AddObjectRef(module, "backend", capsule) < 0) Py_CLEAR(module);
  Py_XDECREF(capsule);
  return module;
}

}  // namespace dyrelu::cuda
