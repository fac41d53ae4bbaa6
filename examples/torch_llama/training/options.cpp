#include "torch_llama/training/options.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>
#include <sstream>

namespace llama {
namespace {

/// Every projection, or those that `list` names.
std::set<std::string> choose_targets(const std::string& list) {
  std::set<std::string> all;
  for (const Projection& projection : Architecture().attention()) all.insert(projection.name);
  for (const Projection& projection : Architecture().mlp()) all.insert(projection.name);
  if (list.find_first_not_of(' ') == list.npos) return all;

  std::set<std::string> chosen;
  std::istringstream names(list);
  for (std::string name; std::getline(names >> std::ws, name, ','); chosen.insert(name)) {
    if (all.contains(name)) continue;
    throw zerort::InputError(fmt::format("--lora-targets has \"{}\"; it must choose among {}", name,
                                         fmt::join(all, ", ")));
  }
  return chosen;
}

}  // namespace

void Options::add_to(example::Program& program) {
  run.add_to(program, kUsualContext);
  program.option("--export-dtype", export_dtype, "fp32, bf16 or fp16 (default: fp32)");
  program.flag("--recompute", recompute,
               "Runs each layer again in the backward pass, instead of keeping its activations");
  program.option("--lora", lora_rank, "Trains adapters of this rank, and freezes the model", 1);
  program.option("--lora-alpha", lora_alpha,
                 "Scales the adapters by alpha / rank (default: twice the rank)", 1);
  program.option("--lora-targets", lora_targets,
                 "The projections to adapt, such as q_proj,v_proj (default: all seven)");
}

void Options::check() const {
  if (run.model.empty() || run.tokens.empty()) {
    throw zerort::InputError(
        "--model and --tokens are both needed; scripts/prepare_model.py makes what they name");
  }
  if (lora_rank == 0 && (lora_alpha != 0 || !lora_targets.empty())) {
    throw zerort::InputError("--lora-alpha and --lora-targets need --lora, the adapters' rank");
  }
  if (!export_dtype.empty() && run.export_folder.empty()) {
    throw zerort::InputError("--export-dtype needs --export, the folder to write");
  }
}

Lora Options::lora() const {
  if (lora_rank == 0) return {};
  return {.rank = lora_rank,
          .alpha = lora_alpha != 0 ? lora_alpha : 2 * lora_rank,
          .targets = choose_targets(lora_targets)};
}

zerort::DType Options::export_type() const {
  using zerort::DType;
  if (export_dtype.empty()) return DType::f32;
  for (const DType type : {DType::f32, DType::bf16, DType::f16}) {
    if (export_dtype == name_of(type)) return type;
  }
  throw zerort::InputError("--export-dtype is " + export_dtype + "; it must be fp32, bf16 or fp16");
}

}  // namespace llama
