#include "runtime/gradients/gradient_sums.hpp"

#include <algorithm>
#include <utility>

#include "base/fail.hpp"

namespace zerort {
namespace {

DType widest_terms(const Job& job) {
  const bool wide = std::ranges::any_of(job.model.parameters, [](const ParameterSpec& spec) {
    return spec.trainable() && !spec.local() && spec.type() == DType::f32;
  });
  return wide ? DType::f32 : DType::bf16;
}

}  // namespace

GradientSums::GradientSums(const Parts& parts, Connections& connections)
    : parts_(parts),
      communicator_(connections.communicator(parts.job.groups.data)),
      norm_(parts.job.model, parts.job.plan),
      started_(parts.job.model.parameters.size()) {
  const Groups& groups = parts.job.groups;
  const auto among = [&](const RankGroup& group, const Settings& settings) {
    return make_reduction(settings, {connections, group, parts.streams.device, parts.kernels,
                                     parts.streams.reduce, parts.streams.network()});
  };
  if (groups.sums) each_pass_ = among(*groups.sums, parts.job.settings);
  if (groups.has_partial_sums()) {
    each_step_ = among(groups.data.rail(groups.ranks_in_a_sum()),
                       settings_for_partial_sums(parts.job.settings));
  }
}

std::string GradientSums::description() const {
  if (!each_pass_ || !each_step_) return (each_pass_ ? each_pass_ : each_step_)->description();
  return fmt::format("in groups of {}, {}; between them once a step, {}",
                     parts_.job.groups.sums->size, each_pass_->description(),
                     each_step_->description());
}

void GradientSums::allocate(const Allocator& allocator) {
  const Job& job = parts_.job;
  tags_.clear();
  for (const Bucket& bucket : job.plan.buckets()) {
    tags_.push_back(fmt::format("the reduction of bucket {} (from '{}')", tags_.size(),
                                job.model.parameters[bucket.parameters.front()].name));
  }
  const Allocate scratch = allocator(MemoryKind::peer_visible, "reduction buffers");
  const std::int64_t share = job.plan.largest_share();
  const int owners_of_a_holder = job.groups.data.size / job.groups.ranks_in_a_sum();
  if (each_pass_) each_pass_->reserve({scratch, share * owners_of_a_holder, widest_terms(job)});
  if (each_step_) each_step_->reserve({scratch, share, DType::f32});
  norm_ = {job.model, job.plan};
  norm_.allocate(allocator(MemoryKind::device, "gradient sums"),
                 allocator(MemoryKind::pinned, "gradient sums"));
}

bool GradientSums::added_here(std::size_t parameter) const {
  return !parts_.job.groups.sums || parts_.job.plan.buckets_of(parameter).size() == 0;
}

void GradientSums::add_here(std::size_t parameter) {
  const DType type = parts_.job.model.parameters[parameter].type();
  with_sums(parts_.state.whole_sum(parameter, started_[parameter], true), [&](Runs runs) {
    std::vector<AccumulateTask> tasks;
    for (const SumRun& run : runs)
      tasks.push_back({gradient_of(run), type, run.count, sum_at(run, !run.read, false)});
    parts_.kernels.accumulate(std::move(tasks), parts_.streams.reduce);
  });
  started_[parameter] = true;
  parts_.buffers.read_last(parameter);
}

void GradientSums::reduce(std::size_t bucket, bool again) {
  const Plan& plan = parts_.job.plan;
  squared_ = parts_.clock.last_round() && !each_step_;
  const bool replace = parts_.clock.first_round() && !again;
  with_sums(sums_in_pass(bucket, replace), [&](Runs runs) {
    std::vector<ReducePiece> pieces;
    pieces.reserve(runs.size());
    for (const SumRun& run : runs) {
      pieces.push_back({run.keeper, spec_of(run).type(), run.count, gradient_of(run),
                        sum_at(run, replace, squared_)});
    }
    reduce_round(*each_pass_, bucket, std::move(pieces));
  });
  if (on_disk() && bucket + 1 < plan.buckets().size())
    parts_.state.expect_sums(sums_in_pass(bucket + 1, replace));
  // The queue keeps a parameter's buckets in their order.
  for (const std::size_t parameter : plan.buckets()[bucket].parameters) {
    if (plan.buckets_of(parameter).last == bucket + 1) parts_.buffers.read_last(parameter);
  }
}

void GradientSums::reduce_round(Reduction& level, std::size_t bucket,
                                std::vector<ReducePiece> pieces) {
  level.reduce(tags_[bucket], std::move(pieces));
  if (on_disk()) level.finish();  // They are about to be written back.
}

void GradientSums::finish_step() {
  finish_rank_local_sums();
  if (each_pass_) each_pass_->finish();
  if (each_step_) reduce_partial_sums();
  if (!parts_.job.groups.state) gather_sums();
  if (!each_step_ && !squared_) square();
}

void GradientSums::square() {
  with_sums(finished_sums(&Plan::owns), [&](Runs runs) {
    std::vector<AccumulateTask> tasks;
    for (const SumRun& run : runs)
      tasks.push_back({nullptr, DType::f32, run.count, sum_at(run, false, true)});
    parts_.kernels.accumulate(std::move(tasks), parts_.streams.reduce);
  });
}

void GradientSums::scale(float factor) {
  with_sums(finished_sums(&Plan::holds_state), [&](Runs runs) {
    std::vector<ConvertTask> tasks;
    for (const SumRun& run : runs)
      tasks.push_back({run.values, DType::f32, run.values, DType::f32, run.count, factor});
    parts_.kernels.convert(std::move(tasks), parts_.streams.reduce);
  });
}

void GradientSums::start_step() { started_.assign(started_.size(), false); }

const ParameterSpec& GradientSums::spec_of(const SumRun& run) const {
  return parts_.job.model.parameters[parts_.job.plan.pieces()[run.piece].parameter];
}

const void* GradientSums::gradient_of(const SumRun& run) const {
  const Piece& piece = parts_.job.plan.pieces()[run.piece];
  return advance(parts_.buffers.held(piece.parameter), spec_of(run).type(),
                 piece.offset + run.first);
}

Sum GradientSums::sum_at(const SumRun& run, bool replace, bool with_squares) const {
  const bool squares = with_squares && parts_.job.plan.owns(parts_.job.plan.pieces()[run.piece]);
  return {run.values, DType::f32, replace,
          squares ? norm_.squares_of(run.piece) + run.first / kBlock : nullptr};
}

std::vector<SumRun> GradientSums::sums_in_pass(std::size_t bucket, bool replace) const {
  const Plan& plan = parts_.job.plan;
  std::vector<SumRun> runs;
  for (const std::size_t index : pieces_in(bucket)) {
    const Piece& piece = plan.pieces()[index];
    const bool held = plan.holds_sum(piece);
    runs.push_back({{index, 0, piece.count, plan.sum_holder(piece)}, held && !replace, held});
  }
  return runs;
}

std::vector<SumRun> GradientSums::partial_sums(std::size_t bucket) const {
  const Plan& plan = parts_.job.plan;
  std::vector<SumRun> runs;
  for (const std::size_t index : pieces_in(bucket)) {
    const Piece& piece = plan.pieces()[index];
    if (plan.holds_sum(piece))
      runs.push_back({{index, 0, piece.count}, started(piece.parameter), plan.owns(piece)});
  }
  return runs;
}

std::vector<SumRun> GradientSums::finished_sums(bool (Plan::*has)(const Piece&) const) const {
  const Plan& plan = parts_.job.plan;
  std::vector<SumRun> runs;
  for (std::size_t index = 0; index < plan.pieces().size(); ++index) {
    const SumRun run{{index, 0, plan.pieces()[index].count}, true, true};
    if ((plan.*has)(plan.pieces()[index]) && spec_of(run).trainable()) runs.push_back(run);
  }
  return runs;
}

std::vector<std::size_t> GradientSums::pieces_in(std::size_t bucket) const {
  std::vector<std::size_t> pieces;
  for (const std::size_t index : parts_.job.plan.buckets()[bucket].pieces) {
    const std::size_t parameter = parts_.job.plan.pieces()[index].parameter;
    if (parts_.job.model.parameters[parameter].trainable()) pieces.push_back(index);
  }
  return pieces;
}

// In place: an owner's own term is the sum that it replaces.
void GradientSums::reduce_partial_sums() {
  const Plan& plan = parts_.job.plan;
  for (std::size_t bucket = 0; bucket < plan.buckets().size(); ++bucket) {
    with_sums(partial_sums(bucket), [&](Runs runs) {
      std::vector<ReducePiece> terms;
      for (const SumRun& run : runs) {
        terms.push_back({plan.pieces()[run.piece].owner / plan.groups().ranks_in_a_sum(),
                         DType::f32, run.count, run.read ? run.values : nullptr,
                         sum_at(run, true, true)});
      }
      reduce_round(*each_step_, bucket, std::move(terms));
    });
    if (on_disk() && bucket + 1 < plan.buckets().size())
      parts_.state.expect_sums(partial_sums(bucket + 1));
  }
  each_step_->finish();
}

// The second shot of stage 0's all-reduce.
void GradientSums::gather_sums() {
  const Plan& plan = parts_.job.plan;
  for (std::size_t bucket = 0; bucket < plan.buckets().size(); ++bucket) {
    std::vector<GatherPiece> pieces;
    for (const std::size_t index : pieces_in(bucket)) {
      const Piece& piece = plan.pieces()[index];
      void* sum = parts_.state.sum(index);
      pieces.push_back({piece.owner, DType::f32, piece.count, sum, sum, DType::f32});
    }
    std::vector<Shards> wholes;
    for (const std::size_t index : plan.buckets()[bucket].flat_tensors) {
      const FlatTensor& flat = plan.flat_tensors()[index];
      wholes.push_back({parts_.state.sum(flat.pieces.first), bytes_of(DType::f32, flat.shard)});
    }
    if (wholes.empty()) {
      communicator_.all_gather(tags_[bucket], std::move(pieces), parts_.streams.reduce);
    } else {
      communicator_.gather_shards(tags_[bucket], std::move(pieces), wholes, parts_.streams.reduce);
    }
  }
}

// They take the factor that the reduction gives the others, so that one scale serves all.
void GradientSums::finish_rank_local_sums() {
  const auto factor = static_cast<float>(this->factor());
  std::vector<SumRun> local;
  for (std::size_t parameter = 0; parameter < started_.size(); ++parameter) {
    const ParameterSpec& spec = parts_.job.model.parameters[parameter];
    if (!spec.local() || !spec.trainable() || spec.elements() == 0) continue;
    local.push_back(parts_.state.whole_sum(parameter, started_[parameter], true).front());
  }
  with_sums(std::move(local), [&](Runs runs) {
    std::vector<ConvertTask> scalings;
    std::vector<AccumulateTask> squarings;
    for (const SumRun& run : runs) {
      if (run.read && factor != 1)
        scalings.push_back({run.values, DType::f32, run.values, DType::f32, run.count, factor});
      squarings.push_back({nullptr, DType::f32, run.count, sum_at(run, !run.read, true)});
    }
    parts_.kernels.convert(std::move(scalings), parts_.streams.reduce);
    parts_.kernels.accumulate(std::move(squarings), parts_.streams.reduce);
  });
}

}  // namespace zerort
