#include "common/lm/export.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>

namespace lm {
namespace {

/// Lists the files that exports have written in the folder, a name on each line.
constexpr const char* kRecordName = ".zerort-export";

/// The first release of gpt kept no record. Its weights begin with the embedding, whereas the
/// safetensors library sorts them by name.
bool is_unrecorded_export(const std::filesystem::path& folder) {
  constexpr std::string_view kHeaderStart =
      R"({"__metadata__":{"format":"pt"},"transformer.wte.weight":{"dtype":"F32")";
  std::string start(sizeof(std::uint64_t) + kHeaderStart.size(), '\0');
  std::ifstream(folder / "model.safetensors", std::ios::binary)
      .read(start.data(), std::ssize(start));
  return start.ends_with(kHeaderStart);
}

std::set<std::string> read_record(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / kRecordName;
  if (!exists(file) && is_unrecorded_export(folder)) {
    return {"config.json",
            "generation_config.json",
            "merges.txt",
            "model.safetensors",
            "special_tokens_map.json",
            "tokenizer.json",
            "tokenizer_config.json",
            "vocab.json"};
  }
  std::set<std::string> names;
  std::istringstream lines(exists(file) ? read_file(file) : "");
  for (std::string name; lines >> name;) names.insert(name);
  return names;
}

/// The folder's next record. Throws unless the export may be written there.
std::string record_for(const Export& result) {
  const std::set<std::string> earlier = read_record(result.folder);
  std::set<std::string> names{result.weights_file};
  for (const auto& [name, contents] : result.files) names.insert(name);

  std::string record;
  for (const std::string& name : names) {
    record += name + "\n";
    if (earlier.contains(name) || !exists(symlink_status(result.folder / name))) continue;
    throw zerort::InputError(fmt::format(
        "cannot export to {}: that would replace its {}, which no export is known to have "
        "written; move that file, or choose another folder",
        result.folder.string(), name));
  }
  // transformers would load a leftover adapter or tokenizer in place of the new files.
  for (const std::string& name : earlier) {
    if (names.contains(name) || !exists(result.folder / name)) continue;
    throw zerort::InputError(fmt::format(
        "cannot export to {}: it holds an export of another kind, whose {} would be left among "
        "this one's files; choose another folder",
        result.folder.string(), name));
  }
  return record;
}

}  // namespace

void Export::make_folder() const {
  if (folder.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) {
    throw zerort::InputError(
        fmt::format("cannot export to {}: {}", folder.string(), error.message()));
  }
  record_for(*this);
}

void Export::write(const zerort::World& world, Network& network) const {
  if (folder.empty()) return;

  std::optional<zerort::SafetensorsWriter> writer;
  if (world.rank() == 0) {
    std::vector<zerort::TensorInfo> named = tensors;
    for (zerort::TensorInfo& tensor : named) tensor.name.insert(0, prefix);
    writer.emplace(folder / weights_file, named);
  }
  for (const zerort::TensorInfo& tensor : tensors) {
    std::vector<float> values(static_cast<std::size_t>(tensor.shape.elements()));
    network.read(tensor.name, zerort::Field::master, values);
    if (writer) writer->write(values);
  }
  if (!writer) return;

  write_file(folder / kRecordName, record_for(*this));
  writer->finish();
  for (const auto& [name, contents] : files) write_file(folder / name, contents);
  fmt::print("Exported the model to {}\n", folder.string());
}

}  // namespace lm
