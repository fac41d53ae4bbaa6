// A real NCCL communicator. NCCL supports only one rank on a GPU, and these need only one.
#include "comm/cuda/nccl_links.hpp"
#include "device/cuda/cuda_device.hpp"
#include "tests/cuda/mirror.hpp"
#include "tests/support/child.hpp"

namespace zerort::test {
namespace {

struct LoneCommunicator {
  World world = World::from_environment();
  CudaDevice device{choose_gpu(0)};
  NcclLinks links{NcclLibrary::load(), device.ordinal(), WorldState::of(world).transport};
};

}  // namespace

TEST_CASE("on a GPU NCCL sums and averages and premultiplies in each type", "[gpu][nccl]") {
  NEED_GPU();
  LoneCommunicator lone;
  using Op = NativeReduce::Op;
  constexpr std::int64_t kCount = 1024;
  for (const DType type : {DType::f32, DType::bf16, DType::f16}) {
    const auto whole_numbers = [type](float factor) {
      std::vector<float> values(kCount);
      for (int i = 0; i < kCount; ++i) values[i] = factor * static_cast<float>(1 + i % 13);
      Bytes bytes(bytes_of(type, kCount));
      convert(values, View(bytes.data(), type, {kCount}));
      return bytes;
    };
    Image image(0);
    image.bytes = whole_numbers(1);
    const std::int64_t size = std::ssize(image.bytes);
    image.bytes.resize(2 * size);
    for (const Op op : {Op::sum, Op::average, Op::premultiplied_sum}) {
      CAPTURE(name_of(type), op);
      const float factor = op == Op::premultiplied_sum ? 0.25F : 1;
      const Bytes found = image.after(lone.device, [&](std::byte* base) {
        lone.links.reduce({base, base + size, type, kCount, op, factor}, {});
      });
      CHECK(first_difference({found.begin() + size, found.end()}, whole_numbers(factor)) == -1);
    }
  }
  CHECK(!lone.links.failure());
}

TEST_CASE("on a GPU NCCL runs a group of transfers and can then be aborted", "[gpu][nccl]") {
  NEED_GPU();
  LoneCommunicator lone;
  constexpr std::int64_t kSize = 4099;
  Image image(1);
  const std::int64_t from = image.add(DType::u8, kSize);
  const std::int64_t to = image.add(DType::u8, kSize);
  Bytes expected = image.bytes;
  std::copy_n(&image.bytes[from], kSize, &expected[to]);
  const Bytes found = image.after(lone.device, [&](std::byte* base) {
    lone.links.transfer({{{Transfer::Kind::send, 0, base + from, kSize},
                          {Transfer::Kind::receive, 0, base + to, kSize}}},
                        {});
    lone.links.transfer({{{Transfer::Kind::broadcast, 0, base + to, kSize},
                          {Transfer::Kind::all_gather, 0, base + from, kSize}}},
                        {});
  });
  CHECK(first_difference(found, expected) == -1);
  lone.links.abort();
  CHECK(lone.links.failure() == "NCCL was aborted");
}

TEST_CASE("the checks for several processes pass on the CPU") {
  if (std::string_view(ZERORT_CUDA_RANKS).empty()) SKIP_TEST("the build found no NCCL library");
  const std::string check = GENERATE("native", "muon", "hierarchical", "out_of_step");
  const Finished job =
      run_to_end(launched(check == "hierarchical" ? 4 : 2, {ZERORT_CUDA_RANKS, check, "cpu"}));
  INFO(job.out << job.err);
  CHECK(job.code == 0);
}

}  // namespace zerort::test
