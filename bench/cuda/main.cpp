// The GPU's kernels beside its copy bandwidth, or its collectives beside plain NCCL. Each line of
// output is a name, a number and a unit, between tabs.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <string_view>

#include "base/fail.hpp"
#include "bench/common/adamw_tasks.hpp"
#include "bench/common/gpt2_shapes.hpp"
#include "bench/cuda/plain_nccl.hpp"
#include "comm/cuda/gpu_communicator.hpp"
#include "comm/world/world_state.hpp"
#include "runtime/runtime.hpp"

namespace zerort {
namespace {

constexpr int kTrials = 9;

void report(std::string_view name, double value, std::string_view unit) {
  fmt::print("{}\t{:.4g}\t{}\n", name, value, unit);
}

/// The median of what `trial` returns, after one run to warm up.
template <class Trial>
double median_of(const Trial& trial) {
  trial();
  std::vector<double> times(kTrials);
  std::ranges::generate(times, trial);
  std::ranges::sort(times);
  return times[kTrials / 2];
}

template <class Work>
double seconds_on(Device& device, int repeats, const Work& work) {
  device.synchronize({});
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) work();
  device.synchronize({});
  return Seconds(std::chrono::steady_clock::now() - start).count() / repeats;
}

/// Ordinary numbers: zeros would take the slow path of a division or a root.
Buffer filled(Device& device, DType type, std::int64_t count, int phase = 0) {
  constexpr std::int64_t kPeriod = 4099;
  std::vector<float> values(std::min(count, kPeriod));
  for (float& value : values) value = static_cast<float>(1.5 + std::sin(++phase)) / 64;
  std::vector<std::byte> period(bytes_of(type, std::ssize(values)));
  convert(values, View(period.data(), type, {std::ssize(values)}));
  const std::int64_t bytes = bytes_of(type, count);
  Buffer buffer = device.allocate(bytes);
  device.copy(buffer.data(), period.data(), std::ssize(period), {});
  for (std::int64_t done = std::ssize(period); done < bytes; done *= 2) {
    device.copy(buffer.data() + done, buffer.data(), std::min(done, bytes - done), {});
  }
  device.synchronize({});
  return buffer;
}

void measure_kernels(const Backend& backend, std::int64_t count) {
  Device& device = *backend.device;
  const Buffer halves = filled(device, DType::bf16, count);
  const Buffer squares = device.allocate(bytes_of(DType::f64, blocks_in(count)));
  std::vector<Buffer> state(4);
  for (Buffer& buffer : state) buffer = filled(device, DType::f32, count);
  const auto floats = [&](int i) { return reinterpret_cast<float*>(state[i].data()); };
  const auto bandwidth = [&](double bytes_each, const auto& work) {
    return bytes_each * static_cast<double>(count) /
           median_of([&] { return seconds_on(device, 10, work); });
  };

  const double copy = bandwidth(8, [&] { device.copy(floats(0), floats(1), 4 * count, {}); });
  report("copy", copy / 1e9, "GB/s");
  const auto compare = [&](std::string_view name, double bytes_each, const auto& work) {
    report(name, 100 * bandwidth(bytes_each, work) / copy, "% of copy");
  };
  const auto add_into = [&](Sum sum) {
    return
        [&, sum] { backend.kernels->accumulate({{halves.data(), DType::bf16, count, sum}}, {}); };
  };
  auto* const block_squares = reinterpret_cast<double*>(squares.data());
  compare("accumulate", 10, add_into({floats(0), DType::f32, false}));
  compare("accumulate with norm", 10, add_into({floats(0), DType::f32, false, block_squares}));
  // What an owner does in a reduce-scatter: `halves` holds one slice from each rank.
  if (auto* const kernels = dynamic_cast<GpuKernels*>(backend.kernels.get())) {
    for (const int ranks : {2, 8}) {
      const std::int64_t share = count / ranks;
      const gpu::Inbox inbox{halves.data(), bytes_of(DType::bf16, share), 0, ranks};
      const Sum sum{floats(0), DType::f32, false, block_squares};
      const gpu::ReduceSlice slice{{0, DType::bf16, share, inbox.mailbox(0), sum}, 0};
      compare(fmt::format("accumulate {} slices with norm", ranks), 2 + 8.0 / ranks,
              [&] { kernels->add({&slice, 1}, inbox, {}); });
    }
  }
  compare("sum of squares", 2, add_into({.squares = block_squares}));
  compare("cast", 6, [&] {
    backend.kernels->convert({{floats(1), DType::f32, halves.data(), DType::bf16, count}}, {});
  });
  for (const bench::AdamWTask& adamw : bench::adamw_tasks(
           {floats(0), floats(1), {floats(2), floats(3)}, halves.data(), DType::bf16, count})) {
    compare(adamw.name, adamw.bytes,
            [&] { backend.updates->update(rule_for({{}, 100}), 1e-3F, {adamw.task}, {}); });
  }
}

/// Engine::step(), once the gradients have been added. A boundary that is forced has had no notice,
/// and so takes the squares in a pass of its own.
double step_seconds(const World& world, DeviceKind kind, std::int64_t width, bool forced) {
  Config config = Config::parse(R"({"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": true},
    "gradient_clipping": 1, "zero_optimization": {"stage": 2},
    "optimizer": {"type": "AdamW", "params": {"weight_decay": 0.01}}})");
  config.set("gradient_accumulation_steps", forced ? "2" : "1");
  std::vector<std::int64_t> sizes;
  for (const bench::TensorShape& tensor : bench::gpt2_shapes(12, width)) {
    sizes.push_back(tensor.shape.elements());
  }
  Model model;
  Unit unit = model.add_unit("all");
  std::vector<Parameter> parameters;
  parameters.reserve(sizes.size());
  for (const std::int64_t size : sizes) {
    parameters.push_back(unit.add(std::to_string(parameters.size()), {size}));
  }
  Engine engine(world, config, model, {.device = kind, .log = [](LogLevel, std::string_view) {}});
  Runtime& runtime = Runtime::of(engine);
  const Buffer gradient = filled(runtime.device(), DType::bf16, std::ranges::max(sizes));
  return median_of([&] {
    for (std::size_t i = sizes.size(); i-- > 0;) {
      engine.gradient_ready(parameters[i], View(gradient.data(), DType::bf16, {sizes[i]}, kind),
                            {});
    }
    runtime.streams.drain();
    return seconds_on(runtime.device(), 1, [&] { engine.step({.force_boundary = forced}); });
  });
}

