// Factorisations, inverses and linear systems of the small matrices of geometry code. Elimination is
// unrolled: each of its steps works on the whole batch at once.
#include "kilnrt/convert/composite.h"
#include "kilnrt/convert/layout.h"

namespace kilnrt {
namespace {

int64_t steps_for(const Expr& size) {
  constexpr int64_t largest = 32;
  refuse_unless(size.is_constant() && size.value() <= largest, "the matrices must have a fixed size of ",
                largest, " at most, not ", size);
  return size.value();
}

Shape batch_of(Value a) { return sub_shape(a.shape(), 0, -2); }
Value rows_of(Value a) { return positions(a.network(), a.shape(), -2); }
Value columns_of(Value a) { return positions(a.network(), a.shape(), -1); }
Value row(Value a, int64_t k) { return slice(a, -2, k, 1); }
Value column(Value a, int64_t k) { return slice(a, -1, k, 1); }
Value transposed(Value a, bool wanted = true) { return wanted ? transpose(a, -2, -1) : a; }
Value identity_like(Value a) { return broadcast(cast(eq(rows_of(a), columns_of(a)), a.dtype()), a.shape()); }

// Row i of the result is row order[i] of a.
Value reordered(Value a, Value order) {
  const Shape shape = broadcast_shapes(a.shape(), order.shape());
  return take_along(broadcast(a, shape), -2, broadcast(order, shape));
}

// As a column.
Value diagonal_of(Value a) { return take_along(a, -1, broadcast(rows_of(a), with_size(a.shape(), -1, 1))); }

Value exchange(Value rows, int64_t k, Value other) {
  return select(eq(rows, k), other, select(eq(rows, other), k, rows));
}

// LAPACK's report on a column of flags: the place of the first that is set, from 1, or else 0.
Value first_failure(Value failed) {
  const Value none = size_like(rows_of(failed), failed.size(-2) + 1);
  const Value first = reduce(Fn::min, select(failed, rows_of(failed) + 1, none), {failed.rank() - 2});
  return cast(reshape(select(lt(first, none), first, 0), batch_of(failed)), DType::i32);
}

// --- LU

struct Lu {
  Value factors;  // L below the diagonal and U from it on
  Value pivots;   // a column: the row that each was exchanged with

