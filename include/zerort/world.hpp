#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "zerort/view.hpp"

namespace zerort {

struct WorldState;

/// A collective in progress. Its buffers must stay untouched until wait() returns.
class ZERORT_API Request {
 public:
  Request(Request&&) noexcept;
  Request& operator=(Request&&) noexcept;
  /// Dropping a request that is still running cancels it, and with it the world.
  ~Request();

  /// Local. Makes `stream` wait for the result; on the CPU, the calling thread.
  void wait(Stream stream = {});

 private:
  struct State;
  friend class World;
  explicit Request(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// The ranks of a job, or a group of them. Copies refer to the same group, and one thread at a time
/// may use it: two at once get a CommunicationError, which ends the group. It throws InputError
/// once it has been moved from, and for a collective in a forked child, which may safely destroy
/// it.
class ZERORT_API World {
 public:
  /// Fills `all` with every rank's `mine`, in rank order.
  using AllGather = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

  /// Collective. Joins the job that `zerort launch`, torchrun, mpirun or srun started, or that RANK
  /// and WORLD_SIZE describe; without one, this process is the only rank.
  static World from_environment();
  /// Collective. Joins ranks that the program has connected itself; those on several hosts need
  /// libfabric. `all_gather` is called only before this returns.
  static World from_callback(int rank, int size, const AllGather& all_gather);
  /// Local. Runs `body` as `size` ranks, each on a thread of its own, and rethrows the first error.
  static void run_threads(int size, const std::function<void(World&)>& body);

  /// Local.
  int rank() const;
  int size() const;
  /// Local. This rank's number among the job's ranks on its host.
  int local_rank() const;
  /// Local. This rank's share of the host's cores, or OMP_NUM_THREADS where that is set.
  int threads() const;
  /// Local. The bytes that this rank has sent to other hosts, in all the groups of the job.
  std::int64_t network_bytes() const;

  /// Local. The longest wait for a peer: ten minutes, until it is set. Groups and engines start
  /// with their world's, unless an engine's config has `zerort.timeout_seconds`. Time in which this
  /// process is suspended does not count.
  void set_timeout(std::chrono::duration<double> timeout);
  /// Local. Tells the other ranks why this one is about to leave. Their errors will quote it.
  void report_error(std::string_view cause) const noexcept;

  /// Local. Host memory, 256-byte aligned, that the host's other ranks reach in place. Collectives
  /// take any memory, and are quickest on this. It may outlive the world.
  std::shared_ptr<void> allocate(std::size_t bytes) const;

  /// Collective. The ranks that gave the same `color`, in the order of `key` and then of rank.
  World split(int color, int key = 0) const;

  /// Collective.
  void barrier() const;
  /// Collective. Sums in place, in rank order, so every rank gets the same bits. The 16-bit types
  /// are summed in FP32 and rounded once.
  void all_reduce(const View& values, Stream stream = {}) const;
  /// Collective. The first half of all_reduce(): `mine` gets this rank's equal part of the sum.
  void reduce_scatter(const ConstView& values, const View& mine, Stream stream = {}) const;
  /// Collective. `all` gets every rank's `mine`, in rank order.
  void all_gather(const ConstView& mine, const View& all, Stream stream = {}) const;
  /// Collective.
  void broadcast(const View& values, int root, Stream stream = {}) const;

  /// Collective. The same operations, which run while the caller computes.
  [[nodiscard]] Request all_reduce_async(const View& values, Stream stream = {}) const;
  [[nodiscard]] Request reduce_scatter_async(const ConstView& values, const View& mine,
                                             Stream stream = {}) const;
  [[nodiscard]] Request all_gather_async(const ConstView& mine, const View& all,
                                         Stream stream = {}) const;
  [[nodiscard]] Request broadcast_async(const View& values, int root, Stream stream = {}) const;

 private:
  friend struct WorldState;
  explicit World(std::shared_ptr<WorldState> state);

  std::shared_ptr<WorldState> state_;
};

}  // namespace zerort
