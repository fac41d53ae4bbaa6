#include "runtime/gradients/gradient_sums.hpp"

#include <utility>

#include "base/fail.hpp"

namespace zerort {

GradientSums::GradientSums(const Parts& parts, Connections& connections, const Allocator& allocator)
    : parts_(parts),
      communicator_(connections.communicator(parts.job.groups.data)),
      norm_(parts.job.model, parts.job.plan),
      reduction_(make_reduction(
          parts.job.settings,
          {connections, connections.transport(parts.job.groups.data), parts.streams.device,
           parts.kernels, allocator(MemoryKind::peer_visible, "reduction buffers"),
           parts.job.plan.largest_share()})),
      started_(parts.job.model.parameters.size()) {
  for (const Bucket& bucket : parts.job.plan.buckets()) {
    tags_.push_back(fmt::format("the reduction of bucket {} (from '{}')", tags_.size(),
                                parts.job.model.parameters[bucket.parameters.front()].name));
  }
}

void GradientSums::allocate(const Allocator& allocator) {
  norm_.allocate(allocator(MemoryKind::device, "gradient sums"),
                 allocator(MemoryKind::pinned, "gradient sums"));
}

bool GradientSums::added_here(std::size_t parameter) const {
  return !parts_.job.groups.sums || parts_.job.plan.buckets_of(parameter).size() == 0;
}

void GradientSums::add_here(std::size_t parameter) {
  const ParameterSpec& spec = parts_.job.model.parameters[parameter];
  if (spec.elements() > 0) {
    const Sum sum = sum_at(parts_.job.plan.pieces_of(parameter).first, !started_[parameter], false);
    parts_.kernels.accumulate({{parts_.buffers.held(parameter), spec.type(), spec.elements(), sum}},
                              parts_.streams.reduce);
  }
  started_[parameter] = true;
  parts_.buffers.read_last(parameter);
}

void GradientSums::reduce(std::size_t bucket, bool again) {
  const Plan& plan = parts_.job.plan;
  squared_ = parts_.clock.last_round();
  std::vector<ReducePiece> pieces;
  pieces.reserve(plan.buckets()[bucket].pieces.size());
  for (const std::size_t index : plan.buckets()[bucket].pieces) {
    const Piece& piece = plan.pieces()[index];
    const DType type = parts_.job.model.parameters[piece.parameter].type();
    pieces.push_back({piece.owner, type, piece.count,
                      advance(parts_.buffers.held(piece.parameter), type, piece.offset),
                      sum_at(index, parts_.clock.first_round() && !again, squared_)});
  }
  reduction_->reduce(tags_[bucket], std::move(pieces), parts_.streams.reduce);
  // The queue keeps a parameter's buckets in their order.
  for (const std::size_t parameter : plan.buckets()[bucket].parameters) {
    if (plan.buckets_of(parameter).last == bucket + 1) parts_.buffers.read_last(parameter);
  }
}

void GradientSums::finish_step() {
  finish_rank_local_sums();
  if (!parts_.job.groups.sums) {
    reduce_local_sums();
  } else if (!squared_) {
    square();
  }
}

void GradientSums::square() {
  std::vector<AccumulateTask> tasks;
  for (std::size_t index = 0; index < parts_.job.plan.pieces().size(); ++index) {
    const Piece& piece = parts_.job.plan.pieces()[index];
    if (parts_.job.plan.owns(piece) && parts_.state.sum(index) != nullptr) {
      tasks.push_back({nullptr, DType::f32, piece.count, sum_at(index, false, true)});
    }
  }
  parts_.kernels.accumulate(std::move(tasks), parts_.streams.reduce);
}

void GradientSums::scale(float factor) {
  std::vector<ConvertTask> tasks;
  for (std::size_t index = 0; index < parts_.job.plan.pieces().size(); ++index) {
    void* sum = parts_.state.sum(index);
    if (sum == nullptr || !parts_.job.plan.holds_state(parts_.job.plan.pieces()[index])) continue;
    tasks.push_back(
        {sum, DType::f32, sum, DType::f32, parts_.job.plan.pieces()[index].count, factor});
  }
  parts_.kernels.convert(std::move(tasks), parts_.streams.reduce);
}

void GradientSums::start_step() { started_.assign(started_.size(), false); }

Sum GradientSums::sum_at(std::size_t piece, bool replace, bool with_squares) const {
  const bool squares = with_squares && parts_.job.plan.owns(parts_.job.plan.pieces()[piece]);
  return {parts_.state.sum(piece), DType::f32, replace,
          squares ? norm_.squares_of(piece) : nullptr};
}

// In place: an owner's own term is the sum that it replaces.
void GradientSums::reduce_local_sums() {
  const Plan& plan = parts_.job.plan;
  for (std::size_t bucket = 0; bucket < plan.buckets().size(); ++bucket) {
    std::vector<ReducePiece> terms;
    std::vector<GatherPiece> results;
    for (const std::size_t index : plan.buckets()[bucket].pieces) {
      const Piece& piece = plan.pieces()[index];
      void* sum = parts_.state.sum(index);
      terms.push_back({piece.owner, DType::f32, piece.count,
                       started_[piece.parameter] ? sum : nullptr, sum_at(index, true, true)});
      results.push_back({piece.owner, DType::f32, piece.count, sum, sum, DType::f32});
    }
    reduction_->reduce(tags_[bucket], std::move(terms), parts_.streams.reduce);
    if (plan.groups().state) continue;
    communicator_.all_gather(tags_[bucket], std::move(results), parts_.streams.reduce);
  }
}

// They take the factor that the reduction gives the others, so that one scale serves all.
void GradientSums::finish_rank_local_sums() {
  const auto factor = static_cast<float>(reduction_->factor());
  std::vector<ConvertTask> scalings;
  std::vector<AccumulateTask> squarings;
  for (std::size_t parameter = 0; parameter < started_.size(); ++parameter) {
    const ParameterSpec& spec = parts_.job.model.parameters[parameter];
    if (!spec.local() || !spec.trainable() || spec.elements() == 0) continue;
    const Sum sum = sum_at(parts_.job.plan.pieces_of(parameter).first, !started_[parameter], true);
    if (started_[parameter] && factor != 1) {
      scalings.push_back({sum.values, DType::f32, sum.values, DType::f32, spec.elements(), factor});
    }
    squarings.push_back({nullptr, DType::f32, spec.elements(), sum});
  }
  if (squarings.empty()) return;
  parts_.kernels.convert(std::move(scalings), parts_.streams.reduce);
  parts_.kernels.accumulate(std::move(squarings), parts_.streams.reduce);
}

}  // namespace zerort
