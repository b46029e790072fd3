// python/kilnrt/pytorch/generation/{methods,sampling}.py define the methods that are called here.
#include "kilnrt/generate/runner.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kilnrt/base/error.h"

namespace kilnrt::generation {
namespace {

constexpr size_t input_alignment = 64;
constexpr size_t most_inputs = 16;
constexpr int64_t not_written = INT64_MIN;
constexpr double hottest = 1e30;  // its product with the noise is still a float32

// Lays a step's inputs end to end, for one copy to the device. Equal sizes give equal addresses.
class Packer {
 public:
  Packer(const Memory& device, size_t capacity)
      : device_(static_cast<char*>(device.get())), capacity_(capacity) {}

  template <typename T>
  TensorView add(const std::vector<T>& values, DType dtype, std::vector<int64_t> shape) {
    const size_t start = packed_.size(), bytes = values.size() * sizeof(T);
    packed_.resize(start + (bytes + input_alignment - 1) / input_alignment * input_alignment);
    require(packed_.size() <= capacity_, "a step's inputs are larger than the generator allows");
    if (bytes > 0) std::memcpy(&packed_[start], values.data(), bytes);
    return {{device_ + start}, dtype, shapes_.emplace_back(std::move(shape))};
  }
  TensorView add(const std::vector<int64_t>& values) { return add(values, DType::i64, {std::ssize(values)}); }
  TensorView add(const std::vector<float>& values) { return add(values, DType::f32, {std::ssize(values)}); }

  void upload(Backend& backend) const { backend.copy(device_, packed_.data(), packed_.size(), nullptr); }

 private:
  std::vector<char> packed_;  // a small copy from page-locked memory would hold a GPU up for longer
  char* device_;
  size_t capacity_;
  std::deque<std::vector<int64_t>> shapes_;
};

// The places for a method's results, each of `capacity` bytes.
class Into : public OutputAllocator {
 public:
  Into(std::vector<void*> addresses, size_t capacity)
      : addresses_(std::move(addresses)), capacity_(capacity) {}

  Place allocate(int port, DType dtype, std::span<const int64_t> shape) override {
    require<FormatError>(port < std::ssize(addresses_) && TensorView{{}, dtype, shape}.bytes() <= capacity_,
                         "a generator's method gives other results than its settings say");
    return {addresses_[port]};
  }

 private:
  std::vector<void*> addresses_;
  size_t capacity_;
};

// The next of 4, 6, 8, 12, 16, ...
int64_t rounded_up(int64_t count) {
  const auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(count, 4)));
  return power > 4 && count <= power / 4 * 3 ? power / 4 * 3 : power;
}

// SplitMix64's output function.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// A temperature that is too small for float32 is none.
bool is_greedy(const Request& request) { return !std::isnormal(static_cast<float>(request.temperature)); }

// Padding is a sequence of one token in page 0, which no other has.
std::vector<TensorView> model_inputs(const Step& step, int64_t rows, int64_t page_size, Packer& packer) {
  std::vector<int64_t> tokens, positions, slots, lengths, ends;
  int64_t longest = 1;
  for (const Row& row : step) {
    tokens.insert(tokens.end(), row.tokens.begin(), row.tokens.end());
    for (int64_t position = row.position; position < row.length(); ++position) {
      positions.push_back(position);
      slots.push_back(row.pages[position / page_size] * page_size + position % page_size);
    }
    lengths.push_back(row.length());
    ends.push_back(std::ssize(tokens));
    longest = std::max(longest, std::ssize(row.tokens));
  }
  while (std::ssize(ends) < rows) {
    for (auto* zeros : {&tokens, &positions, &slots}) zeros->push_back(0);
    lengths.push_back(1);
    ends.push_back(std::ssize(tokens));
  }
  return {packer.add(tokens),  packer.add(positions), packer.add(slots),
          packer.add(lengths), packer.add(ends),      packer.add(Tokens(), DType::u8, {longest, 0})};
}

