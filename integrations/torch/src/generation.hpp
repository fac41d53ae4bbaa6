#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>

#include "state.hpp"

namespace zerort {

/// Lets ranks visit different units, and different numbers of them. Before each visit they tell
/// each other which units they need, and every rank gathers all of those.
class TorchGeneration {
 public:
  explicit TorchGeneration(TorchState& trainer);

  /// Collective. The unit stays gathered for at least as long as the caller keeps the result.
  std::shared_ptr<BoundScope> gather(std::size_t unit);
  /// Collective. Gathers for the other ranks, until all have come here.
  void finish();

 private:
  /// Returns whether any rank is still at work.
  bool meet(std::optional<std::size_t> wanted);

  TorchState& trainer_;
  /// For each unit that the ranks share.
  std::map<std::size_t, std::shared_ptr<BoundScope>> scopes_;
};

}  // namespace zerort
