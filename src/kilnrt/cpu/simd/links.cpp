// The links of an epilogue's chain.
#include "kilnrt/cpu/simd/elementary.h"
#include "kilnrt/cpu/simd/types.h"

namespace kilnrt::cpu::KILNRT_ISA {
namespace {

using Action = LinkKind::Action;

// As many vectors as calling conventions pass in registers.
constexpr int group_rows = 8;
constexpr int64_t sums_pitch = int64_t{panel_vectors} * vector_bytes;
using Group = Floats[group_rows];

struct Frame {
  Group slots[link_slots];
  void* const* addresses;
  const char* sums;
  int64_t rows, columns;  // that the group has
  int64_t rows_ahead, columns_ahead;
};

using Code = void (*)(const Link*, Frame&, int64_t, int64_t, Floats, Floats, Floats, Floats, Floats, Floats,
                      Floats, Floats);

// What a link sees. `Whole` says that the group has all its rows and columns.
template <bool Whole>
struct Place {
  KILNRT_INLINE int64_t count() const { return Whole ? lanes : frame.columns; }

  template <typename Visit>
  KILNRT_INLINE void each_row(const Visit& visit) const {
    const int64_t rows = Whole ? group_rows : frame.rows;
#pragma GCC unroll 8
    for (int i = 0; i < group_rows; ++i) {
      if (i < rows) visit(i);
    }
  }

  KILNRT_INLINE char* first_row() const {
    return static_cast<char*>(frame.addresses[link.number]) + link.offset + row * link.pitch;
  }

  template <DType Type, typename Visit>
  KILNRT_INLINE void each_address(const Visit& visit) const {
    const int64_t pitch = link.pitch, ahead = frame.rows_ahead * pitch + frame.columns_ahead * bytes_in<Type>;
    char* at = first_row() + column * bytes_in<Type>;
    each_row([&](int i) __attribute__((always_inline)) {
      __builtin_prefetch(at + ahead, 0, 2);
      visit(i, at);
      at += pitch;
    });
  }

  // Calls visit(row, its operand).
  template <Source From, DType Type, typename Visit>
  KILNRT_INLINE void each_operand(const Visit& visit) const {
    if constexpr (From == Source::elements) {
      each_address<Type>([&](int i, const char* at)
                             __attribute__((always_inline)) { visit(i, load_wide<Type>(at, count())); });
    } else {
      each_row([&](int i) __attribute__((always_inline)) { visit(i, operand<From, Type>(i)); });
    }
  }

  template <Source From, DType Type>
  KILNRT_INLINE Floats operand(int i) const {
    if constexpr (From == Source::literal) {
      return bits_as<Floats>(splat<Ints>(link.number));
    } else if constexpr (From == Source::slot) {
      return frame.slots[link.number][i];
    } else if constexpr (From == Source::sums) {
      return load_up_to<Floats>(frame.sums + i * sums_pitch, count());
    } else if constexpr (From == Source::columns) {
      return load_wide<Type>(first_row() + column * bytes_in<Type>, count());
    } else if constexpr (bytes_in<Type> == 4) {
      return bits_as<Floats>(splat<Ints>(load<int32_t>(first_row() + i * link.pitch)));
    } else {
      return bits_as<Floats>(splat<Ints>(bits_as<Ints>(load_wide<Type>(first_row() + i * link.pitch, 1))[0]));
    }
  }

