#pragma once

#include "kilnrt/plan/backend.h"

namespace kilnrt::cpu {

std::shared_ptr<Backend> make_backend(const BackendOptions& options);

}  // namespace kilnrt::cpu
