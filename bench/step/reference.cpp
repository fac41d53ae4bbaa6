#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <sstream>
#include <stdexcept>

namespace bench {
namespace {

struct AdamW {
  double beta1, beta2, eps, decay, clip;
};

std::optional<AdamW> plain_adamw(const zerort::Config& config) {
  const auto text = [&](const char* key) { return config.get(key).value_or(""); };
  if (text("optimizer.type") != "AdamW" || text("optimizer.params.bias_correction") == "false" ||
      text("scheduler.type") == "OneCycle" || text("gradient_allreduce_op") == "sum" ||
      text("zerort.reduction.algorithm") == "native" || config.dtype() == zerort::DType::f16) {
    return std::nullopt;
  }
  AdamW adamw{0, 0, std::stod(text("optimizer.params.eps")),
              std::stod(text("optimizer.params.weight_decay")),
              std::stod(text("gradient_clipping"))};
  char punctuation = 0;
  std::istringstream(text("optimizer.params.betas")) >> punctuation >> adamw.beta1 >> punctuation >>
      adamw.beta2;
  return adamw;
}

/// Every tensor repeats with the table, so one period of each is all there is to train.
using Periods = std::vector<std::vector<double>>;

Periods mean_gradient(std::size_t tensors, const Table& table, std::int64_t first,
                      std::int64_t count) {
  Periods mean(tensors, std::vector<double>(Table::kPeriod));
  for (std::size_t t = 0; t < tensors; ++t) {
    for (std::int64_t k = first; k < first + count; ++k) {
      auto sum = mean[t].begin();
      for (const float value : table.period(t, k)) *sum++ += value / static_cast<double>(count);
    }
  }
  return mean;
}

double norm_of(const Periods& gradient, const std::vector<TensorShape>& tensors) {
  double squares = 0;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    for (std::int64_t i = 0; i < Table::kPeriod; ++i) {
      const std::int64_t repeats =
          (tensors[t].shape.elements() + Table::kPeriod - 1 - i) / Table::kPeriod;
      squares += static_cast<double>(repeats) * gradient[t][i] * gradient[t][i];
    }
  }
  return std::sqrt(squares);
}

Periods train(const AdamW& adamw, const std::vector<TensorShape>& tensors, const Table& table,
              std::int64_t micro_batches, const std::vector<zerort::StepResult>& steps) {
  Periods weights = mean_gradient(tensors.size(), table, Table::kInitial, 1);
  Periods ms(tensors.size(), std::vector<double>(Table::kPeriod));
  Periods vs = ms;
  for (const zerort::StepResult& step : steps) {
    const Periods gradient =
        mean_gradient(tensors.size(), table, (step.step - 1) * micro_batches, micro_batches);
    const double clip =
        adamw.clip > 0 ? std::min(1.0, adamw.clip / (norm_of(gradient, tensors) + 1e-6)) : 1;
    const double correction1 = 1 - std::pow(adamw.beta1, step.step);
    const double correction2 = 1 - std::pow(adamw.beta2, step.step);
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      for (std::int64_t i = 0; i < Table::kPeriod; ++i) {
        const double g = gradient[t][i] * clip;
        const double m = ms[t][i] = adamw.beta1 * ms[t][i] + (1 - adamw.beta1) * g;
        const double v = vs[t][i] = adamw.beta2 * vs[t][i] + (1 - adamw.beta2) * g * g;
        double& p = weights[t][i];
        p -= step.lr *
             (m / correction1 / (std::sqrt(v / correction2) + adamw.eps) + adamw.decay * p);
      }
    }
  }
  return weights;
}

}  // namespace

std::optional<double> error_against_reference(zerort::Engine& engine, const zerort::Config& config,
                                              const std::vector<TensorShape>& tensors,
                                              const std::vector<zerort::Parameter>& parameters,
                                              const Table& table,
                                              const std::vector<zerort::StepResult>& steps) {
  const std::optional<AdamW> adamw = plain_adamw(config);
  if (!adamw) return std::nullopt;
  const Periods expected = train(*adamw, tensors, table, engine.micro_batches_per_step(), steps);
  double error = 0;
  double moved = 0;
  std::vector<float> master;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    master.resize(tensors[t].shape.elements());
    engine.read(parameters[t], zerort::Field::master, master);
    const std::span<const float> initial = table.period(t, Table::kInitial);
    for (std::size_t i = 0; i < master.size(); ++i) {
      const double right = expected[t][i % Table::kPeriod];
      error += std::pow(master[i] - right, 2);
      moved += std::pow(initial[i % Table::kPeriod] - right, 2);
    }
  }
  return error == 0 ? 0 : std::sqrt(error / moved);
}

void check_scopes(zerort::Engine& engine, const Network& network) {
  std::vector<float> master;
  std::vector<std::byte> rounded;
  std::size_t t = 0;
  for (const Network::Layer& layer : network.units) {
    const zerort::Scope scope = engine.forward(layer.unit);
    const std::string& unit = network.tensors[layer.first_tensor].unit;
    for (; t < network.tensors.size() && network.tensors[t].unit == unit; ++t) {
      const zerort::ConstView weights = scope[network.parameters[t]];
      master.resize(weights.elements());
      rounded.resize(weights.bytes());
      engine.read(network.parameters[t], zerort::Field::master, master);
      zerort::convert(master, zerort::View(rounded.data(), weights.type(), weights.shape()));
      if (std::memcmp(rounded.data(), weights.address(), rounded.size()) != 0) {
        throw std::runtime_error(network.tensors[t].name + " differs from its master");
      }
    }
  }
}

}  // namespace bench
