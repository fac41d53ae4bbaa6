#include "generation.hpp"

#include <cstdint>
#include <vector>

namespace zerort {

TorchGeneration::TorchGeneration(TorchState& trainer) : trainer_(trainer) {
  for (std::size_t unit = 0; unit < trainer.declared().units.size(); ++unit) {
    if (trainer.declared().units[unit].shared) scopes_[unit] = nullptr;
  }
}

std::shared_ptr<BoundScope> TorchGeneration::gather(std::size_t unit) {
  if (!scopes_.contains(unit)) return trainer_.open(unit, false, current_stream(trainer_.device()));
  if (!scopes_[unit]) meet(unit);
  return scopes_[unit];
}

void TorchGeneration::finish() {
  while (meet(std::nullopt)) {
  }
}

bool TorchGeneration::meet(std::optional<std::size_t> wanted) {
  std::vector<std::int64_t> ranks;  // Those that need each unit, and last those at work.
  ranks.reserve(scopes_.size() + 1);
  for (const auto& [unit, scope] : scopes_) {
    ranks.push_back(unit == wanted || scope.use_count() > 1 ? 1 : 0);
  }
  ranks.push_back(wanted ? 1 : 0);
  trainer_.engine().data_group().all_reduce(ranks);

  auto needing = ranks.begin();
  for (auto& [unit, scope] : scopes_) {
    if (*needing++ == 0) scope.reset();
  }
  needing = ranks.begin();
  for (auto& [unit, scope] : scopes_) {
    if (*needing++ == 0 || scope) continue;
    scope = trainer_.open(unit, false, current_stream(trainer_.device()));
  }
  return ranks.back() > 0;
}

}  // namespace zerort
