// Which layers the GPU takes whole, and which generators and libraries compete for each step.
#pragma once

#include "kilnrt/cuda/tactic.h"

namespace kilnrt::cuda {

kernel::Target gpu_target(const Gpu& gpu = {});

// How many results a step has. With none it has nothing to do, and no candidates.
Expr result_count(const kernel::Step& step);
// The few numbers on which the choice of a tactic turns. Their product is the amount of work.
Shape extents_of(const kernel::Step& step);

Candidates candidates_for(const kernel::Step& step, const Setting& setting);
// The first guess, for a step that is not worth timing.
Tactic first_tactic(const kernel::Step& step, const Setting& setting);

}  // namespace kilnrt::cuda
