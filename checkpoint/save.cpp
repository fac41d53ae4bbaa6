#include "checkpoint/save.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "base/fail.hpp"
#include "base/file_views.hpp"
#include "base/json_node.hpp"
#include "checkpoint/directory.hpp"

namespace zerort::checkpoint {
namespace {

ShardEntry bytes_entry(std::string_view name, const std::string& bytes) {
  return {std::string(name), {bytes.data(), DType::u8, {std::ssize(bytes)}}};
}

ShardEntry piece_entry(const LocalState& local, const LocalTensor& tensor, const LocalPiece& piece,
                       int field) {
  TensorInfo info = tensor.entry(field, piece.first, piece.count);
  const bool as_stored = info.type != tensor.type;
  return {std::move(info.name),
          {nullptr, info.type, info.shape},
          [&, field, as_stored](std::int64_t first, const View& part) {
            if (as_stored) {
              local.read_stored(tensor, field, piece.first, bytes_of(part.type(), first),
                                bytes_in(part));
            } else {
              local.read(tensor, field, piece.first + first, part);
            }
            local.check();
          }};
}

/// Returns warnings.
std::vector<std::string> commit_checkpoint(Draft& draft, Manifest manifest, int keep_last) {
  const std::int64_t step = manifest.progress.steps;
  std::vector<std::string> warnings;
  if (const auto later = draft.commit(std::move(manifest)); !later.empty()) {
    warnings.push_back(
        fmt::format("step {} is saved, and a job resumes from it; the later steps there ({}) are "
                    "kept, but load "
                    "only by name",
                    step, fmt::join(later, ", ")));
  }
  try {
    draft.tidy_up(keep_last);
  } catch (const Error& error) {  // The checkpoint is safe by now.
    warnings.push_back(
        fmt::format("step {} is saved, but older checkpoints stay: {}", step, error.what()));
  }
  return warnings;
}

/// Collective. A name that several ranks have a copy of is saved by all of them, or by none.
std::set<std::string> untrained_everywhere(const LocalState& local) {
  std::set<std::string> names;
  std::string trained;
  for (const LocalTensor& tensor : local.tensors()) {
    if (tensor.untrained()) {
      names.insert(tensor.name);
    } else if (tensor.per_rank) {
      trained += tensor.name + '\0';
    }
  }
  for (const std::string& name : local.gather_lines("what is trained", trained)) names.erase(name);
  return names;
}

}  // namespace

Contribution contribution_of(const LocalState& local, const ProgramState& state,
                             Contents contents) {
  Contribution contribution{.manifest = local.manifest()};
  Manifest& manifest = contribution.manifest;
  if (contents == Contents::trained) manifest.omits = untrained_everywhere(local);
  for (const LocalTensor& tensor : local.tensors()) {
    if (manifest.omits.contains(tensor.name)) continue;
    for (const LocalPiece& piece : tensor.pieces) {
      if (!piece.owned) continue;
      for (const int field : tensor.stored_fields())
        contribution.entries.push_back(piece_entry(local, tensor, piece, field));
    }
  }
  std::erase_if(manifest.tensors,
                [&](const SavedTensor& each) { return manifest.omits.contains(each.name); });
  contribution.entries.push_back(bytes_entry(kRankBytesName, state.rank_bytes));
  if (local.rank() == 0) {
    contribution.entries.push_back(bytes_entry(kSharedBytesName, state.shared_bytes));
  }
  return contribution;
}

void check_names(const LocalState& local) {
  for (const LocalTensor& tensor : local.tensors()) {
    json_string(tensor.name);
    std::ranges::for_each(tensor.aliases, json_string);
  }
}

Manifest join_manifests(const std::vector<std::string>& texts) {
  std::vector<Manifest> manifests;
  manifests.reserve(texts.size());
  for (const std::string& text : texts) manifests.push_back(parse_manifest(text, "the model"));
  Manifest joined = merge(std::move(manifests));
  check_complete(joined, "the model");
  return joined;
}

std::vector<std::string> write_checkpoint(Transport& transport, const Destination& destination,
                                          Contribution contribution) {
  const Consensus consensus(transport);
  const std::int64_t step = contribution.manifest.progress.steps;
  const std::filesystem::path draft_directory = draft_path(destination.directory, step);
  const auto tag = [step](std::string_view phase) {
    return fmt::format("the {} of step {}'s checkpoint", phase, step);
  };

  std::optional<Draft> draft;
  consensus.together(tag("start"), [&] {
    if (transport.rank() == 0) draft.emplace(destination.directory, step);
  });
  std::string manifest;
  consensus.together(tag("writing"), [&] {
    if (!std::filesystem::exists(draft_directory)) {
      fail("{} is not there, though rank 0 made it; the ranks must share one file system",
           draft_directory.string());
    }
    contribution.manifest.files = {write_shard(draft_directory / file_name(transport.rank()),
                                               std::move(contribution.entries))};
    manifest = to_text(std::exchange(contribution.manifest, {}));
  });
  const std::vector<std::string> manifests =
      consensus.gather_text(tag("manifest"), manifest, transport.rank() == 0);
  std::vector<std::string> warnings;
  consensus.together(tag("commit"), [&] {
    if (draft)
      warnings = commit_checkpoint(*draft, join_manifests(manifests), destination.keep_last);
  });
  return warnings;
}

}  // namespace zerort::checkpoint
