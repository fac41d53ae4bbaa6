#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "comm/reduction.hpp"
#include "runtime/batch_clock.hpp"
#include "runtime/gradient_buffers.hpp"

namespace zerort {

/// Adds gradients into the FP32 sums, on the reduction stream.
///
/// From stage 2 a shared parameter's gradient goes to its owners a bucket at a time. Any other is
/// added on this rank, and below stage 2 those sums are reduced once, when the step ends. Nothing
/// zeroes a sum: a step's first add replaces it.
class GradientSums {
 public:
  GradientSums(Context& context, const BatchClock& clock, GradientBuffers& buffers);

  const Reduction& reduction() const { return *reduction_; }
  /// Whether this rank adds the parameter's gradients by itself.
  bool added_here(std::size_t parameter) const;
  /// For such a parameter: whether its sum has any of this step's gradients.
  bool started(std::size_t parameter) const { return started_[parameter]; }

  void add_here(std::size_t parameter);
  /// Collective.
  void reduce(std::size_t bucket);
  /// Collective. Completes the sums and their squares.
  void finish_step();
  /// Squares the sums again, after they were changed.
  void square();
  /// Multiplies every finished sum.
  void scale(float factor);
  void start_step();

 private:
  Sum sum_at(std::size_t piece, bool replace, bool with_squares) const;
  void reduce_local_sums();
  void finish_rank_local_sums();

  Context& context_;
  const BatchClock& clock_;
  GradientBuffers& buffers_;
  std::unique_ptr<Reduction> reduction_;
  std::vector<Tag> tags_;  // By bucket.
  std::vector<bool> started_;
  bool squared_ = false;  // Whether the buckets' last reduction took their squares.
};

}  // namespace zerort
