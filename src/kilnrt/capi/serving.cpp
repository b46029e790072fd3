#include "kilnrt/capi/common.h"
#include "kilnrt/serving/triton.h"

using namespace kilnrt;
using namespace kilnrt::capi;

kilnrt_status kilnrt_write_triton(const kilnrt_engine* engine, const char* folder,
                                  const int64_t* max_batch_size, const char** summary) {
  return guarded([&] {
    thread_local std::string kept;
    given(summary, "summary");
    kept = serving::write_triton_model(
        engine_of(engine), given(folder, "folder"),
        max_batch_size != nullptr ? std::optional(*max_batch_size) : std::nullopt);
    *summary = kept.c_str();
  });
}
