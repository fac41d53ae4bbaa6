#include "memory/state/layout.hpp"

#include <algorithm>

#include "base/scratch_file.hpp"

namespace zerort {
namespace {

using Kind = Encoding::Kind;

Encoding own_type(const ParameterSpec& parameter) { return {parameter.type()}; }
Encoding full_precision(const ParameterSpec& /*parameter*/) { return {DType::f32}; }

Kind compact_moment(Moments moments, int index) {
  if (index >= moments.count || (index + 1 == moments.count && moments.last_is_squares))
    return Kind::squares;
  return moments.last_is_squares ? Kind::relative_moment : Kind::signed_moment;
}

}  // namespace

Layout::Layout(const ModelSpec& model, const Plan& plan, Medium medium,
               const EncodingOf& encoding_of, const Keeps& keeps, bool flat)
    : medium_(medium) {
  const std::int64_t alignment = medium == Medium::disk ? kDiskPage : kAlignment;
  for (const ParameterSpec& parameter : model.parameters)
    encodings_.push_back(encoding_of(parameter));
  offsets_.reserve(plan.pieces().size());
  for (const Piece& piece : plan.pieces()) {
    const bool kept = keeps(piece, model.parameters[piece.parameter]);
    offsets_.push_back(kept ? bytes_ : -1);
    const std::int64_t room = piece.count + (flat ? piece.padding : 0);
    if (kept) bytes_ += round_up(encoding(piece.parameter).bytes(room), alignment);
  }
}

StateLayouts::StateLayouts(const ModelSpec& model, const Plan& plan, const StateOptions& options,
                           const StateLayouts* earlier) {
  const Offload& offload = options.offload;
  const bool offloads_optimizer = offload.optimizer != Medium::device;
  // A whole master of its own spares an update on the host the fetching of the weights.
  const auto has_whole_master = [&](const ParameterSpec& spec) {
    if (!spec.trainable() || (options.compact && spec.type() == DType::bf16)) return false;
    return spec.type() == DType::f16 || offload.host_updates;
  };
  const auto master_encoding = [&](const ParameterSpec& spec) -> Encoding {
    if (has_whole_master(spec) || !spec.trainable() || spec.type() == DType::f32) return {};
    return {DType::f32, options.compact ? Kind::compact_master : Kind::split_master};
  };
  const auto has_state = [&](const Piece& piece, const ParameterSpec& spec) {
    return spec.trainable() && plan.holds_state(piece);
  };
  gathers_in_place = options.on_one_cpu_host && offload.weights == Medium::device &&
                     !plan.groups().copies_weights() &&
                     std::ranges::none_of(model.parameters, [&](const ParameterSpec& spec) {
                       return !spec.local() && has_whole_master(spec);
                     });
  if (earlier != nullptr) gathers_in_place = earlier->gathers_in_place;
  const auto is_whole = [&](const Piece& piece, const ParameterSpec& spec) {
    return !spec.local() && (plan.resident(piece.parameter) || gathers_in_place);
  };
  const auto is_shard = [&](const Piece& piece, const ParameterSpec& spec) {
    return !spec.local() && !is_whole(piece, spec) && plan.owns(piece) &&
           (!has_whole_master(spec) || offloads_optimizer);
  };
  // Weights that are part of their masters leave a GPU only with the rest of them, or for disk.
  const auto is_offloaded = [&](const Piece& piece, const ParameterSpec& spec) {
    if (!is_shard(piece, spec) || offload.weights == Medium::device) return false;
    return offload.weights == Medium::disk || !spec.trainable() || offloads_optimizer;
  };

  whole_weights = {model, plan, Medium::device, own_type, is_whole, /*flat=*/true};
  local_weights = {model, plan, Medium::device, own_type,
                   [](const Piece&, const ParameterSpec& spec) { return spec.local(); }};
  own_weights = {model, plan, Medium::device, own_type,
                 [&](const Piece& piece, const ParameterSpec& spec) {
                   return is_shard(piece, spec) && !is_offloaded(piece, spec);
                 }};
  offloaded_weights = {model, plan, offload.weights, own_type, is_offloaded};
  group_weights = {
      model, plan, offload.weights, own_type, [&](const Piece& piece, const ParameterSpec& spec) {
        return plan.groups().copies_weights() && !spec.local() && !is_whole(piece, spec) &&
               plan.copy_holder(piece) == plan.groups().weights->rank;
      }};
  const auto has_sum = [&](const Piece& piece, const ParameterSpec& spec) {
    return spec.trainable() && plan.holds_sum(piece);
  };
  sums = {model, plan, offload.sums, full_precision, has_sum, /*flat=*/!plan.groups().state};
  masters = {model, plan, offload.optimizer, master_encoding,
             [&](const Piece& piece, const ParameterSpec& spec) {
               return has_state(piece, spec) &&
                      (has_whole_master(spec) || spec.type() != DType::f32);
             }};
  if (!model.states.empty())
    callers_state = {model, plan, offload.optimizer, full_precision, has_state};
  for (int index = 0; index < options.moments; ++index) {
    const auto encoding = [&](const ParameterSpec& spec) -> Encoding {
      if (!options.compact) return {};
      return {DType::f32, compact_moment(options.moments_of(spec), index)};
    };
    moments[index] = {model, plan, offload.optimizer, encoding, has_state};
  }
}

}  // namespace zerort
