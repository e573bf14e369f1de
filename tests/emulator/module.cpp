// Offers the emulated kernels to the ops as a back end for CPU tensors, and records their launches.
#include "cuda/export.h"

#include <algorithm>
#include <vector>

#include "emulator.h"

namespace {

struct Record {
  long long blocks, threads;
  long long active_threads = 0, bytes = 0, wide_bytes = 0;  // in the counting build only
};

int multiprocessor_count = 1;
std::vector<Record> records;

// What the hooks below need, as plain data: a call from them would be hooked in turn.
Record* current_record;
uintptr_t watched[5], watched_bytes;
int64_t last_active_block[1024];

// Counts the traffic to the sweep's large tensors while it lives.
struct Watch {
  explicit Watch(const dyrelu::Sweep& s) {
    const void* tensors[] = {s.x, s.grad, s.out, s.residual.values, s.residual.grad};
    std::transform(tensors, tensors + 5, watched, [](const void* t) { return uintptr_t(t); });
    watched_bytes = s.shape.elements() * dyrelu::element_bytes(s.dtype);
  }
  ~Watch() { watched_bytes = 0; }
};

dyrelu::Backend watching_backend() {
  using namespace dyrelu;
  static const Backend plain = cuda::make_backend("cpu");
  Backend backend = plain;
  backend.sweep = [](const Library& library, Pass pass, const Sweep& s, Workspace& workspace) {
    return Watch(s), plain.sweep(library, pass, s, workspace);
  };
  backend.pool = [](const Sweep& s, Workspace& workspace) {
    return Watch(s), plain.pool(s, workspace);
  };
  backend.moments = [](const Sweep& s, Workspace& workspace) {
    return Watch(s), plain.moments(s, workspace);
  };
  return backend;
}

PyObject* configure(PyObject*, PyObject* arguments) {
  int reversed;
  if (!PyArg_ParseTuple(arguments, "pi", &reversed, &multiprocessor_count)) return nullptr;
  emulator::reversed = reversed;
  records.clear();
  Py_RETURN_NONE;
}

PyObject* list_launches(PyObject*, PyObject*) {
  PyObject* list = PyList_New(records.size());
  for (size_t i = 0; list && i < records.size(); ++i) {
    const Record& r = records[i];
    PyList_SET_ITEM(
        list, i,
        Py_BuildValue("LLLLL", r.blocks, r.threads, r.active_threads, r.bytes, r.wide_bytes));
  }
  return list;
}

PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, "(reversed, multiprocessors); forgets the launches"},
    {"launches", list_launches, METH_NOARGS,
     "(blocks, threads, active, bytes, wide bytes) of each"},
    {}};

}  // namespace

#ifdef COUNT_TRAFFIC  // with -fsanitize=kernel-address, the compiler calls these on every access
#define HOOK extern "C" __attribute__((no_sanitize("kernel-address"), visibility("default"))) void

HOOK __asan_loadN_noabort(uintptr_t address, size_t bytes) {
  for (const uintptr_t tensor : watched) {
    if (!tensor || address - tensor >= watched_bytes) continue;
    current_record->bytes += bytes;
    if (bytes == 16) current_record->wide_bytes += bytes;
    const int64_t block = int64_t(blockIdx.y) * gridDim.x + blockIdx.x;
    int64_t& last = last_active_block[threadIdx.y * blockDim.x + threadIdx.x];
    current_record->active_threads += last != block;
    last = block;
  }
}
HOOK __asan_storeN_noabort(uintptr_t address, size_t bytes) {
  __asan_loadN_noabort(address, bytes);
}
HOOK __asan_handle_no_return() {}
HOOK __asan_before_dynamic_init(const char*) {}
HOOK __asan_after_dynamic_init() {}
#define SIZED_HOOKS(bytes)                                                                       \
  HOOK __asan_load##bytes##_noabort(uintptr_t address) { __asan_loadN_noabort(address, bytes); } \
  HOOK __asan_store##bytes##_noabort(uintptr_t address) { __asan_loadN_noabort(address, bytes); }
SIZED_HOOKS(1);
SIZED_HOOKS(2);
SIZED_HOOKS(4);
SIZED_HOOKS(8);
SIZED_HOOKS(16);
#endif

dyrelu::cuda::Stream dyrelu::cuda::current_stream() { return {nullptr, multiprocessor_count}; }

PyMODINIT_FUNC PyInit_dyrelu_emulator() {
  emulator::on_launch = [](emulator::Launch launch) {
    const long long blocks = (long long)launch.grid.x * launch.grid.y;
    current_record =
        &records.emplace_back(Record{blocks, blocks * launch.block.x * launch.block.y});
    std::fill_n(last_active_block, 1024, -1);
  };
  PyObject* module = dyrelu::cuda::export_backend("dyrelu_emulator", watching_backend());
  if (module && PyModule_AddFunctions(module, methods) < 0) Py_CLEAR(module);
  return module;
}
