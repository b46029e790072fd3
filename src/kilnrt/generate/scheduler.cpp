#include "kilnrt/generate/scheduler.h"

#include <algorithm>
#include <random>

#include "kilnrt/base/error.h"

namespace kilnrt::generation {
namespace {

// How many tokens must go through the model before it can choose another.
int64_t backlog(const Sequence& sequence) {
  const int64_t length = std::ssize(sequence.tokens) + sequence.pending;
  return length < sequence.limit ? length - sequence.computed : 0;
}

// The size of a step. Attention pads every row to the most queries and the most pages of any.
struct Extent {
  int64_t rows = 0, tokens = 0, longest = 0, length = 0;

  Extent with(const Sequence& sequence, int64_t count) const {
    return {rows + 1, tokens + count, std::max(longest, count), std::max(length, sequence.computed + count)};
  }
  bool fits(const Settings& settings) const {
    return tokens <= settings.chunk_size && rows * longest <= 2 * settings.chunk_size &&
           rows * settings.pages_for(length) <= 2 * settings.pages;
  }
};

}  // namespace

Scheduler::Scheduler(Settings settings)
    : settings_(std::move(settings)), pages_(settings_.pages, settings_.page_size) {}

std::shared_ptr<Sequence> Scheduler::add(Request request) {
  settings_.check(request);
  if (!request.stop_tokens) request.stop_tokens = settings_.stop_tokens;
  if (!request.seed) {
    std::random_device entropy;
    request.seed = uint64_t{entropy()} << 32 | entropy();
  }
  const auto sequence = std::make_shared<Sequence>();
  sequence->tokens = settings_.has_encoder() ? settings_.start_tokens : request.prompt;
  if (settings_.has_encoder())
    sequence->source_length = request.features ? settings_.max_source_length : std::ssize(request.prompt);
  sequence->first_new = std::ssize(sequence->tokens) + settings_.chosen_start_tokens;
  sequence->limit =
      sequence->first_new + std::min(request.max_new_tokens, settings_.max_length - sequence->first_new);
  sequence->request = std::move(request);
  sequence->is_finished = sequence->limit <= sequence->first_new;
  if (!sequence->is_finished) waiting_.push_back(sequence);
  return sequence;
}

void Scheduler::finish(Sequence& sequence, std::exception_ptr error) {
  if (sequence.is_finished) return;
  sequence.is_finished = true;
  sequence.error = std::move(error);
  // A step that still uses the pages comes before any that gets them next.
  pages_.release(sequence.lease);
  pages_.release(sequence.source_lease);
  const auto is_it = [&](const auto& other) { return other.get() == &sequence; };
  if (std::erase_if(running_, is_it) == 0) std::erase_if(waiting_, is_it);
}

// A decoder's keys depend on the encoder's input too.
Pages::Span Scheduler::reusable(const Sequence& sequence) const {
  return Pages::Span(sequence.tokens).first(settings_.has_encoder() ? 0 : sequence.request.prompt.size() - 1);
}

void Scheduler::reuse(Sequence& sequence) {
  const int64_t count = pages_.share(sequence.lease, reusable(sequence)) * settings_.page_size;
  sequence.computed += count;
  reused_tokens_ += count;
}

void Scheduler::publish(Sequence& sequence) {
  if (settings_.has_encoder()) return;
  const Pages::Span tokens = sequence.tokens;
  pages_.publish(sequence.lease, tokens.first(std::min<size_t>(tokens.size(), sequence.computed)));
}

// In the order of arrival, and with all the pages that a request may need, so that none is ever put back.
void Scheduler::admit() {
  while (!waiting_.empty() && std::ssize(running_) < settings_.max_batch) {
    Sequence& next = *waiting_.front();
    const int64_t own = settings_.pages_for(next.limit - 1), source = settings_.pages_for(next.source_length);
    if (own + source - pages_.held_prefix(reusable(next)) > pages_.available()) return;
    pages_.promise(next.lease, own);
    reuse(next);
    pages_.promise(next.source_lease, source);
    pages_.grow(next.source_lease, source);
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
}

Row Scheduler::row_of(const std::shared_ptr<Sequence>& sequence, int64_t count) {
  const int64_t position = sequence->computed;
  pages_.grow(sequence->lease, settings_.pages_for(position + count));
  Tokens tokens;
  for (int64_t i = position; i < position + count; ++i)
    tokens.push_back(i < std::ssize(sequence->tokens) ? sequence->tokens[i] : -1 - sequence->row);
  return {sequence,
          position,
          std::move(tokens),
          sequence->lease.pages,
          sequence->source_lease.pages,
          count == backlog(*sequence)};
}

// Prompts take at most every other step while sequences decode. Those ride along if the padding allows.
Step Scheduler::plan() {
  admit();
  std::vector<std::shared_ptr<Sequence>> prompts, decoding;
  for (const auto& sequence : running_) {
    if (backlog(*sequence) > 1) reuse(*sequence);
    if (backlog(*sequence) > 0) (backlog(*sequence) > 1 ? prompts : decoding).push_back(sequence);
  }
  std::ranges::stable_sort(decoding, {}, &Sequence::last_step);

  Step step;
  Extent extent;
  const auto add = [&](const std::shared_ptr<Sequence>& sequence, int64_t count) {
    if (count <= 0 || !extent.with(*sequence, count).fits(settings_)) return;
    extent = extent.with(*sequence, count);
    step.push_back(row_of(sequence, count));
  };
  if (!had_prompts_ || decoding.empty() || decoding.front()->last_step == steps_) {
    for (const auto& sequence : prompts)
      add(sequence, std::min(backlog(*sequence), settings_.chunk_size - extent.tokens));
  }
  Extent together = extent;
  for (const auto& sequence : decoding) together = together.with(*sequence, 1);
  if (step.empty() || together.fits(settings_)) {
    for (const auto& sequence : decoding) add(sequence, 1);
  }
  return step;
}

void Scheduler::commit(const Step& step) {
  ++steps_;
  had_prompts_ = std::ranges::any_of(step, [](const Row& row) { return row.tokens.size() > 1; });
  for (int64_t i = 0; i < std::ssize(step); ++i) {
    Sequence& sequence = *step[i].sequence;
    computed_tokens_ += std::ssize(step[i].tokens);
    if (sequence.is_finished) continue;
    sequence.computed = step[i].length();
    sequence.pending += step[i].chooses ? 1 : 0;
    sequence.row = i;
    sequence.last_step = steps_;
    publish(sequence);
  }
}

void Scheduler::deliver(const Step& step, const Tokens& chosen) {
  for (size_t i = 0; i < step.size(); ++i) {
    Sequence& sequence = *step[i].sequence;
    if (sequence.is_finished || !step[i].chooses) continue;
    if (chosen[i] < 0) {
      const Error error(str("the model's logits after ", step[i].length(), " tokens are NaN or infinite"));
      finish(sequence, std::make_exception_ptr(error));
      continue;
    }
    --sequence.pending;
    sequence.tokens.push_back(chosen[i]);
    publish(sequence);
    const std::optional<Tokens>& stops = sequence.request.stop_tokens;
    const bool must_stop = stops && std::ranges::count(*stops, chosen[i]) > 0;
    const int64_t length = std::ssize(sequence.tokens);
    if (length == sequence.limit || (must_stop && length > sequence.first_new)) finish(sequence);
  }
}

GeneratorStatus Scheduler::status() const {
  return {.max_length = settings_.max_length,
          .max_batch = settings_.max_batch,
          .vocabulary = settings_.vocabulary,
          .page_size = settings_.page_size,
          .pages = settings_.pages,
          .free_pages = pages_.available(),
          .running = std::ssize(running_),
          .waiting = std::ssize(waiting_),
          .steps = steps_,
          .computed_tokens = computed_tokens_,
          .reused_tokens = reused_tokens_};
}

}  // namespace kilnrt::generation
