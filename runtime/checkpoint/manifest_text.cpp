// A manifest as JSON, and back.
#include <fmt/format.h>

#include <array>
#include <charconv>
#include <limits>

#include "base/fail.hpp"
#include "base/json_node.hpp"
#include "base/safetensors_header.hpp"
#include "runtime/checkpoint/checksum.hpp"
#include "runtime/checkpoint/manifest.hpp"

namespace zerort::checkpoint {
namespace {

constexpr std::string_view kFormatName = "zerort checkpoint";
constexpr std::array kRoles = {Role::trainable, Role::frozen, Role::buffer};

template <class Item, class Format>
std::string json_list(const std::vector<Item>& items, std::string_view separator, Format format) {
  std::string text;
  for (const Item& item : items) text.append(text.empty() ? "" : separator).append(format(item));
  return text;
}

std::string part_text(const SavedPart& part) {
  const std::string pieces = json_list(part.pieces, ",", [](const SavedPiece& piece) {
    return fmt::format("[{},{},{}]", piece.file, piece.first, piece.count);
  });
  return fmt::format(R"({{"index": {}, "updates": {}, "pieces": [{}]}})", part.index, part.updates,
                     pieces);
}

std::string tensor_text(const SavedTensor& tensor) {
  std::string text =
      fmt::format(R"({{"name": {}, "role": "{}", "dtype": "{}", "shape": {}, "moments": {})",
                  json_string(tensor.name), name_of(tensor.role), safetensors_name(tensor.type),
                  tensor.shape.to_string(), tensor.moments);
  if (!tensor.aliases.empty()) {
    text += fmt::format(R"(, "aliases": [{}])", json_list(tensor.aliases, ", ", json_string));
  }
  if (tensor.slicing.slices > 1) {
    text += fmt::format(R"(, "slices": {}, "split_dimension": {})", tensor.slicing.slices,
                        tensor.slicing.dimension);
  }
  if (tensor.per_rank) text += R"(, "copies": "per_rank")";
  return text + fmt::format(",\n     \"parts\": [{}]}}",
                            json_list(tensor.parts, ",\n               ", part_text));
}

int small_count(const JsonNode& node, int least = 0, int most = std::numeric_limits<int>::max()) {
  if (node.count() < least || node.count() > most) {
    node.refuse(fmt::format("is {}; it must be from {} to {}", node.count(), least, most));
  }
  return static_cast<int>(node.count());
}

SavedPart parse_part(const JsonNode& node) {
  SavedPart part{.index = small_count(node["index"]), .updates = node["updates"].count()};
  for (const JsonNode& piece : node["pieces"].items()) {
    const std::vector<JsonNode> values = piece.items();
    if (values.size() != 3) piece.refuse("must be [file, first, count]");
    part.pieces.push_back({small_count(values[0]), values[1].count(), values[2].count()});
  }
  return part;
}

Role parse_role(const JsonNode& node) {
  for (const Role role : kRoles) {
    if (node.text() == name_of(role)) return role;
  }
  node.refuse("must be trainable, frozen or buffer");
}

Slicing parse_slicing(const JsonNode& node, const Shape& shape) {
  const auto slices = node.find("slices");
  if (!slices) return {};
  const int last_dimension = static_cast<int>(shape.extents().size()) - 1;
  const Slicing slicing{small_count(*slices, 2),
                        small_count(node["split_dimension"], 0, last_dimension)};
  if (shape.extents()[static_cast<std::size_t>(slicing.dimension)] % slicing.slices != 0) {
    slices->refuse(fmt::format("does not divide the shape {}", shape.to_string()));
  }
  return slicing;
}

SavedTensor parse_tensor(const JsonNode& node) {
  SavedTensor tensor;
  tensor.name = node["name"].text();
  tensor.role = parse_role(node["role"]);
  const auto type = safetensors_type(node["dtype"].text());
  if (!type) node["dtype"].refuse("is not a type that zerort has");
  tensor.type = *type;
  tensor.shape = node["shape"].shape();
  tensor.moments = small_count(node["moments"], 0, tensor.role == Role::trainable ? 2 : 0);
  tensor.slicing = parse_slicing(node, tensor.shape);
  if (const auto aliases = node.find("aliases")) {
    for (const JsonNode& alias : aliases->items()) tensor.aliases.push_back(alias.text());
  }
  if (const auto copies = node.find("copies")) {
    if (copies->text() != "per_rank" || tensor.slicing.slices > 1) {
      copies->refuse("must be per_rank, on a tensor that has no slices");
    }
    tensor.per_rank = true;
  }
  for (const JsonNode& part : node["parts"].items()) tensor.parts.push_back(parse_part(part));
  return tensor;
}

SavedFile parse_file(const JsonNode& node) {
  SavedFile file{.bytes = node["bytes"].count()};
  const std::string digits = node["checksum"].text();
  const char* end = digits.data() + digits.size();
  if (digits.size() != 16 || std::from_chars(digits.data(), end, file.checksum, 16).ptr != end) {
    node["checksum"].refuse("must be 16 hexadecimal digits");
  }
  return file;
}

double number_from(const JsonNode& node, double least) {
  if (node.number() < least) node.refuse("is too small");
  return node.number();
}

}  // namespace

std::string seal(std::string_view body) {
  return fmt::format("{}\"checksum\": \"{:016x}\"\n}}\n", body, checksum_of(body));
}

std::string to_text(const Manifest& manifest) {
  std::string text = "{\n  ";
  const auto add = [&text](std::string_view key, const auto& value) {
    text += fmt::format("\"{}\": {},\n  ", key, value);
  };
  const auto add_list = [&add](std::string_view key, const auto& items, auto format) {
    add(key, fmt::format("[\n    {}\n  ]", json_list(items, ",\n    ", format)));
  };
  add("format", json_string(kFormatName));
  add("version", kFormatVersion);
  add("steps", manifest.progress.steps);
  add("skipped_steps", manifest.progress.skipped_steps);
  add("micro_batches", manifest.progress.micro_batches);
  add("optimizer", json_string(manifest.optimizer));
  if (manifest.learning_rate) add("learning_rate", *manifest.learning_rate);
  if (const auto& scale = manifest.loss_scale) {
    add("loss_scale", fmt::format(R"({{"scale": {}, "clean_steps": {}, "hysteresis": {}}})",
                                  scale->scale, scale->clean_steps, scale->hysteresis));
  }
  add_list("files", manifest.files, [](const SavedFile& file) {
    return fmt::format(R"({{"bytes": {}, "checksum": "{:016x}"}})", file.bytes, file.checksum);
  });
  add_list("tensors", manifest.tensors, tensor_text);
  return seal(text);
}

Manifest parse_manifest(std::string_view text, const std::string& origin) {
  const std::size_t seal_bytes = seal("").size();
  if (text.size() < seal_bytes || text != seal(text.substr(0, text.size() - seal_bytes))) {
    fail("{}: it does not match its checksum, so it is truncated, altered or not a checkpoint's",
         origin);
  }
  const JsonNode root = JsonNode::parse(text, origin);
  if (root["format"].text() != kFormatName) {
    root["format"].refuse(fmt::format("must be \"{}\"", kFormatName));
  }
  if (const std::int64_t version = root["version"].count(); version != kFormatVersion) {
    fail("{}: its format is version {}, and this release of zerort reads version {}", origin,
         version, kFormatVersion);
  }

  Manifest manifest{.progress = {.steps = root["steps"].count(),
                                 .skipped_steps = root["skipped_steps"].count(),
                                 .micro_batches = root["micro_batches"].count()},
                    .optimizer = root["optimizer"].text()};
  if (manifest.progress.skipped_steps > manifest.progress.steps) {
    root["skipped_steps"].refuse("is more than steps");
  }
  if (const auto rate = root.find("learning_rate")) manifest.learning_rate = number_from(*rate, 0);
  if (const auto scale = root.find("loss_scale")) {
    manifest.loss_scale = {number_from((*scale)["scale"], std::numeric_limits<double>::min()),
                           (*scale)["clean_steps"].count(), (*scale)["hysteresis"].count()};
  }
  for (const JsonNode& file : root["files"].items()) manifest.files.push_back(parse_file(file));
  for (const JsonNode& node : root["tensors"].items()) {
    manifest.tensors.push_back(parse_tensor(node));
  }
  return manifest;
}

}  // namespace zerort::checkpoint
