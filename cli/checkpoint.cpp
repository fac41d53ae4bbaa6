#include "cli/commands.hpp"

#include <fmt/format.h>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "checkpoint/directory.hpp"
#include "checkpoint/export.hpp"
#include "checkpoint/ownership.hpp"

namespace zerort::cli {
namespace {

using checkpoint::Manifest;
using checkpoint::Role;
using checkpoint::SavedTensor;

std::string size_on_disk(const Manifest& manifest) {
  double bytes = 0;  // A manifest's sizes are not checked until its files are opened.
  for (const checkpoint::SavedFile& file : manifest.files) bytes += static_cast<double>(file.bytes);
  return format_bytes(static_cast<std::int64_t>(std::min(bytes, 0x1p62)));
}

/// Every line goes through here, since names come from files.
template <class... Args>
void print_line(fmt::format_string<Args...> format, Args&&... args) {
  fmt::print("{}\n", printable(fmt::format(format, std::forward<Args>(args)...)));
}

void print_fact(std::string_view label, const auto& value) { print_line("{:<15}{}", label, value); }

void print_totals(const Manifest& manifest, Role role) {
  std::size_t tensors = 0;
  std::uint64_t elements = 0;
  for (const SavedTensor& tensor : manifest.tensors) {
    if (tensor.role != role) continue;
    const std::size_t copies = tensor.per_rank && role != Role::buffer ? tensor.parts.size() : 1;
    tensors += copies;
    elements += copies * static_cast<std::uint64_t>(tensor.shape.elements());
  }
  if (tensors == 0) return;
  print_fact(name_of(role),
             fmt::format("{} element{} in {} tensor{}", elements, elements == 1 ? "" : "s", tensors,
                         tensors == 1 ? "" : "s"));
}

void print_tensor(const SavedTensor& tensor) {
  std::string line = fmt::format("{} {} {}, {}", tensor.name, tensor.shape.to_string(),
                                 name_of(tensor.type), name_of(tensor.role));
  if (tensor.role == Role::trainable) line += fmt::format(", {} updates", tensor.parts[0].updates);
  if (tensor.compact()) line += ", compact";
  for (const std::string& alias : tensor.aliases) line += ", tied to " + alias;
  if (tensor.slicing.slices > 1) {
    line += fmt::format(", {} slices along dimension {}", tensor.slicing.slices,
                        tensor.slicing.dimension);
  }
  if (tensor.per_rank) {
    line += tensor.parts.size() == 1
                ? fmt::format(", of rank {}", tensor.parts[0].index)
                : fmt::format(", one for each of {} ranks", tensor.parts.size());
  }
  print_line("  {}", line);
}

DType export_type(std::string_view name) {
  for (const DType type : {DType::f32, DType::bf16, DType::f16}) {
    if (name == name_of(type)) return type;
  }
  fail("--dtype is {}; it must be fp32, bf16 or fp16", name);
}

}  // namespace

void print_checkpoint(const CheckpointArguments& arguments) {
  const checkpoint::Reader reader(checkpoint::require_checkpoint(arguments.path));
  const Manifest& manifest = reader.manifest();
  print_fact("checkpoint", reader.path().string());
  print_fact("format", fmt::format("version {}{}", manifest.version(),
                                   std::ranges::any_of(manifest.tensors, &SavedTensor::compact)
                                       ? ", with compact state"
                                       : ""));
  print_fact("steps", fmt::format("{} ({} skipped)", manifest.progress.steps,
                                  manifest.progress.skipped_steps));
  print_fact("micro-batches", manifest.progress.micro_batches);
  if (manifest.samples) print_fact("samples", *manifest.samples);
  print_fact("optimizer", manifest.optimizer);
  if (manifest.learning_rate) print_fact("learning rate", *manifest.learning_rate);
  if (manifest.loss_scale) print_fact("loss scale", manifest.loss_scale->scale);
  print_fact("ranks", manifest.files.size());
  print_fact("size", size_on_disk(manifest));
  for (const Role role : {Role::trainable, Role::frozen, Role::buffer, Role::state})
    print_totals(manifest, role);
  if (!manifest.omits.empty())
    print_fact("left out", fmt::format("{} frozen tensor(s)", manifest.omits.size()));

  std::vector<std::string> steps;
  for (const auto& listed : checkpoint::list_checkpoints(arguments.path)) {
    steps.push_back(fmt::format("{}{}", listed.step, listed.abandoned ? " (abandoned)" : ""));
  }
  if (steps.size() > 1) print_fact("saved steps", fmt::format("{}", fmt::join(steps, ", ")));
  if (!arguments.each_tensor) return;
  for (const SavedTensor& tensor : manifest.tensors) print_tensor(tensor);
}

void verify_checkpoint(const CheckpointArguments& arguments) {
  checkpoint::Reader reader(checkpoint::require_checkpoint(arguments.path));
  reader.verify();
  print_line("{} is sound: all {} match their checksums", reader.path().string(),
             size_on_disk(reader.manifest()));
}

void export_checkpoint(const CheckpointArguments& arguments) {
  const DType type = export_type(arguments.type);
  checkpoint::Reader reader(checkpoint::require_checkpoint(arguments.path));
  checkpoint::prepare_export(arguments.file);
  checkpoint::export_checkpoint(
      reader, arguments.file, type,
      {arguments.only_trained ? Contents::trained : Contents::everything, arguments.tied_once});
  print_line("{} has the weights of {}, as {}", arguments.file, reader.path().string(),
             name_of(type));
  if (const std::size_t omitted = reader.manifest().omits.size();
      omitted > 0 && !arguments.only_trained) {
    print_line("It lacks the {} frozen tensor(s) that the checkpoint leaves out", omitted);
  }
}

}  // namespace zerort::cli