/// All-reduce and all-gather of so many BF16 values. Ours must first give the CPU's bits.
void measure_collectives_of(std::int64_t count, const World& world, Device& device,
                            const std::optional<PlainNccl>& nccl) {
  const std::int64_t share = count / world.size();
  const Buffer whole = filled(device, DType::bf16, count, 1000 * world.rank());
  const Buffer part = filled(device, DType::bf16, share, 7 * world.rank());
  const View values(whole.data(), DType::bf16, {count}, device.kind());
  const View mine(part.data(), DType::bf16, {share}, device.kind());
  const View all(whole.data(), DType::bf16, {share * world.size()}, device.kind());
  const auto download = [&](const View& view) {
    std::vector<BFloat16> copy(view.elements());
    device.copy(copy.data(), view.address(), 2 * view.elements(), {});
    device.synchronize({});
    return copy;
  };
  const auto seconds_of = [&](const auto& work) {
    return median_of([&] {
      world.barrier();
      return seconds_on(device, 5, work);
    });
  };
  const auto compare = [&](std::string_view operation, const std::vector<BFloat16>& expected,
                           const View& result, const auto& ours, const auto& theirs) {
    const std::string name = fmt::format("{} of {}", operation, format_bytes(2 * count));
    ours();
    if (!std::ranges::equal(download(result), expected, {}, &BFloat16::bits, &BFloat16::bits)) {
      fail<Error>("an {} differs from the CPU's", name);
    }
    const double seconds = seconds_of(ours);
    if (world.rank() == 0) report(name, seconds * 1e6, "us");
    if (!nccl) return;
    const double plain = seconds_of(theirs);
    if (world.rank() == 0) report(name + " by plain NCCL", plain * 1e6, "us");
  };

  std::vector<BFloat16> expected = download(values);
  world.all_reduce(expected);
  compare(
      "all-reduce", expected, values, [&] { world.all_reduce(values); },
      [&] { nccl->all_reduce(values); });
  expected.resize(all.elements());
  world.all_gather(download(mine), expected);
  compare(
      "all-gather", expected, all, [&] { world.all_gather(mine, all); },
      [&] { nccl->all_gather(mine, all); });
}

void measure_collectives(const World& world, DeviceKind kind, std::int64_t largest) {
  const WorldState::Side& side = WorldState::of(world).side(kind);
  const auto* const on_gpu = dynamic_cast<const GpuCommunicator*>(&side.communicator);
  if (on_gpu != nullptr && world.rank() == 0 && world.size() > 1) {
    report(on_gpu->has_peer_memory() ? "through peer memory" : "through NCCL", world.size(),
           "ranks");
  }
  const auto nccl = on_gpu != nullptr ? open_plain_nccl(world) : std::nullopt;
  for (std::int64_t count = 1 << 10; count <= largest; count *= 32) {
    measure_collectives_of(count, world, side.device, nccl);
  }
}

void measure(DeviceKind kind, bool collectives) {
  const World world = World::from_environment();
  // The CPU is only for trying this program out, so it gets a small share of the work.
  const bool real = kind == DeviceKind::cuda;
  if (collectives || world.size() > 1) {
    return measure_collectives(world, kind, real ? 1 << 25 : 1 << 15);
  }
  measure_kernels(make_backend({kind, *WorldState::of(world).transport, world.threads(), false}),
                  real ? 1 << 27 : 1 << 20);
  const std::int64_t width = real ? 768 : 16;
  report("step", step_seconds(world, kind, width, false) * 1e3, "ms");
  report("step with a pass for the norm", step_seconds(world, kind, width, true) * 1e3, "ms");
}

}  // namespace
}  // namespace zerort

int main(int argc, char** argv) {
  const std::string_view argument = argc > 1 ? argv[1] : "cuda";
  const bool collectives = argc == 3 && std::string_view(argv[2]) == "collectives";
  if ((argc > 2 && !collectives) || (argument != "cuda" && argument != "cpu")) {
    fmt::print(argument == "--help" ? stdout : stderr,
               "usage: [zerort launch -n N] bench_cuda [cuda|cpu [collectives]]\n"
               "Alone it times the kernels and a step; on several ranks, or if asked,\n"
               "all-reduce and all-gather.\n");
    return argument == "--help" ? 0 : 2;
  }
  try {
    zerort::measure(argument == "cuda" ? zerort::DeviceKind::cuda : zerort::DeviceKind::cpu,
                    collectives);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_cuda: error: %s\n", error.what());
    return dynamic_cast<const zerort::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
