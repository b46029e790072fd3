// Scans and sorts along rows.
#pragma once

#include "kilnrt/cuda/codegen/source.h"

namespace kilnrt::cuda {

// The statements that do one row, with scan.cuh or with sort_keys.cuh and rank.cuh. `row` is C.
std::string scan_call(Source& source, const kernel::Scan& scan, const char* row, int threads);
// `span` is a power of two, at least the length, and with 4 parts at least a warp.
std::string rank_call(Source& source, const kernel::Sort& sort, const char* row, int span, int threads);

}  // namespace kilnrt::cuda
