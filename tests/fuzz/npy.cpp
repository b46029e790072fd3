#include "kilnrt/cli/npy.h"

#include "target.h"

void parse(std::string_view input) { kilnrt::cli::parse_npy(input); }
