// What a checkpoint holds, and in which file. docs/checkpoints.md describes the format.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/slicing.hpp"
#include "memory/state/encoding.hpp"
#include "optimizer/loss_scaler.hpp"
#include "zerort/engine.hpp"
#include "zerort/safetensors.hpp"

namespace zerort::checkpoint {

/// A checkpoint is written as the lowest version that has all that it needs.
constexpr int kNewestVersion = 3;
constexpr std::string_view kManifestName = "manifest.json";

/// Elements of a part, with all of their fields, in the file that one rank wrote.
struct SavedPiece {
  int file = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// A whole tensor, a tensor-parallel slice of it, or one rank's own copy.
struct SavedPart {
  int index = 0;                   ///< The slice's number, or the copy's rank.
  std::int64_t updates = 0;        ///< A frozen one has none unless it was trained earlier.
  std::vector<SavedPiece> pieces;  ///< In order, and covering the part.
};

enum class Role : std::uint8_t { trainable, frozen, buffer, state };

/// After the master and the moments: the BF16 weights that a compact master extends.
constexpr int kWeightsField = 3;
/// The field that has Encoding::base().
constexpr int base_of(int field) { return field == 0 ? kWeightsField : 2; }

/// A tensor, apart from where its values are.
struct TensorSpec {
  std::string name;
  std::vector<std::string> aliases;  ///< A tied parameter's other names.
  Role role = Role::trainable;
  DType type = DType::f32;  ///< Of every field.
  Shape shape;              ///< With all slices joined.
  Slicing slicing;
  bool per_rank = false;  ///< A buffer or a rank-local parameter: each part is a whole copy.
  int moments = 0;
  std::array<Encoding::Kind, 3> encodings{};  ///< By field.

  /// Field 0 is the weights, and the optimizer's moments follow.
  int fields() const { return 1 + moments; }
  std::int64_t part_elements() const { return shape.elements() / slicing.slices; }
  bool compact() const { return encodings != decltype(encodings){}; }
  /// With kWeightsField, if the tensor has it.
  std::vector<int> stored_fields() const;
  Encoding encoding(int field) const {
    return field == kWeightsField ? Encoding{DType::bf16} : Encoding{type, encodings[field]};
  }
  /// What a file holds for a field of a piece. Blocks that are not plain are bytes there.
  TensorInfo entry(int field, std::int64_t first, std::int64_t count) const;
};

struct SavedTensor : TensorSpec {
  std::vector<SavedPart> parts;  ///< In the order of their indices.

  bool trained() const {
    return role == Role::trainable ||
           (role == Role::frozen && std::ranges::any_of(parts, &SavedPart::updates));
  }
};

struct SavedFile {
  std::int64_t bytes = 0;
  std::uint64_t checksum = 0;  ///< Of its header and its table of checksums.
};

struct Manifest {
  /// The checksums of the checkpoints that the job left behind by going back to an earlier step.
  std::vector<std::string> abandons;
  Progress progress;
  /// The first release saved neither.
  std::optional<std::int64_t> samples;
  std::optional<std::int64_t> micro_batch_size;
  std::string optimizer;
  std::optional<double> learning_rate;  ///< If the loop set one.
  std::optional<LossScaler::State> loss_scale;
  std::vector<SavedFile> files;  ///< One for each rank.
  std::vector<SavedTensor> tensors;
  /// Frozen parameters that were left out.
  std::set<std::string> omits;

  int version() const;
};

/// What is needed to choose among checkpoints, and can be read without their lists of tensors.
struct Lineage {
  std::string checksum;  ///< The manifest's.
  std::vector<std::string> abandons;
};

std::string_view name_of(Role role);
std::string file_name(int rank);

/// The JSON, sealed.
std::string to_text(const Manifest& manifest);
/// Ends the unfinished JSON object `body` with a checksum of it.
std::string seal(std::string_view body);
/// Throws InputError for a broken seal, an unknown version or a malformed value.
Manifest parse_manifest(std::string_view text, const std::string& origin);
/// Whether a save wrote the file, or began to. Throws InputError if it cannot be read.
bool is_manifest(const std::filesystem::path& file);
/// Never fails: what is wrong with a manifest comes out when it is loaded.
Lineage read_lineage(const std::filesystem::path& file);

/// Joins what each rank says of itself, in rank order.
Manifest merge(std::vector<Manifest> ranks);
/// Throws InputError unless names are unique and the pieces cover every tensor once.
void check_complete(const Manifest& manifest, std::string_view origin);

}  // namespace zerort::checkpoint
