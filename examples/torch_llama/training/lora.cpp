#include "torch_llama/training/lora.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "common/lm/model_folder.hpp"

namespace llama {
namespace {

constexpr const char* kFactorA = ".lora_A.weight";
constexpr const char* kFactorB = ".lora_B.weight";

/// Within ±bound. The standard fixes mt19937's bits, but not its distributions' values.
void fill_uniform(std::span<float> values, double bound, const std::string& key) {
  std::seed_seq sequence(key.begin(), key.end());
  std::mt19937 random(sequence);
  for (float& value : values) {
    value = static_cast<float>(bound * (static_cast<double>(random()) * 0x1p-31 - 1));
  }
}

}  // namespace

std::string Lora::flags() const {
  if (rank == 0) return "no --lora";
  return fmt::format("--lora {} --lora-alpha {} --lora-targets {}", rank, alpha,
                     fmt::join(targets, ","));
}

std::vector<zerort::TensorInfo> Lora::tensors(const Architecture& architecture) const {
  std::vector<zerort::TensorInfo> all;
  for (const Projection& projection : architecture.projections()) {
    if (!adapts(projection)) continue;
    all.push_back({projection.name + kFactorA, zerort::DType::f32, {rank, projection.inputs}});
    all.push_back({projection.name + kFactorB, zerort::DType::f32, {projection.outputs, rank}});
  }
  return all;
}

lm::Initializer Lora::initializer(lm::Initializer base, std::uint64_t seed) const {
  return [base = std::move(base), seed, rows = rank](const std::string& name,
                                                     std::span<float> values) {
    if (name.ends_with(kFactorA)) {
      const std::int64_t inputs = std::ssize(values) / rows;
      fill_uniform(values, 1 / std::sqrt(inputs), fmt::format("{} {}", seed, name));
    } else if (name.ends_with(kFactorB)) {
      std::ranges::fill(values, 0.0F);
    } else {
      base(name, values);
    }
  };
}

lm::Export Lora::describe_export(const Architecture& architecture,
                                 const std::filesystem::path& base) const {
  const nlohmann::json config{{"peft_type", "LORA"},
                              {"task_type", "CAUSAL_LM"},
                              {"base_model_name_or_path", canonical(base).string()},
                              {"r", rank},
                              {"lora_alpha", alpha},
                              {"lora_dropout", 0.0},
                              {"bias", "none"},
                              {"target_modules", targets}};
  lm::Files files = lm::tokenizer_files(base);
  files["adapter_config.json"] = config.dump(2) + "\n";
  return {.files = std::move(files),
          .tensors = tensors(architecture),
          .weights_file = "adapter_model.safetensors",
          .prefix = "base_model.model."};
}

}  // namespace llama