  // The row of the matrix that each row of L U is.
  Value order() const {
    Value order = broadcast(rows_of(factors), with_size(factors.shape(), -1, 1));
    for (int64_t k = steps_for(pivots.size(-2)); k-- > 0;) order = exchange(order, k, row(pivots, k));
    return order;
  }
  Value diagonal() const { return diagonal_of(slice(slice(factors, -2, 0, rank()), -1, 0, rank())); }
  Expr rank() const { return pivots.size(-2); }
  Value info() const { return first_failure(eq(diagonal(), 0)); }
  Value lapack_pivots() const { return cast(squeeze(pivots, -1) + 1, DType::i32); }
};

Lu factor_lu(Value a, bool pivoting = true) {
  const int64_t steps = steps_for(min(a.size(-2), a.size(-1)));
  const Value rows = rows_of(a), columns = columns_of(a);
  Values pivots = {full(a.network(), 0, DType::i64, batch_of(a) + Shape{0, 1})};
  for (int64_t k = 0; k < steps; ++k) {
    const Value candidates = slice(column(a, k), -2, k, pivoting ? a.size(-2) - k : 1);
    pivots.push_back(broadcast(position_of_extreme(Fn::max, abs(candidates), a.rank() - 2) + k,
                               batch_of(a) + Shape{1, 1}));
    a = reordered(a, exchange(rows, k, pivots.back()));
    const Value pivot = column(row(a, k), k), ratios = column(a, k) / select(eq(pivot, 0), 1, pivot);
    a = select(gt(rows, k) & ge(columns, k), select(eq(columns, k), ratios, a - ratios * row(a, k)), a);
  }
  if (steps > 0) pivots.erase(pivots.begin());
  return {a, concat(pivots, -2)};
}

Lu given_lu(Value factors, Value pivots) { return {factors, unsqueeze(cast(pivots, DType::i64) - 1, -1)}; }

// The x with t x = b. Only one triangle of t is read, and its diagonal only if that is not taken as ones.
Value substitute(Value t, Value b, bool upper, bool unit = false) {
  b = broadcast(b, broadcast_shapes(batch_of(t), batch_of(b)) + sub_shape(b.shape(), -2));
  const int64_t steps = steps_for(t.size(-1));
  const Value rows = rows_of(b);
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t k = upper ? steps - 1 - step : step;
    const Value x = unit ? row(b, k) : row(b, k) / column(row(t, k), k);
    b = select(eq(rows, k), x, select(upper ? lt(rows, k) : gt(rows, k), b - column(t, k) * x, b));
  }
  return b;
}

// The rows that undo `order`.
Value inverse_order(Value order) { return sort_positions(order, -2, false, order.size(-2)); }

Value solve(const Lu& lu, Value b, bool of_transpose = false) {
  if (!of_transpose)
    return substitute(lu.factors, substitute(lu.factors, reordered(b, lu.order()), false, true), true);
  const Value t = transposed(lu.factors);
  return reordered(substitute(t, substitute(t, b, false), true, true), inverse_order(lu.order()));
}

// P, L and U.
Values unpack(const Lu& lu) {
  const Value a = lu.factors, lower = slice(a, -1, 0, lu.rank()), upper = slice(a, -2, 0, lu.rank());
  const Value order = transposed(lu.order());
  return {cast(eq(transposed(columns_of(order)), order), a.dtype()),
          select(gt(rows_of(lower), columns_of(lower)), lower, identity_like(lower)),
          select(le(rows_of(upper), columns_of(upper)), upper, 0)};
}

// The forms whose names end in _ex report a failure rather than raise it, unless they are asked to.
Value checked(const Call& c, Value info, const char* problem) {
  if (c.flag("check_errors", !plain_name(c.node()).ends_with("_ex")))
    check(eq(info, 0), str(plain_name(c.node()), ": a matrix is ", problem));
  return info;
}

Datum lu_factor(const Call& c) {
  const Lu lu = factor_lu(c.self(), c.flag("pivot", true));
  return Values{lu.factors, lu.lapack_pivots(), checked(c, lu.info(), "singular")};
}

Datum lu_unpack(const Call& c) {
  Values parts = unpack(given_lu(c.tensor_at(0), c.tensor_at(1)));
  const Value none = full(c.network(), 0, parts[0].dtype(), {0});
  if (!c.flag("unpack_pivots", true)) parts[0] = none;
  if (!c.flag("unpack_data", true)) parts[1] = parts[2] = none;
  return parts;
}

Values invert(const Call& c, Value a) {
  const Lu lu = factor_lu(a);
  return {solve(lu, identity_like(a)), checked(c, lu.info(), "singular")};
}

// The result, and then as lu_factor.
Values solve_system(const Call& c, Value a, Value b) {
  const bool is_vector = b.rank() == 1 || b.shape() == sub_shape(a.shape(), 0, -1),
             left = c.flag("left", true);
  const Lu lu = factor_lu(a);
  const Value x = transposed(solve(lu, transposed(is_vector ? unsqueeze(b, -1) : b, !left), !left), !left);
  return {is_vector ? squeeze(x, -1) : x, Value(), Value(), checked(c, lu.info(), "singular")};
}

Datum linear_system(const Call& c) {
  const Values results = solve_system(c, c.tensor_at(0), c.tensor_at(1));
  return plain_name(c.node()) == "linalg_solve_ex" ? Values{results[0], results[3]} : results;
}

Datum lu_system(const Call& c) {
  const bool left = c.flag("left", true);
  const Lu lu = given_lu(c.tensor_at(0), c.tensor_at(1));
  return transposed(solve(lu, transposed(c.tensor_at(2), !left), c.flag("adjoint") == left), !left);
}

Datum triangular_system(const Call& c) {
  const bool left = c.flag("left", true);
  return transposed(substitute(transposed(c.self(), !left), transposed(c.tensor("B"), !left),
                               c.flag("upper") == left, c.flag("unitriangular")),
                    !left);
}

Datum old_triangular_system(const Call& c) {
  const bool flips = c.flag("transpose");
  const Value a = c.tensor("A");
  const Value x =
      substitute(transposed(a, flips), c.self(), c.flag("upper", true) != flips, c.flag("unitriangular"));
  return Values{x, broadcast(a, batch_of(x) + sub_shape(a.shape(), -2))};
}

Datum tensor_inverse(const Call& c) {
  const Shape& shape = c.self().shape();
  const int split = static_cast<int>(c.integer("ind", 2));
  const Expr n = count_of(sub_shape(shape, split));
  return reshape(invert(c, reshape(c.self(), {n, n}))[0],
                 sub_shape(shape, split) + sub_shape(shape, 0, split));
}

Datum tensor_system(const Call& c) {
  const Value b = c.tensor("other");
  Axes order = all_axes(c.self().rank());
  for (const int axis : c.axes("dims", c.self().rank())) {
    std::erase(order, axis);
    order.push_back(axis);
  }
  const Value a = permute(c.self(), order);
  const Expr n = count_of(b.shape());
  return reshape(solve_system(c, reshape(a, {n, n}), flatten(b))[0], sub_shape(a.shape(), b.rank()));
}

Datum matrix_power(const Call& c) {
  const int64_t n = c.integer("n");
  Value power = n < 0 ? invert(c, c.self())[0] : c.self(), result;
  for (int64_t exponent = n; exponent != 0; exponent /= 2) {
    if (exponent % 2 != 0) result = result ? matmul(result, power) : power;
    if (exponent / 2 != 0) power = matmul(power, power);
  }
  return result ? result : identity_like(power);
}

// --- Determinants

// The numbers whose product is the determinant, as a column.
Value determinant_factors(Value a) {
  const Lu lu = factor_lu(a);
  return select(eq(lu.pivots, rows_of(a)), lu.diagonal(), -lu.diagonal());
}

Value over_rows(Fn fn, Value x) { return reshape(reduce(fn, x, {x.rank() - 2}), batch_of(x)); }

Values signed_logarithm(const Call& c) {
  const Value d = determinant_factors(c.self());
  const Value signs = cast(gt(d, 0), d.dtype()) - cast(lt(d, 0), d.dtype());
  return {over_rows(Fn::mul, signs), over_rows(Fn::add, log(abs(d)))};
}

Datum log_determinant(const Call& c) {
  const Values parts = signed_logarithm(c);
  return select(lt(parts[0], 0), NAN, parts[1]);
}

// --- Cholesky

Datum cholesky(const Call& c) {
  Value a = transposed(c.self(), c.flag("upper"));
  const Value rows = rows_of(a), columns = columns_of(a);
  for (int64_t k = 0; k < steps_for(a.size(-1)); ++k) {
    const Value root = sqrt(column(row(a, k), k)), l = select(eq(rows, k), root, column(a, k) / root);
    a = select(eq(columns, k), l, select(gt(columns, k), a - l * transposed(l), a));
  }
  const Value info = checked(c, first_failure(~gt(diagonal_of(a), 0)), "not positive-definite");
  return Values{transposed(select(ge(rows, columns), a, 0), c.flag("upper")), info};
}

Value cholesky_system(const Call& c, Value factor, Value b) {
  const Value lower = transposed(factor, c.flag("upper"));
  return substitute(transposed(lower), substitute(lower, b, false), true);
}

Datum cholesky_inverse(const Call& c) {
  checked(c, first_failure(eq(diagonal_of(c.self()), 0)), "singular");
  return cholesky_system(c, c.self(), identity_like(c.self()));
}

// --- QR, with LAPACK's reflections and so with its signs

// Reflection k is I - tau[k] v v', where v is 1 in row k and column k of `vectors` below that.
struct Reflections {
  Value vectors, tau;

