#include "gpt/model/embeddings.hpp"

namespace gpt {
namespace {

/// One row of a table, which is too large to convert whole for the sake of a few.
Weights table_row(const zerort::ConstView& table, std::int64_t row) {
  const std::int64_t width = table.shape().extents()[1];
  const auto* start = static_cast<const std::byte*>(table.address());
  return Weights({start + row * width * size_of(table.type()), table.type(), {width}});
}

}  // namespace

Embeddings::Embeddings(Parameters& parameters, const Architecture& architecture)
    : unit_(parameters.begin_unit("embeddings")),
      token_table_(
          parameters.add("transformer.wte.weight", {architecture.vocabulary, architecture.width})),
      position_table_(
          parameters.add("transformer.wpe.weight", {architecture.positions, architecture.width})),
      width_(architecture.width) {}

Matrix Embeddings::forward(const Scope& scope, std::span<const Token> tokens,
                           Eigen::Index length) const {
  const zerort::ConstView token_table = scope[token_table_];
  const zerort::ConstView position_table = scope[position_table_];
  Matrix x(std::ssize(tokens), width_);
  for (Eigen::Index row = 0; row < x.rows(); ++row) {
    x.row(row) =
        table_row(token_table, tokens[row]).flat() + table_row(position_table, row % length).flat();
  }
  return x;
}

void Embeddings::backward(Engine& engine, const Batch& batch, const Matrix& dx,
                          Loan d_table) const {
  Loan d_positions(engine, position_table_);
  for (Eigen::Index row = 0; row < dx.rows(); ++row) {
    d_positions.matrix().row(row % batch.length) += dx.row(row);
    d_table.matrix().row(batch.inputs[row]) += dx.row(row);
  }
  d_positions.ready();
  d_table.ready();
}

}  // namespace gpt
