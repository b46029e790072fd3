#include "kilnrt/cpu/simd/vector.h"

#define KILNRT_QUOTE(name) #name
#define KILNRT_NAME_OF(name) KILNRT_QUOTE(name)

namespace kilnrt::cpu::KILNRT_ISA {

extern const Primitives table = {
    .name = KILNRT_NAME_OF(KILNRT_ISA),
    .lanes = lanes,
    .panel = panel_vectors * lanes,
    .strip = strip_rows,
    .map = find_map,
    .convert = find_convert,
    .round_to = find_round_to,
    .copy = find_copy,
    .fold_rows = find_fold_rows,
    .fold_columns = find_fold_columns,
    .move = move,
    .merge = find_merge,
    .gather = find_gather,
    .multiply = multiply,
    .multiply_few = multiply_few,
    .widen_weights = widen_weights,
    .pair_rows = pair_rows,
    .narrow_kernel = find_narrow_kernel,
    .link = find_link,
    .join_links = join_links,
    .run_chain = run_chain,
    .sweep = sweep,
    .sweep_groups = sweep_groups,
    .drain_rows = drain_rows,
    .transform_filters = transform_filters,
    .transform_input = transform_input,
    .transform_output = transform_output,
    .exponentiate = exponentiate,
    .key_kernel = find_key_kernel,
};

}  // namespace kilnrt::cpu::KILNRT_ISA
