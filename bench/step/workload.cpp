#include "workload.hpp"

#include <algorithm>
#include <cstring>
#include <random>

#include "common/gpu.hpp"

namespace bench {

std::vector<TensorShape> gpt2_shapes(int layers, std::int64_t width) {
  std::vector<TensorShape> tensors = {{"embedding", "wte.weight", {50257, width}},
                                      {"embedding", "wpe.weight", {1024, width}}};
  const auto add = [&](const std::string& unit, const std::string& name,
                       const zerort::Shape& shape) {
    tensors.push_back({unit, name + ".weight", shape});
    tensors.push_back({unit, name + ".bias", {shape.extents().back()}});
  };
  for (int layer = 0; layer < layers; ++layer) {
    const std::string unit = "h." + std::to_string(layer);
    add(unit, unit + ".ln_1", {width});
    add(unit, unit + ".attn.c_attn", {width, 3 * width});
    add(unit, unit + ".attn.c_proj", {width, width});
    add(unit, unit + ".ln_2", {width});
    add(unit, unit + ".mlp.c_fc", {width, 4 * width});
    add(unit, unit + ".mlp.c_proj", {4 * width, width});
  }
  add("ln_f", "ln_f", {width});
  return tensors;
}

Table::Table(zerort::DType type) : values_(2 * kPeriod), typed_(values_.size() * size_of(type)) {
  std::mt19937 random(1);
  for (std::int64_t i = 0; i < kPeriod; ++i) {
    // Exact in every type.
    values_[i] = values_[i + kPeriod] =
        static_cast<float>(static_cast<int>(random() % 255) - 127) / 4096;
  }
  zerort::convert(values_, zerort::View(typed_.data(), type, {2 * kPeriod}));
}

std::span<const float> Table::period(std::size_t tensor, std::int64_t micro_batch) const {
  return std::span(values_).subspan(start(tensor, micro_batch), kPeriod);
}

void Table::fill(const zerort::View& view, std::size_t tensor, std::int64_t micro_batch) const {
  const std::size_t period_bytes = kPeriod * size_of(view.type());
  const std::byte* from = typed_.data() + start(tensor, micro_batch) * size_of(view.type());
  auto* to = static_cast<std::byte*>(view.address());
  if (view.device() == zerort::DeviceKind::cuda) {
    example::copy_to_gpu(to, from, std::min(period_bytes, view.bytes()));
    for (std::size_t done = period_bytes; done < view.bytes(); done *= 2) {
      example::copy_to_gpu(to + done, to, std::min(done, view.bytes() - done));
    }
    return;
  }
  for (std::size_t done = 0; done < view.bytes(); done += period_bytes) {
    std::memcpy(to + done, from, std::min(period_bytes, view.bytes() - done));
  }
}

std::int64_t Table::start(std::size_t tensor, std::int64_t micro_batch) {
  return (static_cast<std::int64_t>(tensor) * 37 + (micro_batch + 1) * 101) * 32 % kPeriod;
}

}  // namespace bench
