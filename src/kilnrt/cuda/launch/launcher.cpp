#include "kilnrt/cuda/launch/launcher.h"

#include <algorithm>

#include "kilnrt/base/error.h"
#include "kilnrt/cuda/launch/recording.h"

namespace kilnrt::cuda {
namespace {

// Recording takes the host about as long as this many runs without a graph.
constexpr int runs_before_recording = 8;

// Static sizes are sure to come back, and only in a graph do fetches run beside other steps.
int first_runs_of(const SizedSegment& segment) {
  const auto fetches = [](const kernel::Step& step) {
    return std::holds_alternative<kernel::Fetch>(step.work);
  };
  const bool is_static = std::ranges::all_of(segment.problems.all, &Problem::is_static);
  return is_static || std::ranges::any_of(segment.steps, fetches) ? 1 : runs_before_recording;
}

class GpuLauncher final : public Launcher {
 public:
  GpuLauncher(SizedSegment segment, Device& device)
      : segment_(std::move(segment)), device_(device), runs_left_(first_runs_of(segment_)) {}

  void expect_repeats() override {
    const Device::Scope scope(device_);
    record();
  }

  void run(Addresses addresses, Stream stream) override {
    const Device::Scope scope(device_);
    segment_.take(addresses);
    CUstreamCaptureStatus capture{};
    KILNRT_CU(cuStreamIsCapturing, static_cast<CUstream>(stream), &capture);
    const bool is_captured = capture != CU_STREAM_CAPTURE_STATUS_NONE;
    if (recording_ && !is_captured) return recording_->run(stream);
    Sequence sequence(device_, stream);
    for (size_t i = 0; i < segment_.steps.size(); ++i)
      sequence.run(segment_.tactic_of(i), segment_.addresses_of(i));
    if (!is_captured && --runs_left_ == 0) record();
  }

  // A step that can be repeated is timed back to back with itself, as a lone launch is mostly latency.
  std::vector<double> profile(Addresses addresses, Stream stream) override {
    const Device::Scope scope(device_);
    segment_.take(addresses);
    std::vector<double> times;
    for (size_t i = 0; i < segment_.steps.size(); ++i) {
      const SizedTactic& tactic = segment_.tactic_of(i);
      Stopwatch watch(device_);
      watch.mark(stream);
      Sequence(device_, stream).run(tactic, segment_.addresses_of(i));
      watch.mark(stream);
      times.push_back(overwrites(segment_.steps[i]) || tactic.actions.empty()
                          ? watch.laps()[0]
                          : time_tactic(tactic, {segment_.addresses_of(i)}, stream, device_));
    }
    return times;
  }

 private:
  // A graph only saves time, so the call goes on without one if another thread spoils a library's capture.
  void record() {
    runs_left_ = runs_before_recording;
    if (recording_ || segment_.steps.size() == 1) return;
    try {
      recording_.emplace(segment_, device_);
    } catch (const Error&) {
      runs_left_ = 100 * runs_before_recording;
    }
  }

  SizedSegment segment_;
  Device& device_;
  int runs_left_;
  std::optional<Recording> recording_;
};

}  // namespace

std::unique_ptr<Launcher> make_launcher(SizedSegment segment, Device& device) {
  return std::make_unique<GpuLauncher>(std::move(segment), device);
}

}  // namespace kilnrt::cuda
