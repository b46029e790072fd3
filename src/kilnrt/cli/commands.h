// The commands of the `kilnrt` program. Each throws Error if it fails.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kilnrt::cli {

struct Arguments {
  std::string model, output;
  std::vector<std::string> inputs;  // FILE.npy, NAME=FILE.npy or FILE.npz
  std::vector<std::string> shapes;  // NAME=1x3x224x224

  std::string method, device, precision, tf32;
  int threads = 0;
  bool thorough = false, json = false, quiet = false;

  std::string target = "kilnrt", python;
  std::vector<std::string> min_shapes, max_shapes;
  bool external_data = false;
  std::optional<int64_t> max_batch_size;

  bool own_names = false;

  std::optional<uint64_t> seed;
  double seconds = 1;
  int iterations = 0;  // if set, it takes the place of `seconds`
  int sessions = 0;    // if set, this many are also timed side by side
  int top = 20;
  std::string trace, dot, show, save;

  std::vector<std::string> prompts;  // 1,2,3 or a .npy file
  std::optional<std::string> stop_tokens;
  int64_t max_new_tokens = 64, top_k = 0;
  double temperature = 0, top_p = 1;
};

void build(const Arguments& arguments);
void run(const Arguments& arguments);
void bench(const Arguments& arguments);
void inspect(const Arguments& arguments);
void generate(const Arguments& arguments);

// These read the values of options, and throw InputError. The sizes may have a NAME= before them.
std::vector<int64_t> parse_sizes(const std::string& option);
std::vector<int64_t> parse_tokens(const std::string& text);

// One line on the standard error, and an object on the standard output if JSON was asked for.
void report_failure(const Arguments& arguments, std::string_view kind, const std::string& cause);

}  // namespace kilnrt::cli
