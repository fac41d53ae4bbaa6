// A collective moves through buffers of a fixed size, so it is cut into rounds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "comm/pieces.hpp"

namespace zerort::gpu {

/// The part of a piece that one round moves.
struct ReduceSlice : ReducePiece {
  /// Its offset within a mailbox.
  std::int64_t staged_at;
};

/// Where a rank receives a round: one mailbox for each sender.
struct Inbox {
  std::byte* data = nullptr;
  std::int64_t mailbox_bytes = 0;
  int rank = 0;
  int ranks = 1;

  ZERORT_ARITHMETIC std::byte* mailbox(int sender) const { return data + sender * mailbox_bytes; }
};

/// The rounds of cut_into_rounds(), each slice with its own addresses, as a kernel needs them.
std::vector<std::vector<ReduceSlice>> slice_up(std::span<const ReducePiece> pieces, int ranks,
                                               Lane limits);

}  // namespace zerort::gpu
