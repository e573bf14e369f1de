// Wraps glibc's header of this name, for nvcc only, to hide its C23 math functions.
//
// CUDA declares some of them itself, with another exception specification, which is an error:
// cospi and sinpi from glibc 2.41 (CUDA 12), and rsqrt from glibc 2.42 (CUDA 12 and 13.0).
// -U_GNU_SOURCE hides them too, but breaks libstdc++'s <mutex>, and in C++20 <atomic>.
//
// No include guard: <math.h> includes this once for each floating-point type.
#pragma push_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0
#include_next <bits/mathcalls.h>
#pragma pop_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
