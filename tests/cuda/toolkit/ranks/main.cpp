// Checks that need a process for each rank. All but `ipc` and `world_from_nccl` also run on the
// CPU, which shows that the checks themselves work.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <numeric>
#include <random>

#include "base/fail.hpp"
#include "comm/consensus.hpp"
#include "comm/cuda/cuda_kernels.hpp"
#include "comm/cuda/routes.hpp"
#include "comm/world/world_state.hpp"
#include "tests/cuda/toolkit/ranks/hosts_of_two.hpp"
#include "zerort/nccl.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {
namespace {

using Floats = std::vector<float>;

void copy_bytes(void* to, const void* from, std::size_t bytes) {
  check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "cudaMemcpy");
}

void fill_gradient(const View& gradient, const Floats& values) {
  if (gradient.device() == DeviceKind::cpu) return convert(values, gradient);
  std::vector<std::byte> staged(gradient.bytes());
  convert(values, View(staged.data(), gradient.type(), gradient.shape()));
  copy_bytes(gradient.address(), staged.data(), staged.size());
}

/// A tensor that starts at zero, after a step for each of `gradients`.
Floats trained(const World& world, const Config& config, DeviceKind device, const Shape& shape,
               const std::vector<Floats>& gradients) {
  Model model;
  Unit unit = model.add_unit("unit");
  const Parameter weight = unit.add("weight", shape);
  Engine engine(world, config, model, {.device = device, .log = [](LogLevel, std::string_view) {}});
  for (const Floats& values : gradients) {
    Scope scope = engine.backward(unit);
    Gradient gradient = engine.gradient(weight, Fill::uninitialized);
    fill_gradient(gradient.view(), values);
    engine.gradient_ready(std::move(gradient));
    scope.close();
    engine.step();
  }
  Floats master(shape.elements());
  engine.read(weight, Field::master, master);
  return master;
}

/// The terms are small whole numbers, so on one or two ranks every way to average them is exact.
void check_native(const World& world, DeviceKind device) {
  Floats gradient(100'003);
  Floats expected(gradient.size());
  for (int i = 0; i < std::ssize(gradient); ++i) {
    gradient[i] = static_cast<float>((i % 13 - 6) * (world.rank() + 1));
    expected[i] = static_cast<float>((6 - i % 13) * (world.size() + 1)) / 2;
  }
  Config config = Config::parse(R"({"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0,
    "optimizer": {"type": "SGD", "params": {"lr": 1}}, "zero_optimization": {"stage": 2},
    "zerort": {"reduction": {"algorithm": "native"}}})");
  // ncclAvg in each type, ncclSum twice, and a pre-multiplied sum.
  for (const auto& [wire, average] : {std::pair("bf16", "in_collective"),
                                      {"fp16", "in_collective"},
                                      {"fp32", "in_collective"},
                                      {"bf16", "before"},
                                      {"fp32", "after"},
                                      {"fp32", "auto"}}) {
    config.set("communication_data_type", wire).set("zerort.reduction.average", average);
    const Floats found = trained(world, config, device, {std::ssize(gradient)}, {gradient});
    if (found != expected) fail<Error>("the average '{}' in {} is wrong", average, wire);
    fmt::print("the average '{}' in {} is right\n", average, wire);
  }
}

/// Rounding the factors of each product to TF32 moves the result for these shapes by up to 0.4%.
void check_muon(const World& world, DeviceKind device) {
  const Config config = Config::parse(R"({"train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "Muon"}, "zero_optimization": {"stage": 3}})");
  std::minstd_rand random(1 + world.rank());
  for (const Shape& shape : {Shape{200, 67}, Shape{67, 200}, Shape{16, 8, 3, 3}}) {
    std::vector<Floats> gradients(3, Floats(shape.elements()));
    for (Floats& gradient : gradients) {
      std::ranges::generate(gradient, [&] { return std::normal_distribution<float>()(random); });
    }
    const Floats expected = trained(world, config, DeviceKind::cpu, shape, gradients);
    Floats gap = trained(world, config, device, shape, gradients);
    std::ranges::transform(gap, expected, gap.begin(), std::minus());
    const double error = std::sqrt(sum_of_squares(gap) / sum_of_squares(expected));
    fmt::print("{} is off by {:.2g} of the distance moved\n", shape.to_string(), error);
    if (!(error < 1e-2)) fail<Error>("Muon differs from the CPU's");
  }
}

/// Several rounds at each stage, so that a round's two phases run beside those of its neighbours.
void check_hierarchical(const World& world, DeviceKind device) {
  const World hosts =
      WorldState::wrap(std::make_shared<HostsOfTwo>(WorldState::of(world).split(0, 0)));
  std::minstd_rand random(1 + world.rank());
  std::vector<Floats> gradients(2, Floats(100'003));
  for (Floats& gradient : gradients) {
    std::ranges::generate(gradient, [&] { return std::normal_distribution<float>()(random); });
  }
  Config config = Config::parse(R"({"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": true},
    "optimizer": {"type": "AdamW"}, "zerort": {"reduction": {"algorithm": "hierarchical"}},
    "zero_optimization": {"reduce_bucket_size": 20000, "stage3_param_persistence_threshold": 0}})");
  for (const char* stage : {"0", "2", "3"}) {
    config.set("zero_optimization.stage", stage);
    const Shape shape{std::ssize(gradients[0])};
    if (trained(hosts, config, device, shape, gradients) !=
        trained(hosts, config, DeviceKind::cpu, shape, gradients)) {
      fail<Error>("stage {} differs from the CPU's", stage);
    }
    fmt::print("stage {} has the CPU's bits\n", stage);
  }
}

/// The ranks gather units of different sizes, and wait for them, which only an abort can end.
void check_out_of_step(const World& world, DeviceKind device) {
  Model model;
  Unit units[] = {model.add_unit("small"), model.add_unit("large")};
  units[0].add("a", {1 << 10});
  units[1].add("b", {1 << 22});
  const Config config = Config::parse(R"({"zerort": {"timeout_seconds": 15}, "zero_optimization":
    {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}})");
  Engine engine(world, config, model, {.device = device, .log = [](LogLevel, std::string_view) {}});
  try {
    engine.forward(units[world.rank() % 2]).close();
    if (device == DeviceKind::cuda) cudaDeviceSynchronize();
    engine.step();
  } catch (const CommunicationError& error) {
    fmt::print("{}\n", error.what());
    if (std::string_view(error.what()).find("rank 1 is in the gather of unit 'large'") !=
        std::string_view::npos)
      return;
  }
  fail<Error>("the two gathers were not named");
}

