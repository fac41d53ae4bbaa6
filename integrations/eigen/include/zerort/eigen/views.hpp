// The engine's tensors as Eigen matrices. Every call here is local.
//
// A tensor's first extent gives the rows and the others the columns. A vector is one row.
#pragma once

#include <Eigen/Core>
#include <type_traits>
#include <utility>

#include "zerort/engine.hpp"
#include "zerort/view.hpp"

namespace zerort::eigen {

template <class T>
using MatrixOf = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Matrix = MatrixOf<float>;
/// A Matrix, or a block of one.
using MatrixRef = Eigen::Ref<const Matrix>;

namespace detail {

/// zerort's name for one of Eigen's number types.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, Eigen::bfloat16>, BFloat16,
                                  std::conditional_t<std::is_same_v<T, Eigen::half>, Float16, T>>;

inline std::pair<Eigen::Index, Eigen::Index> rows_and_columns(const Shape& shape) {
  const auto extents = shape.extents();
  if (extents.size() < 2) return {1, shape.elements()};
  Eigen::Index columns = 1;
  for (const auto extent : extents.subspan(1)) columns *= extent;
  return {extents[0], columns};
}

}  // namespace detail

/// The view's own memory. Throws InputError unless it is on the host and holds T, such as float,
/// Eigen::bfloat16 or Eigen::half.
template <class T, class Void>
auto map(const BasicView<Void>& view) {
  using Mapped = std::conditional_t<std::is_const_v<Void>, const MatrixOf<T>, MatrixOf<T>>;
  Void* data = view.template as<detail::Stored<T>>().data();
  const auto [rows, columns] = detail::rows_and_columns(view.shape());
  return Eigen::Map<Mapped>(static_cast<typename Eigen::Map<Mapped>::PointerType>(data), rows,
                            columns);
}

/// The matrix's own memory, for a collective or a hook.
template <class T>
View view(MatrixOf<T>& matrix) {
  return {matrix.data(), dtype_of<detail::Stored<T>>(), {matrix.rows(), matrix.cols()}};
}

/// Weights to compute with in FP32: the engine's own if they are FP32, and otherwise a copy.
class Weights {
 public:
  explicit Weights(const ConstView& weights) : values_(weights) {
    if (weights.type() == DType::f32) return;
    copy_.resize(1, weights.elements());
    convert(weights, view(copy_));
    values_ = ConstView(copy_.data(), DType::f32, weights.shape());
  }
  Weights(Weights&&) = default;
  Weights& operator=(Weights&&) = default;

  /// Valid while this object lives and the scope is open.
  Eigen::Map<const Matrix> matrix() const { return map<float>(values_); }
  Eigen::Map<const Eigen::RowVectorXf> flat() const { return {matrix().data(), matrix().size()}; }

 private:
  ConstView values_;
  Matrix copy_;
};

/// A gradient to write in FP32: the engine's loan itself if the parameter is FP32, and otherwise a
/// buffer that ready() rounds into the loan, once. Dropping it gives no gradient.
class Loan {
 public:
  Loan(Engine& engine, Parameter parameter, Fill fill = Fill::zeros)
      : engine_(&engine),
        gradient_(engine.gradient(parameter, Fill::uninitialized)),
        values_(gradient_.view()) {
    if (values_.type() != DType::f32) {
      buffer_.resize(1, values_.elements());
      values_ = View(buffer_.data(), DType::f32, values_.shape());
    }
    if (fill == Fill::zeros) flat().setZero();
  }

  /// Valid until ready().
  Eigen::Map<Matrix> matrix() { return map<float>(values_); }
  Eigen::Map<Eigen::RowVectorXf> flat() { return {matrix().data(), matrix().size()}; }

  /// The hook. It may wait for peers.
  void ready() {
    const View loan = gradient_.view();
    if (loan.type() != DType::f32) convert(values_, loan);
    values_ = View(nullptr, DType::f32, {0});
    buffer_ = Matrix();
    engine_->gradient_ready(std::move(gradient_));
  }

 private:
  Engine* engine_;
  Gradient gradient_;
  View values_;
  Matrix buffer_;
};

}  // namespace zerort::eigen
