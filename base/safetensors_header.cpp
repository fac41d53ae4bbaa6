#include "base/safetensors_header.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/fail.hpp"
#include "base/file_views.hpp"
#include "base/json_node.hpp"

namespace zerort {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::int64_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::string_view kMetadataKey = "__metadata__";
// Hugging Face's loaders ask for this: it says that matrices are stored as PyTorch stores them.
constexpr std::string_view kHeaderStart = R"({"__metadata__":{"format":"pt"})";
// In the order of DType.
constexpr std::array<std::string_view, 8> kSafetensorsTypes = {"F32", "BF16", "F16", "F64",
                                                               "I32", "I64",  "U8",  "I8"};

std::string read_header_text(const File& file) {
  const std::string name = file.path().string();
  if (file.size() < kLengthBytes) {
    fail("{}: it has {} bytes, too few for a safetensors file", name, file.size());
  }
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  const bool own = file.peek(kLengthBytes, std::ssize(kHeaderStart)) == kHeaderStart;
  if (const std::uint64_t limit = own ? kMostOwnJsonBytes : kMostJsonBytes; length > limit) {
    fail("{}: it is not a safetensors file, or its header of {} bytes is over the limit of {}",
         name, length, limit);
  }
  if (std::cmp_greater(length, file.size() - kLengthBytes)) {
    fail("{}: the file is truncated: it has {} bytes, and its header alone claims {}", name,
         file.size(), length);
  }
  return file.peek(kLengthBytes, static_cast<std::int64_t>(length));
}

using ByteRange = std::pair<std::int64_t, std::int64_t>;

void check_ranges_fill(const File& file, std::int64_t data_start, std::vector<ByteRange> ranges) {
  std::sort(ranges.begin(), ranges.end());
  std::int64_t filled = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != filled) {
      fail("{}: its tensors {} at byte {} of the data", file.path().string(),
           begin < filled ? "overlap" : "leave a gap", std::min(begin, filled));
    }
    filled = end;
  }
  if (data_start + filled != file.size()) {
    fail("{}: the file is {}: it has {} bytes, and its header describes {}", file.path().string(),
         file.size() < data_start + filled ? "truncated" : "too long", file.size(),
         data_start + filled);
  }
}

}  // namespace

std::vector<StoredTensor> read_safetensors_header(const File& file) {
  const std::string text = read_header_text(file);
  const std::int64_t data_start = kLengthBytes + std::ssize(text);
  std::vector<StoredTensor> tensors;
  std::vector<ByteRange> ranges;
  const auto add = [&](const JsonNode& entry) {
    if (entry.key() == kMetadataKey) return;
    const std::vector<JsonNode> offsets = entry["data_offsets"].items();
    if (offsets.size() != 2 || offsets[0].count() > offsets[1].count()) {
      entry["data_offsets"].refuse("must be [begin, end]");
    }
    const auto [begin, end] = ranges.emplace_back(offsets[0].count(), offsets[1].count());
    StoredTensor tensor{.info = {.name = std::string(entry.key()), .shape = entry["shape"].shape()},
                        .offset = data_start + begin};
    const std::string type_name = entry["dtype"].text();
    // A model declares its masks as u8, and PyTorch stores the same bytes as BOOL.
    if (const auto type = safetensors_type(type_name == "BOOL" ? "U8" : type_name)) {
      tensor.info.type = *type;
      const std::int64_t needed = bytes_of(*type, tensor.info.shape.elements());
      if (needed != end - begin) {
        entry.refuse(fmt::format("has {} bytes; {} of shape {} needs {}", end - begin, type_name,
                                 tensor.info.shape.to_string(), needed));
      }
    } else if (type_name.empty()) {
      entry["dtype"].refuse("is empty");
    } else {
      tensor.foreign_type = type_name;
    }
    tensors.push_back(std::move(tensor));
  };
  // No member is left, but asking for them refuses a root that is not an object.
  JsonNode::parse(text, file.path().string(), {.take = add}).members();
  check_ranges_fill(file, data_start, std::move(ranges));

  const auto name = [](const StoredTensor& tensor) -> const std::string& {
    return tensor.info.name;
  };
  std::ranges::sort(tensors, {}, name);
  if (const auto twice = std::ranges::adjacent_find(tensors, {}, name); twice != tensors.end()) {
    fail("{}: it has two tensors named {}", file.path().string(), twice->info.name);
  }
  return tensors;
}

std::string safetensors_header(std::span<const TensorInfo> tensors) {
  std::string header(kLengthBytes, '\0');
  header += kHeaderStart;
  std::set<std::string_view> names{kMetadataKey};
  std::int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    if (!names.insert(tensor.name).second) fail("the tensor name \"{}\" is taken", tensor.name);
    const std::int64_t begin = offset;
    if (__builtin_add_overflow(begin, bytes_of(tensor.type, tensor.shape.elements()), &offset)) {
      fail("the tensors up to \"{}\" are too large for a file", tensor.name);
    }
    const nlohmann::ordered_json entry{{"dtype", safetensors_name(tensor.type)},
                                       {"shape", tensor.shape.extents()},
                                       {"data_offsets", {begin, offset}}};
    // A member at a time: one ordered object would take quadratic time, and ten times the memory.
    header += ',' + json_string(tensor.name) + ':' + entry.dump();
  }
  header += '}';
  header.resize((header.size() + 7) / 8 * 8, ' ');  // Readers that map the file want aligned data.
  const std::int64_t length = std::ssize(header) - kLengthBytes;
  if (length > kMostOwnJsonBytes) {
    fail("{} tensors need a header of {} bytes; the limit is {}", tensors.size(), length,
         kMostOwnJsonBytes);
  }
  std::memcpy(header.data(), &length, sizeof length);
  return header;
}

bool is_own_safetensors(const File& file, std::string_view last_name) {
  if (!file.has_traces_of(kHeaderStart, kLengthBytes)) return false;
  std::int64_t length = 0;
  file.peek(0, kLengthBytes).copy(reinterpret_cast<char*>(&length), sizeof length);
  if (length <= 0 || length > file.size() - kLengthBytes) return true;
  const std::int64_t tail = std::min<std::int64_t>(length, 256);
  return file.peek(kLengthBytes + length - tail, tail).find(json_string(last_name) + ":{") !=
         std::string::npos;
}

std::string_view safetensors_name(DType type) {
  return kSafetensorsTypes[static_cast<std::size_t>(type)];
}

std::optional<DType> safetensors_type(std::string_view name) {
  const auto* found = std::find(kSafetensorsTypes.begin(), kSafetensorsTypes.end(), name);
  if (found == kSafetensorsTypes.end()) return std::nullopt;
  return static_cast<DType>(found - kSafetensorsTypes.begin());
}

}  // namespace zerort
