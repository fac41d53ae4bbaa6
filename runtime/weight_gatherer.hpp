#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "memory/pool.hpp"
#include "runtime/context.hpp"

namespace zerort {

/// Gives the caller whole weights: the resident ones where they lie, and at stage 3 the others for
/// as long as a scope needs them. Below stage 3 everything is resident, and scopes find nothing to
/// do.
class WeightGatherer {
 public:
  explicit WeightGatherer(Context& context);

  /// Collective. No unit stands for the whole model.
  void open(std::optional<std::size_t> unit, bool backward, Stream stream);
  /// Never communicates.
  void close(std::optional<std::size_t> unit, Stream stream);
  /// Throws InputError for a parameter that is neither resident nor in an open scope.
  ConstView view(std::size_t parameter) const;
  /// No scope follows the last one of a micro-batch.
  void end_pass();

  /// Collective. The reduction stream has changed these parameters' weights on their owners; this
  /// brings every copy up to date, those in open scopes included, for work on `stream`.
  void spread(const std::vector<std::size_t>& parameters, Stream stream);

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
  struct Place {
    std::size_t bundle = 0;
    std::int64_t offset = 0;
  };
  /// A unit's forward or backward scope.
  using Visit = std::size_t;

  void make_bundles(std::size_t unit);
  void guess_order();
  const std::vector<std::size_t>& bundles_of(std::optional<std::size_t> unit) const;
  std::vector<std::size_t> choose_prefetch(Visit visit);
  void keep_prefetched(std::vector<std::size_t> bundles);
  Buffer grow_pool(std::int64_t bytes);
  void fetch(Bundle& bundle);
  void gather(Bundle& bundle);
  void free_if_idle(Bundle& bundle);
  void warn_if_over_limit(std::size_t unit);

  Context& context_;
  Pool pool_;
  std::vector<Bundle> bundles_;
  std::vector<Place> places_;                           // By parameter.
  std::vector<std::vector<std::size_t>> unit_bundles_;  // By unit, and last the whole model's.
  std::vector<std::optional<Visit>> successors_;        // By visit: what followed it last time.
  std::optional<Visit> previous_;
  const Bundle* fetching_ = nullptr;
  std::vector<std::size_t> prefetched_;
  std::int64_t elements_in_scope_ = 0;
  Event residents_ready_;
  bool warned_ = false;
};

}  // namespace zerort