  const Link& link;
  Frame& frame;
  int64_t row, column;
};

// Does the work of one link, or of several in a row.
template <bool Whole, typename... Works>
void run_link(const Link* link, Frame& frame, int64_t row, int64_t column, Floats a, Floats b, Floats c,
              Floats d, Floats e, Floats f, Floats g, Floats h) {
  Group v = {a, b, c, d, e, f, g, h};
  (Works::run(Place<Whole>{*link++, frame, row, column}, v), ...);
  reinterpret_cast<Code>(link->code)(link, frame, row, column, v[0], v[1], v[2], v[3], v[4], v[5], v[6],
                                     v[7]);
}

void end_chain(const Link*, Frame&, int64_t, int64_t, Floats, Floats, Floats, Floats, Floats, Floats, Floats,
               Floats) {}

template <auto F, Source From, DType Type>
struct Binary {
  static KILNRT_INLINE void run(const auto& place, Group& v) {
    place.template each_operand<From, Type>([&](int i, Floats other)
                                                __attribute__((always_inline)) { v[i] = F(v[i], other); });
  }
};

template <auto F>
struct Unary {
  static KILNRT_INLINE void run(const auto& place, Group& v) {
    place.each_row([&](int i) __attribute__((always_inline)) { v[i] = F(v[i]); });
  }
};

struct Save {
  static KILNRT_INLINE void run(const auto& place, Group& v) {
    Group& slot = place.frame.slots[place.link.number];
    place.each_row([&](int i) __attribute__((always_inline)) { slot[i] = v[i]; });
  }
};

template <DType Type>
struct Store {
  static KILNRT_INLINE void run(const auto& place, Group& v) {
    const int64_t count = place.count();
    place.template each_address<Type>(
        [&](int i, char* at) __attribute__((always_inline)) { store_narrow<Type>(at, v[i], count); });
  }
};

template <typename Work>
LinkCode code_of(bool whole) {
  return reinterpret_cast<LinkCode>(whole ? run_link<true, Work> : run_link<false, Work>);
}

constexpr auto replace = [](Floats /*old*/, Floats given) { return given; };
constexpr auto subtract = [](auto a, auto b) { return a - b; };
constexpr auto times = [](auto a, auto b) { return a * b; };
constexpr auto divide = [](Floats a, Floats b) { return a / b; };
template <auto F>
constexpr auto reversed = [](Floats a, Floats b) { return F(b, a); };
template <auto F>
constexpr auto on_integers =
    [](Floats a, Floats b) { return bits_as<Floats>(F(bits_as<Ints>(a), bits_as<Ints>(b))); };

// For a literal, which is not NaN.
constexpr auto at_most = [](Floats x, Floats limit) { return no_more_than(limit[0], x); };
constexpr auto at_least = [](Floats x, Floats limit) { return no_less_than(limit[0], x); };
constexpr auto zero_nan = [](Floats x) { return x == x ? x : 0; };  // NOLINT(misc-redundant-expression)

template <auto F, DType Type = DType::f32>
LinkCode from_buffer(Source source, bool whole) {
  if (source == Source::columns) return code_of<Binary<F, Source::columns, Type>>(whole);
  if (source == Source::rows) return code_of<Binary<F, Source::rows, Type>>(whole);
  return code_of<Binary<F, Source::elements, Type>>(whole);
}

template <auto F>
LinkCode from_any(Source source, bool whole) {
  if (source == Source::literal) return code_of<Binary<F, Source::literal, DType::f32>>(whole);
  if (source == Source::slot) return code_of<Binary<F, Source::slot, DType::f32>>(whole);
  if (source == Source::sums) return code_of<Binary<F, Source::sums, DType::f32>>(whole);
  return from_buffer<F>(source, whole);
}

// Calls `find` with the type as a template argument, if links have it.
LinkCode by_type(DType dtype, const auto& find) {
  switch (dtype) {
    case DType::bf16:
      return find.template operator()<DType::bf16>();
    case DType::f16:
      return find.template operator()<DType::f16>();
    case DType::i8:
      return find.template operator()<DType::i8>();
    case DType::u8:
      return find.template operator()<DType::u8>();
    case DType::i32:
    case DType::f32:
      return find.template operator()<DType::f32>();
    default:
      return nullptr;
  }
}

template <DType Type>
constexpr auto narrowed = [](Floats x) {
  if constexpr (Type == DType::bf16) return round_to_bf16(x);
  if constexpr (Type == DType::f16) return from_f16(to_f16(x));
  if constexpr (Type == DType::i8) return bits_as<Floats>(bits_as<Ints>(x) << 24 >> 24);
  if constexpr (Type == DType::u8) return bits_as<Floats>(bits_as<Ints>(x) & 0xff);
  return x;
};

KILNRT_INLINE Floats nearest_whole(Floats x) {
#if KILNRT_VECTOR_BYTES == 64
  return _mm512_maskz_roundscale_ps(-1, x, _MM_FROUND_NO_EXC);
#elif KILNRT_VECTOR_BYTES == 32
  return _mm256_round_ps(x, _MM_FROUND_NO_EXC);
#else
  return absolute(x) < 0x1p23F ? with_sign_of(x, absolute(x) + 0x1p23F - 0x1p23F) : x;
#endif
}

LinkCode find_unary(Fn fn, bool whole) {
  switch (fn) {
    case Fn::neg:
      return code_of<Unary<[](Floats x) { return -x; }>>(whole);
    case Fn::abs:
      return code_of<Unary<absolute>>(whole);
    case Fn::round:
      return code_of<Unary<nearest_whole>>(whole);
    case Fn::exp:
      return code_of<Unary<exp>>(whole);
    case Fn::tanh:
      return code_of<Unary<tanh>>(whole);
    case Fn::erf:
      return code_of<Unary<erf>>(whole);
    default:
      return nullptr;
  }
}

LinkCode find_binary(const LinkKind& kind, bool whole) {
  const Source source = kind.source;
  const bool is_reversed = kind.action == Action::reversed;
  if (kind.dtype == DType::i32) {
    if (kind.fn == Fn::add) return from_any<on_integers<add>>(source, whole);
    if (kind.fn == Fn::mul) return from_any<on_integers<times>>(source, whole);
    if (kind.fn != Fn::sub) return nullptr;
    return is_reversed ? from_any<reversed<on_integers<subtract>>>(source, whole)
                       : from_any<on_integers<subtract>>(source, whole);
  }
  switch (kind.fn) {
    case Fn::add:
      return from_any<add>(source, whole);
    case Fn::mul:
      return from_any<times>(source, whole);
    case Fn::sub:
      return is_reversed ? from_any<reversed<subtract>>(source, whole) : from_any<subtract>(source, whole);
    case Fn::div:
      return is_reversed ? from_any<reversed<divide>>(source, whole) : from_any<divide>(source, whole);
    case Fn::min:
    case Fn::max:
      break;
    default:
      return nullptr;
  }
  if (source != Source::literal)
    return kind.fn == Fn::min ? from_any<minimum>(source, whole) : from_any<maximum>(source, whole);
  return kind.fn == Fn::min ? code_of<Binary<at_most, Source::literal, DType::f32>>(whole)
                            : code_of<Binary<at_least, Source::literal, DType::f32>>(whole);
}

// --- Runs of links that are common enough to have one function. That spares jumps.

template <typename... Works>
struct Run {
  // Gives the number of links that it has joined.
  static int64_t join(Link* links, int64_t count) {
    const Link* at = links;
    if (count <= int64_t{sizeof...(Works)} || !((at++->code == code_of<Works>(true)) && ...)) return 0;
    links->code = reinterpret_cast<LinkCode>(run_link<true, Works...>);
    return sizeof...(Works);
  }
};

template <auto F, Source From, DType Type = DType::f32>
using With = Binary<F, From, Type>;
template <auto F>
using Literal = With<F, Source::literal>;
using Sums = With<replace, Source::sums>;
using ToFloat = Unary<as_floats>;
using Scale = With<times, Source::columns>;
using Shift = With<add, Source::columns>;
using Round = Unary<narrowed<DType::bf16>>;
template <typename... Before>
using Quantize = Run<Before..., Literal<times>, Literal<at_least>, Literal<at_most>, Unary<zero_nan>,
                     Literal<add>, Store<DType::i8>>;

// A longer run comes before one that it starts with.
constexpr int64_t (*runs[])(Link*, int64_t) = {
    Run<Sums, ToFloat, Scale, Scale, Shift>::join,
    Run<Sums, ToFloat, Scale>::join,
    Run<Sums, ToFloat>::join,
    Run<Sums, Round, Scale, Shift, Round>::join,
    Run<Sums, Round>::join,
    Run<Scale, Shift>::join,
    Run<With<replace, Source::elements, DType::i8>, ToFloat, Literal<times>>::join,
    Quantize<Literal<at_least>>::join,
    Quantize<>::join,
    Run<With<add, Source::elements>, Literal<at_least>, Store<DType::f32>>::join,
    Run<Literal<at_least>, Store<DType::bf16>>::join,
    Run<Round, Store<DType::bf16>>::join,
};

}  // namespace

void join_links(Link* whole, int64_t count) {
  for (int64_t at = 0, joined = 0; at < count; at += joined > 0 ? joined : 1) {
    for (const auto join : runs) {
      joined = join(whole + at, count - at);
      if (joined > 0) break;
    }
  }
}

LinkCode find_link(const LinkKind& kind, bool whole) {
  switch (kind.action) {
    case Action::load:
      if (kind.source < Source::columns) return from_any<replace>(kind.source, whole);
      return by_type(kind.dtype,
                     [&]<DType Type>() { return from_buffer<replace, Type>(kind.source, whole); });
    case Action::unary:
      return kind.dtype == DType::f32 ? find_unary(kind.fn, whole) : nullptr;
    case Action::binary:
    case Action::reversed:
      return find_binary(kind, whole);
    case Action::narrow:
      return by_type(kind.dtype, [&]<DType Type>() { return code_of<Unary<narrowed<Type>>>(whole); });
    case Action::to_float:
      return code_of<Unary<as_floats>>(whole);
    case Action::zero_nan:
      return code_of<Unary<zero_nan>>(whole);
    case Action::save:
      return code_of<Save>(whole);
    case Action::store:
      return by_type(kind.dtype, [&]<DType Type>() { return code_of<Store<Type>>(whole); });
    default:
      return reinterpret_cast<LinkCode>(end_chain);
  }
}

void run_chain(const ChainCall& call) {
  Frame frame;
  frame.addresses = call.addresses;
  frame.rows_ahead = call.rows_ahead;
  frame.columns_ahead = call.columns_ahead;
  const Floats zero = {};
  for (int64_t row = 0; row < call.rows; row += group_rows) {
    for (int64_t column = 0; column < call.columns; column += lanes) {
      frame.sums = static_cast<const char*>(call.sums) + row * sums_pitch + column * sizeof(float);
      frame.rows = call.rows - row;
      frame.columns = call.columns - column;
      const Link* first = frame.rows >= group_rows && frame.columns >= lanes ? call.whole : call.edge;
      reinterpret_cast<Code>(first->code)(first, frame, call.row + row, call.column + column, zero, zero,
                                          zero, zero, zero, zero, zero, zero);
    }
  }
}

}  // namespace kilnrt::cpu::KILNRT_ISA
