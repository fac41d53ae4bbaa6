#include "runtime/weights/weight_gatherer.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>
#include <utility>

#include "base/fail.hpp"

namespace zerort {

WeightGatherer::WeightGatherer(const Parts& parts, const Allocator& allocator)
    : parts_(parts),
      allocate_(allocator(MemoryKind::per_host, "gather buffers")),
      pool_(parts.streams.device, [this](std::int64_t bytes) { return grow_pool(bytes); }),
      positions_(parts.job.model.parameters.size()),
      unit_bundles_(parts.job.model.units.size() + 1),
      successors_(2 * parts.job.model.units.size()),
      versions_(parts.job.model.parameters.size()),
      sources_(versions_.size(), Source::owners) {
  for (std::size_t unit = 0; unit < parts.job.model.units.size(); ++unit) make_bundles(unit);
  guess_order();
}

void WeightGatherer::open(std::optional<std::size_t> unit, bool backward, Stream stream) {
  Device& device = parts_.streams.device;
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
    if (unit && on_disk()) read_ahead(*previous_);
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error&) {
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
  parts_.streams.device.order(stream, parts_.streams.gather);
}

ConstView WeightGatherer::view(std::size_t parameter) const {
  const ParameterSpec& spec = parts_.job.model.parameters[parameter];
  const void* data = nullptr;
  if (spec.elements() > 0) data = parts_.state.weights(parts_.job.plan.pieces_of(parameter).first);
  if (!parts_.job.plan.resident(parameter)) {
    const Bundle& bundle = bundles_[positions_[parameter].bundle];
    if (bundle.scopes == 0) {
      fail("'{}' is sharded at stage 3; its weights exist only in a scope of unit '{}'", spec.name,
           parts_.job.model.units[spec.units.front()].name);
    }
    if (!parts_.state.gathers_in_place()) data = bundle.data + positions_[parameter].offset;
  }
  return {data, spec.type(), spec.shape, parts_.streams.device.kind()};
}

void WeightGatherer::end_pass() {
  if (previous_) successors_[*std::exchange(previous_, std::nullopt)].reset();
  keep_prefetched({});
}

void WeightGatherer::refresh(std::span<const std::size_t> parameters, Stream stream) {
  const Job& job = parts_.job;
  const auto& [device, reduce_stream, gather_stream] = parts_.streams;
  device.order(reduce_stream, gather_stream);
  parts_.state.forget_fetched();  // A group's copy is outdated by what other ranks have written.

  std::vector<GatherPiece> pieces;
  std::set<std::size_t> flat_tensors;
  bool shared = false;
  for (const std::size_t parameter : parameters) {
    ++versions_[parameter];
    outdate_copies(parameter);
    const ParameterSpec& spec = job.model.parameters[parameter];
    shared = shared || !spec.local();
    if (!job.groups.state || spec.local() || !job.plan.resident(parameter)) continue;
    for (const std::size_t index : job.plan.pieces_of(parameter)) {
      const Piece& piece = job.plan.pieces()[index];
      void* weights = parts_.state.weights(index);
      pieces.push_back({piece.owner, spec.type(), piece.count, weights, weights, spec.type()});
    }
    for (const std::size_t index : job.plan.flat_tensors_of(parameter)) flat_tensors.insert(index);
  }
  std::vector<Shards> wholes;
  for (const std::size_t index : flat_tensors) {
    const FlatTensor& flat = job.plan.flat_tensors()[index];
    wholes.push_back({parts_.state.weights(flat.pieces.first), bytes_of(flat.type, flat.shard)});
  }
  if (!pieces.empty()) {
    parts_.connections.communicator(*job.groups.state)
        .gather_shards("the gather of new weights", std::move(pieces), wholes, gather_stream);
  }
  if (shared) keep_prefetched({});
  for (Bundle& bundle : bundles_) {
    if (shared && bundle.data != nullptr) gather(bundle);
  }
  residents_ready_ = device.record(gather_stream);
  device.wait(stream, residents_ready_);
}

void WeightGatherer::refresh_all() {
  std::vector<std::size_t> all(versions_.size());
  std::iota(all.begin(), all.end(), 0);
  refresh(all, parts_.streams.reduce);
  parts_.streams.drain();
}

void WeightGatherer::make_bundles(std::size_t unit) {
  const ModelSpec& model = parts_.job.model;
  const auto start_bundle = [&](Tag tag, const std::vector<std::size_t>& units) {
    for (const std::size_t user : units) unit_bundles_[user].push_back(bundles_.size());
    unit_bundles_.back().push_back(bundles_.size());
    bundles_.push_back({std::move(tag)});
    return bundles_.size() - 1;
  };
  // In the plan's order and with its padding, the parameters make up its flat tensors.
  const Plan& plan = parts_.job.plan;
  std::vector<std::size_t> parameters = model.units[unit].parameters;
  std::ranges::sort(parameters, {}, [&](std::size_t each) { return plan.pieces_of(each).first; });
  std::optional<std::size_t> own;
  for (const std::size_t parameter : parameters) {
    const ParameterSpec& spec = model.parameters[parameter];
    if (plan.resident(parameter) || spec.units.front() != unit) continue;
    const bool tied = spec.units.size() > 1;
    if (!tied && !own) {
      own = start_bundle(fmt::format("the gather of unit '{}'", model.units[unit].name), {unit});
    }
    const std::size_t index =
        tied ? start_bundle(fmt::format("the gather of '{}'", spec.name), spec.units) : *own;
    Bundle& bundle = bundles_[index];
    positions_[parameter] = {index, bundle.bytes};
    bundle.parameters.push_back(parameter);
    bundle.elements += spec.elements();
    const std::int64_t padding = plan.pieces()[plan.pieces_of(parameter).last - 1].padding;
    bundle.bytes += round_up(bytes_of(spec.type(), spec.elements() + padding), kAlignment);
  }
}

// Until a pass shows otherwise: forward through the units as declared, then back.
void WeightGatherer::guess_order() {
  std::vector<ScopeId> order;
  for (std::size_t unit = 0; unit < parts_.job.model.units.size(); ++unit) {
    if (!unit_bundles_[unit].empty()) order.push_back(2 * unit);
  }
  for (std::size_t i = order.size(); i-- > 0;) order.push_back(order[i] + 1);
  for (std::size_t i = 1; i < order.size(); ++i) successors_[order[i - 1]] = order[i];
}

const std::vector<std::size_t>& WeightGatherer::bundles_of(std::optional<std::size_t> unit) const {
  return unit ? unit_bundles_[*unit] : unit_bundles_.back();
}

std::vector<std::size_t> WeightGatherer::choose_prefetch(ScopeId scope) {
  if (previous_) successors_[*previous_] = scope;
  previous_ = scope;
  if (!successors_[scope]) return {};

  const ZeroSettings& zero = parts_.job.settings.zero;
  // Without overlap, fetching early gains nothing; keeping what is already here still does.
  std::int64_t room = parts_.job.overlap ? std::min(zero.prefetch_bucket_size,
                                                    zero.max_live_parameters - elements_in_scope_)
                                         : 0;
  std::vector<std::size_t> chosen;
  for (const std::size_t index : unit_bundles_[*successors_[scope] / 2]) {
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
  // On the CPU this allocation is collective. Ranks that are out of step should be told of the
  // gathers that differ, and not of that.
  parts_.connections.communicator(*parts_.job.groups.weights)
      .all_gather(fetching_->tag, {}, parts_.streams.gather);
  if (parts_.job.groups.copies_weights() && parts_.streams.device.is_host()) {
    // If one group has no memory, the others must not go on to the gather.
    Buffer buffer;
    parts_.streams.drain();
    Consensus(parts_.connections.transport(parts_.job.groups.data)).together(fetching_->tag, [&] {
      buffer = allocate_(bytes);
    });
    return buffer;
  }
  if (!parts_.state.gathers_in_place()) return allocate_(bytes);
  // Addresses with no memory behind them. The pool still keeps its books, so that a loop which
  // would overwrite its weights on a GPU is refused here too.
  return {{std::shared_ptr<void>(), std::bit_cast<void*>(kAlignment + pool_.bytes())}};
}

void WeightGatherer::fetch(Bundle& bundle) {
  if (bundle.data != nullptr) return;
  fetching_ = &bundle;
  bundle.data = pool_.acquire(bundle.bytes, parts_.streams.gather);
  parts_.gathered_bytes.add(bundle.bytes);
  gather(bundle);
}

// For the scopes that followed this one last time.
void WeightGatherer::read_ahead(ScopeId scope) {
  constexpr int kScopes = 6;
  std::vector<std::vector<ShardRun>> gathers;
  const std::vector<std::size_t>& opened = unit_bundles_[scope / 2];
  const std::vector<std::size_t>* kept = &prefetched_;
  for (int ahead = 0; ahead < kScopes && successors_[scope]; ++ahead) {
    scope = *successors_[scope];
    for (const std::size_t index : unit_bundles_[scope / 2]) {
      const bool in_outer_scope = bundles_[index].scopes > std::ranges::count(opened, index);
      if (!in_outer_scope && std::ranges::count(*kept, index) == 0)
        gathers.push_back(shards_in(bundles_[index]));
    }
    kept = &unit_bundles_[scope / 2];
  }
  parts_.state.expect_shards(std::move(gathers));
}

const RankGroup& WeightGatherer::ranks_of(Source source) const {
  return source == Source::owners ? parts_.job.groups.data : *parts_.job.groups.weights;
}

// A flat tensor is gathered whole, so all of it comes from one source.
void WeightGatherer::outdate_copies(std::size_t parameter) {
  const Plan& plan = parts_.job.plan;
  if (std::exchange(sources_[parameter], Source::owners) == Source::owners) return;
  for (const std::size_t flat : plan.flat_tensors_of(parameter)) {
    for (const std::size_t index : plan.flat_tensors()[flat].pieces)
      sources_[plan.pieces()[index].parameter] = Source::owners;
  }
}

std::vector<ShardRun> WeightGatherer::shards_in(const Bundle& bundle) const {
  const Plan& plan = parts_.job.plan;
  std::vector<ShardRun> shards;
  for (const std::size_t parameter : bundle.parameters) {
    const DType type = parts_.job.model.parameters[parameter].type();
    void* start = advance(bundle.data, DType::u8, positions_[parameter].offset);
    for (const std::size_t index : plan.pieces_of(parameter)) {
      const Piece& piece = plan.pieces()[index];
      const bool of_group = sources_[parameter] == Source::group;
      shards.push_back({{index, 0, piece.count, of_group ? plan.copy_holder(piece) : piece.owner},
                        of_group,
                        static_cast<std::byte*>(advance(start, type, piece.offset))});
    }
  }
  return shards;
}

void WeightGatherer::fetch_offloaded(const Tag& tag, const std::vector<ShardRun>& shards) {
  if (parts_.state.offload().weights == Medium::device) return;
  if (parts_.streams.device.is_host()) {
    // A host's ranks share the buffer, and another may still be reading what it held.
    parts_.streams.drain();
    parts_.connections.transport(*parts_.job.groups.weights).barrier(tag);
  }
  parts_.state.fetch_shards(shards, parts_.streams.gather);
  if (on_disk()) parts_.disk_failure.share(tag);
}

std::vector<GatherPiece> WeightGatherer::pieces_to_copy(std::span<const ShardRun> shards,
                                                        Source source) const {
  std::vector<GatherPiece> pieces;
  for (const ShardRun& shard : shards) {
    if (shard.of_group != (source == Source::group)) continue;
    const std::size_t parameter = parts_.job.plan.pieces()[shard.piece].parameter;
    const Encoded kept = parts_.state.shard(shard);
    pieces.push_back({shard.keeper, parts_.job.model.parameters[parameter].type(), shard.count,
                      shard.gathered, kept.data, kept.encoding.type});
  }
  return pieces;
}

std::vector<Shards> WeightGatherer::flat_tensors_in(const Bundle& bundle, Source source) const {
  const Plan& plan = parts_.job.plan;
  const int owners_in_shard = parts_.job.groups.data.size / ranks_of(source).size;
  std::vector<Shards> wholes;
  for (const std::size_t parameter : bundle.parameters) {
    for (const std::size_t index : plan.flat_tensors_of(parameter)) {
      const FlatTensor& flat = plan.flat_tensors()[index];
      if (sources_[parameter] != source || flat.pieces.first != plan.pieces_of(parameter).first)
        continue;
      wholes.push_back({bundle.data + positions_[parameter].offset,
                        bytes_of(flat.type, flat.shard * owners_in_shard)});
    }
  }
  return wholes;
}

void WeightGatherer::gather(Bundle& bundle) {
  // Ranks that closed their scopes in different orders would overwrite each other's weights.
  const Tag tag = fmt::format("{} to offset {}", bundle.tag, pool_.position_of(bundle.data));
  // With none, a gather only waits until every owner has finished its update.
  std::vector<ShardRun> shards;
  if (!parts_.state.gathers_in_place()) shards = shards_in(bundle);
  fetch_offloaded(tag, shards);
  for (const Source source : {Source::group, Source::owners}) {
    const auto is_from_it = [&](std::size_t parameter) { return sources_[parameter] == source; };
    if (std::ranges::none_of(bundle.parameters, is_from_it)) continue;
    parts_.connections.communicator(ranks_of(source))
        .gather_shards(tag, pieces_to_copy(shards, source), flat_tensors_in(bundle, source),
                       parts_.streams.gather);
  }
  bundle.ready = parts_.streams.device.record(parts_.streams.gather);
  if (!parts_.job.groups.copies_weights()) return;
  std::erase_if(shards, [](const ShardRun& shard) { return shard.of_group; });
  parts_.state.keep_for_group(std::move(shards), parts_.streams.gather);
  for (const std::size_t parameter : bundle.parameters) sources_[parameter] = Source::group;
}

void WeightGatherer::free_if_idle(Bundle& bundle) {
  if (bundle.data == nullptr || bundle.scopes > 0 || bundle.prefetched) return;
  pool_.release(std::exchange(bundle.data, nullptr), bundle.bytes, nullptr);
  parts_.gathered_bytes.add(-bundle.bytes);
}

void WeightGatherer::warn_if_over_limit(std::size_t unit) {
  const std::int64_t limit = parts_.job.settings.zero.max_live_parameters;
  if (warned_ || elements_in_scope_ <= limit) return;
  warned_ = true;
  parts_.log.announce(
      LogLevel::warning,
      fmt::format("with unit '{}' the open scopes hold {} parameters, more than "
                  "stage3_max_live_parameters ({}); only smaller units can keep to it",
                  parts_.job.model.units[unit].name, elements_in_scope_, limit));
}

}  // namespace zerort
