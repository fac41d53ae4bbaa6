#include "runtime/planning/phantoms.hpp"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "comm/cpu/cpu_communicator.hpp"
#include "comm/cuda/gpu_communicator.hpp"
#include "device/cpu/host_memory.hpp"

namespace zerort {
namespace {

template <class Base>
class PhantomMemory : public Base {
 public:
  using Base::Base;

  Buffer allocate(std::int64_t bytes) final {
    const std::int64_t address = std::exchange(next_, next_ + round_up(bytes, kAlignment));
    return {{std::shared_ptr<void>(), std::bit_cast<void*>(address)}};
  }
  void copy(void*, const void*, std::int64_t, Stream) final {}
  void zero(void*, std::int64_t, Stream) final {}

 private:
  std::int64_t next_ = kAlignment;
};

class PhantomGpu final : public PhantomMemory<Gpu> {
 public:
  PhantomGpu() : PhantomMemory(allocate_private(sizeof(std::uint32_t))) {}

  void check_address(const void*) const override {}
  // The host does write one word, which is a KernelClock's.
  Buffer allocate_host(std::int64_t bytes) override {
    return bytes == sizeof(std::uint64_t) ? allocate_private(bytes) : allocate(bytes);
  }
  Stream create_stream(std::string_view) override { return {allocate(1).data()}; }
  Event record(Stream) override { return nullptr; }
  void wait(Stream, const Event&) override {}
  bool happened(const Event&) override { return true; }
  void synchronize(Stream) override {}
  void shut_down() noexcept override {}
};

/// Having no thread, it only counts what it is given.
class PhantomDisk final : public Disk {
  SharedFile create(const std::filesystem::path&, std::int64_t) override { return nullptr; }
};

class PhantomKernels final : public GpuKernels {
 public:
  explicit PhantomKernels(Tally& tally) : tally_(tally) {}

  void launch(const gpu::SumKernel<1>&, Stream) override {}
  void launch(const gpu::SumKernel<gpu::kTermsInFlight>&, Stream) override {}
  void launch(const gpu::ConvertKernel&, Stream) override {}
  void launch(const gpu::ExactSumKernel&, Stream) override {}
  void launch(const gpu::Shot&, Stream) override { ++tally_.hops_within_hosts; }

 private:
  Tally& tally_;
};

class PhantomUpdates final : public UpdateKernels, public MatrixKernels {
  void update(const Rule&, float, std::vector<UpdateTask>, Stream) override {}
  std::unique_ptr<MatrixKernels> open_matrices() override {
    return std::make_unique<PhantomUpdates>();
  }
  void multiply(const Product&, Stream) override {}
};

class PhantomLinks final : public Links {
 public:
  PhantomLinks(std::shared_ptr<Transport> group, Tally& tally)
      : group_(std::move(group)), tally_(tally) {
    for (int rank = 0; rank < group_->size(); ++rank) hosts_.insert(group_->host_of(rank));
  }

  void transfer(std::span<const Transfer> transfers, Stream) override {
    bool leaves_host = false;
    for (const Transfer& each : transfers) {
      ++(each.is_collective() ? tally_.gather_calls : tally_.reduce_calls);
      if (each.kind == Transfer::Kind::all_gather)
        tally_.gathered_bytes[group_->size()] += group_->size() * each.bytes;
      leaves_host = leaves_host || group_->host_of(each.peer) != group_->host_of(0);
    }
    if (std::ranges::any_of(transfers, &Transfer::is_collective)) return go_round();
    ++(leaves_host ? tally_.hops_between_hosts : tally_.hops_within_hosts);
  }
  void reduce(const NativeReduce&, Stream) override {
    ++tally_.reduce_calls;
    go_round();
  }
  std::optional<std::string> failure() override { return std::nullopt; }
  void abort() noexcept override {}

 private:
  /// NCCL's collectives are taken to be rings.
  void go_round() {
    tally_.hops_within_hosts += group_->size() - std::ssize(hosts_);
    tally_.hops_between_hosts += std::ssize(hosts_) - 1;
  }

  std::shared_ptr<Transport> group_;
  Tally& tally_;
  std::set<int> hosts_;
};

class PhantomTransport final : public Transport {
 public:
  PhantomTransport(std::vector<int> job_ranks, int ranks_per_host, Device& device, Tally& tally)
      : job_ranks_(std::move(job_ranks)),
        ranks_per_host_(ranks_per_host),
        device_(device),
        tally_(tally) {}

