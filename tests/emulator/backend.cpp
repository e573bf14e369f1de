#include "emulator.h"

#include "cuda/backend.cu"
