// Fourier transforms, by Cooley and Tukey's method: each factor of the length is one pass of short sums.
// Those are reductions rather than matrix products, which TF32 or a half precision would round.
#include <algorithm>

#include "kilnrt/convert/complex.h"
#include "kilnrt/convert/layout.h"

namespace kilnrt {
namespace {

// The work for each element grows with the sum of the factors. Beyond this, PyTorch's libraries do far
// better.
constexpr int64_t longest_sum = 1024;

// exp(2 pi i k / n) for each k below n.
Complex roots_of_unity(Network& network, const Expr& n, DType dtype) {
  if (!n.is_constant()) {
    const Value k = cast(iota(network, n), DType::f64), angle = k * (2 * std::numbers::pi) / size_like(k, n);
    return {cast(map(Fn::cos, angle), dtype), cast(map(Fn::sin, angle), dtype)};
  }
  // A cosine is the sine of a quarter turn more. At the multiples of that, both are exact.
  const auto sines = [&, count = n.value()](int64_t quarters) {
    std::vector<char> data(count * size_of(dtype));
    for (int64_t k = 0; k < count; ++k) {
      const int64_t step = 4 * k + quarters * count;
      const double angle = std::numbers::pi / 2 * static_cast<double>(step) / static_cast<double>(count);
      Scalar(step % (2 * count) == 0 ? 0 : std::sin(angle)).to(dtype).write(dtype, &data[k * size_of(dtype)]);
    }
    return constant(network, Bytes::copy_of(data.data(), data.size()), {dtype, {n}});
  };
  return {sines(1), sines(0)};
}

Expr first_factor(const Expr& n) {
  constexpr int64_t preferred = 16;
  if (!n.is_constant()) {
    refuse_unless(n.range().max <= longest_sum, "a length that varies must be known to be ", longest_sum,
                  " at most");
    return n;
  }
  for (int64_t factor = preferred; factor > 1; --factor) {
    if (n.value() % factor == 0) return factor;
  }
  for (int64_t factor = preferred; factor <= longest_sum; ++factor) {
    if (n.value() % factor == 0) return factor;
  }
  refuse("the length has a prime factor above ", longest_sum);
}

// Of each row of a matrix, with no scaling.
Complex transform_rows(const Complex& z, bool inverse) {
  const Expr rows = z.re.size(0), n = z.re.size(1);
  if (n == 1) return z;
  // Element j of a row is at [j / q, j % q], and element k of its transform comes out at [k % p, k / p].
  const Expr p = first_factor(n), q = p == n ? 1 : floordiv(n, p);
  Network& network = z.re.network();
  const Values at = all_positions(network, {p, p, q});
  const Value turns = map(Fn::rem, at[0] * (at[1] * size_value(network, q) + at[2]), size_value(network, n));
  const Complex roots = roots_of_unity(network, n, z.re.dtype());
  const Complex w = (inverse ? roots : roots.conjugate()).each([&](Value x) { return take(x, 0, turns); });
  const Complex x = z.each([&](Value part) { return reshape(part, {rows, 1, p, q}); });
  const Complex terms = x.im ? Complex{x.re * w.re - x.im * w.im, x.re * w.im + x.im * w.re}
                             : Complex{x.re * w.re, x.re * w.im};
  const Complex sums = terms.each([&](Value part) { return reshape(sum(part, {2}), {rows * p, q}); });
  return transform_rows(sums, inverse).each([&](Value part) {
    return reshape(transpose(reshape(part, {rows, p, q}), 1, 2), {rows, n});
  });
}

Complex transform(const Complex& z, int axis, bool inverse) {
  const Complex moved = z.each([&](Value part) { return move_axis(part, axis, -1); });
  const Shape shape = moved.re.shape(), matrix = {count_of(sub_shape(shape, 0, -1)), shape.back()};
  return transform_rows(moved.each([&](Value part) { return reshape(part, matrix); }), inverse)
      .each([&](Value part) { return move_axis(reshape(part, shape), -1, axis); });
}

// Cut short, or padded with zeros.
Value resized(Value x, int axis, const Expr& size) {
  if (provably_at_most(size, x.size(axis))) return slice(x, axis, 0, size);
  const Shape none(x.rank(), 0);
  return pad(x, none, with_size(none, axis, size - x.size(axis)), 0);
}

Complex resized(const Complex& z, int axis, const Expr& size) {
  return z.each([&](Value part) { return resized(part, axis, size); });
}

Expr half_of(const Expr& n) { return floordiv(n, 2) + 1; }

// The real transform of the Hermitian sequence of length n that starts with z.
Value transform_hermitian(const Complex& z, int axis, const Expr& n, bool inverse) {
  const Value k = iota(z.re.network(), n), mirrored = size_like(k, n) - k;
  Complex whole =
      resized(z, axis, half_of(n)).each([&](Value part) { return take(part, axis, minimum(k, mirrored)); });
  const auto along = [&](Value x) { return along_axis(x, axis, z.re.rank()); };
  if (whole.im) {
    whole.im =
        select(along(eq(k, 0) | eq(k, mirrored)), 0, select(along(lt(k, mirrored)), whole.im, -whole.im));
  }
  return transform(whole, axis, inverse).re;
}

// Which side of the transform is Hermitian, and so holds only half of the last axis.
enum class Half : uint8_t { neither, input, output };
// The power of the count of elements that the result is divided by, in halves.
enum class Scaling : uint8_t { none, root, count };

Complex scaled(const Complex& z, const Expr& count, Scaling scaling) {
  if (scaling == Scaling::none) return z;
  const Value n = size_like(z.re, count), factor = 1 / (scaling == Scaling::root ? sqrt(n) : n);
  return z.each([&](Value part) { return part * factor; });
}

Value transform_axes(Complex z, const Axes& axes, const Shape& sizes, bool inverse, Half half,
                     Scaling scaling) {
  refuse_unless(!axes.empty() || half == Half::neither, "there is no axis to transform");
  const size_t whole = axes.size() - (half == Half::neither ? 0 : 1);
  if (half == Half::output) {
    z = transform(resized(z, axes.back(), sizes.back()), axes.back(), inverse);
    z = resized(z, axes.back(), half_of(sizes.back()));
  }
  for (size_t i = 0; i < whole; ++i) z = transform(resized(z, axes[i], sizes[i]), axes[i], inverse);
  if (half == Half::input) z = {transform_hermitian(z, axes.back(), sizes.back(), inverse)};
  z = scaled(z, count_of(sizes), scaling);
  return half == Half::input ? z.re : pairs_of(z);
}

Complex signal(const Call& c) { return complex_at(c, 0, widened(c.result_dtype())); }

// One of torch.fft's transforms, whose name ends in 2 or n if it has several axes.
Converter public_transform(bool inverse, Half half) {
  return [=](const Call& c) {
    const Complex z = signal(c);
    const int rank = z.re.rank();
    const char form = plain_name(c.node()).back();
    Shape sizes = c.sizes(form == 't' ? "n" : "s", Shape());
    const int count = form == 't' ? 1 : form == '2' ? 2 : c.has("s") ? static_cast<int>(sizes.size()) : rank;
    const Axes axes = c.has("dim") ? c.axes("dim", rank) : last_axes(rank, count);
    sizes.resize(axes.size(), -1);
    for (size_t i = 0; i < axes.size(); ++i) {
      const Expr size = z.re.size(axes[i]);
      if (sizes[i] == -1) sizes[i] = half == Half::input && i + 1 == axes.size() ? 2 * (size - 1) : size;
    }
    const std::string norm = c.text("norm", "backward");
    const Scaling whole = (norm == "backward") == inverse ? Scaling::count : Scaling::none;
    return cast(transform_axes(z, axes, sizes, inverse, half, norm == "ortho" ? Scaling::root : whole),
                c.result_dtype());
  };
}

// What PyTorch decomposes those into.
Datum core_transform(const Call& c) {
  const Complex z = signal(c);
  const Axes axes = c.axes("dim", z.re.rank());
  Shape sizes;
  for (const int axis : axes) sizes.push_back(z.re.size(axis));
  Half half = c.flag("onesided") ? Half::output : Half::neither;
  if (c.has("last_dim_size")) {
    half = Half::input;
    sizes.at(axes.size() - 1) = c.size("last_dim_size");
  }
  const bool inverse = !c.flag("forward", half != Half::input);
  return cast(transform_axes(z, axes, sizes, inverse, half, static_cast<Scaling>(c.integer("normalization"))),
              c.result_dtype());
}

// --- Short-time transforms

struct Framing {
  Framing(const Call& c, DType dtype)
      : size(c.size("n_fft")),
        hop(c.size("hop_length", floordiv(size, 4))),
        scaling(c.flag("normalized") ? Scaling::root : Scaling::none) {
    const Expr length = c.size("win_length", size), before = floordiv(size - length, 2);
    window = broadcast(c.operand("window", dtype, 1), {length});
    window = pad(window, {before}, {size - length - before}, 0);
  }

