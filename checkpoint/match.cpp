#include "checkpoint/match.hpp"

#include <algorithm>
#include <set>

#include "base/fail.hpp"
#include "base/file_views.hpp"
#include "checkpoint/export.hpp"

namespace zerort::checkpoint {
namespace {

constexpr std::string_view kWeightsAlone = "load_weights() takes the weights alone";

std::vector<std::string> names_of(const TensorSpec& tensor) {
  std::vector<std::string> names{tensor.name};
  names.insert(names.end(), tensor.aliases.begin(), tensor.aliases.end());
  return names;
}

std::string manifest_path(const Reader& reader) { return reader.path() / kManifestName; }

bool is_rank_local(const TensorSpec& tensor) {
  return tensor.per_rank && tensor.role != Role::buffer;
}

void require_fit(std::string_view origin, const TensorInfo& saved, const LocalTensor& held) {
  if (saved.shape != held.shape) {
    fail<OtherShape>("{}: {} has the shape {}, but the model's has {}", origin, saved.name,
                     saved.shape.to_string(), held.shape.to_string());
  }
  if (!converts(saved.type, held.type)) {
    fail("{}: {} is {}, but the model's is {}", origin, saved.name, zerort::name_of(saved.type),
         zerort::name_of(held.type));
  }
}

std::size_t choose_copy(const Reader& reader, const SavedTensor& saved, const LocalTensor& held) {
  if (!saved.per_rank || saved.parts.size() == 1) return 0;
  const auto own = std::ranges::find(saved.parts, held.part, &SavedPart::index);
  if (held.per_rank && own != saved.parts.end()) return own - saved.parts.begin();
  if (saved.role == Role::buffer) return held.per_rank ? held.part % saved.parts.size() : 0;
  fail(
      "{}: {} ranks each saved their own {}, and none is this rank's; a rank-local parameter can "
      "move only under a name that no other has",
      manifest_path(reader), saved.parts.size(), saved.name);
}

bool is_parameter(const TensorSpec& tensor) {
  return tensor.role == Role::trainable || tensor.role == Role::frozen;
}

void require_omitted(const Reader& reader, const LocalTensor& held) {
  if (!reader.manifest().omits.contains(held.name)) refuse_missing(manifest_path(reader), held);
  if (!held.history.trained) return;
  fail("{}: it leaves out {}, which this engine has trained since; load it into a new engine",
       manifest_path(reader), held.name);
}

/// Adam and AdamW differ in their decay, not in their state.
bool same_state(std::string_view a, std::string_view b) {
  return a == b || (a.starts_with("adam") && b.starts_with("adam"));
}

}  // namespace

void refuse_missing(std::string_view origin, const LocalTensor& held) {
  fail("{}: it lacks the model's {}", origin, held.name);
}

std::optional<Selection> match_weights(const Reader& reader, const LocalTensor& held) {
  for (const std::string& name : names_of(held)) {
    const SavedTensor* saved = reader.find(name);
    if (!saved) continue;
    require_fit(manifest_path(reader), {name, saved->type, saved->shape}, held);
    return Selection{saved, choose_copy(reader, *saved, held), held.slicing, held.slice()};
  }
  return std::nullopt;
}

std::optional<std::string> match_weights(const SafetensorsReader& reader, std::string_view origin,
                                         const LocalTensor& held) {
  std::vector<std::string> names = names_of(held);
  if (is_rank_local(held)) names.insert(names.begin(), copy_name(held.name, held.part));
  for (const std::string& name : names) {
    const TensorInfo* saved = reader.find(name);
    if (!saved) continue;
    require_fit(origin, *saved, held);
    return name;
  }
  return std::nullopt;
}

std::vector<Selection> match_state(const Reader& reader, const LocalState& local) {
  const std::string origin = manifest_path(reader);
  const std::string optimizer = local.manifest().optimizer;
  if (!same_state(reader.manifest().optimizer, optimizer)) {
    fail("{}: it has the state of {}, but the optimizer is {}; {}", origin,
         reader.manifest().optimizer, optimizer, kWeightsAlone);
  }
  std::vector<Selection> selections;
  for (const LocalTensor& held : local.tensors()) {
    const std::optional<Selection> selection = match_weights(reader, held);
    if (!selection) {
      if (held.role != Role::state) require_omitted(reader, held);
      selections.emplace_back();
      continue;
    }
    const SavedTensor& saved = *selection->tensor;
    const auto require = [&](bool holds, std::string_view there, std::string_view here) {
      if (holds) return;
      fail("{}: {} is {} there, but {} in the model; {}", origin, held.name, there, here,
           kWeightsAlone);
    };
    const auto as_set = [](const std::vector<std::string>& names) {
      return std::set(names.begin(), names.end());
    };
    const bool parameters = is_parameter(saved) && is_parameter(held);
    require(saved.role == held.role || parameters, name_of(saved.role), name_of(held.role));
    require(saved.per_rank == held.per_rank, saved.per_rank ? "rank-local" : "shared",
            held.per_rank ? "rank-local" : "shared");
    require(as_set(names_of(saved)) == as_set(names_of(held)), "tied one way", "another way");
    require(saved.moments == held.moments || saved.role != held.role,
            fmt::format("kept with {} moments", saved.moments),
            fmt::format("with {}", held.moments));
    selections.push_back(*selection);
  }
  return selections;
}

void require_all_taken(const Reader& reader, const LocalState& local,
                       const std::vector<Selection>& selections) {
  // A flag for each tensor, or for each copy of a rank-local one.
  const std::vector<SavedTensor>& tensors = reader.manifest().tensors;
  std::vector<std::size_t> starts{0};
  for (const SavedTensor& tensor : tensors) {
    starts.push_back(starts.back() + (is_rank_local(tensor) ? tensor.parts.size() : 1));
  }
  std::vector<std::int32_t> takers(starts.back());
  for (const Selection& selection : selections) {
    if (selection.tensor == nullptr) continue;
    const std::size_t start = starts[selection.tensor - tensors.data()];
    ++takers[start + (is_rank_local(*selection.tensor) ? selection.copy : 0)];
  }
  local.transport().all_reduce("the count of a checkpoint's tensors", takers.data(), DType::i32,
                               std::ssize(takers));

  for (std::size_t i = 0; i < tensors.size(); ++i) {
    for (std::size_t flag = starts[i]; flag < starts[i + 1]; ++flag) {
      std::string name = tensors[i].name;
      if (is_rank_local(tensors[i])) {
        name = fmt::format("rank {}'s {}", tensors[i].parts[flag - starts[i]].index, name);
      }
      if (takers[flag] == 0 && tensors[i].role != Role::state) {
        fail("{}: it has {}, which the model lacks; {}", manifest_path(reader), name,
             kWeightsAlone);
      }
      if (takers[flag] > 1 && is_rank_local(tensors[i])) {
        fail("{}: it has one of {}, but {} ranks have a rank-local parameter of that name; {}",
             manifest_path(reader), name, takers[flag], kWeightsAlone);
      }
    }
  }
}

}  // namespace zerort::checkpoint
