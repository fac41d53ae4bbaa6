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
/// From stage 2 a shared parameter's gradient goes to the holders of its sums, a bucket at a time.
/// Any other is added on this rank. Sums that have only one rank's terms, or one group's, are
/// partial, and go to their owners when the step ends. Nothing zeroes a sum: a step's first add
/// replaces it.
class GradientSums {
 public:
  struct Parts {
    const Job& job;
    const Streams& streams;
    Kernels& kernels;
    const BatchClock& clock;
    ModelState& state;
    GradientBuffers& buffers;
  };

  /// Collective.
  GradientSums(const Parts& parts, Connections& connections);
  /// Local. Again whenever parameters have been frozen or unfrozen.
  void allocate(const Allocator& allocator);

  /// For the start-up log.
  std::string description() const;
  /// What has multiplied the terms of a finished sum.
  double factor() const { return factor_of(each_pass_) * factor_of(each_step_); }
  /// Whether this rank adds the parameter's gradients by itself.
  bool added_here(std::size_t parameter) const;
  /// Whether its sums lack other ranks' terms until the step ends.
  bool partial(std::size_t parameter) const { return each_step_ || added_here(parameter); }
  double partial_factor(std::size_t parameter) const {
    return added_here(parameter) ? 1 : factor_of(each_pass_);
  }
  /// After a micro-batch: whether its sums have been written in this step.
  bool started(std::size_t parameter) const {
    return started_[parameter] || !added_here(parameter);
  }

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
  using Runs = std::span<const SumRun>;

  static double factor_of(const std::unique_ptr<Reduction>& level) {
    return level ? level->factor() : 1;
  }
  bool on_disk() const { return parts_.state.offload().sums == Medium::disk; }
  void with_sums(std::vector<SumRun> sums, const std::function<void(Runs)>& work) {
    parts_.state.with_sums(std::move(sums), parts_.streams.reduce, work);
  }
  const ParameterSpec& spec_of(const SumRun& run) const;
  const void* gradient_of(const SumRun& run) const;
  Sum sum_at(const SumRun& run, bool replace, bool with_squares) const;
  std::vector<SumRun> sums_in_pass(std::size_t bucket, bool replace) const;
  std::vector<SumRun> partial_sums(std::size_t bucket) const;
  std::vector<SumRun> finished_sums(bool (Plan::*has)(const Piece&) const) const;
  void reduce_round(Reduction& level, std::size_t bucket, std::vector<ReducePiece> pieces);
  /// Its pieces, but for those that have been frozen.
  std::vector<std::size_t> pieces_in(std::size_t bucket) const;
  void reduce_partial_sums();
  void gather_sums();
  void finish_rank_local_sums();

  const Parts parts_;
  Communicator& communicator_;
  GradientNorm norm_;
  std::unique_ptr<Reduction> each_pass_;  // Within the group of sums, if there is one.
  std::unique_ptr<Reduction> each_step_;  // Of partial sums, if there are any.
  std::vector<Tag> tags_;                 // By bucket.
  std::vector<bool> started_;
  bool squared_ = false;  // Whether the buckets' last reduction took their squares.
};

}  // namespace zerort
