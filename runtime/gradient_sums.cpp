#include "runtime/gradient_sums.hpp"

#include <utility>

#include "base/fail.hpp"

namespace zerort {

GradientSums::GradientSums(Context& context, const BatchClock& clock, GradientBuffers& buffers)
    : context_(context),
      clock_(clock),
      buffers_(buffers),
      reduction_(make_reduction(
          context.settings,
          {*context.groups.data, *context.communicator, context.device(), context.kernels(),
           context.backend.connect, context.shared_memory("reduction buffers"),
           context.plan.largest_share()})),
      started_(context.model.parameters.size()) {
  for (const Bucket& bucket : context.plan.buckets()) {
    tags_.push_back(fmt::format("the reduction of bucket {} (from '{}')", tags_.size(),
                                context.model.parameters[bucket.parameters.front()].name));
  }
}

bool GradientSums::added_here(std::size_t parameter) const {
  return !context_.plan.sharding().gradients || context_.plan.buckets_of(parameter).size() == 0;
}

void GradientSums::add_here(std::size_t parameter) {
  const ParameterSpec& spec = context_.model.parameters[parameter];
  if (spec.elements() > 0) {
    const Sum sum = sum_at(context_.plan.pieces_of(parameter).first, !started_[parameter], false);
    context_.kernels().accumulate({{buffers_.held(parameter), spec.type(), spec.elements(), sum}},
                                  context_.reduce_stream);
  }
  started_[parameter] = true;
  buffers_.read_last(parameter);
}

void GradientSums::reduce(std::size_t bucket) {
  const Plan& plan = context_.plan;
  squared_ = clock_.last_round();
  std::vector<ReducePiece> pieces;
  pieces.reserve(plan.buckets()[bucket].pieces.size());
  for (const std::size_t index : plan.buckets()[bucket].pieces) {
    const Piece& piece = plan.pieces()[index];
    const DType type = context_.model.parameters[piece.parameter].type();
    pieces.push_back({piece.owner, type, piece.count,
                      advance(buffers_.held(piece.parameter), type, piece.offset),
                      sum_at(index, clock_.first_round(), squared_)});
  }
  reduction_->reduce(tags_[bucket], std::move(pieces), context_.reduce_stream);
  // The queue keeps a parameter's buckets in their order.
  for (const std::size_t parameter : plan.buckets()[bucket].parameters) {
    if (plan.buckets_of(parameter).last == bucket + 1) buffers_.read_last(parameter);
  }
}

void GradientSums::finish_step() {
  finish_rank_local_sums();
  if (!context_.plan.sharding().gradients) {
    reduce_local_sums();
  } else if (!squared_) {
    square();
  }
}

void GradientSums::square() {
  std::vector<AccumulateTask> tasks;
  for (std::size_t index = 0; index < context_.plan.pieces().size(); ++index) {
    const Piece& piece = context_.plan.pieces()[index];
    if (context_.plan.owns(piece) && context_.state.layouts.sums.has(index)) {
      tasks.push_back({nullptr, DType::f32, piece.count, sum_at(index, false, true)});
    }
  }
  context_.kernels().accumulate(std::move(tasks), context_.reduce_stream);
}

void GradientSums::scale(float factor) {
  std::vector<ConvertTask> tasks;
  for (std::size_t index = 0; index < context_.plan.pieces().size(); ++index) {
    if (!context_.state.layouts.masters.has(index)) continue;
    void* sum = context_.state.sums.at(index);
    tasks.push_back(
        {sum, DType::f32, sum, DType::f32, context_.plan.pieces()[index].count, factor});
  }
  context_.kernels().convert(std::move(tasks), context_.reduce_stream);
}

void GradientSums::start_step() { started_.assign(started_.size(), false); }

Sum GradientSums::sum_at(std::size_t piece, bool replace, bool with_squares) const {
  const bool squares = with_squares && context_.plan.owns(context_.plan.pieces()[piece]);
  return {context_.state.sums.at(piece), DType::f32, replace,
          squares ? context_.norm.squares_of(piece) : nullptr};
}

// In place: an owner's own term is the sum that it replaces.
void GradientSums::reduce_local_sums() {
  const Plan& plan = context_.plan;
  for (std::size_t bucket = 0; bucket < plan.buckets().size(); ++bucket) {
    std::vector<ReducePiece> terms;
    std::vector<GatherPiece> results;
    for (const std::size_t index : plan.buckets()[bucket].pieces) {
      const Piece& piece = plan.pieces()[index];
      void* sum = context_.state.sums.at(index);
      terms.push_back({piece.owner, DType::f32, piece.count,
                       started_[piece.parameter] ? sum : nullptr, sum_at(index, true, true)});
      results.push_back({piece.owner, DType::f32, piece.count, sum, sum, DType::f32});
    }
    reduction_->reduce(tags_[bucket], std::move(terms), context_.reduce_stream);
    if (plan.sharding().state) continue;
    context_.communicator->all_gather(tags_[bucket], std::move(results), context_.reduce_stream);
  }
}

// They take the factor that the reduction gives the others, so that one scale serves all.
void GradientSums::finish_rank_local_sums() {
  const auto factor = static_cast<float>(reduction_->factor());
  std::vector<ConvertTask> scalings;
  std::vector<AccumulateTask> squarings;
  for (std::size_t parameter = 0; parameter < started_.size(); ++parameter) {
    const ParameterSpec& spec = context_.model.parameters[parameter];
    if (!spec.local() || !spec.trainable() || spec.elements() == 0) continue;
    const Sum sum = sum_at(context_.plan.pieces_of(parameter).first, !started_[parameter], true);
    if (started_[parameter] && factor != 1) {
      scalings.push_back({sum.values, DType::f32, sum.values, DType::f32, spec.elements(), factor});
    }
    squarings.push_back({nullptr, DType::f32, spec.elements(), sum});
  }
  if (squarings.empty()) return;
  context_.kernels().convert(std::move(scalings), context_.reduce_stream);
  context_.kernels().accumulate(std::move(squarings), context_.reduce_stream);
}

}  // namespace zerort
