// One round of a reduction in one launch, through the memory of the host's other GPUs.
//
// Each team (a thread block) writes its blocks into the receivers' inboxes, raises a flag at each
// peer, waits for the flags of the peers' teams of the same number, and reads what they wrote.
// Writes cross the link and reads stay local, since only a read has to wait for its answer.
//
// Rounds alternate between two inboxes, so none needs a closing barrier: a rank that starts round
// n + 2 has seen every peer's flag of round n + 1, and so their kernels of round n have ended.
#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

#include "comm/cuda/element_kernels.hpp"

namespace zerort::gpu {

inline constexpr int kMostPeers = 8;
/// Few, because they hold their multiprocessors while they wait.
inline constexpr int kMostTeams = 32;
inline constexpr int kTeamWarps = 16;

// Flags order memory across the whole system: other GPUs, and the host.
#ifdef __CUDACC__
ZERORT_KERNEL void store_release(std::uint64_t* flag, std::uint64_t value) {
  asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
ZERORT_KERNEL std::uint64_t load_acquire(const std::uint64_t* flag) {
  std::uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}
ZERORT_KERNEL bool is_set(const volatile std::uint32_t* word) { return *word != 0; }
ZERORT_KERNEL void set(volatile std::uint32_t* word) { *word = 1; }
ZERORT_KERNEL std::int64_t nanoseconds() {
  std::int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
ZERORT_KERNEL void rest() { __nanosleep(1000); }
#else
inline void store_release(std::uint64_t* flag, std::uint64_t value) {
  __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}
inline std::uint64_t load_acquire(const std::uint64_t* flag) {
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}
inline bool is_set(const std::uint32_t* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
inline void set(std::uint32_t* word) { __atomic_store_n(word, 1, __ATOMIC_RELAXED); }
inline std::int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
inline void rest() { std::this_thread::yield(); }
#endif

/// A rank's view of its host's ranks, in one round. Each has a window of memory that all have
/// mapped: its flags, which start at zero, and then its two inboxes.
struct Peers {
  static constexpr std::int64_t kFlagBytes = sizeof(std::uint64_t) * kMostTeams * kMostPeers;

  static constexpr std::int64_t window_bytes(std::int64_t mailbox_bytes, int ranks) {
    return kFlagBytes + mailbox_bytes * ranks * 2;
  }

  std::byte* windows[kMostPeers];
  std::int64_t mailbox_bytes;
  int rank;
  int ranks;
  /// From 1. A flag holds the last round that its sender has written, so none is ever reset.
  std::uint64_t round;
  std::uint32_t* alarm;
  std::int64_t patience_nanoseconds;
  /// A KernelClock's nanoseconds. Without one, patience runs out by the GPU's own timer.
  const std::uint64_t* clock = nullptr;

  ZERORT_KERNEL Inbox inbox(int of) const {
    const auto half = static_cast<std::int64_t>(round % 2);
    return {windows[of] + kFlagBytes + half * ranks * mailbox_bytes, mailbox_bytes, of, ranks};
  }
  ZERORT_KERNEL std::uint64_t* flag(int receiver, int team, int sender) const {
    return reinterpret_cast<std::uint64_t*>(windows[receiver]) + team * kMostPeers + sender;
  }
  ZERORT_KERNEL void signal(int team, int peer) const {
    store_release(flag(peer, team, rank), round);
  }
  ZERORT_KERNEL bool arrived(int team, int peer) const {
    return load_acquire(flag(rank, team, peer)) >= round;
  }

  ZERORT_KERNEL std::int64_t now() const {
    return clock == nullptr ? nanoseconds() : static_cast<std::int64_t>(load_acquire(clock));
  }
  ZERORT_KERNEL bool arrives_soon(int team, int peer) const {
    constexpr int kSpins = 256;  // Between looks at the alarm and the clock, which are across PCIe.
    for (int spin = 0; spin < kSpins; ++spin) {
      if (arrived(team, peer)) return true;
    }
    return false;
  }

  /// False if the alarm is raised first, or patience runs out, which raises it.
  ZERORT_KERNEL bool await(int team, int peer) const {
    if (arrives_soon(team, peer)) return true;
    const std::int64_t start = now();
    while (!is_set(alarm) && now() - start < patience_nanoseconds) {
      if (arrives_soon(team, peer)) return true;
      rest();
    }
    set(alarm);
    return false;
  }
};

template <class Warp>
ZERORT_KERNEL void send_block(const ReduceSlice& slice, const Peers& peers, std::int64_t block) {
  for (int peer = 0; peer < peers.ranks; ++peer) {
    if (peer == peers.rank || (slice.owner != peer && slice.owner != kEveryone)) continue;
    std::byte* to = peers.inbox(peer).mailbox(peers.rank) + slice.staged_at;
    Warp::each([&](int lane) {
      copy_octet(slice.source, to, slice.type, Place(block, lane, slice.count));
    });
  }
}

template <class Warp>
ZERORT_KERNEL void receive_block(const ReduceSlice& slice, const Peers& peers, std::int64_t block) {
  if (slice.owner != peers.rank && slice.owner != kEveryone) return;
  add_block<Warp, kTermsInFlight>(slice, peers.inbox(peers.rank), block);
}

/// `Team` has `Warp` and `index`, and calls a body for its threads:
///   each_warp(body)     body(warp)
///   each_thread(body)   body(thread), after a barrier
///   all_threads(body)   whether body(thread) holds for all, which is a barrier too
struct Shot {
  Batch<ReduceSlice> batch;
  Peers peers;

  /// The same on every rank, and so is each team's share of the blocks.
  ZERORT_ARITHMETIC int teams() const {
    const std::int64_t wanted = divide_up(batch.blocks(), kTeamWarps);
    return wanted < kMostTeams ? static_cast<int>(wanted) : kMostTeams;
  }

  template <class Team>
  ZERORT_KERNEL void send(const Team& team) const {
    each_block(team, [&](const ReduceSlice& slice, std::int64_t block) {
      send_block<typename Team::Warp>(slice, peers, block);
    });
    team.each_thread([&](int peer) {
      if (peer < peers.ranks) peers.signal(team.index, peer);
    });
  }

  template <class Team>
  ZERORT_KERNEL void receive(const Team& team) const {
    const auto await = [&](int peer) {
      return peer >= peers.ranks || peers.await(team.index, peer);
    };
    if (!team.all_threads(await)) return;
    each_block(team, [&](const ReduceSlice& slice, std::int64_t block) {
      receive_block<typename Team::Warp>(slice, peers, block);
    });
  }

 private:
  /// Each rank starts at a different place, or all would write to the same owner at once.
  template <class Team, class Body>
  ZERORT_KERNEL void each_block(const Team& team, const Body& body) const {
    const int warps = teams() * kTeamWarps;
    const auto turns = static_cast<int>(divide_up(batch.blocks(), warps));
    team.each_warp([&](int warp) {
      int turn = turns * peers.rank / peers.ranks;
      for (int done = 0; done < turns; ++done, turn = turn + 1 < turns ? turn + 1 : 0) {
        std::int64_t block = std::int64_t{turn} * warps + team.index * kTeamWarps + warp;
        if (block >= batch.blocks()) continue;
        const ReduceSlice& slice = batch.find(block);
        body(slice, block);
      }
    });
  }
};

}  // namespace zerort::gpu
