#include "arrays.hpp"

#include <algorithm>
#include <array>
#include <vector>

namespace zerort::python {
namespace {

namespace dlpack = nanobind::dlpack;

constexpr dlpack::dtype scalar(dlpack::dtype_code code, std::uint8_t bits) {
  return {static_cast<std::uint8_t>(code), bits, 1};
}

using enum dlpack::dtype_code;
// In the order of DType.
constexpr std::array kTypes = {scalar(Float, 32), scalar(Bfloat, 16), scalar(Float, 16),
                               scalar(Float, 64), scalar(Int, 32),    scalar(Int, 64),
                               scalar(UInt, 8),   scalar(Int, 8)};
constexpr int kCpu = nanobind::device::cpu::value;
constexpr int kCuda = nanobind::device::cuda::value;

}  // namespace

View view_of(const Array& array) {
  const auto* type = std::ranges::find(kTypes, array.dtype());
  if (type == kTypes.end()) throw InputError("the tensor has a type that zerort does not know");
  if (array.device_type() != kCpu && array.device_type() != kCuda) {
    throw InputError("the tensor is neither on the CPU nor on a CUDA device");
  }
  return {array.data(), static_cast<DType>(type - kTypes.begin()),
          Shape(std::span(array.shape_ptr(), array.ndim())),
          array.device_type() == kCpu ? DeviceKind::cpu : DeviceKind::cuda};
}

nanobind::ndarray<> array_of(const ConstView& view, int gpu, nanobind::handle owner) {
  const std::span<const std::int64_t> extents = view.shape().extents();
  const std::vector<std::size_t> shape(extents.begin(), extents.end());
  const bool on_host = view.device() == DeviceKind::cpu;
  // PyTorch has no read-only tensors.
  return {const_cast<void*>(view.address()),
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          kTypes.at(static_cast<std::size_t>(view.type())),
          on_host ? kCpu : kCuda,
          on_host ? 0 : gpu};
}

}  // namespace zerort::python
