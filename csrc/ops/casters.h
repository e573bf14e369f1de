// Fills the ops' option structs from the Python objects that have fields of the same names.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/dyrelu.h"
#include "ops/pointwise.h"
#include "ops/squeeze_excite.h"

namespace pybind11::detail {

template <class T, unsigned N>
struct type_caster<c10::SmallVector<T, N>> : list_caster<c10::SmallVector<T, N>, T> {};

template <class T>
bool load_field(handle source, PyObject* name, T& field) {
  const auto attribute = reinterpret_steal<object>(PyObject_GetAttr(source.ptr(), name));
  if (!attribute) return PyErr_Clear(), false;
  make_caster<T> caster;
  if (!caster.load(attribute, true)) return false;
  field = cast_op<T&&>(std::move(caster));
  return true;
}

// The name is made once: a new string for each call would take longer than the rest.
#define FIELD(name)                                                 \
  [&] {                                                             \
    static PyObject* const key = PyUnicode_InternFromString(#name); \
    return load_field(source, key, value.name);                     \
  }()

#define STRUCT_CASTER(Struct, loads)                                \
  template <>                                                       \
  struct type_caster<dyrelu::ops::Struct> {                         \
    PYBIND11_TYPE_CASTER(dyrelu::ops::Struct, const_name(#Struct)); \
    bool load(handle source, bool) { return loads; }                \
  }

// The call's arguments keep `source` alive. The ops run without the GIL.
inline bool load_all_reduce(handle source, dyrelu::ops::Ranks& ranks) {
  ranks.all_reduce = [source](const at::Tensor& t) {
    const gil_scoped_acquire locked;
    source.attr("all_reduce")(t);
  };
  return true;
}

inline bool load_flags(handle source, dyrelu::ops::Needed& needed) {
  if (!isinstance<sequence>(source) || len(source) > needed.size()) return false;
  size_t index = 0;
  for (const handle flag : source) needed[index++] = flag.ptr() == Py_True;
  return true;
}

STRUCT_CASTER(Needed, load_flags(source, value));
STRUCT_CASTER(Ranks, FIELD(rank) && FIELD(size) && load_all_reduce(source, value));
STRUCT_CASTER(NormOptions, FIELD(groups) && FIELD(from_input) && FIELD(eps) && FIELD(ranks));
STRUCT_CASTER(Norm, FIELD(weight) && FIELD(bias) && FIELD(running_mean) && FIELD(running_var) &&
                        FIELD(batches_tracked) && FIELD(momentum) && FIELD(options));
STRUCT_CASTER(PointwiseOptions, FIELD(constants));
STRUCT_CASTER(DyReLUOptions, FIELD(gate) && FIELD(init_slopes) && FIELD(init_intercepts) &&
                                 FIELD(lambda_a) && FIELD(lambda_b) && FIELD(temperature) &&
                                 FIELD(divisor));
STRUCT_CASTER(SqueezeExciteOptions, FIELD(activation) && FIELD(gate));

#undef STRUCT_CASTER
#undef FIELD

}  // namespace pybind11::detail
