#include "device/cpu/cpu_device.hpp"

#include <cstring>

#include "base/fail.hpp"
#include "device/cpu/host_memory.hpp"

namespace zerort {
namespace {

struct WorkerEvent final : EventState {
  explicit WorkerEvent(const Worker& on) : worker(on), ticket(on.ticket()) {}

  const Worker& worker;
  std::int64_t ticket;
};

}  // namespace

void CpuDevice::check_address(const void* data) const {
  if (data == nullptr) fail("its address is null");
}

void CpuDevice::check_stream(Stream stream) const {
  if (stream != Stream{}) worker(stream);
}

Buffer CpuDevice::allocate(std::int64_t bytes) { return allocate_private(bytes); }

Stream CpuDevice::create_stream(std::string_view name) {
  if (!background_) return {};
  return {workers_.emplace_back(std::make_unique<Worker>(fmt::format("zerort {}", name))).get()};
}

Event CpuDevice::record(Stream stream) {
  if (stream == Stream{}) return nullptr;
  return std::make_shared<WorkerEvent>(worker(stream));
}

void CpuDevice::wait(Stream stream, const Event& event) {
  if (!event) return;
  const auto& point = static_cast<const WorkerEvent&>(*event);
  if (&point.worker == stream.handle) return;
  run(stream, [&other = point.worker, ticket = point.ticket] { other.wait_for(ticket); });
}

bool CpuDevice::happened(const Event& event) {
  if (!event) return true;
  const auto& point = static_cast<const WorkerEvent&>(*event);
  return point.worker.reached(point.ticket);
}

void CpuDevice::synchronize(Stream stream) { wait({}, record(stream)); }

void CpuDevice::shut_down() noexcept {
  for (const auto& each : workers_) each->stop();
}

void CpuDevice::copy(void* to, const void* from, std::int64_t bytes, Stream stream) {
  if (bytes > 0) run(stream, [=] { std::memcpy(to, from, bytes); });
}

void CpuDevice::zero(void* data, std::int64_t bytes, Stream stream) {
  if (bytes > 0) run(stream, [=] { std::memset(data, 0, bytes); });
}

Worker& CpuDevice::worker(Stream stream) const {
  for (const auto& each : workers_) {
    if (each.get() == stream.handle) return *each;
  }
  fail("a stream was given, but this runs on the CPU, which has none");
}

}  // namespace zerort
