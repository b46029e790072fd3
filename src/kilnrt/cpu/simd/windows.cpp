// Depthwise convolution, and the transforms of Winograd's F(2x2, 3x3).
#include "kilnrt/cpu/simd/sink.h"

namespace kilnrt::cpu::KILNRT_ISA {
namespace {

// Seven divides the widths that are common in vision models, and its sums fit any register file.
constexpr int sweep_pixels = 7;

// One vector of channels for a few pixels. With known `Taps` and `Stride`, each input is loaded once.
template <int Taps, int Stride, bool Inside>
KILNRT_INLINE void sweep_strip(const Sweep& sweep, int64_t pixel, int64_t channel, int64_t count) {
  Floats sums[sweep_pixels][1] = {};
  const int64_t start = pixel * sweep.stride - sweep.before;
  for (int64_t row = 0; row < sweep.row_count; ++row) {
    if (!sweep.rows[row]) continue;
    const float* in = sweep.rows[row] + start * sweep.pixel_pitch + channel;
    const float* weights = sweep.weights + row * sweep.taps * sweep.weight_pitch + channel;
    const auto input = [&](int64_t i) __attribute__((always_inline)) {
      if (Inside) return load<Floats>(in + i * sweep.pixel_pitch);
      const bool exists = static_cast<uint64_t>(start + i) < static_cast<uint64_t>(sweep.width);
      return exists ? load_some(in + i * sweep.pixel_pitch, count) : Floats{};
    };
    if constexpr (Taps == 0) {
      for (int64_t tap = 0; tap < sweep.taps; ++tap) {
        const auto weight = load<Floats>(weights + tap * sweep.weight_pitch);
#pragma GCC unroll 8
        for (int i = 0; i < sweep_pixels; ++i) {
          sums[i][0] = multiply_add(input(i * sweep.stride + tap * sweep.dilation), weight, sums[i][0]);
        }
      }
    } else {
      Floats taps[Taps];
#pragma GCC unroll 8
      for (int tap = 0; tap < Taps; ++tap) taps[tap] = load<Floats>(weights + tap * sweep.weight_pitch);
#pragma GCC unroll 32
      for (int at = 0; at < (sweep_pixels - 1) * Stride + Taps; ++at) {
        const Floats value = input(at);
#pragma GCC unroll 8
        for (int i = 0; i < sweep_pixels; ++i) {
          const int tap = at - i * Stride;
          if (tap >= 0 && tap < Taps) sums[i][0] = multiply_add(value, taps[tap], sums[i][0]);
        }
      }
    }
  }
  drain_up_to(sweep.sink, pixel, channel, sums, Inside ? sweep_pixels : sweep.pixels - pixel, count);
}

template <int Taps, int Stride>
void sweep_row(const Sweep& given) {
  const Sweep sweep = given;  // a copy, which no store can change
  const int64_t reach = (sweep_pixels - 1) * sweep.stride + (sweep.taps - 1) * sweep.dilation + 1;
  for (int64_t pixel = 0; pixel < sweep.pixels; pixel += sweep_pixels) {
    const int64_t start = pixel * sweep.stride - sweep.before;
    int64_t channel = 0;
    if (start >= 0 && start + reach <= sweep.width && pixel + sweep_pixels <= sweep.pixels) {
      for (; channel + lanes <= sweep.channels; channel += lanes) {
        sweep_strip<Taps, Stride, true>(sweep, pixel, channel, lanes);
      }
    }
    for (; channel < sweep.channels; channel += lanes) {
      sweep_strip<Taps, Stride, false>(sweep, pixel, channel, sweep.channels - channel);
    }
  }
}

template <int Taps>
void sweep_taps(const Sweep& sweep) {
  return sweep.stride == 1 ? sweep_row<Taps, 1>(sweep) : sweep_row<Taps, 2>(sweep);
}

}  // namespace

void sweep(const Sweep& sweep) {
  switch (sweep.dilation == 1 && sweep.stride <= 2 ? sweep.taps : 0) {
    case 3:
      return sweep_taps<3>(sweep);
    case 5:
      return sweep_taps<5>(sweep);
    case 7:
      return sweep_taps<7>(sweep);
    default:
      return sweep_row<0, 0>(sweep);
  }
}

void transform_filters(const float* taps, int64_t pitch, int64_t count, float* out, int64_t out_pitch) {
  for (int64_t at = 0; at < count; at += lanes) {
    Floats mixed[4][3];
#pragma GCC unroll 3
    for (int64_t j = 0; j < 3; ++j) {
      mixed[0][j] = load<Floats>(taps + j * pitch + at);
      mixed[3][j] = load<Floats>(taps + (6 + j) * pitch + at);
      const Floats ends = mixed[0][j] + mixed[3][j], middle = load<Floats>(taps + (3 + j) * pitch + at);
      mixed[1][j] = (ends + middle) * 0.5F;
      mixed[2][j] = (ends - middle) * 0.5F;
    }
    float* to = out + at;
    const auto put = [&](Floats value) __attribute__((always_inline)) {
      store(to, value);
      to += out_pitch;
    };
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Floats* row = mixed[i];
      if (i == 1 || i == 2) put(row[0]);
      put((row[0] + row[2] + row[1]) * 0.5F);
      put((row[0] + row[2] - row[1]) * 0.5F);
      if (i == 1 || i == 2) put(row[2]);
    }
  }
}

void transform_input(const float* const* pixels, int64_t channels, float* out) {
  for (int64_t channel = 0; channel < channels; channel += lanes) {
    const int64_t count = channels - channel;
    Floats mixed[4][4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const auto at = [&](int i) { return load_up_to<Floats>(pixels[4 * i + j] + channel, count); };
      const Floats second = at(1), third = at(2);
      mixed[0][j] = at(0) - third;
      mixed[1][j] = second + third;
      mixed[2][j] = third - second;
      mixed[3][j] = second - at(3);
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; ++i) {
      const Floats* row = mixed[i];
      const auto put = [&](int j, Floats value) {
        store_up_to(out + (4 * i + j) * channels + channel, value, count);
      };
      put(0, row[0] - row[2]);
      put(1, row[1] + row[2]);
      put(2, row[2] - row[1]);
      put(3, row[1] - row[3]);
    }
  }
}

bool transform_output(const float* tiles, int64_t pitch, int half, int64_t pixels, int64_t columns,
                      const Sink& given) {
  constexpr int64_t panel = int64_t{panel_vectors} * lanes;
  const Sink sink = given;
  const auto sign = splat<Floats>(half == 0 ? 1 : -1);
  Floats poison = {};  // stays 0 while all is finite
  for (int64_t pixel = 0; pixel < pixels; pixel += 2, tiles += pitch) {
    for (int64_t column = 0; column < columns; column += lanes) {
      const int64_t count = columns - column;
      Floats mixed[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const auto at = [&](int i) {
          return load_up_to<Floats>(tiles + (4 * (half + i) + j) * panel + column, count);
        };
        mixed[j] = multiply_add(at(1) + at(2), sign, at(0));
      }
      const Floats left = mixed[0] + mixed[1] + mixed[2], right = mixed[1] - mixed[2] - mixed[3];
      poison = multiply_add(left + right, Floats{}, poison);
      drain(sink, pixel, column, left, count);
      if (pixel + 1 < pixels) drain(sink, pixel + 1, column, right, count);
    }
  }
  return fold_lanes(poison, add) == 0;
}

}  // namespace kilnrt::cpu::KILNRT_ISA
