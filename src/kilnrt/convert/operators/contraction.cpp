// Einsum, and the other products that sum over shared axes.
#include <algorithm>
#include <cctype>
#include <map>

#include "kilnrt/convert/composite.h"
#include "kilnrt/network/grouped.h"

namespace kilnrt {
namespace {

// Letters are their character codes; the axes of an ellipsis count back from -1.
using Labels = std::vector<int>;

// A tensor with a label on each axis.
struct Term {
  Value value;
  Labels labels;

  int axis_of(int label) const { return static_cast<int>(std::ranges::find(labels, label) - labels.begin()); }
  bool has(int label) const { return axis_of(label) < value.rank(); }

  Shape sizes(const Labels& wanted) const {
    Shape result;
    for (const int label : wanted) result.push_back(has(label) ? value.size(axis_of(label)) : 1);
    return result;
  }

  // With its axes in this order, and size 1 for the labels that it lacks.
  Value arranged(const Labels& wanted) const {
    Axes order;
    for (const int label : wanted) {
      if (has(label)) order.push_back(axis_of(label));
    }
    return reshape(permute(value, order), sizes(wanted));
  }
};

Labels joined(Labels a, const Labels& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

bool contains(const Labels& labels, int label) { return std::ranges::count(labels, label) > 0; }

// Takes the diagonal of repeated labels, and drops axes of size 1, which broadcast.
Term simplified(Term term) {
  for (int axis = term.value.rank() - 1; axis >= 0; --axis) {
    const int first = term.axis_of(term.labels[axis]);
    if (first == axis && term.value.size(axis) != 1) continue;
    if (term.value.size(axis) != 1) {
      const Shape shape = with_size(term.value.shape(), axis, 1);
      term.value =
          take_along(term.value, axis, broadcast(positions(term.value.network(), shape, first), shape));
    }
    term.value = squeeze(term.value, axis);
    term.labels.erase(term.labels.begin() + axis);
  }
  return term;
}

Term summed_down_to(const Term& term, const Labels& needed) {
  Axes axes;
  Labels kept;
  for (const int label : term.labels) {
    contains(needed, label) ? kept.push_back(label) : axes.push_back(term.axis_of(label));
  }
  return {Reduction(axes, false).finish(sum(term.value, axes)), kept};
}

Term contract(Term a, Term b, const Labels& needed) {
  a = summed_down_to(a, joined(needed, b.labels));
  b = summed_down_to(b, joined(needed, a.labels));
  Labels batch, rows, inner, columns;
  for (const int label : a.labels)
    (!b.has(label) ? rows : contains(needed, label) ? batch : inner).push_back(label);
  for (const int label : b.labels) {
    if (!a.has(label)) columns.push_back(label);
  }
  const Labels labels = joined(joined(batch, rows), columns);
  if (inner.empty())
    return {map(combiner(Fn::mul, a.value.dtype()), a.arranged(labels), b.arranged(labels)), labels};
  const auto matrix = [&](const Term& term, const Labels& down, const Labels& across) {
    return reshape(term.arranged(joined(joined(batch, down), across)),
                   term.sizes(batch) + Shape{count_of(term.sizes(down)), count_of(term.sizes(across))});
  };
  const Value product = matmul(matrix(a, rows, inner), matrix(b, inner, columns));
  return {reshape(product, a.sizes(batch) + a.sizes(rows) + b.sizes(columns)), labels};
}

// `path` names the pairs to contract, each of whose products joins the end. By default they go from the left.
Value contract_all(std::vector<Term> terms, const Labels& output, const std::vector<int64_t>& path = {}) {
  for (Term& term : terms) term = simplified(term);
  for (size_t step = 0; terms.size() > 1; ++step) {
    const int64_t i = path.empty() ? 0 : path.at(2 * step), j = path.empty() ? 1 : path.at(2 * step + 1);
    const auto [first, second] = std::minmax(i, j);
    refuse_unless(first != second, "the contraction path names an operand twice");
    const Term a = terms.at(first), b = terms.at(second);
    terms.erase(terms.begin() + second);
    terms.erase(terms.begin() + first);
    Labels needed = output;
    for (const Term& term : terms) needed = joined(needed, term.labels);
    terms.insert(path.empty() ? terms.begin() : terms.end(), contract(a, b, needed));
  }
  return summed_down_to(terms.at(0), output).arranged(output);
}

int letter_count(const std::string& text) {
  return static_cast<int>(
      std::ranges::count_if(text, [](unsigned char ch) { return std::isalpha(ch) != 0; }));
}

Labels parse_labels(const std::string& text, int ellipsis_rank) {
  Labels labels;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '.') {
      for (int label = -ellipsis_rank; label < 0; ++label) labels.push_back(label);
      i += 2;
    } else if (text[i] != ' ') {
      labels.push_back(text[i]);
    }
  }
  return labels;
}

Value einsum(const std::string& equation, const Values& operands, const std::vector<int64_t>& path = {}) {
  const size_t arrow = equation.find("->");
  std::istringstream inputs(equation.substr(0, arrow) + ",");
  std::vector<Term> terms;
  std::map<int, int> uses;
  int ellipsis_rank = 0;
  for (std::string text; std::getline(inputs, text, ',');) {
    const Value operand = operands.at(terms.size());
    const int unnamed = operand.rank() - letter_count(text);
    ellipsis_rank = std::max(ellipsis_rank, unnamed);
    terms.push_back({operand, parse_labels(text, unnamed)});
    refuse_unless(terms.back().labels.size() == operand.rank(), "the equation does not fit its operands");
    for (const int label : terms.back().labels) ++uses[label];
  }
  if (arrow != std::string::npos)
    return contract_all(terms, parse_labels(equation.substr(arrow + 2), ellipsis_rank), path);
  Labels output;
  for (const auto& [label, count] : uses) {
    if (label < 0 || count == 1) output.push_back(label);
  }
  return contract_all(terms, output, path);
}

Values promoted(const Call& c, Values operands) {
  for (Value& operand : operands) operand = cast(operand, c.result_dtype());
  return operands;
}

// The two tensor arguments, under a fixed equation.
Converter product(const char* equation) {
  return
      [equation](const Call& c) { return einsum(equation, promoted(c, {c.tensor_at(0), c.tensor_at(1)})); };
}

Value dot_over(const Call& c, const Axes& left, const Axes& right) {
  const Values operands = promoted(c, {c.self(), c.tensor("other")});
  Term a{operands[0], all_axes(operands[0].rank())}, b{operands[1], all_axes(operands[1].rank())};
  for (int& label : b.labels) label += a.value.rank();
  for (size_t i = 0; i < left.size(); ++i) b.labels.at(right.at(i)) = left[i];
  Labels output = joined(a.labels, b.labels);
  std::erase_if(output, [&](int label) { return contains(left, label); });
  return contract_all({a, b}, output);
}

Datum tensor_dot(const Call& c) {
  return dot_over(c, c.axes("dims_self", c.self().rank()), c.axes("dims_other", c.tensor("other").rank()));
}

Datum inner(const Call& c) {
  const int left = c.self().rank(), right = c.tensor("other").rank();
  return left == 0 || right == 0 ? dot_over(c, {}, {}) : dot_over(c, {left - 1}, {right - 1});
}

Datum bilinear(const Call& c) {
  const Value y = einsum("...i,oij,...j->...o", {c.self(), c.tensor("weight"), c.tensor("input2")});
  return c.has("bias") ? y + c.tensor("bias") : y;
}

// The product of three tensors, each of which lacks some of the axes, summed over others.
Datum trilinear(const Call& c) {
  c.ignore({"unroll_dim"});
  const int rank = c.self().rank() + static_cast<int>(c.integers("expand1").size());
  const auto all_but = [&](const std::string& name) {
    Labels labels = all_axes(rank);
    for (const int axis : c.axes(name, rank)) std::erase(labels, axis);
    return labels;
  };
  std::vector<Term> terms;
  for (int i = 1; i <= 3; ++i) terms.push_back({c.tensor(str("i", i)), all_but(str("expand", i))});
  return contract_all(terms, all_but("sumdim"));
}

// beta * self + alpha * the product of the next two arguments.
Converter added_product(const char* equation, bool by_blas = true) {
  return [=](const Call& c) {
    const auto operand = [&](size_t position) {
      return widen(cast(c.tensor_at(position), c.result_dtype()));
    };
    return scaled_sum(c, operand(0), einsum(equation, {operand(1), operand(2)}), by_blas);
  };
}

Datum grouped_product(const Call& c) {
  const Value x = c.self(), matrices = c.tensor_at(1), ends = c.tensor("offs");
  refuse_unless(x.rank() == 2 && matrices.rank() == 3,
                "only a matrix times a stack of matrices is supported");
  return select(unsqueeze(is_in_a_group(ends, x.size(0)), 1), grouped_matmul(x, matrices, ends), 0);
}

Datum kronecker(const Call& c) {
  const Values operands = promoted(c, {c.self(), c.tensor("other")});
  const Value a = operands[0], b = operands[1];
  Shape outer, inner, shape;
  for (int axis = -std::max(a.rank(), b.rank()); axis < 0; ++axis) {
    const Expr m = -axis <= a.rank() ? a.size(axis) : 1, n = -axis <= b.rank() ? b.size(axis) : 1;
    outer = outer + Shape{m, 1};
    inner = inner + Shape{1, n};
    shape.push_back(m * n);
  }
  return reshape(map(combiner(Fn::mul, a.dtype()), reshape(a, outer), reshape(b, inner)), shape);
}

Datum cross(const Call& c) {
  const Shape shape = broadcast_shapes(c.self().shape(), c.tensor("other").shape());
  const Value a = broadcast(widen(c.self()), shape), b = broadcast(widen(c.tensor("other")), shape);
  // torch.cross takes the first axis of size 3, and torch.linalg.cross the last axis.
  const bool searches = c.node().target.starts_with("aten.cross");
  const int axis = c.axis("dim", a.rank(), searches ? std::ranges::find(shape, Expr(3)) - shape.begin() : -1);
  const auto at = [&](Value x, int i) { return slice(x, axis, i % 3, 1); };
  Values parts;
  for (int i = 0; i < 3; ++i) parts.push_back(at(a, i + 1) * at(b, i + 2) - at(a, i + 2) * at(b, i + 1));
  return cast(concat(parts, axis), c.result_dtype());
}

Value vector_dot(const Call& c, Value x) {
  const Value products = x * cast(c.tensor("y"), x.dtype());
  return sum_over(at_least_1d(products), c.axis("dim", products.rank(), -1));
}

// In the order that takes the fewest multiplications, as in eager: another may overflow.
Value chain_product(const Values& factors) {
  const auto count = static_cast<int>(factors.size());
  // Factor i has sizes[i] rows. A vector at either end is a row or a column.
  Shape sizes = {factors[0].rank() == 1 ? 1 : factors[0].size(0)};
  for (const Value x : factors) sizes.push_back(x.rank() == 1 && sizes.size() > 1 ? 1 : x.size(-1));
  if (!is_static(sizes)) {
    Value result = widen(factors[0]);
    for (int i = 1; i < count; ++i) result = matrix_product(result, widen(factors[i]));
    return cast(result, factors[0].dtype());
  }
  struct Split {
    double cost = 0;
    int after = 0;
  };
  std::vector best(count, std::vector<Split>(count));
  const auto size = [&](int i) { return static_cast<double>(sizes[i].value()); };
  for (int last = 1; last < count; ++last) {
    for (int first = last - 1; first >= 0; --first) {
      for (int i = first; i < last; ++i) {
        const double cost =
            best[first][i].cost + best[i + 1][last].cost + size(first) * size(i + 1) * size(last + 1);
        // Eager breaks a tie to the left for three factors, and to the right for more.
        const double least = best[first][last].cost;
        if (i == first || cost < least || (cost == least && count == 3)) best[first][last] = {cost, i};
      }
    }
  }
  const std::function<Value(int, int)> product = [&](int first, int last) {
    const int i = best[first][last].after;
    return first == last ? factors[first] : matrix_product(product(first, i), product(i + 1, last));
  };
  return product(0, count - 1);
}

Datum chain(const Call& c) {
  const Values factors = c.tensors(c.has("matrices") ? "matrices" : "tensors");
  refuse_unless(!factors.empty(), "the list is empty");
  return chain_product(factors);
}

Datum vandermonde(const Call& c) {
  const Value x = at_least_1d(cast(c.self(), c.result_dtype()));
  return map(Fn::pow, unsqueeze(x, -1), cast(iota(c.network(), c.size("N", x.size(-1))), x.dtype()));
}

}  // namespace

Rows contraction_converters() {
  return {
      {"einsum",
       [](const Call& c) {
         return einsum(c.text("equation"), promoted(c, c.tensors("tensors")), c.integers("path"));
       }},
      {"tensordot", tensor_dot},
      {"inner", inner},
      {"outer ger", product("i,j->ij")},
      {"bilinear", bilinear},
      {"_trilinear", trilinear},
      {"addmv", added_product("ij,j->i")},
      {"addbmm", added_product("bij,bjk->ik")},
      {"addr", added_product("i,j->ij", false)},
      {"_grouped_mm transformers::grouped_mm_fallback", grouped_product},
      {"kron", kronecker},
      {"cross linalg_cross", cross},
      {"linalg_vecdot", widening(vector_dot)},
      {"linalg_multi_dot chain_matmul", chain},

      {"linalg_vander", vandermonde},
  };
}

}  // namespace kilnrt
