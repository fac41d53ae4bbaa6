#include "checkpoint/manifest.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "base/fail.hpp"
#include "base/file_views.hpp"

namespace zerort::checkpoint {
namespace {

bool same_form(const TensorSpec& a, const TensorSpec& b) {
  return a.role == b.role && a.type == b.type && a.shape == b.shape && a.slicing == b.slicing &&
         a.per_rank == b.per_rank && a.moments == b.moments && a.encodings == b.encodings;
}

void add_part(SavedTensor& tensor, SavedPart part) {
  const auto place = std::ranges::lower_bound(tensor.parts, part.index, {}, &SavedPart::index);
  if (place == tensor.parts.end() || place->index != part.index) {
    tensor.parts.insert(place, std::move(part));
  } else {
    place->pieces.insert(place->pieces.end(), part.pieces.begin(), part.pieces.end());
  }
}

/// What is wrong with a tensor, or nothing.
std::string_view flaw_of(const SavedTensor& tensor, int files) {
  const bool in_full_precision = tensor.role == Role::trainable || tensor.role == Role::state;
  if ((in_full_precision && tensor.type != DType::f32) ||
      (tensor.role == Role::frozen && tensor.type == DType::f64)) {
    return "has a type that its role does not allow";
  }
  const int indices = tensor.per_rank ? files : tensor.slicing.slices;
  if (tensor.parts.empty() || (!tensor.per_rank && std::ssize(tensor.parts) != indices)) {
    return "has the wrong number of parts";
  }
  int previous = -1;
  for (const SavedPart& part : tensor.parts) {
    if (part.index <= previous || part.index >= indices) return "has a part with a wrong index";
    previous = part.index;
    std::int64_t covered = 0;
    for (const SavedPiece& piece : part.pieces) {
      if (piece.file >= files) return "has a piece in a file that is not listed";
      if (piece.first != covered || piece.count == 0) return "has pieces that do not join up";
      covered += piece.count;
    }
    if (covered != tensor.part_elements()) return "has pieces that do not cover it";
  }
  return {};
}

}  // namespace

std::vector<int> TensorSpec::stored_fields() const {
  std::vector<int> stored(fields());
  std::iota(stored.begin(), stored.end(), 0);
  if (encoding(0).extends_weights()) stored.push_back(kWeightsField);
  return stored;
}

TensorInfo TensorSpec::entry(int field, std::int64_t first, std::int64_t count) const {
  constexpr std::array kFields = {"master", "first_moment", "second_moment", "weights"};
  const std::string_view kind =
      role == Role::trainable ? kFields.at(static_cast<std::size_t>(field)) : name_of(role);
  const Encoding stored = encoding(field);
  return {fmt::format("{}/{}/{}", kind, name, first),
          stored.plain() ? stored.type : DType::u8,
          {stored.plain() ? count : stored.bytes(count)}};
}

int Manifest::version() const {
  const auto needs_version_3 = [](const SavedTensor& tensor) {
    return tensor.role == Role::state || tensor.type == DType::i8 ||
           (tensor.role == Role::frozen && is_integer_type(tensor.type));
  };
  if (!omits.empty() || std::ranges::any_of(tensors, needs_version_3)) return 3;
  return std::ranges::any_of(tensors, &SavedTensor::compact) ? 2 : 1;
}

std::string_view name_of(Role role) {
  constexpr std::array kNames = {"trainable", "frozen", "buffer", "state"};
  return kNames.at(static_cast<std::size_t>(role));
}

std::string file_name(int rank) { return fmt::format("rank-{:05}.safetensors", rank); }

Manifest merge(std::vector<Manifest> ranks) {
  std::vector<SavedTensor> first_tensors = std::exchange(ranks.front().tensors, {});
  Manifest merged = ranks.front();
  merged.files.clear();
  ranks.front().tensors = std::move(first_tensors);
  std::map<std::string, std::size_t> places;
  for (Manifest& rank : ranks) {
    merged.files.push_back(rank.files.at(0));
    merged.omits.merge(rank.omits);
    for (SavedTensor& tensor : rank.tensors) {
      const auto [place, added] = places.emplace(tensor.name, merged.tensors.size());
      if (added) merged.tensors.push_back({static_cast<const TensorSpec&>(tensor), {}});
      SavedTensor& joined = merged.tensors[place->second];
      if (!same_form(joined, tensor)) {
        fail(
            "rank {} and an earlier rank each have a tensor {}, but not of one shape and kind; "
            "give each a name of its own",
            merged.files.size() - 1, tensor.name);
      }
      for (SavedPart& part : tensor.parts) add_part(joined, std::move(part));
    }
  }
  for (SavedTensor& tensor : merged.tensors) {
    for (SavedPart& part : tensor.parts) std::ranges::sort(part.pieces, {}, &SavedPiece::first);
  }
  return merged;
}

void check_complete(const Manifest& manifest, std::string_view origin) {
  if (manifest.files.empty()) fail("{}: it lists no files", origin);
  std::set<std::string_view> names;
  const auto claim = [&](const std::string& name) {
    if (!names.insert(name).second) fail("{}: the name {} is used twice", origin, name);
  };
  for (const SavedTensor& tensor : manifest.tensors) {
    claim(tensor.name);
    std::ranges::for_each(tensor.aliases, claim);
    const std::string_view flaw = flaw_of(tensor, static_cast<int>(manifest.files.size()));
    if (!flaw.empty()) fail("{}: {} {}", origin, tensor.name, flaw);
  }
}

}  // namespace zerort::checkpoint
