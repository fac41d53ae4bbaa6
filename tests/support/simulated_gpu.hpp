// A GPU for tests that have none. Only CUDA's and NCCL's own calls are replaced: the kernels, the
// routes, the communicator and the watchdog are the real ones. See Simulation for what it catches.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>

#include "comm/cuda/open_gpu.hpp"
#include "runtime/backend.hpp"
#include "tests/support/simulation.hpp"

namespace zerort::test {

struct SimulatedOptions {
  std::uint64_t seed = 1;
  /// Whether ranks map each other's memory. Otherwise everything goes over the links.
  bool peer_memory = true;
  /// Small, so that small tests have several rounds.
  std::int64_t inbox_bytes = 64 << 10;
  std::int64_t memory_bytes = INT64_MAX;
  /// To show that a wait is needed. It gets the streams' names; the default one is "caller".
  std::function<bool(std::string_view waiting, std::string_view awaited)> ignores_wait;
};

/// What a rank has asked of its GPU so far.
struct SimulatedCounts {
  std::int64_t gather_calls = 0;  ///< Of NCCL, as `zerort plan` counts them.
  std::int64_t reduce_calls = 0;
  std::int64_t launches = 0;  ///< Kernels, and groups of NCCL's calls.

  SimulatedCounts operator-(const SimulatedCounts& earlier) const {
    return {gather_calls - earlier.gather_calls, reduce_calls - earlier.reduce_calls,
            launches - earlier.launches};
  }
};

class SimulatedGpu final : public Gpu {
 public:
  explicit SimulatedGpu(SimulatedOptions options);
  ~SimulatedGpu() override { shut_down(); }

  void check_address(const void* data) const override;
  void check_stream(Stream stream) const override { queue(stream); }
  std::int64_t free_bytes() const override { return *free_bytes_; }
  Buffer allocate(std::int64_t bytes) override;
  Buffer allocate_host(std::int64_t bytes) override;

  Stream create_stream(std::string_view name) override;
  Event record(Stream stream) override;
  void wait(Stream stream, const Event& event) override;
  bool happened(const Event& event) override;
  void synchronize(Stream stream) override;
  void shut_down() noexcept override;

  void copy(void* to, const void* from, std::int64_t bytes, Stream stream) override;
  void zero(void* data, std::int64_t bytes, Stream stream) override;

  /// Queues work that may touch the device's memory, as a caller's kernel would.
  void launch(Stream stream, std::function<void()> run, std::function<bool()> ready = {});
  /// As it was before any ledger wrapped it.
  Buffer last_allocated() const { return {last_allocated_.lock()}; }
  /// Copies to the host so far.
  std::int64_t read_backs() const { return read_backs_; }

  SimulatedCounts counts;
  /// Groups of calls, on any communicator.
  struct {
    std::atomic<std::int64_t> issued = 0;
    std::atomic<std::int64_t> finished = 0;
  } nccl;
  /// Peer kernels that started while an earlier group of NCCL's had yet to end.
  std::atomic<std::int64_t> overlaps = 0;

 private:
  std::shared_ptr<Simulation::Queue> queue(Stream stream) const;

  Simulation& simulation_ = Simulation::instance();
  SimulatedOptions options_;
  std::shared_ptr<std::atomic<std::int64_t>> free_bytes_;
  std::atomic<std::int64_t> read_backs_ = 0;
  std::weak_ptr<void> last_allocated_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Simulation::Queue>> queues_;  // The default stream's is first.
};

/// The ranks must be threads of one process.
OpenGpu open_simulated_gpu(const SimulatedOptions& options = {});
MakeBackend simulated_backend(const SimulatedOptions& options = {});

}  // namespace zerort::test
