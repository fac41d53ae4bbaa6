// Runs of a piece's blocks, and how they are cut into batches of a bounded size.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "memory/state/encoding.hpp"

namespace zerort {

/// What a rank keeps of a piece. The first four are the public Fields.
enum class Stored : std::uint8_t { master, sum, first_moment, second_moment, weights };
inline constexpr std::size_t kStoredKinds = 5;

struct PieceRun {
  std::size_t piece;
  std::int64_t first;  ///< Within the piece.
  std::int64_t count;
  /// In a collective, the rank that needs it at hand. Each has a batch's room to itself.
  int keeper = 0;

  void drop(std::int64_t elements) {
    first += elements;
    count -= elements;
  }
};

/// At hand for a kernel.
struct Tile : PieceRun {
  std::vector<Encoded> stored;

  const Encoded& operator[](Stored kind) const { return stored[static_cast<std::size_t>(kind)]; }
  void drop(std::int64_t elements) {
    PieceRun::drop(elements);
    for (Encoded& blocks : stored) blocks = blocks.from(elements);
  }
};

/// Of the gradient sums. One that is neither read nor written is only for other ranks to use.
struct SumRun : PieceRun {
  bool read = false;
  bool written = false;
  float* values = nullptr;  ///< While it is at hand.
};

/// What a rank gives to a gather of weights.
struct ShardRun : PieceRun {
  bool of_group = false;          ///< From its group's copy, and not as the owner.
  std::byte* gathered = nullptr;  ///< Where the piece lies among the gathered weights.
};

/// In elements. Each is a multiple of the next.
struct BatchLimits {
  std::int64_t capacity;
  std::int64_t cut_at = kBlock;
  std::int64_t padded_to = kBlock;
};

template <class Run>
std::vector<std::vector<Run>> cut_into_batches(std::vector<Run> runs, BatchLimits limits) {
  struct Cursor {
    std::size_t batch = 0;
    std::int64_t filled = 0;
  };
  std::vector<std::vector<Run>> batches;
  std::map<int, Cursor> keepers;
  for (Run& run : runs) {
    auto& [batch, filled] = keepers[run.keeper];
    while (run.count > 0) {
      const std::int64_t room = limits.capacity - filled;
      const std::int64_t count = run.count <= room ? run.count : room - room % limits.cut_at;
      if (count == 0) {
        ++batch;
        filled = 0;
        continue;
      }
      batches.resize(std::max(batches.size(), batch + 1));
      batches[batch].emplace_back(run).count = count;
      filled += round_up(count, limits.padded_to);
      if (count == run.count) break;
      run.drop(count);
    }
  }
  return batches;
}

}  // namespace zerort
