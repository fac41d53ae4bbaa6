#include "comm/transports/network/network.hpp"

#include <algorithm>
#include <thread>

namespace zerort {

bool Transfers::wait(const std::function<bool(Seconds)>& watch) {
  // A library's own wait would spin, and take a core from the caller's arithmetic.
  constexpr Seconds kSpin{100e-6};
  constexpr Seconds kShortestNap{20e-6};
  constexpr Seconds kLongestNap{1e-3};
  constexpr Seconds kWatchEvery{5e-3};
  Stopwatch stopwatch;
  Seconds watched{0};
  while (!test()) {
    const Seconds waited = stopwatch.elapsed();
    if (waited < kSpin) {
      std::this_thread::yield();  // The peer may be waiting for this core.
      continue;
    }
    if (waited - watched >= kWatchEvery) {
      if (!watch(waited)) return false;
      watched = waited;
    }
    std::this_thread::sleep_for(std::clamp(waited / 8, kShortestNap, kLongestNap));
    // One call moves a message by one step, and a step often makes the next one possible.
    if (test()) break;
  }
  return true;
}

}  // namespace zerort