  int rank() const override { return 0; }
  int size() const override { return static_cast<int>(job_ranks_.size()); }
  int job_rank(int rank) const override { return job_ranks_[rank]; }
  int host_of(int rank) const override { return job_ranks_[rank] / ranks_per_host_; }
  int local_rank() const override { return 0; }

  void reduce_scatter(const Tag&, std::span<const ReducePiece>) override { hop(); }
  void all_gather(const Tag&, std::span<const GatherPiece> pieces) override {
    for (const GatherPiece& piece : pieces)
      tally_.gathered_bytes[size()] += bytes_of(piece.type, piece.count);
    hop();
  }
  void all_reduce(const Tag&, void*, DType, std::int64_t) override { hop(); }
  /// Nobody else's color is known, so all are taken to have the same.
  std::shared_ptr<Transport> split(int, int) override {
    return std::make_shared<PhantomTransport>(*this);
  }
  std::shared_ptr<Transport> subgroup(std::span<const int> members) override {
    std::vector<int> job_ranks(members.size());
    std::ranges::transform(members, job_ranks.begin(), [&](int rank) { return job_rank(rank); });
    return std::make_shared<PhantomTransport>(job_ranks, ranks_per_host_, device_, tally_);
  }

  Buffer allocate_peer_visible(std::int64_t bytes) override { return device_.allocate(bytes); }
  Buffer allocate_per_host(std::int64_t bytes) override {
    const auto neighbours =
        std::ranges::lower_bound(job_ranks_, ranks_per_host_) - job_ranks_.begin();
    return {device_.allocate(bytes).memory, static_cast<int>(neighbours)};
  }

  Seconds timeout() const override { return kDefaultTimeout; }
  void set_timeout(Seconds) override {}
  int threads() const override { return 1; }
  void set_threads(int) override {}
  void report_error(std::string_view) noexcept override {}
  void cancel() noexcept override {}
  std::optional<std::string> lost_peer(const Tag&) const override { return std::nullopt; }
  void summon() noexcept override {}
  bool summoned() const override { return false; }
  Seconds time_waiting() const override { return {}; }
  std::int64_t network_bytes() const override { return 0; }

 private:
  void hop() {
    if (size() > 1) ++(spans_hosts() ? tally_.hops_between_hosts : tally_.hops_within_hosts);
  }

  std::vector<int> job_ranks_;
  int ranks_per_host_;
  Device& device_;
  Tally& tally_;
};

Fabric phantom_fabric(const Cluster& cluster, Tally& tally) {
  const auto open_links = [&tally](const std::shared_ptr<Transport>& group) {
    return std::make_unique<PhantomLinks>(group, tally);
  };
  const auto map_windows = [=](Transport& group, std::int64_t bytes, const Allocate& allocate) {
    return cluster.peer_memory ? std::vector(group.size(), allocate(bytes)) : std::vector<Buffer>();
  };
  return {open_links, map_windows, cluster.inbox_bytes};
}

}  // namespace

Phantoms::Phantoms(DeviceKind kind, const Cluster& cluster, Tally& tally) {
  auto kernels = std::make_unique<PhantomKernels>(tally);
  if (kind == DeviceKind::cpu) {
    auto cpu = std::make_unique<PhantomMemory<CpuDevice>>(false);
    backend.connect = [&device = *cpu](const auto& group, const auto& /*log*/) {
      return std::make_unique<CpuCommunicator>(device, group);
    };
    backend.device = std::move(cpu);
  } else {
    auto gpu = std::make_unique<PhantomGpu>();
    backend.connect = connect_gpus(*gpu, *kernels, phantom_fabric(cluster, tally));
    backend.device = std::move(gpu);
  }
  backend.disk = std::make_unique<PhantomDisk>();
  backend.kernels = std::move(kernels);
  backend.updates = std::make_unique<PhantomUpdates>();
  everyone = std::make_shared<PhantomTransport>(RankGroup{0, cluster.ranks}.job_ranks(),
                                                cluster.ranks_per_host, *backend.device, tally);
}

}  // namespace zerort
