// Saving and loading at GPT-2's size, beside a plain write and read of as many bytes by the same
// ranks, and how far each raises a rank's resident memory.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <vector>

#include "common/program.hpp"
#include "workload.hpp"

namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kWidth = 768;
constexpr std::int64_t kVocabulary = 50257;
constexpr double kMiB = 1 << 20;

/// Runs `use` on a descriptor of the file. It returns whether it worked.
void with_file(const fs::path& path, int flags, const std::function<bool(int)>& use) {
  const int file = ::open(path.c_str(), flags, 0600);
  const bool worked = file >= 0 && use(file);
  ::close(file);
  if (!worked) throw zerort::Error("cannot use " + path.string());
}

/// Calls `read` or `write` over all of `bytes`, 4 MiB at a time.
template <class Transfer>
bool transfer_all(Transfer transfer, int file, std::span<char> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        transfer(file, bytes.data(), std::min<std::size_t>(bytes.size(), 4 << 20));
    if (count <= 0) return false;
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
  return true;
}

void drop_from_page_cache(const fs::path& directory) {
  for (const auto& entry : fs::recursive_directory_iterator(directory)) {
    with_file(entry, O_RDONLY,
              [](int file) { return ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) == 0; });
  }
}

double largest_of_ranks(const zerort::World& world, double value) {
  std::vector<double> all(static_cast<std::size_t>(world.size()));
  world.all_gather(std::span(&value, 1), all);
  return std::ranges::max(all);
}

/// The most MiB that any rank has resident while `work` runs.
double peak_during(const zerort::World& world, const std::function<void()>& work) {
  std::ofstream("/proc/self/clear_refs") << "5";  // Sets the peak to what is resident now.
  work();
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  double kib = 0;
  status >> kib;
  return largest_of_ranks(world, kib / 1024);
}

class Timings {
 public:
  explicit Timings(const zerort::World& world) : world_(world) {}

  void take(const std::string& name, const std::function<void()>& work) {
    world_.barrier();
    const auto start = std::chrono::steady_clock::now();
    work();
    world_.barrier();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    std::vector<double>& times = seconds_[name];
    times.insert(std::ranges::lower_bound(times, time.count()), time.count());
  }

  void print(const std::string& name, const std::string& plain) const {
    const std::vector<double>& ours = seconds_.at(name);
    const std::vector<double>& theirs = seconds_.at(plain);
    const std::size_t middle = ours.size() / 2;
    std::printf("%-23s %6.3f (%.3f to %.3f)   %6.3f (%.3f to %.3f)   %4.0f%%\n", name.c_str(),
                ours[middle], ours.front(), ours.back(), theirs[middle], theirs.front(),
                theirs.back(), 100 * theirs[middle] / ours[middle]);
  }

 private:
  const zerort::World& world_;
  std::map<std::string, std::vector<double>> seconds_;
};

void compare_speed(const zerort::World& world, zerort::Engine& engine, const fs::path& directory,
                   int rounds) {
  const fs::path saved = directory / "saved";
  const fs::path plain = directory / ("plain-" + std::to_string(world.rank()));
  std::size_t total = 0;
  for (const auto& entry : fs::recursive_directory_iterator(saved)) {
    if (entry.is_regular_file()) total += entry.file_size();
  }
  std::vector<char> bytes(total / static_cast<std::size_t>(world.size()));
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i * i >> 7);
  const auto plain_write = [&] {
    with_file(plain, O_WRONLY | O_CREAT,
              [&](int file) { return transfer_all(::write, file, bytes) && ::fsync(file) == 0; });
  };
  const auto plain_read = [&] {
    with_file(plain, O_RDONLY, [&](int file) { return transfer_all(::read, file, bytes); });
  };
  const auto load = [&] { zerort::load_checkpoint(engine, saved); };
  // Deleting is timed on neither side.
  const auto delete_saved = [&] {
    if (world.rank() != 0) return;
    for (const auto& entry : fs::directory_iterator(saved)) fs::remove_all(entry);
    ::sync();
  };

  zerort::Checkpoints checkpoints(engine, saved);
  Timings timings(world);
  for (int round = 0; round < rounds; ++round) {
    delete_saved();
    timings.take("background save's pause", [&] { checkpoints.save_in_background(); });
    checkpoints.wait();
    fs::remove(plain);
    delete_saved();
    timings.take("save", [&] { checkpoints.save(); });
    timings.take("write", plain_write);
    if (world.rank() == 0) drop_from_page_cache(directory);
    timings.take("load from the disk", load);
    timings.take("cold read", plain_read);
    timings.take("load from the cache", load);
    timings.take("warm read", plain_read);
  }
  if (world.rank() != 0) return;
  std::printf("\nA checkpoint of %.0f MiB, in seconds: median (least to most) of %d rounds\n",
              static_cast<double>(total) / kMiB, rounds);
  std::printf("%-23s %-25s %-24s %s\n", "", "zerort", "plain write or read", "speed");
  timings.print("save", "write");
  timings.print("load from the disk", "cold read");
  timings.print("load from the cache", "warm read");
  timings.print("background save's pause", "write");
}

void run(const zerort::World& world, const zerort::Config& config, const fs::path& parent,
         int rounds) {
  const fs::path directory = parent / "bench_checkpoint.files";
  if (world.rank() == 0 && !fs::create_directory(directory)) {
    throw zerort::InputError(directory.string() + " is in the way");
  }
  const bench::Table table(config.dtype());
  const bench::Network network(12, kWidth, table);
  const bool counts_tokens = config.get("zerort.reduction.average") == "tokens";
  std::optional<zerort::Engine> engine;
  const std::vector<std::pair<const char*, std::function<void()>>> phases{
      {"starting", [&] { engine.emplace(world, config, network.model); }},
      {"training", [&] { bench::run_step(*engine, network, table, counts_tokens); }},
      {"saving", [&] { zerort::Checkpoints(*engine, directory / "saved").save(); }},
      {"loading", [&] { zerort::load_checkpoint(*engine, directory / "saved"); }},
      {"exporting", [&] { zerort::export_weights(*engine, directory / "export"); }}};
  if (world.rank() == 0) {
    std::printf(
        "GPT-2 124M on %d ranks at stage %d. Its largest tensor has %.0f MiB in FP32.\n\n"
        "Peak resident memory of a rank, in MiB\n",
        world.size(), config.stage(), kVocabulary * kWidth * 4 / kMiB);
  }
  for (const auto& [name, work] : phases) {
    const double peak = peak_during(world, work);
    if (world.rank() == 0) std::printf("%-23s %6.0f\n", name, peak);
  }
  compare_speed(world, *engine, directory, rounds);
  if (world.rank() == 0) fs::remove_all(directory);
}

}  // namespace

int main(int argc, char** argv) {
  std::string directory = ".";
  int rounds = 5;
  example::Program program("bench_checkpoint", "Times checkpoints of GPT-2 beside plain files.");
  program.option("--directory", directory, "On the disk to measure, with 4 GB free");
  program.option("--rounds", rounds, "How often each is timed", 1);
  return program.run(argc, argv,
                     [&](auto& world, auto& config) { run(world, config, directory, rounds); });
}
