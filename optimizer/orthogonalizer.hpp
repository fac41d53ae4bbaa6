#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "optimizer/parts.hpp"

namespace zerort {

/// Whether Muon updates the parameter itself, or leaves it to AdamW.
bool muon_takes(const ParameterSpec& parameter);

/// Muon's Newton-Schulz iteration, on matrices whose pieces are in the ranks' gradient sums.
///
/// It goes in rounds: each rank gathers one matrix, works on it and hands the pieces back. Matrices
/// are taken in order of cost, so that the ranks of a round finish together.
class Orthogonalizer {
 public:
  struct Matrix {
    std::size_t parameter;
    double norm;
  };

  /// Collective.
  explicit Orthogonalizer(const OptimizerParts& parts);
  /// Local.
  void allocate(const Allocate& device_memory);

  /// Collective, with the same shared parameters on every rank.
  void orthogonalize(std::vector<Matrix> matrices, Stream stream);
  /// What gives the step of a tall matrix the size that a square one's has.
  double step_scale(std::size_t parameter) const;

 private:
  void run_round(std::span<const Matrix> round, Stream stream);
  std::vector<SumRun> sums_of(std::span<const Matrix> round, bool returning) const;
  void run_alone(const Matrix& matrix, Stream stream);
  /// Takes the matrix at `values_`, and returns where its result is.
  const float* iterate(const Matrix& matrix, Stream stream);

  const OptimizerParts& parts_;
  std::unique_ptr<MatrixKernels> matrices_;
  /// Null unless a matrix is tensor-sharded.
  Communicator* tensor_group_ = nullptr;
  Buffer workspace_;
  float* values_ = nullptr;
};

}  // namespace zerort