/// Collective. Every rank's window, on one GPU. map_peer_windows() takes only different GPUs.
PeerWindows windows_on_one_gpu(const World& world, CudaDevice& device) {
  PeerWindows windows{{}, mailbox_bytes(1 << 20, world.size())};
  const Buffer own = device.allocate(gpu::Peers::window_bytes(windows.mailbox_bytes, world.size()));
  device.zero(own.data(), gpu::Peers::kFlagBytes, {});
  device.synchronize({});
  cudaIpcMemHandle_t handle{};
  check_cuda(cudaIpcGetMemHandle(&handle, own.data()), "cudaIpcGetMemHandle");
  const auto handles = Consensus(*WorldState::of(world).transport).gather("the handles", handle);
  windows.of_rank.assign(world.size(), own);
  for (int rank = 0; rank < world.size(); ++rank) {
    if (rank == world.rank()) continue;
    void* data = nullptr;
    check_cuda(cudaIpcOpenMemHandle(&data, handles[rank], cudaIpcMemLazyEnablePeerAccess),
               "cudaIpcOpenMemHandle");
    windows.of_rank[rank] = {{data, cudaIpcCloseMemHandle}};
  }
  return windows;
}

/// The peer kernels, between processes that take turns on one GPU. Each kernel waits for the other
/// process's, so this also needs the GPU to preempt it.
void check_ipc(const World& world, DeviceKind /*device*/) {
  CudaDevice device(choose_gpu(0));
  CudaKernels kernels(device);
  Buffer own_window;
  {
    PeerWindows windows = windows_on_one_gpu(world, device);
    fmt::print("the windows are mapped\n");
    own_window = windows.of_rank[world.rank()];
    PeerRoute route(device, kernels, std::move(windows), world.rank());
    // The last takes several rounds, which use both inboxes.
    for (const std::int64_t count : {1, 4099, 1'000'003}) {
      Floats values(count);
      std::iota(values.begin(), values.end(), 0.1F * static_cast<float>(1 + world.rank()));
      const Buffer memory = device.allocate(4 * count);
      copy_bytes(memory.data(), values.data(), 4 * count);
      route.reduce({{{kEveryone, DType::f32, count, memory.data(), {memory.data()}}}}, Seconds(20),
                   {});
      device.synchronize({});
      Floats found(count);
      copy_bytes(found.data(), memory.data(), 4 * count);
      world.all_reduce(values);
      if (found != values) fail<Error>("an all-reduce of {} differs from the CPU's", count);
      fmt::print("an all-reduce of {} has the CPU's bits\n", count);
    }
  }
  world.barrier();  // CUDA forbids freeing a window that another process has mapped.
}

void check_world_from_nccl(const World& world, DeviceKind /*device*/) {
  const auto check = [](ncclResult_t result) {
    if (result != ncclSuccess) fail<Error>("NCCL failed: {}", ncclGetErrorString(result));
  };
  choose_gpu(world.local_rank());
  ncclUniqueId id{};
  if (world.rank() == 0) check(ncclGetUniqueId(&id));
  world.broadcast(View(&id, DType::u8, {sizeof id}), 0);
  ncclComm_t communicator = nullptr;
  check(ncclCommInitRank(&communicator, world.size(), id, world.rank()));
  const World joined = world_from_nccl(communicator, std::chrono::seconds(20));
  check(ncclCommDestroy(communicator));
  std::int32_t ranks[] = {1};
  joined.all_reduce(ranks);
  if (joined.rank() != world.rank() || ranks[0] != world.size()) fail<Error>("the ranks differ");
}

}  // namespace
}  // namespace zerort::test

int main(int argc, char** argv) try {
  using namespace zerort;
  const std::map<std::string_view, void (*)(const World&, DeviceKind)> checks{
      {"native", test::check_native},
      {"muon", test::check_muon},
      {"hierarchical", test::check_hierarchical},
      {"out_of_step", test::check_out_of_step},
      {"ipc", test::check_ipc},
      {"world_from_nccl", test::check_world_from_nccl}};
  const std::string_view device = argc == 3 ? argv[2] : "";
  if ((device != "cuda" && device != "cpu") || !checks.contains(argv[1])) {
    fail(
        "usage: [zerort launch -n 2] cuda_ranks "
        "native|muon|hierarchical|out_of_step|ipc|world_from_nccl cuda|cpu");
  }
  World world = World::from_environment();
  world.set_timeout(std::chrono::seconds(40));
  checks.at(argv[1])(world, device == "cuda" ? DeviceKind::cuda : DeviceKind::cpu);
} catch (const std::exception& error) {
  std::fprintf(stderr, "cuda_ranks: error: %s\n", error.what());
  return 1;
}
