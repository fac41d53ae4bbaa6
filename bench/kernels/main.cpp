// The CPU's two hot kernels beside a plain streaming loop, and the cost of a hook.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <vector>

#include "bench/common/adamw_tasks.hpp"
#include "comm/cpu/cpu_kernels.hpp"
#include "device/cpu/parallel.hpp"
#include "optimizer/cpu/cpu_update_kernels.hpp"
#include "zerort/zerort.hpp"

namespace zerort {
namespace {

constexpr std::int64_t kElements = 64 << 20;
constexpr int kRepeats = 7;

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median_of(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

struct Array {
  Array(Device& device, DType type) : buffer(device.allocate(bytes_of(type, kElements))) {
    std::memset(buffer.data(), 0x3C, bytes_of(type, kElements));  // About 0.01, in either type.
  }
  float* floats() const { return reinterpret_cast<float*>(buffer.data()); }

  Buffer buffer;
};

/// Bytes read and written a second: the better of a copy and of `a += b`.
double stream(float* a, const float* b, int threads) {
  struct Whole {
    std::int64_t count = kElements;
  };
  const auto rate = [&](double streams, auto loop) {
    const double seconds =
        seconds_of([&] { for_each_range(std::vector<Whole>(1), threads, loop); });
    return streams * sizeof(float) * kElements / seconds;
  };
  return std::max(rate(2,
                       [=](Whole, std::int64_t begin, std::int64_t count) {
                         std::memcpy(a + begin, b + begin, count * sizeof(float));
                       }),
                  rate(3, [=](Whole, std::int64_t begin, std::int64_t count) {
                    for (std::int64_t i = begin; i < begin + count; ++i) a[i] += b[i];
                  }));
}

void time_kernels(int threads) {
  CpuDevice device(false);
  CpuKernels kernels(device, threads);
  CpuUpdateKernels updates(device, threads);
  const Array sum(device, DType::f32), master(device, DType::f32);
  const Array m(device, DType::f32), v(device, DType::f32), halves(device, DType::bf16);
  const Array streamed(device, DType::f32);
  std::vector<double> squares(blocks_in(kElements));

  const auto report = [&](const char* name, double bytes_an_element, const auto& kernel) {
    std::vector<double> rates;
    std::vector<double> limits;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      rates.push_back(bytes_an_element * kElements / seconds_of(kernel));
      limits.push_back(stream(streamed.floats(), sum.floats(), threads));
    }
    std::printf("%-22s %d thread(s)  %5.1f GB/s, %3.0f%% of streaming\n", name, threads,
                median_of(rates) / 1e9, 100 * median_of(rates) / median_of(limits));
  };
  const auto accumulate = [&](double* with_squares) {
    const Sum into{sum.floats(), DType::f32, false, with_squares};
    kernels.accumulate({{halves.buffer.data(), DType::bf16, kElements, into}}, {});
  };
  report("accumulate", 2 + 4 + 4, [&] { accumulate(nullptr); });
  report("accumulate with norm", 2 + 4 + 4, [&] { accumulate(squares.data()); });
  for (const bench::AdamWTask& adamw : bench::adamw_tasks({sum.floats(),
                                                           master.floats(),
                                                           {m.floats(), v.floats()},
                                                           halves.buffer.data(),
                                                           DType::bf16,
                                                           kElements}))
    report(adamw.name, adamw.bytes,
           [&] { updates.update(AdamRule({{}, 1}), 1, {adamw.task}, {}); });
}

/// From the loan to the release, the reduction included.
void time_hooks(World& world) {
  constexpr int kTensors = 10'000;
  Model model;
  Unit unit = model.add_unit("tiny");
  std::vector<Parameter> parameters(kTensors);
  for (int i = kTensors; i-- > 0;) parameters[i] = unit.add(std::to_string(i), {16});
  const Config config =
      Config::parse(R"({"bf16": {"enabled": true}, "zero_optimization": {"stage": 2}})");
  Engine engine(world, config, model, {.log = [](LogLevel, std::string_view) {}});

  std::vector<double> seconds;
  for (int repeat = 0; repeat < 3 * kRepeats; ++repeat) {
    seconds.push_back(seconds_of([&] {
      for (const Parameter parameter : parameters)
        engine.gradient_ready(engine.gradient(parameter));
    }));
    engine.step();
  }
  if (world.rank() != 0) return;
  std::printf("%d tiny tensors     %d rank(s)    %5.0f ns a hook\n", kTensors, world.size(),
              median_of(seconds) / kTensors * 1e9);
}

}  // namespace
}  // namespace zerort

int main(int argc, char** argv) {
  if (argc > 1) {
    std::puts("usage: bench_kernels\nTimes the CPU's kernels beside a streaming loop, and a hook.");
    return std::strcmp(argv[1], "--help") == 0 ? 0 : 2;
  }
  try {
    for (const int count : {1, 2}) zerort::time_kernels(count);
    for (const int count : {1, 2}) zerort::World::run_threads(count, zerort::time_hooks);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_kernels: %s\n", error.what());
    return 1;
  }
}
