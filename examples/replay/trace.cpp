#include "trace.hpp"

#include <algorithm>
#include <charconv>

#include "common/gpu.hpp"

namespace {

const std::string kInit = "init/";
const std::string kGrad = "grad/";
// Every micro-batch up to the last is run, so a stray large number would pass for a hang.
constexpr std::int64_t kMostMicroBatches = 10'000'000;

std::string gradient_key(std::int64_t micro_batch, const std::string& name) {
  return kGrad + std::to_string(micro_batch) + "/" + name;
}

}  // namespace

Trace::Trace(const std::string& file) : reader_(file) {
  for (const std::string& key : reader_.names()) {
    const zerort::TensorInfo& tensor = *reader_.find(key);
    const auto require = [&](bool holds, const std::string& complaint) {
      if (!holds) throw zerort::InputError(file + ": " + key + " " + complaint);
    };
    using enum zerort::DType;
    require(tensor.type == f32 || tensor.type == bf16 || tensor.type == f16,
            "is " + std::string(name_of(tensor.type)) + "; it must be fp32, bf16 or fp16");
    if (key.starts_with(kInit) && key != kInit) {
      parameters_.push_back({key.substr(kInit.size()), tensor.type, tensor.shape});
      continue;
    }

    std::int64_t k = -1;
    const std::string name = key.substr(key.find('/', kGrad.size()) + 1);
    if (key.starts_with(kGrad)) std::from_chars(&key[kGrad.size()], &key[key.size()], k);
    require(k >= 0 && key == gradient_key(k, name), "is neither init/NAME nor grad/K/NAME");
    require(k < kMostMicroBatches, "must have K below " + std::to_string(kMostMicroBatches));
    const zerort::TensorInfo* initial = reader_.find(kInit + name);
    require(initial != nullptr, "has no init/" + name);
    require(tensor.shape == initial->shape, "has the shape " + tensor.shape.to_string() + ", but " +
                                                initial->name + " has " +
                                                initial->shape.to_string());
    micro_batches_ = std::max(micro_batches_, k + 1);
  }
  if (parameters_.empty()) throw zerort::InputError(file + ": it has no init/NAME tensor");
}

void Trace::read_initial(const std::string& name, std::span<float> values) const {
  reader_.read(kInit + name, values);
}

bool Trace::has_gradient(std::int64_t micro_batch, const std::string& name) const {
  return reader_.find(gradient_key(micro_batch, name)) != nullptr;
}

void Trace::read_gradient(std::int64_t micro_batch, const std::string& name, double loss_scale,
                          const zerort::View& values) const {
  std::vector<float> scaled(static_cast<std::size_t>(values.elements()));
  reader_.read(gradient_key(micro_batch, name), scaled);
  for (float& value : scaled) value *= static_cast<float>(loss_scale);
  if (values.device() == zerort::DeviceKind::cpu) return zerort::convert(scaled, values);
  std::vector<std::byte> rounded(values.bytes());
  zerort::convert(scaled, zerort::View(rounded.data(), values.type(), values.shape()));
  example::copy_to_gpu(values.address(), rounded.data(), rounded.size());
}
