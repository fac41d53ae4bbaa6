// Any checkpoint is either refused with an InputError, or can be read in full and exported.
//
// An input is a manifest and then the ranks' files, with nothing between them, as `cat step-*/*`
// gives. Checksums would stop nearly every mutation at the door, so they are mended first.
#include <cstring>
#include <optional>

#include "checkpoint/checksum.hpp"
#include "checkpoint/export.hpp"
#include "tests/support/scratch.hpp"

namespace {

using namespace zerort;
using namespace zerort::checkpoint;

/// Its header and its table, which write_shard() puts last, as one checksum.
std::uint64_t mended_checksum(const std::filesystem::path& file, std::string_view contents) {
  const SafetensorsReader reader(file);
  const TensorInfo* table = reader.find("checksums");
  if (!table) return 0;
  std::uint64_t length = 0;
  std::memcpy(&length, contents.data(), sizeof length);
  const auto table_bytes = static_cast<std::size_t>(table->shape.elements());
  return checksum_of(std::string(contents.substr(0, sizeof length + length))
                         .append(contents.substr(contents.size() - table_bytes)));
}

void unpack(std::string_view input, const std::filesystem::path& directory) {
  const std::size_t end = std::min(input.find("\n}\n"), input.size());
  const std::string_view body = input.substr(0, input.rfind("\"checksum\"", end));
  Manifest manifest = parse_manifest(seal(body), "input");
  input.remove_prefix(std::min(end + 3, input.size()));
  for (int rank = 0; SavedFile & file : manifest.files) {
    const std::string_view contents = input.substr(0, static_cast<std::size_t>(file.bytes));
    input.remove_prefix(contents.size());
    const std::filesystem::path path = directory / file_name(rank++);
    test::set_contents(path, contents);
    file.checksum = mended_checksum(path, contents);
  }
  test::set_contents(directory / kManifestName, to_text(manifest));
}

void read_every_way(Reader& reader, const SavedTensor& tensor) {
  std::vector<double> storage(static_cast<std::size_t>(tensor.shape.elements()));
  for (std::size_t copy = 0; copy < (tensor.per_rank ? tensor.parts.size() : 1); ++copy) {
    for (int field = 0; field < tensor.fields(); ++field) {
      reader.read({&tensor, copy}, field, 0, {storage.data(), tensor.type, tensor.shape});
    }
  }
  for (int dimension = 0; const std::int64_t extent : tensor.shape.extents()) {
    const View half(storage.data(), tensor.type, {tensor.shape.elements() / 2});
    if (extent % 2 == 0) reader.read({&tensor, 0, {2, dimension}, 1}, 0, 0, half);
    ++dimension;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const test::Scratch scratch;
  std::optional<Reader> reader;
  try {
    unpack({reinterpret_cast<const char*>(data), size}, scratch.path());
    reader.emplace(scratch.path());
    export_checkpoint(*reader, scratch / "export", DType::bf16, {});
    reader->verify();
  } catch (const InputError&) {
    return 0;
  }
  // From here on, an error is a fault.
  const SafetensorsReader exported(scratch / "export");
  reader->shared_bytes();
  for (const SavedTensor& tensor : reader->manifest().tensors) read_every_way(*reader, tensor);
  return 0;
}