  // Q b, or its transpose times b.
  Value times(Value b, bool transpose = false) const {
    const int64_t steps = steps_for(tau.size(-1));
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t k = transpose ? step : steps - 1 - step;
      b = reflect(b, column(vectors, k), column(unsqueeze(tau, -2), k), k);
    }
    return b;
  }

  Value first_columns(const Expr& count) const {
    return times(identity_like(full(tau.network(), 0, tau.dtype(), with_size(vectors.shape(), -1, count))));
  }

  static Value reflect(Value b, Value below, Value tau, int64_t k) {
    const Value rows = rows_of(below), v = select(gt(rows, k), below, cast(eq(rows, k), b.dtype()));
    return b - tau * v * sum(v * b, {b.rank() - 2});
  }
};

// R is on and above the diagonal of the vectors.
Reflections factor_qr(Value a) {
  const Value rows = rows_of(a), columns = columns_of(a);
  const Axes down = {a.rank() - 2};
  Values taus;
  for (int64_t k = 0; k < steps_for(min(a.size(-2), a.size(-1))); ++k) {
    const Value head = column(row(a, k), k), tail = select(gt(rows, k), column(a, k), 0);
    const Value largest = reduce(Fn::max, abs(tail), down), is_done = eq(largest, 0);
    const Value scale = maximum(largest, abs(head));
    const Value length = scale * sqrt(square(head / scale) + sum(square(tail / scale), down));
    const Value image = select(is_done, head, -copy_sign(length, head));
    const Value v = select(is_done, 0, tail / (head - image)),
                tau = select(is_done, 0, (image - head) / image);
    a = select(gt(columns, k), Reflections::reflect(a, v, tau, k),
               select(eq(columns, k) & ge(rows, k), select(eq(rows, k), image, v), a));
    taus.push_back(squeeze(tau, -1));
  }
  return {a, taus.empty() ? full(a.network(), 0, a.dtype(), batch_of(a) + Shape{0}) : concat(taus, -1)};
}

