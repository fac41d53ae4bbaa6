// Offload to disk. The run in memory is the reference, and other tests hold that to float64.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmath>
#include <random>
#include <thread>

#include "runtime/planning/fitting.hpp"
#include "runtime/runtime.hpp"
#include "tests/runtime/rig.hpp"
#include "tests/support/scratch.hpp"

namespace zerort::test {
namespace {

/// With buckets of 128 Ki elements, the first and the last take several batches.
std::vector<Tensor> tensors_for_disk() {
  const auto wave = [](std::span<float> values) {
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(i * 37 % 101) / 97;
  };
  return {{"table", {300'011}, "a", {.init = wave}},
          {"bias", {7}, "a", {.init = wave}},
          {"matrix", {24, 1001}, "b", {.init = wave}},
          {"frozen", {9001}, "b", {.init = wave, .frozen = true}},
          {"expert", {140'001}, "c", {.init = wave, .placement = Placement::rank_local}}};
}

Config disk_config(int stage, Keys keys) {
  keys.insert(keys.begin(), {kAdam, bucket(128 << 10), {"gradient_clipping", "1"}});
  return config_for(stage, 4, keys);
}

/// Each gradient depends on the weights that its scope shows.
StepResult train_from_weights(Rig& rig) {
  StepResult result;
  while (!result.boundary) {
    const std::optional<std::int64_t> micro_batch = rig.engine.micro_batch();
    for (const Unit& unit : rig.units) rig.engine.forward(unit).close();
    for (auto unit = rig.units.rbegin(); unit != rig.units.rend(); ++unit) {
      const Scope scope = rig.engine.backward(*unit);
      for (std::size_t t = rig.parameters.size(); micro_batch && t-- > 0;) {
        if (&rig.unit_of(t) != &*unit || rig.engine.frozen(rig.parameters[t])) continue;
        Floats values = get(rig.engine, scope[rig.parameters[t]]);
        for (float& value : values) value = (value - 0.3F) / static_cast<float>(64 + *micro_batch);
        rig.give(t, values);
      }
    }
    result = rig.engine.step();
  }
  return result;
}

Floats masters_after(int steps, int ranks, const Config& config, Medium sums = Medium::device) {
  Floats all;
  for (const Floats& own : on_ranks(ranks, [&](World& world) {
         Rig rig(world, config, tensors_for_disk(), {}, sums);
         for (int step = 0; step < steps; ++step) train_from_weights(rig);
         return all_masters(rig);
       })) {
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

/// The descriptors of this process's files in a folder.
std::vector<int> descriptors_in(const std::filesystem::path& folder) {
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    if (std::filesystem::read_symlink(entry, closed).parent_path() == folder)
      descriptors.push_back(std::stoi(entry.path().filename()));
  }
  return descriptors;
}

Keys on_disk_in(const std::filesystem::path& folder) {
  return {kOptimizerOnDisk,
          kWeightsOnDisk,
          {kOptimizerOnDisk.first + ".nvme_path", folder},
          {kWeightsOnDisk.first + ".nvme_path", folder}};
}

/// From now on, the files in `folder` take no writes, or else give no reads.
void break_files(const std::filesystem::path& folder, bool writes) {
  for (const int descriptor : descriptors_in(folder)) {
    const std::string file = "/proc/self/fd/" + std::to_string(descriptor);
    const int crippled = ::open(file.c_str(), writes ? O_RDONLY : O_WRONLY);
    ::dup2(crippled, descriptor);
    ::close(crippled);
  }
}

}  // namespace

TEST_CASE("state on disk trains to the bits that it has in memory") {
  struct Case {
    int stage;
    int ranks;
    Medium sums;
    Keys keys;
    Keys offload = {kOptimizerOnDisk, kWeightsOnDisk};
  };
  const auto rule = [](const char* type) { return Keys::value_type{"optimizer.type", type}; };
  const Keys::value_type compact{"zerort.state", "compact"};
  const Keys::value_type fp16{"fp16", R"({"enabled": true, "loss_scale": 4})"};
  const Case cases[] = {
      {1, 2, Medium::disk, {rule("Muon")}},
      {2, 1, Medium::device, {compact, rule("Lion")}},
      {2, 3, Medium::disk, {kFp32, kOverlap, {"zerort.reduction.algorithm", "hierarchical"}}},
      {3, 2, Medium::disk, {compact, rule("Lamb")}},
      {3, 2, Medium::device, {kFp32, rule("Adagrad")}, {kWeightsOnDisk}},
      {3, 2, Medium::device, {kFp32, fp16, kOverlap}},
  };
  const auto& [stage, ranks, sums, keys, offload] = cases[GENERATE(0, 1, 2, 3, 4, 5)];
  CAPTURE(stage, ranks, keys.front().second);
  Keys both = keys;
  both.insert(both.end(), offload.begin(), offload.end());
  const Floats expected = masters_after(2, ranks, disk_config(stage, keys));
  CHECK(same_bits(masters_after(2, ranks, disk_config(stage, both), sums), expected));
}

TEST_CASE("offload works where io_uring is forbidden", "[cpu]") {
  const Floats expected = masters_after(1, 1, disk_config(3, {}));
  Floats forbidden;
  long refusal = 0;
  // A filter holds for its thread and those that it starts.
  std::thread([&] {
    sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                           BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    const sock_fprog filter{std::size(rules), rules};
    ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
    refusal = ::syscall(SYS_io_uring_setup, 1, nullptr) < 0 ? errno : 0;
    forbidden =
        masters_after(1, 1, disk_config(3, {kOptimizerOnDisk, kWeightsOnDisk}), Medium::disk);
  }).join();
  CHECK(refusal == EPERM);
  CHECK(same_bits(forbidden, expected));
}

TEST_CASE("a scratch file keeps bytes at any alignment", "[cpu]") {
  constexpr std::int64_t kBytes = (5 << 20) + 3;
  const ScratchFile file(ZERORT_BIN_DIR, kBytes);
  std::vector<std::byte> expected(kBytes);
  std::mt19937 random(1);
  for (const std::int64_t length : {kBytes - 9, 1L, 4095L, 4096L, 4097L, 70'000L, 0L}) {
    const auto part = std::span(expected).subspan(random() % (kBytes - length), length);
    std::ranges::generate(part, [&, next = random()]() mutable { return std::byte(next += 7); });
    file.write(part.data() - expected.data(), part);
  }
  std::vector<std::byte> read(kBytes);
  file.read(0, std::span(read).first(77));
  file.read(77, std::span(read).subspan(77));
  CHECK((read == expected));
}

TEST_CASE("sums go to disk only if they do not fit, and the plan has the run's figures", "[cpu]") {
  // 4 Mi parameters: the sums take 16 MiB, and the buffers under 12.
  constexpr std::int64_t kLayer = 128 << 10;
  constexpr std::int64_t kElements = 32 * kLayer;
  std::vector<Tensor> tensors;
  Model model;
  for (int i = 0; i < 32; ++i) {
    const Tensor& tensor =
        tensors.emplace_back(Tensor{std::to_string(i), {kLayer}, std::to_string(i)});
    model.add_unit(tensor.unit).add(tensor.name, tensor.shape);
  }
  const bool tight = GENERATE(false, true);
  const Config config = config_for(
      2, 2,
      {kAdam, bucket(kLayer), kOptimizerOnDisk, {"zerort.host_memory", tight ? "20MiB" : "40MiB"}});
  World::run_threads(1, [&](World& world) {
    Rig rig(world, config, tensors);
    train_from_weights(rig);
    const MemoryReport report = rig.engine.memory();
    CHECK(use_under(report, "moments on disk").current_bytes == 8 * kElements);
    CHECK(use_under(report, "gradient sums on disk").current_bytes == (tight ? 4 * kElements : 0));
    CHECK(report.total.peak_bytes < (tight ? 20 << 20 : 40 << 20));
    CHECK(plan_memory(config, model, 1, 1).total.peak_bytes == report.total.peak_bytes);

    // Masters and moments go each way once. Sums do for each of the two micro-batches.
    const std::int64_t each_way = kElements * 81 / 8 + (tight ? 8 * kElements : 0);
    const Disk::Traffic planned =
        estimate_within({}, settings_of(config), ModelSpec::snapshot(model, DType::bf16), {})
            .disk_traffic;
    for (const Disk::Traffic traffic : {planned, Runtime::of(rig.engine).disk().traffic()}) {
      CHECK(traffic.read == each_way);
      CHECK(traffic.written == each_way);
    }
  });
}

TEST_CASE("the plan has the traffic of the rules that take whole tensors", "[cpu]") {
  const Config config = config_for(
      3, 1, {{"optimizer.type", GENERATE("Lamb", "Muon")}, kOptimizerOnDisk, kWeightsOnDisk});
  Model model;
  model.add_unit("unit").add("w", {16, 4096});
  const Disk::Traffic planned =
      estimate(settings_of(config), ModelSpec::snapshot(model, DType::bf16), {}, Medium::disk)
          .disk_traffic;
  World::run_threads(1, [&](World& world) {
    Rig rig(world, config, {{"w", {16, 4096}}}, {}, Medium::disk);
    train_from_weights(rig);
    CHECK(Runtime::of(rig.engine).disk().traffic().read == planned.read);
    CHECK(Runtime::of(rig.engine).disk().traffic().written == planned.written);
  });
}

TEST_CASE("weights on disk are read ahead, and only once for each gather", "[cpu]") {
  std::vector<Tensor> tensors;
  tensors.reserve(8);
  for (int i = 0; i < 8; ++i)
    tensors.push_back({std::to_string(i), {4096}, std::to_string(i), {.frozen = true}});
  World::run_threads(1, [&](World& world) {
    Rig rig(world, config_for(3, 1, {kWeightsOnDisk}), tensors);
    const auto units_read = [&] { return Runtime::of(rig.engine).disk().traffic().read / 8192; };
    rig.engine.forward(rig.units[0]).close();
    CHECK(units_read() == 6);
    for (int i = 1; i < 8; ++i) rig.engine.forward(rig.units[i]).close();
    for (int i = 8; i-- > 0;) rig.engine.backward(rig.units[i]).close();
    CHECK(units_read() == 15);  // The last unit stays for its backward scope.
  });
}

TEST_CASE("a checkpoint goes between disk and memory, on any ranks", "[cpu]") {
  std::vector<Tensor> tensors = tensors_for_disk();
  tensors.pop_back();  // A rank-local one loads only on as many ranks.
  const bool background = GENERATE(false, true);
  const Keys::value_type state{"zerort.state", background ? "compact" : "full"};
  const Config in_memory = disk_config(2, {state});
  const Config on_disk = disk_config(3, {state, kOptimizerOnDisk, kWeightsOnDisk});
  const auto train = [&](int ranks, const Config& config, const Scratch& folder, int steps) {
    return on_ranks(ranks, [&](World& world) {
      Rig rig(world, config, tensors);
      Checkpoints checkpoints(rig.engine, folder.path());
      checkpoints.resume();
      for (int step = 0; step < steps; ++step) train_from_weights(rig);
      background ? checkpoints.save_in_background() : checkpoints.save();
      Floats masters = all_masters(rig);
      if (background) train_from_weights(rig);
      checkpoints.wait();
      const bool copied_to_memory =
          use_under(rig.engine.memory(), "checkpoint copy").peak_bytes > 0;
      return std::pair(masters, copied_to_memory);
    })[0];
  };
  const Scratch straight;
  const Scratch resumed;
  CHECK_FALSE(train(2, on_disk, resumed, 1).second);
  train(1, in_memory, resumed, 1);
  CHECK(same_bits(train(3, on_disk, resumed, 1).first, train(1, in_memory, straight, 3).first));
}

TEST_CASE("a failed disk is an error on all ranks, and nothing is saved or trained after it") {
  enum class Next : std::uint8_t {
    step,
    evaluation,
    save,
    background_save,
    export_all,
    read,
    freeze
  };
  const auto [writes, next] =
      GENERATE(std::pair(true, Next::step), std::pair(false, Next::step),
               std::pair(false, Next::evaluation), std::pair(false, Next::save),
               std::pair(false, Next::background_save), std::pair(false, Next::export_all),
               std::pair(false, Next::read), std::pair(false, Next::freeze));
  CAPTURE(writes, next);
  const Scratch folders[4];
  const Scratch saved;
  const std::vector<Tensor> tensors{{"a", {5000}, "a"}, {"b", {5000}, "b"}};
  // Ranks of another data-parallel group must learn of a gather's error too.
  const int tensor_ranks = next == Next::evaluation ? 2 : 1;
  const auto errors = on_ranks(2 * tensor_ranks, [&, writes = writes, next = next](World& world) {
    Keys keys = on_disk_in(folders[world.rank()].path());
    keys.emplace_back("tensor_parallel.autotp_size", std::to_string(tensor_ranks));
    Rig rig(world, config_for(next == Next::step ? 2 : 3, 2, keys), tensors);
    Checkpoints checkpoints(rig.engine, saved.path());
    train_from_weights(rig);
    if (world.rank() == 1) break_files(folders[1].path(), writes);
    const std::string first = error_of([&] {
      if (next == Next::step) train_from_weights(rig);
      if (next == Next::evaluation) rig.weights(1);
      if (next == Next::save) checkpoints.save();
      if (next == Next::background_save) checkpoints.save_in_background();
      if (next == Next::export_all) export_weights(rig.engine, saved / "model.safetensors");
      if (next == Next::read) rig.read(0);
      if (next == Next::freeze) rig.engine.freeze({rig.parameters[0]});
    });
    return std::array{first, error_of([&] { rig.weights(0); }),
                      error_of([&] { checkpoints.save(); }), error_of([&] { rig.engine.step(); })};
  });
  for (const auto& of_rank : errors) {
    for (const std::string& error : of_rank) {
      CHECK_HAS(error, std::string("rank 1: cannot ") + (writes ? "write" : "read") +
                           " a file in " + folders[1].path().string());
    }
  }
  for (const auto& entry : std::filesystem::recursive_directory_iterator(saved.path()))
    CHECK((entry.path().filename() != "manifest.json" &&
           entry.path().filename() != "model.safetensors"));
}

TEST_CASE("two jobs share a folder, in files that have no names and are theirs alone", "[cpu]") {
  const Scratch folder;
  World::run_threads(1, [&](World& world) {
    const Config config = config_for(3, 1, on_disk_in(folder.path()));
    {
      Rig first(world, config, {{"w", {5000}, "unit", {.init = filled_with(1)}}});
      Rig second(world, config, {{"w", {5000}, "unit", {.init = filled_with(2)}}});
      CHECK(farthest_from(first.weights(0), 1) == 0);
      CHECK(farthest_from(second.weights(0), 2) == 0);
      CHECK(names_in(folder.path()).empty());
      CHECK(descriptors_in(folder.path()).size() == 4);
      for (const int descriptor : descriptors_in(folder.path())) {
        struct stat status{};
        ::fstat(descriptor, &status);
        CHECK((status.st_mode & 0777) == 0600);
        CHECK(status.st_blocks * 512 >= status.st_size);
      }
    }
    CHECK(descriptors_in(folder.path()).empty());
  });
}

TEST_CASE("a folder that cannot serve is named on all ranks", "[cpu]") {
  const Scratch folder;
  set_contents(folder / "file", "");
  const auto start = [&](const std::filesystem::path& second_ranks, std::int64_t elements = 8) {
    const std::vector<std::string> errors = on_ranks(2, [&](World& world) {
      Keys keys = on_disk_in(world.rank() == 0 ? folder.path() : second_ranks);
      keys.insert(keys.end(), {{"zerort.host_memory", "1000TiB"}});
      const ParameterOptions local{.placement = Placement::rank_local};
      return error_of([&] {
        const Rig rig(world, config_for(2, 2, keys), {{"w", {elements}, "unit", local}});
      });
    });
    CHECK(errors[0] == errors[1]);
    return errors[0];
  };
  CHECK_HAS(start(folder / "absent"), "rank 1: zero_optimization.offload_optimizer.nvme_path is '" +
                                          (folder / "absent").string() + "', which does not exist");
  CHECK_HAS(start(folder / "file"), "which is not a folder");
  // On each of two ranks, a master has 2.125 bytes outside its weight.
  const auto free_bytes =
      static_cast<std::int64_t>(std::filesystem::space(folder.path()).available);
  const std::int64_t elements = round_up(free_bytes, 1 << 20);
  CHECK_HAS(start(folder.path(), elements),
            "free, and the host's ranks need " + format_bytes(elements * 17 / 4) + " there");
  CHECK_HAS(error_of([] {
              settings_of(config_for(2, 1, {{kOptimizerOnDisk.first + ".device", "nvme"}}));
            }),
            "nvme_path is left out; it must name a folder");
}

TEST_CASE("a folder in memory works, with a warning", "[cpu]") {
  std::string warnings;
  World::run_threads(1, [&](World& world) {
    const auto log = [&](LogLevel level, std::string_view text) {
      if (level == LogLevel::warning) warnings += text;
    };
    Rig rig(world, config_for(3, 1, on_disk_in("/dev/shm")), {{"w", {5000}}}, {.log = log});
    rig.give(0, 1);
    rig.engine.step();
    CHECK(farthest_from(rig.weights(0), -1) == 0);
  });
  CHECK_HAS(warnings, "nvme_path is '/dev/shm', which is in memory (tmpfs)");
}

}  // namespace zerort::test
