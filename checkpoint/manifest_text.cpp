// A manifest as JSON, and back.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <fstream>
#include <limits>

#include "base/fail.hpp"
#include "base/json.hpp"
#include "base/json_node.hpp"
#include "base/safetensors_header.hpp"
#include "checkpoint/checksum.hpp"
#include "checkpoint/manifest.hpp"

namespace zerort::checkpoint {
namespace {

constexpr std::string_view kFormatName = "zerort checkpoint";
constexpr std::array kRoles = {Role::trainable, Role::frozen, Role::buffer, Role::state};

/// By Encoding::Kind. Split masters are saved whole.
constexpr std::array<std::string_view, 6> kEncodingNames = {
    "plain", "", "compact_master", "signed_moment", "relative_moment", "squares"};

constexpr std::string_view kManifestStart = "{\n  \"format\": \"zerort checkpoint\",";

/// On one line, with a space after each colon.
std::string json_line(const Json& value) {
  std::string text = value.dump(0);
  std::erase(text, '\n');
  return text;
}

Json file_json(const SavedFile& file) {
  return {{"bytes", file.bytes}, {"checksum", fmt::format("{:016x}", file.checksum)}};
}

Json tensor_json(const SavedTensor& tensor) {
  Json json{{"name", tensor.name},
            {"role", name_of(tensor.role)},
            {"dtype", safetensors_name(tensor.type)},
            {"shape", tensor.shape.extents()},
            {"moments", tensor.moments}};
  for (int field = 0; tensor.compact() && field < tensor.fields(); ++field)
    json["encodings"].push_back(
        kEncodingNames.at(static_cast<std::size_t>(tensor.encodings[field])));
  if (!tensor.aliases.empty()) json["aliases"] = tensor.aliases;
  if (tensor.slicing.slices > 1) {
    json["slices"] = tensor.slicing.slices;
    json["split_dimension"] = tensor.slicing.dimension;
  }
  if (tensor.per_rank) json["copies"] = "per_rank";
  Json& parts = json["parts"] = Json::array();
  for (const SavedPart& part : tensor.parts) {
    Json pieces = Json::array();
    for (const auto& [file, first, count] : part.pieces) pieces.push_back({file, first, count});
    parts.push_back(
        {{"index", part.index}, {"updates", part.updates}, {"pieces", std::move(pieces)}});
  }
  return json;
}

/// All that comes before the lists of files and tensors.
Json head_json(const Manifest& manifest) {
  Json json{{"format", kFormatName}, {"version", manifest.version()}};
  if (!manifest.abandons.empty()) json["abandons"] = manifest.abandons;
  json["steps"] = manifest.progress.steps;
  json["skipped_steps"] = manifest.progress.skipped_steps;
  json["micro_batches"] = manifest.progress.micro_batches;
  if (manifest.samples) json["samples"] = *manifest.samples;
  if (manifest.micro_batch_size) json["micro_batch_size"] = *manifest.micro_batch_size;
  json["optimizer"] = manifest.optimizer;
  if (manifest.learning_rate) json["learning_rate"] = *manifest.learning_rate;
  if (const auto& scale = manifest.loss_scale) {
    json["loss_scale"] = {{"scale", scale->scale},
                          {"clean_steps", scale->clean_steps},
                          {"hysteresis", scale->hysteresis}};
  }
  if (!manifest.omits.empty()) json["omits"] = manifest.omits;
  return json;
}

std::vector<std::string> texts_under(const JsonNode& node, std::string_view key) {
  std::vector<std::string> texts;
  if (const auto list = node.find(key)) {
    for (const JsonNode& item : list->items()) texts.push_back(item.text());
  }
  return texts;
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
  node.refuse("must be trainable, frozen, buffer or state");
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

void parse_encodings(const JsonNode& node, SavedTensor& tensor) {
  using enum Encoding::Kind;
  const std::vector<JsonNode> names = node.items();
  if (tensor.role != Role::trainable || std::ssize(names) != tensor.fields())
    node.refuse("must have one name for the master of a trainable tensor, and one for each moment");
  const std::vector<Encoding::Kind> allowed[] = {
      {plain, compact_master}, {signed_moment, relative_moment, squares}, {squares}};
  for (int field = 0; field < tensor.fields(); ++field) {
    const auto kind = std::ranges::find(allowed[field], names[field].text(), [](auto each) {
      return kEncodingNames.at(static_cast<std::size_t>(each));
    });
    if (kind == allowed[field].end() || (*kind == relative_moment && tensor.moments < 2))
      names[field].refuse("is not an encoding that this field can have");
    tensor.encodings[field] = *kind;
  }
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
  if (const auto encodings = node.find("encodings")) parse_encodings(*encodings, tensor);
  tensor.slicing = parse_slicing(node, tensor.shape);
  tensor.aliases = texts_under(node, "aliases");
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
  const Json head = head_json(manifest);
  for (const auto& member : head.items()) {
    text += json_string(member.key()) + ": " + json_line(member.value()) + ",\n  ";
  }
  // An item at a time, since a tree of all would have ten times the bytes of its text.
  const auto add_list = [&text](std::string_view key, const auto& items, auto to_json) {
    text += json_string(key) + ": [";
    for (const auto& item : items) {
      text.append(&item == items.data() ? "\n    " : ",\n    ").append(json_line(to_json(item)));
    }
    text += "\n  ],\n  ";
  };
  add_list("files", manifest.files, file_json);
  add_list("tensors", manifest.tensors, tensor_json);
  return seal(text);
}

Manifest parse_manifest(std::string_view text, const std::string& origin) {
  const std::size_t seal_bytes = seal("").size();
  if (text.size() < seal_bytes || text != seal(text.substr(0, text.size() - seal_bytes))) {
    fail("{}: it does not match its checksum, so it is truncated, altered or not a checkpoint's",
         origin);
  }
  std::vector<SavedTensor> tensors;
  std::exception_ptr malformed;  // An unknown version is the better complaint, so this waits.
  const auto add_tensor = [&](const JsonNode& node) {
    try {
      if (!malformed) tensors.push_back(parse_tensor(node));
    } catch (const InputError&) {
      malformed = std::current_exception();
    }
  };
  const JsonNode root = JsonNode::parse(text, origin, {"tensors", add_tensor});
  if (root["format"].text() != kFormatName) {
    root["format"].refuse(fmt::format("must be \"{}\"", kFormatName));
  }
  if (const std::int64_t version = root["version"].count();
      version < 1 || version > kNewestVersion) {
    fail("{}: its format is version {}, and this release of zerort reads versions 1 to {}", origin,
         version, kNewestVersion);
  }
  root["tensors"].items();  // Refuses what is not a list.
  if (malformed) std::rethrow_exception(malformed);

  Manifest manifest{.abandons = texts_under(root, "abandons"),
                    .progress = {.steps = root["steps"].count(),
                                 .skipped_steps = root["skipped_steps"].count(),
                                 .micro_batches = root["micro_batches"].count()},
                    .optimizer = root["optimizer"].text(),
                    .tensors = std::move(tensors)};
  for (std::string& name : texts_under(root, "omits")) manifest.omits.insert(std::move(name));
  if (root["version"].count() < manifest.version()) {
    root["version"].refuse(manifest.version() == 2 ? "is too low for compact tensors"
                                                   : "is too low for what it holds");
  }
  if (manifest.progress.skipped_steps > manifest.progress.steps) {
    root["skipped_steps"].refuse("is more than steps");
  }
  if (const auto samples = root.find("samples")) manifest.samples = samples->count();
  if (const auto size = root.find("micro_batch_size")) manifest.micro_batch_size = size->count();
  if (const auto rate = root.find("learning_rate")) manifest.learning_rate = number_from(*rate, 0);
  if (const auto scale = root.find("loss_scale")) {
    manifest.loss_scale = {number_from((*scale)["scale"], std::numeric_limits<double>::min()),
                           (*scale)["clean_steps"].count(), (*scale)["hysteresis"].count()};
  }
  for (const JsonNode& file : root["files"].items()) manifest.files.push_back(parse_file(file));
  return manifest;
}

bool is_manifest(const std::filesystem::path& file) {
  return File::open(file).has_traces_of(kManifestStart);
}

Lineage read_lineage(const std::filesystem::path& file) {
  constexpr int kDigits = 16;
  Lineage lineage{.checksum = std::string(kDigits, '0')};
  std::ifstream in(file, std::ios::binary);
  in.seekg(-kDigits - std::ssize(std::string_view("\"\n}\n")), std::ios::end);
  in.read(lineage.checksum.data(), kDigits);
  std::ranges::replace_if(lineage.checksum, [](unsigned char c) { return !std::isxdigit(c); }, '0');

  // The format, the version and what it abandons come first, a line each.
  in.seekg(0);
  std::string head;
  for (std::string line; std::getline(in, line) && !line.starts_with("  \"steps\"");) head += line;
  try {
    lineage.abandons = texts_under(JsonNode::parse(head + R"("steps": 0})", file), "abandons");
  } catch (const InputError&) {
    lineage.abandons.clear();
  }
  return lineage;
}

}  // namespace zerort::checkpoint