// A draw depends on the seed and the token's place in its sequence, and on nothing else in the step.
std::vector<TensorView> sampler_inputs(const Step& step, int64_t rows, int64_t vocabulary, Packer& packer) {
  std::vector<float> temperatures(rows, 1), top_p(rows, 1);
  std::vector<int64_t> top_k(rows, vocabulary), keys(rows);
  for (size_t i = 0; i < step.size(); ++i) {
    const Request& request = step[i].sequence->request;
    const bool is_prompt = step[i].length() < step[i].sequence->first_new;
    temperatures[i] =
        is_prompt || is_greedy(request) ? 0 : static_cast<float>(std::min(request.temperature, hottest));
    if (temperatures[i] == 0) continue;
    if (request.top_k > 0) top_k[i] = std::min(request.top_k, vocabulary);
    top_p[i] = static_cast<float>(request.top_p);
    keys[i] = static_cast<int64_t>(mix(mix(request.seed.value_or(0)) + step[i].length()));
  }
  return {packer.add(temperatures), packer.add(top_k), packer.add(top_p), packer.add(keys)};
}

}  // namespace

Runner::Method::Method(const Engine& engine, const std::string& name)
    : any(engine.method(name)),
      one(std::ranges::count(engine.method_names(), name + "_one") > 0 ? engine.method(name + "_one") : any) {
}

Runner::Runner(const Engine& engine, Settings settings)
    : settings_(std::move(settings)),
      backend_(engine.backend()),
      runs_behind_(!engine.options().device.is_cpu()),
      step_(engine.method("step")),
      encode_(engine.method(settings_.has_encoder() ? "encode" : "step")),
      decode_(engine, "decode"),
      greedy_(engine, "greedy"),
      sample_(engine, "sample"),
      sample_top_k_(engine, "sample_top_k"),
      sample_top_p_(engine, "sample_top_p"),
      sample_any_(engine, "sample_any") {
  const std::shared_ptr<const Network> network = step_.held_model()->network;
  require<FormatError>(!network->outputs.empty(), "the generator's step gives no logits");
  for (const Value input : network->inputs()) {
    if (input.rank() != 3) continue;
    HostTensor& pages = cache_.emplace_back(input.dtype(), evaluate(input.shape(), {}));
    pages.data = backend_.allocate(pages.bytes());
  }
  const int64_t rows = settings_.max_batch;
  const int64_t width =
      settings_.pages_for(settings_.max_length) + settings_.pages_for(settings_.max_source_length);
  input_bytes_ = most_inputs * (settings_.chunk_size * sizeof(int64_t) + input_alignment) +
                 rows * width * sizeof(int64_t);
  logits_dtype_ = network->outputs.front().dtype();
  logits_bytes_ = rows * settings_.vocabulary * size_of(logits_dtype_);
  inputs_ = backend_.allocate(input_bytes_);
  logits_ = backend_.allocate(logits_bytes_);
  chosen_ = backend_.allocate(rows * sizeof(int64_t));
  backend_.clear(chosen_.get(), rows * sizeof(int64_t));
  // Padding reads a source that no encoder has written.
  for (const HostTensor& pages : cache_)
    backend_.clear(pages.data.get(), pages.bytes() / (settings_.pages + 1));
  for (Flight& flight : flights_)
    flight = {backend_.allocate_shared(rows * sizeof(int64_t)), backend_.make_fence()};
}

Runner::~Runner() {
  flights_[0].fence->record(nullptr);
  flights_[0].fence->wait();
}

void Runner::run_on_cache(Engine& method, std::vector<TensorView> inputs) {
  for (const HostTensor& pages : cache_) inputs.push_back({{pages.data.get()}, pages.dtype, pages.shape});
  Into logits({logits_.get()}, logits_bytes_);
  method.run(inputs, logits);
}

void Runner::encode(const Row& row) {
  const Request& request = row.sequence->request;
  const std::vector<int64_t> shape = {row.sequence->source_length};
  const int64_t size = settings_.page_size;
  std::vector<int64_t> slots;
  for (int64_t i = 0; i < shape[0]; ++i) slots.push_back(row.source_pages[i / size] * size + i % size);
  const HostTensor source =
      request.features ? *request.features : HostTensor::copy_of(DType::i64, shape, request.prompt.data());
  run_on_cache(encode_, {source.view(), {{slots.data(), true}, DType::i64, shape}});
}

