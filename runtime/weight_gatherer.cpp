#include "runtime/weight_gatherer.hpp"

#include <utility>

#include "base/fail.hpp"

namespace zerort {

WeightGatherer::WeightGatherer(Context& context)
    : context_(context),
      pool_(context.device(), [this](std::int64_t bytes) { return grow_pool(bytes); }),
      places_(context.model.parameters.size()),
      unit_bundles_(context.model.units.size() + 1),
      successors_(2 * context.model.units.size()) {
  for (std::size_t unit = 0; unit < context.model.units.size(); ++unit) make_bundles(unit);
  guess_order();
}

void WeightGatherer::open(std::optional<std::size_t> unit, bool backward, Stream stream) {
  Device& device = context_.device();
  device.check_stream(stream);
  device.wait(stream, residents_ready_);
  const std::vector<std::size_t>& needed = bundles_of(unit);
  // Units with nothing to gather stay out of the order: ranks need not have the same ones.
  if (needed.empty()) return;

  for (const std::size_t index : needed) {
    if (bundles_[index].scopes++ == 0) elements_in_scope_ += bundles_[index].elements;
  }
  try {
    if (unit) warn_if_over_limit(*unit);
    keep_prefetched(unit ? choose_prefetch(2 * *unit + (backward ? 1 : 0))
                         : std::vector<std::size_t>{});
    for (const std::size_t index : needed) fetch(bundles_[index]);
    for (const std::size_t index : prefetched_) fetch(bundles_[index]);
    for (const std::size_t index : needed) device.wait(stream, bundles_[index].ready);
  } catch (const MemoryError&) {
    close(unit, stream);
    throw;
  }
}

void WeightGatherer::close(std::optional<std::size_t> unit, Stream stream) {
  if (bundles_of(unit).empty()) return;
  for (const std::size_t index : bundles_of(unit)) {
    if (--bundles_[index].scopes == 0) elements_in_scope_ -= bundles_[index].elements;
    free_if_idle(bundles_[index]);
  }
  // Only the gather stream takes from the pool, so this wait alone makes reuse safe.
  context_.device().order(stream, context_.gather_stream);
}

ConstView WeightGatherer::view(std::size_t parameter) const {
  const ParameterSpec& spec = context_.model.parameters[parameter];
  const void* data = nullptr;
  if (!context_.plan.resident(parameter)) {
    const Bundle& bundle = bundles_[places_[parameter].bundle];
    if (bundle.scopes == 0) {
      fail("'{}' is sharded at stage 3; its weights exist only in a scope of unit '{}'", spec.name,
           context_.model.units[spec.units.front()].name);
    }
    data = bundle.data + places_[parameter].offset;
  } else if (spec.elements() > 0) {
    data = context_.state.weights_at(context_.plan.pieces_of(parameter).first);
  }
  return {data, spec.type(), spec.shape, context_.device().kind()};
}

void WeightGatherer::end_pass() {
  if (previous_) successors_[*std::exchange(previous_, std::nullopt)].reset();
  keep_prefetched({});
}

void WeightGatherer::spread(const std::vector<std::size_t>& parameters, Stream stream) {
  const Plan& plan = context_.plan;
  Device& device = context_.device();
  device.order(context_.reduce_stream, context_.gather_stream);

  std::vector<GatherPiece> pieces;
  for (const std::size_t parameter : parameters) {
    const DType type = context_.model.parameters[parameter].type();
    for (const std::size_t index : plan.pieces_of(parameter)) {
      void* weights = context_.state.resident_weights.at(index);
      if (weights == nullptr || !plan.sharding().state) continue;
      const Piece& piece = plan.pieces()[index];
      pieces.push_back({piece.owner, type, piece.count, weights, weights, type});
    }
  }
  if (!pieces.empty()) {
    context_.communicator->all_gather("the gather of new weights", std::move(pieces),
                                      context_.gather_stream);
  }
  keep_prefetched({});
  for (Bundle& bundle : bundles_) {
    if (bundle.data != nullptr) gather(bundle);
  }
  residents_ready_ = device.record(context_.gather_stream);
  device.wait(stream, residents_ready_);
}

void WeightGatherer::make_bundles(std::size_t unit) {
  const ModelSpec& model = context_.model;
  const auto start_bundle = [&](Tag tag, const std::vector<std::size_t>& units) {
    for (const std::size_t user : units) unit_bundles_[user].push_back(bundles_.size());
    unit_bundles_.back().push_back(bundles_.size());
    bundles_.push_back({std::move(tag)});
    return bundles_.size() - 1;
  };
  std::optional<std::size_t> own;
  for (const std::size_t parameter : model.units[unit].parameters) {
    const ParameterSpec& spec = model.parameters[parameter];
    if (context_.plan.resident(parameter) || spec.units.front() != unit) continue;
    const bool tied = spec.units.size() > 1;
    if (!tied && !own) {
      own = start_bundle(fmt::format("the gather of unit '{}'", model.units[unit].name), {unit});
    }
    const std::size_t index =
        tied ? start_bundle(fmt::format("the gather of '{}'", spec.name), spec.units) : *own;
    Bundle& bundle = bundles_[index];
    places_[parameter] = {index, bundle.bytes};
    bundle.parameters.push_back(parameter);
    bundle.elements += spec.elements();
    bundle.bytes += round_up(bytes_of(spec.type(), spec.elements()), kAlignment);
  }
}

// Until a pass shows otherwise: forward through the units as declared, then back.
void WeightGatherer::guess_order() {
  std::vector<Visit> order;
  for (std::size_t unit = 0; unit < context_.model.units.size(); ++unit) {
    if (!unit_bundles_[unit].empty()) order.push_back(2 * unit);
  }
  for (std::size_t i = order.size(); i-- > 0;) order.push_back(order[i] + 1);
  for (std::size_t i = 1; i < order.size(); ++i) successors_[order[i - 1]] = order[i];
}

const std::vector<std::size_t>& WeightGatherer::bundles_of(std::optional<std::size_t> unit) const {
  return unit ? unit_bundles_[*unit] : unit_bundles_.back();
}

std::vector<std::size_t> WeightGatherer::choose_prefetch(Visit visit) {
  if (previous_) successors_[*previous_] = visit;
  previous_ = visit;
  if (!successors_[visit]) return {};

  const ZeroSettings& zero = context_.settings.zero;
  // Without overlap, fetching early gains nothing; keeping what is already here still does.
  std::int64_t room = context_.overlap ? std::min(zero.prefetch_bucket_size,
                                                  zero.max_live_parameters - elements_in_scope_)
                                       : 0;
  std::vector<std::size_t> chosen;
  for (const std::size_t index : unit_bundles_[*successors_[visit] / 2]) {
    const Bundle& bundle = bundles_[index];
    if (bundle.scopes == 0 && bundle.elements > room) continue;
    if (bundle.scopes == 0) room -= bundle.elements;
    chosen.push_back(index);
  }
  return chosen;
}

void WeightGatherer::keep_prefetched(std::vector<std::size_t> bundles) {
  const std::vector<std::size_t> before = std::exchange(prefetched_, std::move(bundles));
  for (const std::size_t index : before) bundles_[index].prefetched = false;
  for (const std::size_t index : prefetched_) bundles_[index].prefetched = true;
  for (const std::size_t index : before) free_if_idle(bundles_[index]);
}

// Ranks make the same requests, so they can hold the buffers in common: an owner then writes its
// piece once for its whole host. A gather starts only when all ranks have come to it, and so have
// closed the scopes that used its place.
Buffer WeightGatherer::grow_pool(std::int64_t bytes) {
  // Ranks that are out of step should be told of the gathers that differ, not of an allocation.
  context_.communicator->all_gather(fetching_->tag, {}, context_.gather_stream);
  return context_.common_memory("gather buffers")(bytes);
}

void WeightGatherer::fetch(Bundle& bundle) {
  if (bundle.data != nullptr) return;
  fetching_ = &bundle;
  bundle.data = pool_.acquire(bundle.bytes, context_.gather_stream);
  context_.ledger.gathered_weights().add(bundle.bytes);
  gather(bundle);
}

void WeightGatherer::gather(Bundle& bundle) {
  std::vector<GatherPiece> pieces;
  for (const std::size_t parameter : bundle.parameters) {
    const DType type = context_.model.parameters[parameter].type();
    for (const std::size_t index : context_.plan.pieces_of(parameter)) {
      const Piece& piece = context_.plan.pieces()[index];
      void* destination = advance(bundle.data + places_[parameter].offset, type, piece.offset);
      const void* shard = context_.state.own_weights.at(index);
      if (const void* offloaded = context_.state.offloaded_weights.at(index)) {
        // A kernel could read it too, but would keep multiprocessors waiting on the bus.
        context_.device().copy(destination, offloaded, bytes_of(type, piece.count),
                               context_.gather_stream);
        shard = destination;
      }
      pieces.push_back({piece.owner, type, piece.count, destination,
                        shard != nullptr ? shard : context_.state.masters.at(index),
                        shard != nullptr ? type : DType::f32});
    }
  }
  // Ranks that closed their scopes in different orders would overwrite each other's weights.
  Tag tag = fmt::format("{} to offset {}", bundle.tag, pool_.position_of(bundle.data));
  context_.communicator->all_gather(std::move(tag), std::move(pieces), context_.gather_stream);
  bundle.ready = context_.device().record(context_.gather_stream);
}

void WeightGatherer::free_if_idle(Bundle& bundle) {
  if (bundle.data == nullptr || bundle.scopes > 0 || bundle.prefetched) return;
  pool_.release(std::exchange(bundle.data, nullptr), bundle.bytes, nullptr);
  context_.ledger.gathered_weights().add(-bundle.bytes);
}

void WeightGatherer::warn_if_over_limit(std::size_t unit) {
  const std::int64_t limit = context_.settings.zero.max_live_parameters;
  if (warned_ || elements_in_scope_ <= limit) return;
  warned_ = true;
  context_.log.announce(
      LogLevel::warning,
      fmt::format("with unit '{}' the open scopes hold {} parameters, more than "
                  "stage3_max_live_parameters ({}); only smaller units can keep to it",
                  context_.model.units[unit].name, elements_in_scope_, limit));
}

}  // namespace zerort
