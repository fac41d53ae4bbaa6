#include "tests/optimizer/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace zerort::test {
namespace {

struct Dense {
  std::size_t rows;
  std::size_t columns;
  Doubles values = Doubles(rows * columns);

  Dense transposed() const {
    Dense result{columns, rows};
    for (std::size_t i = 0; i < values.size(); ++i) {
      result.values[i % columns * rows + i / columns] = values[i];
    }
    return result;
  }

  Dense operator*(const Dense& other) const {
    Dense result{rows, other.columns};
    for (std::size_t i = 0; i < values.size(); ++i) {
      double* to = &result.values[i / columns * other.columns];
      const double* from = &other.values[i % columns * other.columns];
      const double factor = values[i];
      for (std::size_t j = 0; j < other.columns; ++j) to[j] += factor * from[j];
    }
    return result;
  }
};

Dense blend(double a, Dense x, double b, const Dense& y) {
  for (std::size_t i = 0; i < x.values.size(); ++i) x.values[i] = a * x.values[i] + b * y.values[i];
  return x;
}

Dense newton_schulz(Dense x) {
  const bool tall = x.rows > x.columns;
  if (tall) x = x.transposed();
  x = blend(1 / (norm_of(x.values) + 1e-7), x, 0, x);
  for (int i = 0; i < 5; ++i) {
    const Dense a = x * x.transposed();
    x = blend(3.4445, x, 1, blend(-4.775, a, 2.0315, a * a) * x);
  }
  return tall ? x.transposed() : x;
}

void follow_moments(ReferenceTensor& x, const Recipe& r, const Doubles& g) {
  for (std::size_t i = 0; i < g.size(); ++i) {
    x.m[i] = r.beta1 * x.m[i] + (1 - r.beta1) * g[i];
    x.v[i] = r.beta2 * x.v[i] + (1 - r.beta2) * g[i] * g[i];
  }
}

void adamw(ReferenceTensor& x, const Recipe& r, const Doubles& g) {
  follow_moments(x, r, g);
  for (std::size_t i = 0; i < g.size(); ++i) {
    const double m = x.m[i] / (1 - std::pow(r.beta1, x.t));
    const double v = x.v[i] / (1 - std::pow(r.beta2, x.t));
    x.p[i] -= r.lr * (m / (std::sqrt(v) + r.eps) + r.weight_decay * x.p[i]);
  }
}

void adagrad(ReferenceTensor& x, const Recipe& r, const Doubles& g) {
  for (std::size_t i = 0; i < g.size(); ++i) {
    const double decayed = g[i] + r.weight_decay * x.p[i];
    x.m[i] += decayed * decayed;
    x.p[i] -= r.lr * decayed / (std::sqrt(x.m[i]) + r.eps);
  }
}

void lion(ReferenceTensor& x, const Recipe& r, const Doubles& g) {
  for (std::size_t i = 0; i < g.size(); ++i) {
    const double mix = r.beta1 * x.m[i] + (1 - r.beta1) * g[i];
    x.p[i] = x.p[i] * (1 - r.lr * r.weight_decay) - (mix == 0 ? 0 : std::copysign(r.lr, mix));
    x.m[i] = r.beta2 * x.m[i] + (1 - r.beta2) * g[i];
  }
}

void lamb(ReferenceTensor& x, const Recipe& r, const Doubles& g) {
  follow_moments(x, r, g);
  Doubles u(g.size());
  for (std::size_t i = 0; i < g.size(); ++i) {
    u[i] = x.m[i] / (std::sqrt(x.v[i]) + r.eps) + r.weight_decay * x.p[i];
  }
  double rate = r.lr;
  if (r.bias_correction) {
    rate *= std::sqrt(1 - std::pow(r.beta2, x.t)) / (1 - std::pow(r.beta1, x.t));
  }
  if (norm_of(x.p) != 0 && norm_of(u) != 0) {
    rate *= std::max(r.min_coeff, std::min(r.max_coeff, norm_of(x.p) / norm_of(u)));
  }
  for (std::size_t i = 0; i < g.size(); ++i) x.p[i] -= rate * u[i];
}

void muon(ReferenceTensor& x, const Recipe& r, const Doubles& g) {
  const auto rows = static_cast<std::size_t>(x.extents.front());
  Dense update{rows, g.size() / rows};
  for (std::size_t i = 0; i < g.size(); ++i) {
    x.m[i] = r.momentum * x.m[i] + (1 - r.momentum) * g[i];
    update.values[i] = (1 - r.momentum) * g[i] + r.momentum * x.m[i];
  }
  update = newton_schulz(update);
  const double tallness =
      static_cast<double>(x.extents.end()[-2]) / static_cast<double>(x.extents.back());
  for (std::size_t i = 0; i < g.size(); ++i) {
    x.p[i] = x.p[i] * (1 - r.lr * r.weight_decay) -
             r.lr * std::sqrt(std::max(1.0, tallness)) * update.values[i];
  }
}

}  // namespace

void ReferenceTensor::update(const Recipe& recipe, const Doubles& g) {
  ++t;
  if (recipe.type == "AdamW") adamw(*this, recipe, g);
  if (recipe.type == "Adagrad") adagrad(*this, recipe, g);
  if (recipe.type == "Lion") lion(*this, recipe, g);
  if (recipe.type == "Lamb") lamb(*this, recipe, g);
  if (recipe.type == "Muon") muon(*this, recipe, g);
}

double norm_of(const Doubles& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

}  // namespace zerort::test
