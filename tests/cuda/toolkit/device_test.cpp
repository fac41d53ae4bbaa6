// What only a real GPU can show.
#include <thread>

#include "device/cuda/cuda_device.hpp"
#include "tests/cuda/mirror.hpp"
#include "tests/cuda/toolkit/cooperative.hpp"
#include "zerort/nccl.hpp"  // So that it is compiled.

namespace zerort::test {

TEST_CASE("on a GPU the peer kernels give the right sums", "[gpu]") {
  NEED_GPU();
  CHECK(peer_rounds_are_right_on_one_gpu());
}

TEST_CASE("on a GPU any thread can use the device", "[gpu]") {
  NEED_GPU();
  CudaDevice device(choose_gpu(0));
  const Buffer memory = device.allocate(4);
  const Buffer pinned = device.allocate_host(4);
  std::memset(pinned.data(), 1, 4);
  const Stream stream = device.create_stream("test");
  Event zeroed;
  std::jthread([&] {
    device.zero(memory.data(), 4, stream);
    zeroed = device.record(stream);
  }).join();
  device.wait({}, zeroed);
  device.copy(pinned.data(), memory.data(), 4, {});
  device.synchronize({});
  CHECK(device.happened(zeroed));
  CHECK(pinned.data()[3] == std::byte{0});
}

TEST_CASE("on a GPU host memory and too much memory are refused", "[gpu]") {
  NEED_GPU();
  CudaDevice device(choose_gpu(0));
  const int on_stack = 0;
  const Buffer pinned = device.allocate_host(4);
  CHECK_HAS(error_of<InputError>([&] { device.check_address(&on_stack); }), "host's memory");
  CHECK_HAS(error_of<InputError>([&] { device.check_address(pinned.data()); }), "host's memory");
  CHECK_HAS(error_of<MemoryError>([&] { device.allocate(std::int64_t{1} << 44); }), " free");
  CHECK_NOTHROW(device.check_address(device.allocate(4).data()));
}

}  // namespace zerort::test
