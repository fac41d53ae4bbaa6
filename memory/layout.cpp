#include "memory/layout.hpp"

#include "base/blocks.hpp"

namespace zerort {
namespace {

std::optional<DType> kept_if(bool kept, DType type) {
  return kept ? std::optional(type) : std::nullopt;
}

/// Whether this rank keeps the piece's weights, apart from any master, for stage 3 to gather.
bool has_shard(const ModelSpec& model, const Plan& plan, const Piece& piece) {
  return !plan.resident(piece.parameter) && plan.owns(piece) &&
         (!model.parameters[piece.parameter].trainable() || plan.offload().optimizer);
}

}  // namespace

Layout::Layout(const Plan& plan, const std::function<std::optional<DType>(const Piece&)>& type_of) {
  offsets_.reserve(plan.pieces().size());
  for (const Piece& piece : plan.pieces()) {
    const std::optional<DType> type = type_of(piece);
    offsets_.push_back(type ? bytes_ : -1);
    if (type) bytes_ += round_up(bytes_of(*type, piece.count), kAlignment);
  }
}

StateLayouts::StateLayouts(const ModelSpec& model, const Plan& plan)
    : resident_weights(plan,
                       [&](const Piece& piece) {
                         const ParameterSpec& spec = model.parameters[piece.parameter];
                         return kept_if(plan.resident(piece.parameter) && !spec.local(),
                                        spec.type());
                       }),
      own_weights(plan,
                  [&](const Piece& piece) {
                    const ParameterSpec& spec = model.parameters[piece.parameter];
                    const bool shard = has_shard(model, plan, piece) && !plan.offload().weights;
                    return kept_if(spec.local() || shard, spec.type());
                  }),
      offloaded_weights(plan,
                        [&](const Piece& piece) {
                          return kept_if(has_shard(model, plan, piece) && plan.offload().weights,
                                         model.parameters[piece.parameter].type());
                        }),
      sums(plan,
           [&](const Piece& piece) {
             const bool here = plan.owns(piece) || !plan.sharding().gradients;
             return kept_if(here && model.parameters[piece.parameter].trainable(), DType::f32);
           }),
      masters(plan, [&](const Piece& piece) {
        const bool here = plan.holds_state(piece);
        return kept_if(here && model.parameters[piece.parameter].trainable(), DType::f32);
      }) {}

}  // namespace zerort
