#include "emulator.h"

#include "library/cuda.cu"
