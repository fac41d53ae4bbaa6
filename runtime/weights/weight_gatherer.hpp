#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/log.hpp"
#include "comm/connections.hpp"
#include "memory/pool.hpp"
#include "memory/state/model_state.hpp"
#include "runtime/backend.hpp"
#include "runtime/job.hpp"
#include "runtime/step/disk_failure.hpp"

namespace zerort {

/// Gives the caller whole weights: the resident ones where they lie, and at stage 3 the others for
/// as long as a scope needs them. Below stage 3 everything is resident, and scopes find nothing to
/// do. On one CPU host a scope lends the others where they lie, by the same rules.
///
/// Where groups keep copies, the first gather after a change is from the owners and fills the
/// copies. Later ones stay within the group.
class WeightGatherer {
 public:
  struct Parts {
    const Job& job;
    const Streams& streams;
    const Log& log;
    ModelState& state;
    Connections& connections;
    DiskFailure& disk_failure;
    Gauge& gathered_bytes;
  };

  WeightGatherer(const Parts& parts, const Allocator& allocator);

  /// Collective. No unit stands for the whole model.
  void open(std::optional<std::size_t> unit, bool backward, Stream stream);
  /// Never communicates.
  void close(std::optional<std::size_t> unit, Stream stream);
  /// Throws InputError for a parameter that is neither resident nor in an open scope.
  ConstView view(std::size_t parameter) const;
  /// No scope follows the last one of a micro-batch.
  void end_pass();

  /// Collective, unless all are rank-local. These parameters' weights have changed on their owners;
  /// this brings every copy up to date, those in open scopes included, for work on `stream`.
  void refresh(std::span<const std::size_t> parameters, Stream stream);
  /// Collective. The same for every parameter, and waits for it.
  void refresh_all();
  /// How often it has been refreshed.
  std::int64_t version(std::size_t parameter) const { return versions_[parameter]; }

 private:
  /// Parameters that are gathered together: a unit's own, or one that is tied.
  struct Bundle {
    Tag tag;
    std::vector<std::size_t> parameters;
    std::int64_t elements = 0;
    std::int64_t bytes = 0;
    int scopes = 0;
    bool prefetched = false;
    std::byte* data = nullptr;
    Event ready;
  };
  struct Position {
    std::size_t bundle = 0;
    std::int64_t offset = 0;
  };
  enum class Source : std::uint8_t { owners, group };
  /// A unit's forward or backward scope.
  using ScopeId = std::size_t;

  void make_bundles(std::size_t unit);
  void guess_order();
  const std::vector<std::size_t>& bundles_of(std::optional<std::size_t> unit) const;
  std::vector<std::size_t> choose_prefetch(ScopeId visit);
  void keep_prefetched(std::vector<std::size_t> bundles);
  Buffer grow_pool(std::int64_t bytes);
  void fetch(Bundle& bundle);
  const RankGroup& ranks_of(Source source) const;
  void outdate_copies(std::size_t parameter);
  bool on_disk() const { return parts_.state.offload().weights == Medium::disk; }
  void read_ahead(ScopeId scope);
  /// Every rank's, each with its giver as the keeper.
  std::vector<ShardRun> shards_in(const Bundle& bundle) const;
  void fetch_offloaded(const Tag& tag, const std::vector<ShardRun>& shards);
  std::vector<GatherPiece> pieces_to_copy(std::span<const ShardRun> shards, Source source) const;
  std::vector<Shards> flat_tensors_in(const Bundle& bundle, Source source) const;
  void gather(Bundle& bundle);
  void free_if_idle(Bundle& bundle);
  void warn_if_over_limit(std::size_t unit);

  const Parts parts_;
  Allocate allocate_;
  Pool pool_;
  std::vector<Bundle> bundles_;
  std::vector<Position> positions_;                     // By parameter.
  std::vector<std::vector<std::size_t>> unit_bundles_;  // By unit, and last the whole model's.
  std::vector<std::optional<ScopeId>> successors_;      // By scope: what followed it last time.
  std::optional<ScopeId> previous_;
  std::vector<std::int64_t> versions_;  // By parameter.
  std::vector<Source> sources_;         // By parameter: where its next gather is from.
  const Bundle* fetching_ = nullptr;
  std::vector<std::size_t> prefetched_;
  std::int64_t elements_in_scope_ = 0;
  Event residents_ready_;
  bool warned_ = false;
};

}  // namespace zerort
