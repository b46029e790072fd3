// Scans and sorts along rows.
#pragma once

#include "kilnrt/cuda/codegen/source.h"

namespace kilnrt::cuda {

// The statements that do one row, with scan.cuh or with sort_keys.cuh and rank.cuh. `row` is C.
std::string scan_call(Source& source, const kernel::Scan& scan, const char* row, int threads);
// `span` is a power of two, at least the length. The block must have that many threads, in whole warps.
std::string rank_call(Source& source, const kernel::Sort& sort, const char* row, int span);

}  // namespace kilnrt::cuda
