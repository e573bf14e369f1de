// A back end together with one of its kernel libraries: all the code that an op runs on.
#pragma once

#include <c10/core/Device.h>
#include <dlfcn.h>

#include "backend/backend.h"

namespace dyrelu::ops {

struct Kernels {
  const Backend& backend;
  const Library& library;
  const c10::DeviceType device_type;

  Kernels(const Backend& backend, const std::string& library_path)
      : backend(backend),
        library(open(library_path)),
        device_type(c10::Device(backend.device_type).type()) {
    TORCH_CHECK_VALUE(library.loops == backend.loops, library_path, " is for another back end");
  }

 private:
  // It is never closed, since its kernels may still be queued on a device.
  static const Library& open(const std::string& path) {
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = handle ? dlsym(handle, "dyrelu_library") : nullptr;
    TORCH_CHECK(entry, dlerror());
    return *reinterpret_cast<decltype(&dyrelu_library)>(entry)();
  }
};

}  // namespace dyrelu::ops
