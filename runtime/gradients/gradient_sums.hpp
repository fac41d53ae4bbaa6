#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "comm/reduction/reduction.hpp"
#include "memory/state/model_state.hpp"
#include "optimizer/gradient_norm.hpp"
#include "runtime/gradients/gradient_buffers.hpp"
#include "runtime/step/batch_clock.hpp"

namespace zerort {

/// Adds gradients into the FP32 sums, on the reduction stream.
///
/// From stage 2 a shared parameter's gradient goes to its owners a bucket at a time. Any other is
/// added on this rank, and below stage 2 those sums are reduced once, when the step ends. Nothing
/// zeroes a sum: a step's first add replaces it.
class GradientSums {
 public:
  struct Parts {
    const Job& job;
    const Streams& streams;
    Kernels& kernels;
    const BatchClock& clock;
    const ModelState& state;
    GradientBuffers& buffers;
  };

  /// Collective.
  GradientSums(const Parts& parts, Connections& connections, const Allocator& allocator);
  void allocate(const Allocator& allocator);

  const Reduction& reduction() const { return *reduction_; }
  /// Whether this rank adds the parameter's gradients by itself.
  bool added_here(std::size_t parameter) const;
  /// For such a parameter: whether its sum has any of this step's gradients.
  bool started(std::size_t parameter) const { return started_[parameter]; }

  void add_here(std::size_t parameter);
  /// Collective. `again` says that the micro-batch has had an earlier backward pass.
  void reduce(std::size_t bucket, bool again);
  /// Collective. Completes the sums and their squares.
  void finish_step();
  /// This rank's part of the squared norm. It waits for the reduction stream.
  ExactSum own_squares() const {
    return norm_.total(parts_.streams.device, parts_.kernels, parts_.streams.reduce);
  }
  /// Squares the sums again, after they were changed.
  void square();
  /// Multiplies every finished sum.
  void scale(float factor);
  void start_step();

 private:
  Sum sum_at(std::size_t piece, bool replace, bool with_squares) const;
  void reduce_local_sums();
  void finish_rank_local_sums();

  const Parts parts_;
  Communicator& communicator_;
  GradientNorm norm_;
  std::unique_ptr<Reduction> reduction_;
  std::vector<Tag> tags_;  // By bucket.
  std::vector<bool> started_;
  bool squared_ = false;  // Whether the buckets' last reduction took their squares.
};

}  // namespace zerort
