// Every kernel against the CPU's bits: on the simulated GPU, and on a real one where there is one.
#include <functional>

#include "comm/cuda/gpu_kernels.hpp"
#include "tests/cuda/mirror.hpp"
#include "tests/support/encoded_tasks.hpp"

namespace zerort::test {
namespace {

/// More than one launch holds.
constexpr int kTasks = 150;
constexpr DType kFloats[] = {DType::bf16, DType::f16, DType::f32};

using KernelWork = std::function<void(const Backend&, std::byte* base)>;

void check_against_cpu(const MakeBackend& make, const Image& image, const KernelWork& work) {
  const World world = World::from_environment();
  const Backend cpu = open_backend(make_backend, DeviceKind::cpu, world);
  const Backend gpu = open_backend(make, DeviceKind::cuda, world);
  const Bytes expected = image.after(*cpu.device, [&](std::byte* base) { work(cpu, base); });
  const Bytes found = image.after(*gpu.device, [&](std::byte* base) { work(gpu, base); });
  CHECK(first_difference(found, expected) == -1);
  CHECK(first_difference(image.bytes, expected) != -1);
}

void check_accumulate(const MakeBackend& make) {
  std::mt19937 random(1);
  Image image(1);
  std::vector<std::function<AccumulateTask(std::byte*)>> makers;
  for (int i = 0; i < kTasks; ++i) {
    const std::int64_t count = awkward_count(random);
    const DType type = kFloats[random() % 3];
    const DType sum_type = random() % 4 == 0 ? type : DType::f32;
    const bool squared = sum_type == DType::f32 && random() % 2 == 0;
    const bool only_squares = squared && random() % 4 == 0;
    const bool missing = random() % 5 == 0;
    const bool replace = only_squares || random() % 2 == 0;
    const std::int64_t source = image.add(type, count);
    const std::int64_t sum = image.add(sum_type, count);
    const std::int64_t squares = image.add(DType::f64, blocks_in(count));
    makers.emplace_back([=](std::byte* base) {
      return AccumulateTask{missing ? nullptr : base + source,
                            type,
                            count,
                            {only_squares ? nullptr : base + sum, sum_type, replace,
                             squared ? reinterpret_cast<double*>(base + squares) : nullptr}};
    });
  }
  check_against_cpu(make, image, [&](const Backend& backend, std::byte* base) {
    std::vector<AccumulateTask> tasks(makers.size());
    std::ranges::transform(makers, tasks.begin(), [&](const auto& maker) { return maker(base); });
    backend.kernels->accumulate(tasks, {});
  });
}

/// The CPU adds one rank's terms after another's, to a sum in FP32.
void check_inbox(const MakeBackend& make) {
  constexpr std::int64_t kCount = 2 * kBlock + 9;
  for (const int ranks : {2, gpu::kTermsInFlight, 2 * gpu::kTermsInFlight + 3}) {
    for (const DType type : kFloats) {
      Image image(ranks);
      const std::int64_t mailbox = bytes_of(type, 3 * kBlock);
      const std::int64_t inbox = round_up(image.add(type, (ranks + 1) * 3 * kBlock), kAlignment);
      const std::int64_t own = image.add(type, kCount);
      const std::int64_t sum = image.add(DType::f32, kCount);
      check_against_cpu(make, image, [&](const Backend& backend, std::byte* base) {
        const gpu::Inbox terms{base + inbox, mailbox, 1, ranks};
        const gpu::ReduceSlice slice{{1, type, kCount, base + own, {base + sum, DType::f32, false}},
                                     0};
        if (auto* kernels = dynamic_cast<GpuKernels*>(backend.kernels.get())) {
          return kernels->add({&slice, 1}, terms, {});
        }
        for (int rank = 0; rank < ranks; ++rank) {
          const void* source = rank == terms.rank ? slice.source : terms.mailbox(rank);
          backend.kernels->accumulate({{source, type, kCount, slice.sum}}, {});
        }
      });
    }
  }
}

/// Tasks that become rows of one: forwards, backwards, of zeros, and with a row out of line.
void check_rows(const MakeBackend& make) {
  constexpr std::int64_t kRows = 12;
  constexpr std::int64_t kLength = kBlock + 5;
  constexpr std::int64_t kStride = 400;
  Image image(5);
  const std::int64_t from = image.add(DType::f32, kRows * kStride);
  const std::int64_t to = image.add(DType::bf16, 3 * kRows * kStride);
  check_against_cpu(make, image, [&](const Backend& backend, std::byte* base) {
    std::vector<ConvertTask> tasks;
    const auto add = [&](const void* source, DType type, std::int64_t shift = 0) {
      void* row = advance(base + to, DType::bf16, std::ssize(tasks) * kStride + shift);
      tasks.push_back({source, type, row, DType::bf16, kLength});
    };
    const auto source = [&](std::int64_t row) {
      return advance(base + from, DType::f32, row * kStride);
    };
    for (std::int64_t row = 0; row < kRows; ++row) add(source(row), DType::f32, row == 7 ? 3 : 0);
    for (std::int64_t row = kRows; row-- > 0;) add(source(row), DType::f32);
    for (std::int64_t row = 0; row < kRows; ++row) add(row == 5 ? source(0) : nullptr, DType::bf16);
    backend.kernels->convert(tasks, {});
  });
}

void check_convert(const MakeBackend& make) {
  std::mt19937 random(2);
  Image image(2);
  std::vector<std::function<ConvertTask(std::byte*)>> makers;
  for (int i = 0; i < kTasks; ++i) {
    const std::int64_t count = awkward_count(random);
    const auto from_type = static_cast<DType>(random() % 7);
    const bool floats = is_parameter_type(from_type);
    const DType to_type = floats ? kFloats[random() % 3] : from_type;
    const float scale = floats && random() % 2 == 0 ? 1.0F / 3 : 1;
    const std::int64_t from = image.add(from_type, count);
    const bool in_place = from_type == to_type && random() % 3 == 0;
    const std::int64_t to = in_place ? from : image.add(to_type, count);
    makers.emplace_back([=](std::byte* base) {
      return ConvertTask{base + from, from_type, base + to, to_type, count, scale};
    });
  }
  check_against_cpu(make, image, [&](const Backend& backend, std::byte* base) {
    std::vector<ConvertTask> tasks(makers.size());
    std::ranges::transform(makers, tasks.begin(), [&](const auto& maker) { return maker(base); });
    backend.kernels->convert(tasks, {});
  });
}

void check_exact_sum(const MakeBackend& make) {
  constexpr std::int64_t kTerms = 5001;
  Image image(3);
  const std::int64_t terms = image.add(DType::f64, kTerms, true);
  const std::int64_t sum = image.add(DType::i64, ExactSum::kBins);
  std::memset(image.bytes.data() + sum, 0, sizeof(ExactSum));
  const double extremes[] = {0, 5e-324, 1.7e308, INFINITY, NAN};
  std::memcpy(image.bytes.data() + terms, extremes, sizeof extremes);
  check_against_cpu(make, image, [&](const Backend& backend, std::byte* base) {
    backend.kernels->add_exactly(reinterpret_cast<double*>(base + terms), kTerms,
                                 reinterpret_cast<ExactSum*>(base + sum), {});
  });
}

void check_update(const MakeBackend& make, const OptimizerSettings& settings) {
  struct Offsets {
    std::int64_t sum, master, first, second, weights, count;
    DType type;
  };
  std::mt19937 random(4);
  Image image(4);
  std::vector<Offsets> all;
  for (int i = 0; i < kTasks / 2; ++i) {
    const std::int64_t count = awkward_count(random);
    const DType type = kFloats[random() % 3];
    all.push_back({image.add(DType::f32, count), image.add(DType::f32, count),
                   image.add(DType::f32, count, settings.type == OptimizerType::adagrad),
                   image.add(DType::f32, count, true), i % 4 == 0 ? -1 : image.add(type, count),
                   count, type});
  }
  check_against_cpu(make, image, [&](const Backend& backend, std::byte* base) {
    const auto at = [&](std::int64_t offset) { return reinterpret_cast<float*>(base + offset); };
    std::vector<UpdateTask> tasks;
    tasks.reserve(all.size());
    for (const Offsets& each : all) {
      tasks.push_back({at(each.sum),
                       at(each.master),
                       {at(each.first), at(each.second)},
                       each.weights < 0 ? nullptr : base + each.weights,
                       each.type,
                       each.count});
    }
    backend.updates->update(rule_for({settings, 3}), 0.3F, tasks, {});
  });
}

void check_encoded_update(const MakeBackend& make, const Rule& rule) {
  std::mt19937 random(5);
  Image image(5);
  std::vector<EncodedTask> all;
  all.reserve(kTasks / 3);
  for (int i = 0; i < kTasks / 3; ++i)
    all.emplace_back(image.bytes, rule, i % 3 != 0, awkward_count(random));
  check_against_cpu(make, image, [&](const Backend& backend, std::byte* base) {
    std::vector<UpdateTask> tasks;
    tasks.reserve(all.size());
    for (const EncodedTask& each : all) tasks.push_back(each.at(base));
    backend.updates->update(rule, 0.3F, tasks, {});
  });
}

void check_every_rule(const MakeBackend& make) {
  using enum OptimizerType;
  std::vector<bool> covered(std::variant_size_v<Rule>);
  for (const auto& [type, momentum] : {std::pair(adamw, 0.0),
                                       {sgd, 0},
                                       {sgd, 0.9},
                                       {adagrad, 0},
                                       {lion, 0},
                                       {lamb, 0},
                                       {muon, 0.95}}) {
    const OptimizerSettings settings{.type = type, .weight_decay = 0.1, .momentum = momentum};
    const std::size_t rule = rule_for({settings, 1}).index();
    CAPTURE(rule);
    check_update(make, settings);
    check_encoded_update(make, rule_for({settings, 3}));
    covered[rule] = true;
  }
  check_encoded_update(make, ReadMasterRule());
  covered[Rule(ReadMasterRule()).index()] = true;
  CHECK(std::ranges::count(covered, false) == 0);
}

}  // namespace

TEST_CASE("accumulating and squaring give the CPU's bits") {
  check_accumulate(simulated_backend());
}

TEST_CASE("an inbox is added in rank order, in one flight or several") {
  check_inbox(simulated_backend());
}

TEST_CASE("casts and copies give the CPU's bits") {
  check_convert(simulated_backend());
  check_rows(simulated_backend());
}

TEST_CASE("the exact sum has the CPU's bins") { check_exact_sum(simulated_backend()); }

TEST_CASE("every update rule gives the CPU's bits") { check_every_rule(simulated_backend()); }

TEST_CASE("on a GPU every kernel gives the CPU's bits", "[gpu]") {
  NEED_GPU();
  check_accumulate(make_backend);
  check_inbox(make_backend);
  check_convert(make_backend);
  check_rows(make_backend);
  check_exact_sum(make_backend);
  check_every_rule(make_backend);
}

TEST_CASE("a kernel finds its elements beyond 2^32") {
  constexpr std::int64_t kHuge = (std::int64_t{1} << 33) + 3;
  gpu::Batch<ConvertTask> batch;
  batch.add({.count = kHuge});
  batch.add({.count = 5});
  std::int64_t block = kHuge / kBlock;
  CHECK(batch.find(block).count == kHuge);
  CHECK(gpu::Place(block, 0, kHuge).first == kHuge - 3);
  CHECK(gpu::Place(block, 0, kHuge).count == 3);
  CHECK(gpu::Place(block, 1, kHuge).count == 0);
  block = batch.blocks() - 1;
  CHECK(batch.find(block).count == 5);
  CHECK(block == 0);
}

}  // namespace zerort::test
