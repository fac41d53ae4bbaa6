#include "tensors.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <array>

namespace zerort {
namespace {

/// In the order of DType.
constexpr std::array kScalarTypes = {c10::kFloat, c10::kBFloat16, c10::kHalf, c10::kDouble,
                                     c10::kInt,   c10::kLong,     c10::kByte, c10::kChar};

}  // namespace

std::optional<DType> to_dtype(c10::ScalarType type) {
  const auto* found = std::find(kScalarTypes.begin(), kScalarTypes.end(), type);
  if (found == kScalarTypes.end()) return std::nullopt;
  return static_cast<DType>(found - kScalarTypes.begin());
}

c10::ScalarType to_scalar_type(DType type) { return kScalarTypes[static_cast<std::size_t>(type)]; }

Shape shape_of(const at::Tensor& tensor) {
  return Shape(std::span(tensor.sizes().data(), tensor.sizes().size()));
}

DeviceKind kind_of(c10::Device device) {
  if (device.is_cpu()) return DeviceKind::cpu;
  if (device.is_cuda()) return DeviceKind::cuda;
  throw InputError(c10::str("a tensor is on ", device, "; it must be on cpu or cuda"));
}

void check_dense_buffer(const std::string& name, const at::Tensor& tensor) {
  if (tensor.layout() == c10::kStrided) return;
  throw InputError("buffer '" + name + "' is sparse; it must be dense");
}

c10::Device select_device(const World& world, c10::Device holder, DeviceKind wanted) {
  if (wanted == DeviceKind::cpu) return c10::kCPU;
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
    throw InputError("the device is cuda, but this program's LibTorch has no CUDA");
  }
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  const int visible = cuda.deviceCount();  // NOLINT(bugprone-signed-char-misuse)
  const int index = visible == 1 ? 0 : world.local_rank();
  if (!holder.is_cuda() && index >= visible) {
    throw InputError(
        c10::str("this rank needs GPU ", index, ", but LibTorch sees ", visible, " GPUs"));
  }
  const c10::Device device =
      holder.is_cuda() ? holder : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  // The engine takes the thread's current GPU.
  cuda.setDevice(device);
  return device;
}

View view_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != c10::kStrided || !tensor.is_contiguous()) {
    throw InputError("view_of() needs a dense, contiguous tensor");
  }
  const std::optional<DType> type = to_dtype(tensor.scalar_type());
  if (!type) throw InputError(c10::str("zerort has no DType for ", tensor.scalar_type()));
  return {tensor.mutable_data_ptr(), *type, shape_of(tensor), kind_of(tensor.device())};
}

Stream current_stream(c10::Device device) {
  if (device.is_cpu()) return {};
  return {c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle()};
}

}  // namespace zerort
