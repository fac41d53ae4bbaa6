#pragma once

#include <algorithm>
#include <span>
#include <vector>

namespace zerort {

/// A group's ranks by host. Hosts are counted from 0, in the order of their first ranks.
class Hosts {
 public:
  /// Ranks with equal `names` share a host.
  explicit Hosts(std::span<const int> names) {
    std::vector<int> known;
    for (const int name : names) {
      const auto host = static_cast<int>(std::ranges::find(known, name) - known.begin());
      if (host == count()) {
        known.push_back(name);
        residents_.emplace_back();
      }
      places_.push_back({host, static_cast<int>(residents_[host].size())});
      residents_[host].push_back(static_cast<int>(places_.size()) - 1);
    }
  }

  int count() const { return static_cast<int>(residents_.size()); }
  int host_of(int rank) const { return places_[rank].host; }
  /// A rank's number among its host's.
  int seat_of(int rank) const { return places_[rank].seat; }
  const std::vector<int>& residents(int host) const { return residents_[host]; }
  int fewest_residents() const {
    return static_cast<int>(std::ranges::min(residents_, {}, &std::vector<int>::size).size());
  }

 private:
  struct Place {
    int host;
    int seat;
  };

  std::vector<Place> places_;
  std::vector<std::vector<int>> residents_;
};

}  // namespace zerort
