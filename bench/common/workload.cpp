#include "workload.hpp"

#include <algorithm>
#include <cstring>
#include <random>

#include "common/gpu.hpp"

namespace bench {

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

Network::Network(int layers, std::int64_t width, const Table& table)
    : tensors(gpt2_shapes(layers, width)) {
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    if (t == 0 || tensors[t].unit != tensors[t - 1].unit) {
      units.push_back({model.add_unit(tensors[t].unit), t});
    }
    const auto init = [period = table.period(t, Table::kInitial)](std::span<float> values) {
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = period[i % Table::kPeriod];
    };
    parameters.push_back(units.back().unit.add(tensors[t].name, tensors[t].shape, {.init = init}));
    elements += static_cast<double>(tensors[t].shape.elements());
  }
}

zerort::StepResult run_step(zerort::Engine& engine, const Network& network, const Table& table,
                            bool counts_tokens) {
  zerort::StepResult result;
  while (!result.boundary) {
    const std::optional<std::int64_t> micro_batch = engine.micro_batch();
    for (const Network::Layer& layer : network.units) engine.forward(layer.unit).close();
    std::size_t t = network.tensors.size();
    for (auto layer = network.units.rbegin(); layer != network.units.rend(); ++layer) {
      const zerort::Scope scope = engine.backward(layer->unit);
      while (micro_batch && t > layer->first_tensor) {
        zerort::Gradient loan =
            engine.gradient(network.parameters[--t], zerort::Fill::uninitialized);
        table.fill(loan.view(), t, *micro_batch);
        engine.gradient_ready(std::move(loan));
      }
    }
    zerort::StepOptions options;
    if (counts_tokens) options.tokens = micro_batch ? 1 : 0;
    result = engine.step(options);
  }
  return result;
}

}  // namespace bench
