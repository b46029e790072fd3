// Chooses the tokens of each step. It knows nothing of devices or threads.
#pragma once  // internal

#include <deque>
#include <exception>

#include "kilnrt/generate/pages.h"
#include "kilnrt/generate/settings.h"

namespace kilnrt::generation {

struct Sequence {
  Request request;  // with a seed and stop tokens
  Tokens tokens;
  int64_t first_new = 0;  // among the tokens
  int64_t limit = 0;      // on their number
  int64_t source_length = 0;

  int64_t computed = 0;  // how many tokens the cache has, or will have once the device catches up
  int64_t pending = 0;   // how many more the device is choosing
  int64_t row = 0;       // of the step that chooses the latest
  int64_t last_step = 0;
  Lease lease, source_lease;

  bool is_finished = false;
  std::exception_ptr error;
};

// A sequence's part in a step. It has copies of all that may change while the step is launched.
struct Row {
  std::shared_ptr<Sequence> sequence;
  int64_t position;  // of its first token
  Tokens tokens;     // -1 - r stands for the one that row r of the step before chooses
  std::vector<int64_t> pages, source_pages;
  bool chooses;  // whether it reaches the end of the prompt

  int64_t length() const { return position + std::ssize(tokens); }
};

using Step = std::vector<Row>;

// A step is planned, launched, committed and delivered. The next may be planned before that last part.
class Scheduler {
 public:
  explicit Scheduler(Settings settings);

  std::shared_ptr<Sequence> add(Request request);
  void finish(Sequence& sequence, std::exception_ptr error = {});

  // Empty if there is nothing to do. One that is not committed is planned again.
  Step plan();
  void commit(const Step& step);
  // A negative token says that there was none to choose.
  void deliver(const Step& step, const Tokens& chosen);

  GeneratorStatus status() const;

 private:
  void admit();
  void reuse(Sequence& sequence);
  void publish(Sequence& sequence);
  // The tokens that a sequence may find in others' pages. Its last is always computed, for the logits.
  Pages::Span reusable(const Sequence& sequence) const;
  Row row_of(const std::shared_ptr<Sequence>& sequence, int64_t count);

  Settings settings_;
  Pages pages_;
  std::deque<std::shared_ptr<Sequence>> waiting_;
  std::vector<std::shared_ptr<Sequence>> running_;
  bool had_prompts_ = false;  // of the last step
  int64_t steps_ = 0, computed_tokens_ = 0, reused_tokens_ = 0;
};

}  // namespace kilnrt::generation
