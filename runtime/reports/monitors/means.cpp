#include "runtime/reports/monitors/means.hpp"

#include <cstring>

namespace zerort {

/// The name follows it.
struct Means::Packed {
  std::int64_t samples;
  double sum;
  double weight;
  std::size_t name_size;
};

void Means::add(std::string_view name, std::int64_t samples, double sum, double weight) {
  Total& total = totals_[{samples, std::string(name)}];
  total.sum += sum;
  total.weight += weight;
}

void Means::merge(std::string_view packed) {
  while (!packed.empty()) {
    Packed entry{};
    std::memcpy(&entry, packed.data(), sizeof entry);
    add(packed.substr(sizeof entry, entry.name_size), entry.samples, entry.sum, entry.weight);
    packed.remove_prefix(sizeof entry + entry.name_size);
  }
}

std::string Means::pack() {
  std::string packed;
  for (const auto& [key, total] : std::exchange(totals_, {})) {
    const auto& [samples, name] = key;
    const Packed entry{samples, total.sum, total.weight, name.size()};
    packed.append(reinterpret_cast<const char*>(&entry), sizeof entry).append(name);
  }
  return packed;
}

std::vector<Point> Means::take() {
  std::vector<Point> points;
  for (const auto& [key, total] : std::exchange(totals_, {})) {
    const auto& [samples, name] = key;
    points.push_back({name, samples, total.sum / total.weight});
  }
  return points;
}

}  // namespace zerort
