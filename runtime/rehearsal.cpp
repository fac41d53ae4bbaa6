#include "runtime/rehearsal.hpp"

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <utility>

#include "base/blocks.hpp"
#include "device/cpu/cpu_device.hpp"
#include "memory/pool.hpp"
#include "runtime/bucket_queue.hpp"

namespace zerort {
namespace {

/// A Pool whose buffers are named by a number, and have addresses that nothing may touch.
class PhantomPool {
 public:
  std::int64_t bytes() const { return bytes_; }
  bool holds(std::size_t key) const { return buffers_.contains(key); }

  void acquire(std::size_t key, std::int64_t bytes) {
    buffers_[key] = {pool_.acquire(bytes, {}), bytes};
  }
  void release(std::size_t key) {
    const auto [data, bytes] = buffers_.extract(key).mapped();
    pool_.release(data, bytes, nullptr);
  }

 private:
  Buffer grow(std::int64_t bytes) {
    auto* address = std::bit_cast<void*>(kAlignment + std::exchange(bytes_, bytes_ + bytes));
    return {{std::shared_ptr<void>(), address}};
  }

  CpuDevice device_{false};
  Pool pool_{device_, [this](std::int64_t bytes) { return grow(bytes); }};
  std::map<std::size_t, std::pair<std::byte*, std::int64_t>> buffers_;
  std::int64_t bytes_ = 0;
};

/// The steps of BackwardPass, with every gradient in its turn.
class GradientRehearsal {
 public:
  GradientRehearsal(const Settings& settings, const ModelSpec& model, const Plan& plan,
                    bool overlap)
      : settings_(settings), model_(model), plan_(plan), overlap_(overlap), queue_(plan) {}

  std::int64_t run() {
    for (std::size_t unit = model_.units.size(); unit-- > 0;) {
      const std::vector<std::size_t>& members = model_.units[unit].parameters;
      for (auto index = members.rbegin(); index != members.rend(); ++index) use(*index, unit);
      for (const std::size_t index : members) {
        if (model_.parameters[index].units.front() == unit) queue_.leave(index);
      }
      queue_.admit_left();
      advance();
    }
    return pool_.bytes();
  }

 private:
  // A tied weight's loan is open from its last unit to its first.
  void use(std::size_t parameter, std::size_t unit) {
    const ParameterSpec& spec = model_.parameters[parameter];
    if (!spec.trainable()) return;
    if (spec.units.back() == unit) pool_.acquire(parameter, bytes_of(spec.type(), spec.elements()));
    if (spec.units.front() != unit) return;
    if (plan_.sharding().gradients && plan_.buckets_of(parameter).size() > 0) {
      queue_.settle(parameter);
    } else {
      just_read_.push_back(parameter);
    }
    advance();
  }

  void advance() {
    if (!settings_.immediate_grad_update) return;
    while (const std::optional<std::size_t> bucket = queue_.pop()) {
      for (const std::size_t parameter : plan_.buckets()[*bucket].parameters) {
        if (plan_.buckets_of(parameter).last == *bucket + 1) just_read_.push_back(parameter);
      }
    }
    if (!just_read_.empty()) in_flight_.push_back(std::exchange(just_read_, {}));
    for (; in_flight_.size() > (overlap_ ? kBatchesInFlight : 0); in_flight_.pop_front()) {
      for (const std::size_t parameter : in_flight_.front()) pool_.release(parameter);
    }
  }

  const Settings& settings_;
  const ModelSpec& model_;
  const Plan& plan_;
  bool overlap_;
  BucketQueue queue_;
  PhantomPool pool_;
  std::vector<std::size_t> just_read_;
  std::deque<std::vector<std::size_t>> in_flight_;
};

/// What WeightGatherer gathers at once: a unit's own parameters, or one that is tied.
struct GatheredTogether {
  std::int64_t elements = 0;
  std::int64_t bytes = 0;
};
/// By a number that is the same in every unit that needs the bundle.
using UnitBundles = std::map<std::size_t, GatheredTogether>;

/// The scopes of a micro-batch that gather anything.
std::vector<UnitBundles> list_visits(const ModelSpec& model, const Plan& plan) {
  std::vector<UnitBundles> visits;
  for (const UnitSpec& unit : model.units) {
    UnitBundles bundles;
    std::optional<std::size_t> own;
    for (const std::size_t parameter : unit.parameters) {
      if (plan.resident(parameter)) continue;
      const ParameterSpec& spec = model.parameters[parameter];
      const bool tied = spec.units.size() > 1;
      if (!tied && !own) own = parameter;
      GatheredTogether& bundle = bundles[tied ? parameter : *own];
      bundle.elements += spec.elements();
      bundle.bytes += round_up(bytes_of(spec.type(), spec.elements()), kAlignment);
    }
    if (!bundles.empty()) visits.push_back(std::move(bundles));
  }
  const std::vector<UnitBundles> backward(visits.rbegin(), visits.rend());
  visits.insert(visits.end(), backward.begin(), backward.end());
  return visits;
}

UnitBundles bundles_to_prefetch(const ZeroSettings& zero, bool overlap, const UnitBundles& open,
                                const UnitBundles& next) {
  std::int64_t live = 0;
  for (const auto& [key, bundle] : open) live += bundle.elements;
  std::int64_t room =
      overlap ? std::min(zero.prefetch_bucket_size, zero.max_live_parameters - live) : 0;
  UnitBundles chosen;
  for (const auto& [key, bundle] : next) {
    if (!open.contains(key)) {
      if (bundle.elements > room) continue;
      room -= bundle.elements;
    }
    chosen[key] = bundle;
  }
  return chosen;
}

}  // namespace

std::int64_t rehearse_gradients(const Settings& settings, const ModelSpec& model, const Plan& plan,
                                bool overlap) {
  return GradientRehearsal(settings, model, plan, overlap).run();
}

Gathers rehearse_gathers(const Settings& settings, const ModelSpec& model, const Plan& plan,
                         bool overlap) {
  const std::vector<UnitBundles> visits = list_visits(model, plan);
  PhantomPool pool;
  Gathers gathers;
  const auto fetch = [&](const UnitBundles& bundles) {
    for (const auto& [key, bundle] : bundles) {
      if (pool.holds(key)) continue;
      pool.acquire(key, bundle.bytes);
      gathers.gathered_bytes += bundle.bytes;
    }
  };
  for (std::size_t i = 0; i < visits.size(); ++i) {
    const UnitBundles ahead = i + 1 < visits.size() ? bundles_to_prefetch(settings.zero, overlap,
                                                                          visits[i], visits[i + 1])
                                                    : UnitBundles{};
    fetch(visits[i]);
    fetch(ahead);
    for (const auto& [key, bundle] : visits[i]) {
      if (!ahead.contains(key)) pool.release(key);
    }
  }
  gathers.pool_bytes = pool.bytes();
  return gathers;
}

}  // namespace zerort
