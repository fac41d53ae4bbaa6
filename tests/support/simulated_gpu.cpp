#include "tests/support/simulated_gpu.hpp"

#include <cstring>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "device/cpu/host_memory.hpp"

namespace zerort::test {
namespace {

struct SimulatedEvent final : EventState {
  std::shared_ptr<Simulation::Queue> queue;
  std::int64_t position = 0;
  std::atomic<int> polls = 0;
};

}  // namespace

SimulatedGpu::SimulatedGpu(SimulatedOptions options)
    : Gpu(allocate_private(sizeof(std::uint32_t))),
      options_(std::move(options)),
      free_bytes_(std::make_shared<std::atomic<std::int64_t>>(options_.memory_bytes)),
      queues_{simulation_.add_queue("caller")} {
  simulation_.seed(options_.seed);
}

void SimulatedGpu::check_address(const void* data) const {
  if (data == nullptr) fail("its address is null");
  if (!simulation_.holds(data)) fail("its address is in the host's memory; it must be on GPU 0");
}

Buffer SimulatedGpu::allocate(std::int64_t bytes) {
  if (bytes > free_bytes()) fail<MemoryError>("GPU 0 has {} free", format_bytes(free_bytes()));
  void* data = simulation_.take_memory(bytes);
  *free_bytes_ -= bytes;
  std::shared_ptr<void> memory(data, [bytes, free_bytes = free_bytes_](void* taken) {
    Simulation::instance().give_memory(taken, bytes);
    *free_bytes += bytes;
  });
  last_allocated_ = memory;
  return {std::move(memory)};
}

Buffer SimulatedGpu::allocate_host(std::int64_t bytes) {
  Buffer buffer = allocate_private(bytes);
  std::memset(buffer.data(), 0xFF, bytes);
  return buffer;
}

Stream SimulatedGpu::create_stream(std::string_view name) {
  const std::lock_guard lock(mutex_);
  return {queues_.emplace_back(simulation_.add_queue(std::string(name))).get()};
}

Event SimulatedGpu::record(Stream stream) {
  const auto event = std::make_shared<SimulatedEvent>();
  event->queue = queue(stream);
  event->position = simulation_.position(*event->queue);
  return event;
}

void SimulatedGpu::wait(Stream stream, const Event& event) {
  if (!event) return;
  const auto& point = static_cast<const SimulatedEvent&>(*event);
  if (point.queue == queue(stream)) return;
  if (options_.ignores_wait && options_.ignores_wait(queue(stream)->name, point.queue->name))
    return;
  launch(stream, nullptr, [awaited = point.queue, position = point.position] {
    return awaited->finished >= position;
  });
}

bool SimulatedGpu::happened(const Event& event) {
  if (!event) return true;
  auto& point = static_cast<SimulatedEvent&>(*event);
  // Late is not never: whoever keeps asking must see progress.
  if (++point.polls > 3) simulation_.try_to_reach(*point.queue, point.position);
  return simulation_.reached(*point.queue, point.position);
}

void SimulatedGpu::synchronize(Stream stream) {
  const auto waited = queue(stream);
  simulation_.run_to(*waited, simulation_.position(*waited));
  alarm().check();
}

void SimulatedGpu::shut_down() noexcept {
  std::unique_lock lock(mutex_);
  const auto queues = queues_;
  lock.unlock();
  for (const auto& each : queues) simulation_.run_to(*each, simulation_.position(*each));
}

void SimulatedGpu::copy(void* to, const void* from, std::int64_t bytes, Stream stream) {
  if (bytes == 0) return;
  if (simulation_.holds(from) && !simulation_.holds(to)) ++read_backs_;
  launch(stream, [=] { std::memcpy(to, from, bytes); });
}

void SimulatedGpu::zero(void* data, std::int64_t bytes, Stream stream) {
  if (bytes == 0) return;
  check_address(data);
  launch(stream, [=] { std::memset(data, 0, bytes); });
}

void SimulatedGpu::launch(Stream stream, std::function<void()> run, std::function<bool()> ready) {
  simulation_.push(*queue(stream), {std::move(run), std::move(ready)});
}

std::shared_ptr<Simulation::Queue> SimulatedGpu::queue(Stream stream) const {
  const std::lock_guard lock(mutex_);
  if (stream == Stream{}) return queues_.front();
  for (const auto& each : queues_) {
    if (each.get() == stream.handle) return each;
  }
  fail("the stream is not one of this GPU's");
}

}  // namespace zerort::test