// The quickest that serves every row. They all draw alike.
Runner::Method& Runner::sampler_for(const Step& step) {
  bool draws = false;
  Method* truncating = nullptr;
  for (const Row& row : step) {
    const Request& request = row.sequence->request;
    if (!row.chooses || is_greedy(request)) continue;
    draws = true;
    const bool has_top_k = request.top_k > 0 && request.top_k < settings_.vocabulary;
    if (!has_top_k && request.top_p >= 1) continue;
    Method* own = !has_top_k                               ? &sample_top_p_
                  : request.top_k <= settings_.small_top_k ? &sample_top_k_
                                                           : &sample_any_;
    truncating = !truncating || truncating == own ? own : &sample_any_;
  }
  return truncating ? *truncating : draws ? sample_ : greedy_;
}

void Runner::launch(const Step& step) {
  for (const Row& row : step) {
    if (settings_.has_encoder() && row.position == 0) encode(row);
  }
  // Sizes that are rounded up come back, and so run as CUDA graphs.
  const bool decodes = std::ranges::all_of(step, [](const Row& row) { return row.tokens.size() == 1; });
  const bool rounds = decodes && runs_behind_;
  const auto rows = static_cast<int64_t>(
      rounds ? std::min<size_t>(std::bit_ceil(step.size()), settings_.max_batch) : step.size());

  Packer packer(inputs_, input_bytes_);
  const auto table_of = [&](std::vector<int64_t> Row::* pages, int64_t most_tokens) {
    int64_t width = 0;
    for (const Row& row : step) width = std::max(width, std::ssize(row.*pages));
    if (rounds) width = std::min(rounded_up(width), settings_.pages_for(most_tokens));
    std::vector<int64_t> table(rows * width);
    for (int64_t i = 0; i < std::ssize(step); ++i)
      std::ranges::copy(step[i].*pages, table.begin() + i * width);
    return packer.add(table, DType::i64, {rows, width});
  };
  const std::vector<TensorView> sampling = sampler_inputs(step, rows, settings_.vocabulary, packer);
  std::vector<TensorView> inputs = model_inputs(step, rows, settings_.page_size, packer);
  inputs.push_back({{chosen_.get()}, DType::i64, {&settings_.max_batch, 1}});
  inputs.push_back(table_of(&Row::pages, settings_.max_length));
  if (settings_.has_encoder()) {
    std::vector<int64_t> lengths(rows, 1);
    for (size_t i = 0; i < step.size(); ++i) lengths[i] = step[i].sequence->source_length;
    inputs.push_back(packer.add(lengths));
    inputs.push_back(table_of(&Row::source_pages, settings_.max_source_length));
  }
  packer.upload(backend_);
  run_on_cache(decodes ? decode_[rows] : step_, std::move(inputs));

  const std::array shape = {rows, settings_.vocabulary};
  inputs = {{{logits_.get()}, logits_dtype_, shape}};
  Method& sampler = sampler_for(step);
  if (&sampler != &greedy_) inputs.insert(inputs.end(), sampling.begin(), sampling.end());
  Flight& flight = flight_of(launched_);
  *static_cast<int64_t*>(flight.chosen.get()) = not_written;
  Into chosen({flight.chosen.get(), chosen_.get()}, rows * sizeof(int64_t));
  sampler[rows].run(inputs, chosen);

  flight.rows = step.size();
  flight.fence->record(nullptr);
  ++launched_;
}

Tokens Runner::collect() {
  const Flight& flight = flight_of(collected_++);
  flight.fence->wait();
  const auto* chosen = static_cast<const int64_t*>(flight.chosen.get());
  // A fence says nothing of a device that has failed.
  if (*chosen == not_written) backend_.wait(nullptr);
  return {chosen, chosen + flight.rows};
}

}  // namespace kilnrt::generation