Datum qr(const Call& c) {
  const std::string mode = c.text("mode", c.flag("some", true) ? "reduced" : "complete");
  const Reflections h = factor_qr(c.self());
  const Expr count = mode == "complete" ? h.vectors.size(-2) : h.tau.size(-1);
  const Value r = slice(h.vectors, -2, 0, count);
  return Values{mode == "r" ? full(c.network(), 0, r.dtype(), {0}) : h.first_columns(count),
                select(le(rows_of(r), columns_of(r)), r, 0)};
}

Datum reflections(const Call& c) {
  const Reflections h = factor_qr(c.self());
  return Values{h.vectors, h.tau};
}

Datum householder_product(const Call& c) {
  return Reflections{c.self(), c.tensor_at(1)}.first_columns(c.self().size(-1));
}

Datum times_q(const Call& c) {
  const bool left = c.flag("left", true);
  const Reflections h{c.self(), c.tensor_at(1)};
  return transposed(h.times(transposed(c.tensor_at(2), !left), c.flag("transpose") == left), !left);
}

}  // namespace

Rows linalg_converters() {
  return {
      {"linalg_lu_factor linalg_lu_factor_ex", lu_factor},
      {"linalg_lu", [](const Call& c) { return unpack(factor_lu(c.self(), c.flag("pivot", true))); }},
      {"lu_unpack", lu_unpack},
      {"linalg_inv linalg_inv_ex inverse", [](const Call& c) { return invert(c, c.self()); }},
      {"linalg_tensorinv", tensor_inverse},
      {"linalg_tensorsolve", tensor_system},
      {"linalg_matrix_power matrix_power", matrix_power},
      {"linalg_solve linalg_solve_ex _linalg_solve_ex", linear_system},
      {"linalg_lu_solve", lu_system},
      {"lu_solve", [](const Call& c) { return solve(given_lu(c.tensor_at(1), c.tensor_at(2)), c.self()); }},
      {"linalg_solve_triangular", triangular_system},
      {"triangular_solve", old_triangular_system},
      {"det linalg_det _linalg_det",
       [](const Call& c) { return over_rows(Fn::mul, determinant_factors(c.self())); }},
      {"slogdet linalg_slogdet _linalg_slogdet", signed_logarithm},
      {"logdet", log_determinant},
      {"cholesky linalg_cholesky linalg_cholesky_ex", cholesky},
      {"cholesky_solve", [](const Call& c) { return cholesky_system(c, c.tensor("input2"), c.self()); }},
      {"cholesky_inverse", cholesky_inverse},
      {"qr linalg_qr", qr},
      {"geqrf", reflections},
      {"orgqr linalg_householder_product", householder_product},
      {"ormqr", times_q},
  };
}

}  // namespace kilnrt
