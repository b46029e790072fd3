// Where the sums of a product go. The bias, a batch norm, a residual and a clamp are applied in
// registers, and the rest of the epilogue runs on each block while it is still in the cache.
#pragma once

#include "kilnrt/cpu/gemm/chain.h"
#include "kilnrt/cpu/pipeline.h"
#include "kilnrt/cpu/tile/program.h"

namespace kilnrt::cpu {

// The result is seen as a matrix: its last axis gives the columns, and all the others the rows.
class Output {
 public:
  // For a Matmul or Convolution step whose sizes are constants, without its bias.
  explicit Output(const kernel::Step& step);
  // The same for any step, if it is of those kinds and knowing its sizes would gain nothing. `at` completes
  // it.
  static std::optional<Output> for_any_size(const kernel::Step& step);
  Output at(const SymbolValues& sizes) const;
  // `bias` is float32.
  void add_bias(const kernel::View& bias) { bias_ = {bias.buffer, bias.offset.value(), 0}; }

  // Scratch memory for `finish`, and for a block of so many rows of one panel.
  int64_t scratch_size() const { return program_ ? program_->scratch_size : 0; }
  int64_t block_size(int64_t rows) const { return has_rest() ? rows * panel_ * int64_t{sizeof(float)} : 0; }

  // For the block that starts at this row and column. It lies in `block` if there is work left for `finish`.
  Sink sink(const Context& context, char* block, int64_t row, int64_t column) const;
  // How far on the next block lies, whose operands are fetched meanwhile.
  struct Ahead {
    int64_t rows, columns;
  };
  void finish(const Context& context, char* scratch, const Sink& sink, const Box& box,
              Ahead ahead = {16, 0}) const;
  // Does both, for a block whose sums are all in `block`.
  void drain(const Context& context, char* scratch, char* block, const Box& box, Ahead ahead) const;

 private:
  // float32 rows in a buffer.
  struct Rows {
    kernel::BufferId buffer;
    int64_t offset, pitch;

    float* at(const Context& context, int64_t row, int64_t column) const {
      return reinterpret_cast<float*>(context.address_of(buffer)) + offset + row * pitch + column;
    }
  };

  explicit Output(kernel::Kernel kernel);
  bool has_rest() const { return chain_ || program_; }
  static std::optional<Rows> rows_of(const kernel::Kernel& kernel, kernel::BufferId buffer,
                                     const Expr& index);
  // Takes over the work that follows node `id`, as far as it can, and returns the last node that it took.
  kernel::NodeId absorb(const kernel::Kernel& kernel, kernel::NodeId id);

  int64_t panel_ = primitives().panel;
  std::optional<Rows> target_, bias_, scale_, shift_, addend_;
  std::optional<float> low_, high_;
  // The rest of the epilogue is one of these, if there is any.
  std::shared_ptr<const Chain> chain_;
  std::shared_ptr<const TileProgram> program_;
};

}  // namespace kilnrt::cpu