  // Where in the signal each element of each frame is.
  Value places(const Expr& frames) const {
    const Values at = all_positions(window.network(), {frames, size});
    return at[0] * size_like(at[0], hop) + at[1];
  }

  Expr size, hop;
  Scaling scaling;
  Value window;
};

void refuse_complex_window(const Call& c) {
  for (const auto& [name, argument] : c.node().arguments)
    refuse_unless(name != "window" || !is_complex(argument, c.graph()), "the window must be real");
}

// A real result has the very pairs that a complex one is held as.
Datum short_time(const Call& c) {
  c.ignore({"return_complex"});
  refuse_complex_window(c);
  refuse_unless(!c.flag("align_to_window"), "align_to_window is not supported");
  const Complex z = signal(c);
  const Framing framing(c, z.re.dtype());
  const int last = z.re.rank() - 1;
  const Value places = framing.places(floordiv(z.re.size(last) - framing.size, framing.hop) + 1);
  const Complex frames = z.each([&](Value part) { return take(part, last, places) * framing.window; });
  const Half half = c.flag("onesided", !z.im) ? Half::output : Half::neither;
  const Value pairs = transform_axes(frames, {last + 1}, {framing.size}, false, half, framing.scaling);
  return cast(transpose(pairs, last, last + 1), c.result_dtype());
}

Datum inverse_short_time(const Call& c) {
  refuse_complex_window(c);
  refuse_unless(!c.flag("return_complex"), "return_complex is not supported");
  const Complex z = signal(c).each([](Value part) { return transpose(part, -2, -1); });
  const Framing framing(c, z.re.dtype());
  const int last = z.re.rank() - 1;
  c.ignore({"onesided"});  // of a whole spectrum, too, only the first half counts
  const Scaling scaling = framing.scaling == Scaling::none ? Scaling::count : Scaling::root;
  const Value frames = transform_axes(z, {last}, {framing.size}, true, Half::input, scaling) * framing.window;

  const Expr count = frames.size(-2), whole = framing.size + framing.hop * (count - 1);
  const Expr start = c.flag("center", true) ? floordiv(framing.size, 2) : 0;
  const Expr length = c.size("length", whole - 2 * start), kept = min(length, whole - start);
  // Each place takes one element from each of the frames that reach it.
  const Values at = all_positions(c.network(), {kept, ceildiv(framing.size, framing.hop)});
  const Value place = at[0] + size_like(at[0], start), hop = size_like(place, framing.hop);
  const Value frame = place / hop - at[1], within = place - frame * hop;
  const Value size = size_like(place, framing.size);
  const Value reaches = ge(frame, 0) & lt(frame, size_like(place, count)) & lt(within, size);
  const auto overlapped = [&](Value x, Value index) {
    const Value terms = select(reaches, take(x, -1, select(reaches, index, 0)), 0);
    return sum_over(terms, terms.rank() - 1);
  };
  const Value envelope = overlapped(square(framing.window), within);
  check(ge(envelope, 1e-11), "istft needs windows that overlap everywhere");
  const Value flat = reshape(frames, sub_shape(frames.shape(), 0, -2) + Shape{count * framing.size});
  return cast(resized(overlapped(flat, frame * size + within) / envelope, last - 1, length),
              c.result_dtype());
}

Converter frequencies(bool one_sided) {
  return [one_sided](const Call& c) {
    c.ignore({"dtype"});
    const int64_t n = c.integer("n");
    const Value k = iota(c.network(), one_sided ? half_of(n) : n);
    const Value turns = cast(one_sided ? k : select(lt(k, (n + 1) / 2), k, k - n), widened(c.result_dtype()));
    return cast(turns * (1 / (static_cast<double>(n) * c.real("d", 1))), c.result_dtype());
  };
}

std::string all_forms(const char* name) {
  return str("complex::fft_", name, " complex::fft_", name, "2 complex::fft_", name, "n");
}

}  // namespace

Rows fourier_converters() {
  return {
      {all_forms("fft"), public_transform(false, Half::neither)},
      {all_forms("ifft"), public_transform(true, Half::neither)},
      {all_forms("rfft"), public_transform(false, Half::output)},
      {all_forms("ihfft"), public_transform(true, Half::output)},
      {all_forms("irfft") + " fft_irfft fft_irfft2 fft_irfftn", public_transform(true, Half::input)},
      {all_forms("hfft") + " fft_hfft fft_hfft2 fft_hfftn", public_transform(false, Half::input)},
      {"complex::_fft_c2c complex::_fft_r2c complex::_fft_c2r", core_transform},
      {"complex::stft.default stft.default", short_time},
      {"complex::istft", inverse_short_time},
      {"fft_fftfreq", frequencies(false)},
      {"fft_rfftfreq", frequencies(true)},
  };
}

}  // namespace kilnrt
