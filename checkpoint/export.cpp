#include "checkpoint/export.hpp"

#include <algorithm>
#include <cstddef>

#include "base/fail.hpp"
#include "base/file_views.hpp"

namespace zerort::checkpoint {

std::string copy_name(std::string_view name, int rank) {
  return fmt::format("{}.rank{}", name, rank);
}

std::vector<Exported> plan_export(const Manifest& manifest, DType type,
                                  const ExportOptions& options) {
  if (!is_parameter_type(type)) {
    fail("weights cannot be exported as {}, only as fp32, bf16 or fp16", zerort::name_of(type));
  }
  std::vector<Exported> plan;
  for (const SavedTensor& tensor : manifest.tensors) {
    if (tensor.role == Role::state || (options.contents == Contents::trained && !tensor.trained()))
      continue;
    const auto add = [&](const std::string& name) {
      const bool buffer = tensor.role == Role::buffer;
      const TensorInfo info{name, buffer || is_integer_type(tensor.type) ? tensor.type : type,
                            tensor.shape};
      if (!tensor.per_rank || buffer || tensor.parts.size() == 1) {
        return plan.push_back({info, {&tensor}});
      }
      for (std::size_t copy = 0; copy < tensor.parts.size(); ++copy) {
        plan.push_back({info, {&tensor, copy}});
        plan.back().info.name = copy_name(name, tensor.parts[copy].index);
      }
    };
    add(tensor.name);
    if (!options.tied_once) std::ranges::for_each(tensor.aliases, add);
  }
  return widest_first(plan, [](const Exported& tensor) { return tensor.info.type; });
}

std::vector<TensorInfo> infos_of(const std::vector<Exported>& plan) {
  std::vector<TensorInfo> infos;
  infos.reserve(plan.size());
  for (const Exported& tensor : plan) infos.push_back(tensor.info);
  return infos;
}

void export_checkpoint(Reader& reader, const std::filesystem::path& file, DType type,
                       const ExportOptions& options) {
  reader.check_entries();
  const std::vector<Exported> plan = plan_export(reader.manifest(), type, options);
  SafetensorsWriter writer(file, infos_of(plan));
  std::vector<std::byte> buffer(bytes_of(DType::f32, kCachedElements));
  for (const Exported& tensor : plan) {
    const DType stored = tensor.source.tensor->type;
    const std::int64_t step = std::ssize(buffer) / bytes_of(stored, 1);
    const std::int64_t total = tensor.info.shape.elements();
    for (std::int64_t first = 0; first < total; first += step) {
      const View window(buffer.data(), stored, {std::min(step, total - first)});
      reader.read(tensor.source, 0, first, window);
      writer.write(window);
    }
  }
  writer.finish();
}

}  // namespace zerort::checkpoint
