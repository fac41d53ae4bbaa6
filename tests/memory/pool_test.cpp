#include "memory/pool.hpp"

#include <algorithm>
#include <cstring>
#include <future>
#include <map>
#include <random>
#include <thread>

#include "base/blocks.hpp"
#include "device/cpu/cpu_device.hpp"
#include "tests/support/check.hpp"

namespace zerort::test {

TEST_CASE("extents merge with both neighbours as they come back") {
  Extents extents;
  CHECK(!extents.take(1));
  extents.give(0, 10);
  extents.give(20, 10);
  CHECK(!extents.take(11));
  extents.give(10, 10);
  CHECK(extents.take(30) == 0);
  CHECK(!extents.take(1));
}

TEST_CASE("extents hand out the first range that fits, as a map of every cell would") {
  std::mt19937 random(3);
  std::string cells(200, '.');
  std::vector<std::pair<std::int64_t, std::int64_t>> taken;
  Extents extents;
  extents.give(0, std::ssize(cells));
  for (int turn = 0; turn < 3000; ++turn) {
    if (!taken.empty() && random() % 2 == 0) {
      std::swap(taken[random() % taken.size()], taken.back());
      const auto [start, size] = taken.back();
      taken.pop_back();
      extents.give(start, size);
      cells.replace(start, size, size, '.');
      continue;
    }
    const auto size = static_cast<std::int64_t>(1 + random() % 30);
    const std::optional<std::int64_t> start = extents.take(size);
    REQUIRE(start.value_or(-1) == static_cast<std::int64_t>(cells.find(std::string(size, '.'))));
    if (!start) continue;
    cells.replace(*start, size, size, '#');
    taken.emplace_back(*start, size);
  }
}

TEST_CASE("a pool's buffers are aligned and apart, and a repeated pass makes it grow no more") {
  const unsigned seed = GENERATE(range(0U, 10U));
  CpuDevice device(false);
  int growths = 0;
  Pool pool(device, [&](std::int64_t bytes) {
    ++growths;
    return device.allocate(bytes);
  });

  const auto run_pass = [&] {
    std::mt19937 random(seed);
    std::map<std::uintptr_t, std::pair<std::byte*, std::int64_t>> live;
    for (int turn = 0; turn < 200; ++turn) {
      if (!live.empty() && random() % 2 == 0) {
        // The largest, since the order of addresses may differ between chunks.
        const auto chosen = std::ranges::max_element(
            live, {}, [](const auto& entry) { return entry.second.second; });
        pool.release(chosen->second.first, chosen->second.second, nullptr);
        live.erase(chosen);
        continue;
      }
      const auto bytes = static_cast<std::int64_t>(random() % (random() % 2 ? 600 : 200'000));
      std::byte* data = pool.acquire(bytes, {});
      const auto start = reinterpret_cast<std::uintptr_t>(data);
      const auto [at, is_new] = live.emplace(start, std::pair(data, bytes));
      const bool after =
          at == live.begin() || std::prev(at)->first + std::prev(at)->second.second <= start;
      const bool before = std::next(at) == live.end() || start + bytes <= std::next(at)->first;
      REQUIRE((is_new && after && before && start % kAlignment == 0));
    }
    for (const auto& [start, buffer] : live) pool.release(buffer.first, buffer.second, nullptr);
  };
  run_pass();
  const int after_one_pass = growths;
  run_pass();
  CHECK(growths == after_one_pass);
}

TEST_CASE("a stream that reuses any part of a buffer waits for its last use") {
  CpuDevice device(true);
  const Stream reader = device.create_stream("reader");
  const Stream writers[] = {device.create_stream("one"), device.create_stream("two")};
  Pool pool(device, [&](std::int64_t bytes) { return device.allocate(bytes); });

  std::byte* data = pool.acquire(1024, {});
  std::memset(data, 1, 1024);
  std::promise<void> all_queued;
  const std::future<void> go = all_queued.get_future();
  std::int64_t intact = 0;
  device.run(reader, [&] {
    go.wait();
    intact = std::count(data, data + 1024, std::byte{1});
  });
  pool.release(data, 1024, device.record(reader));

  std::vector<std::byte*> halves;
  for (const Stream writer : writers) {
    halves.push_back(pool.acquire(512, writer));
    device.zero(halves.back(), 512, writer);
  }
  // Time for a writer that does not wait to do its harm.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  all_queued.set_value();
  for (const Stream stream : {writers[0], writers[1], reader}) device.synchronize(stream);
  CHECK(halves == std::vector{data, data + 512});
  CHECK(intact == 1024);
}

}  // namespace zerort::test
