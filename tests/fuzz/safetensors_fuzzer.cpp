// Any bytes are either refused with an InputError, or are a file whose tensors can all be read.
#include <optional>
#include <vector>

#include "tests/support/scratch.hpp"
#include "zerort/safetensors.hpp"

namespace {

void read_everything(const zerort::SafetensorsReader& reader) {
  for (const std::string& name : reader.names()) {
    const zerort::TensorInfo* tensor = nullptr;
    try {
      tensor = reader.find(name);
    } catch (const zerort::InputError&) {
      continue;  // A type that zerort lacks.
    }
    std::vector<double> storage(static_cast<std::size_t>(tensor->shape.elements()));
    reader.read(name, {storage.data(), tensor->type, tensor->shape});
    if (tensor->type == zerort::DType::bf16 || tensor->type == zerort::DType::f16) {
      reader.read(name, {storage.data(), zerort::DType::f32, tensor->shape});
    }
  }
}

void try_file(const std::filesystem::path& path) {
  std::optional<zerort::SafetensorsReader> reader;
  try {
    reader.emplace(path);
  } catch (const zerort::InputError&) {
    return;
  }
  read_everything(*reader);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const zerort::test::Scratch scratch;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  zerort::test::set_contents(scratch / "raw", input);
  try_file(scratch / "raw");

  // Few mutations keep the header's length right, so the same input is tried with that mended.
  if (const std::size_t last = input.find("}}"); last != std::string_view::npos && last > 8) {
    const std::uint64_t length = input.find_first_not_of(' ', last + 2) - 8;
    std::string mended(input);
    mended.replace(0, 8, reinterpret_cast<const char*>(&length), 8);
    zerort::test::set_contents(scratch / "mended", mended);
    try_file(scratch / "mended");
  }

  // As an index, it has one sound shard to refer to.
  static const bool shard_written = [] {
    zerort::SafetensorsWriter writer(scratch / "shard", {{"a", zerort::DType::bf16, {2}}});
    writer.write(std::vector<float>{1, 2});
    writer.finish();
    return true;
  }();
  if (shard_written && input.starts_with('{')) {
    zerort::test::set_contents(scratch / "index.json", input);
    try_file(scratch / "index.json");
  }
  return 0;
}
