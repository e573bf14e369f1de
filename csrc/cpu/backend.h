#pragma once

#include "backend/backend.h"

namespace dyrelu::cpu {

extern const Backend kBackend;
extern const char* const kInstructionSet;

}  // namespace dyrelu::cpu
