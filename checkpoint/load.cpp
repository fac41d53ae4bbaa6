#include "checkpoint/load.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>

#include "base/fail.hpp"
#include "base/file_views.hpp"
#include "checkpoint/directory.hpp"
#include "checkpoint/match.hpp"

namespace zerort::checkpoint {
namespace {

/// Where the first `fields` fields of one of the model's tensors come from.
struct Source {
  const LocalTensor* held;
  int fields;
  std::function<void(int field, std::int64_t first, const View& values)> read;
};

/// What the selection lacks of the fields is zeros.
Source source_in(Reader& reader, const LocalTensor& held, const Selection& selection, int fields) {
  return {&held, fields, [&reader, selection](int field, std::int64_t first, const View& values) {
            if (selection.tensor != nullptr && field < selection.tensor->fields()) {
              return reader.read(selection, field, first, values);
            }
            std::ranges::fill(bytes_in(values), std::byte{0});
          }};
}

Source source_in(const SafetensorsReader& reader, const LocalTensor& held,
                 const std::string& name) {
  return {&held, 1, [&reader, &held, name](int, std::int64_t first, const View& values) {
            reslice(held.shape, held.slicing, {held.slice(), first, values.elements()}, Slicing{},
                    [&](std::int64_t done, const Stretch& whole) {
                      reader.read(name, part_of(values, done, whole.count), whole.first);
                    });
          }};
}

enum class Pass : std::uint8_t { check, real };

/// A check reads the same bytes, and keeps none.
void read_pieces(LocalState& local, const std::vector<Source>& sources, Pass pass) {
  std::vector<double> staging(kCachedElements);
  for (const auto& [held, fields, read] : sources) {
    for (const LocalPiece& piece : held->pieces) {
      for (int turn = 0; turn < fields; ++turn) {
        // The file's order reads quickest, but a compact first moment is measured by the second.
        const int field = held->compact() ? fields - 1 - turn : turn;
        for (std::int64_t done = 0; done < piece.count; done += kCachedElements) {
          const View part(staging.data(), held->type,
                          {std::min(kCachedElements, piece.count - done)});
          read(field, piece.first + done, part);
          if (pass == Pass::real) local.write(*held, field, piece.first + done, part);
        }
      }
    }
  }
}

void overwrite_pieces(LocalState& local, const std::vector<Source>& sources) {
  local.consensus().together("the reading of saved tensors", [&] {
    try {
      read_pieces(local, sources, Pass::real);
    } catch (const InputError& error) {
      fail<Error>(
          "{}. It was sound a moment ago, and the engine now holds a part of it: load again "
          "before training",
          error.what());
    }
  });
  local.refresh_weights();
}

/// The safetensors file or index that `path` stands for, unless it stands for a checkpoint.
std::optional<std::filesystem::path> plain_weights_at(const std::filesystem::path& path) {
  std::error_code absent;
  if (!std::filesystem::is_directory(path, absent)) return path;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (std::filesystem::exists(path / name, absent)) return path / name;
  }
  return std::nullopt;
}

/// Such as "a, b, c and 9 more".
std::string some_of(const std::vector<std::string>& names) {
  const std::ptrdiff_t shown = std::min<std::ptrdiff_t>(std::ssize(names), 3);
  std::string text = fmt::format("{}", fmt::join(names.begin(), names.begin() + shown, ", "));
  if (shown < std::ssize(names)) text += fmt::format(" and {} more", std::ssize(names) - shown);
  return text;
}

void tell(const LocalState& local, LogLevel level, std::string_view origin,
          fmt::format_string<std::string> format, const std::vector<std::string>& names) {
  if (names.empty()) return;
  local.log().announce(level, fmt::format("{}: {}", origin, fmt::format(format, some_of(names))));
}

/// Collective. Those of `stored` that no rank has taken.
std::vector<std::string> left_over(const LocalState& local, std::span<const std::string> stored,
                                   const std::set<std::string>& taken) {
  std::vector<std::int32_t> takers;
  for (const std::string& name : stored) takers.push_back(taken.contains(name) ? 1 : 0);
  local.transport().all_reduce("the count of a file's tensors", takers.data(), DType::i32,
                               std::ssize(takers));
  std::vector<std::string> left;
  for (std::size_t i = 0; i < stored.size(); ++i) {
    if (takers[i] == 0) left.push_back(stored[i]);
  }
  return left;
}

/// `find` gives a tensor's source and the name that it has there, if it has one.
using FindWeights =
    std::function<std::optional<std::pair<Source, std::string>>(const LocalTensor&)>;

/// Whether two sources give the same weights for the pieces that this rank owns.
bool same_weights(const LocalTensor& held, const Source& first, const Source& second) {
  std::vector<std::byte> a(bytes_of(held.type, std::min(kCachedElements, held.part_elements())));
  std::vector<std::byte> b = a;
  for (const LocalPiece& piece : held.pieces) {
    for (std::int64_t done = 0; piece.owned && done < piece.count; done += kCachedElements) {
      const Shape shape{std::min(kCachedElements, piece.count - done)};
      first.read(0, piece.first + done, View(a.data(), held.type, shape));
      second.read(0, piece.first + done, View(b.data(), held.type, shape));
      if (a != b) return false;
    }
  }
  return true;
}

/// A line for each name of a tied tensor under which the file has other values than it takes.
std::string tied_conflicts(const LocalTensor& held, const Source& taken, const std::string& name,
                           const FindWeights& find) {
  std::string lines;
  LocalTensor untied = held;
  untied.aliases.clear();
  for (const std::string& alias : held.aliases) {
    untied.name = alias;
    bool differs = false;
    try {
      const auto other = find(untied);
      differs = other && other->second != name && !same_weights(held, taken, other->first);
    } catch (const InputError&) {
      differs = true;  // It has another shape or type.
    }
    if (!differs) continue;
    lines +=
        fmt::format("its {0} and {1} differ, but the model ties them; both get {0}", name, alias);
    lines += '\0';
  }
  return lines;
}

/// Collective. Warns once of each of the ranks' `lines`, which end in null characters.
void warn_of_each(const LocalState& local, std::string_view origin, const std::string& lines) {
  for (const std::string& line : local.gather_lines("tied weights", lines, local.rank() == 0)) {
    local.log().announce(LogLevel::warning, fmt::format("{}: {}", origin, line));
  }
}

void load_found_weights(LocalState& local, const std::string& origin,
                        std::span<const std::string> stored, const FindWeights& find,
                        Missing missing, bool checksums) {
  std::vector<Source> sources;
  std::vector<std::string> kept;
  std::vector<std::string> other_shapes;
  std::set<std::string> taken;
  std::string conflicts;
  local.consensus().together("the check of saved weights", [&] {
    for (const LocalTensor& held : local.tensors()) {
      if (held.role == Role::state) continue;
      FindWeights::result_type found;
      try {
        found = find(held);
      } catch (const OtherShape&) {
        if (missing != Missing::keep_other_shapes) throw;
        other_shapes.push_back(held.name);
        taken.insert(held.name);
        taken.insert(held.aliases.begin(), held.aliases.end());
        continue;
      }
      if (!found && missing == Missing::refuse) refuse_missing(origin, held);
      if (!found) {
        kept.push_back(held.name);
        continue;
      }
      sources.push_back(found->first);
      taken.insert({found->second, held.name});
      taken.insert(held.aliases.begin(), held.aliases.end());
      if (!held.aliases.empty())
        conflicts += tied_conflicts(held, found->first, found->second, find);
    }
    if (checksums) read_pieces(local, sources, Pass::check);
  });
  const std::vector<std::string> unused = left_over(local, stored, taken);
  local.consensus().together("the match of saved weights", [&] {
    if (kept.empty() || unused.size() < stored.size()) return;
    fail("{}: none of its names is one of the model's: it has {}, and the model has {}", origin,
         unused.empty() ? "no tensors" : some_of(unused), some_of(kept));
  });
  warn_of_each(local, origin, conflicts);
  tell(local, LogLevel::warning, origin, "the model has no use for {}", unused);
  tell(local, LogLevel::warning, origin, "it has another shape for {}, left unchanged",
       other_shapes);
  tell(local, LogLevel::info, origin, "it lacks {}, left unchanged", kept);
  overwrite_pieces(local, sources);
}

void load_plain_weights(LocalState& local, const std::filesystem::path& file, Missing missing) {
  std::optional<SafetensorsReader> reader;
  local.consensus().together("the opening of saved weights", [&] { reader.emplace(file); });
  const FindWeights find = [&](const LocalTensor& held) -> FindWeights::result_type {
    const auto name = match_weights(*reader, file.string(), held);
    if (!name) return std::nullopt;
    return {{source_in(*reader, held, *name), *name}};
  };
  load_found_weights(local, file.string(), reader->names(), find, missing, false);
}

void load_checkpoint_weights(LocalState& local, const std::filesystem::path& checkpoint,
                             Missing missing) {
  std::optional<Reader> reader;
  local.consensus().together("the opening of a checkpoint", [&] { reader.emplace(checkpoint); });
  std::vector<std::string> stored;
  for (const SavedTensor& tensor : reader->manifest().tensors) {
    if (tensor.role != Role::state) stored.push_back(tensor.name);
  }
  const FindWeights find = [&](const LocalTensor& held) -> FindWeights::result_type {
    const auto selection = match_weights(*reader, held);
    if (!selection) return std::nullopt;
    return {{source_in(*reader, held, *selection, 1), selection->tensor->name}};
  };
  load_found_weights(local, checkpoint.string(), stored, find, missing, true);
}

History history_in(const LocalTensor& held, const Selection& selection) {
  if (selection.tensor == nullptr) return {};
  const bool was_trainable = selection.tensor->role == Role::trainable;
  return {was_trainable && held.role == Role::trainable ? selection.updates() : 0,
          selection.updates() > 0 || was_trainable};
}

/// Collective. Says where the model trains or keeps other things than the saved job did.
void tell_differences(const LocalState& local, const Reader& reader,
                      const std::vector<Selection>& selections) {
  std::vector<std::string> frozen;
  std::vector<std::string> from_zero;
  std::set<std::string> taken;
  for (std::size_t i = 0; i < selections.size(); ++i) {
    const LocalTensor& held = local.tensors()[i];
    const Role saved = selections[i].tensor ? selections[i].tensor->role : Role::frozen;
    if (saved != held.role) (held.role == Role::frozen ? frozen : from_zero).push_back(held.name);
    taken.insert(held.name);
  }
  std::vector<std::string> states;
  for (const SavedTensor& tensor : reader.manifest().tensors) {
    if (tensor.role == Role::state) states.push_back(tensor.name);
  }
  const std::string origin = reader.path();
  tell(local, LogLevel::warning, origin, "the model has frozen {}, so that state is dropped",
       frozen);
  tell(local, LogLevel::warning, origin, "it has no state for {}, which starts from 0", from_zero);
  tell(local, LogLevel::warning, origin, "the engine has no state {}, so that is dropped",
       left_over(local, states, taken));
}

}  // namespace

std::optional<std::filesystem::path> agree_on_checkpoint(const LocalState& local,
                                                         const std::filesystem::path& path) {
  const Tag tag = "the search for a checkpoint";
  std::string found;
  local.consensus().together(tag, [&] {
    if (local.rank() == 0) found = find_checkpoint(path).value_or("");
  });
  found = local.consensus().gather_text(tag, found).front();
  if (found.empty()) return std::nullopt;
  return found;
}

LoadedCheckpoint load_all(LocalState& local, const std::filesystem::path& checkpoint) {
  std::optional<Reader> reader;
  std::vector<Selection> selections;
  local.consensus().together("the opening of a checkpoint",
                             [&] { selections = match_state(reader.emplace(checkpoint), local); });
  require_all_taken(*reader, local, selections);

  std::vector<Source> sources;
  std::vector<History> histories;
  for (std::size_t i = 0; i < selections.size(); ++i) {
    const LocalTensor& held = local.tensors()[i];
    const Selection& selection = selections[i];
    histories.push_back(history_in(held, selection));
    // A parameter that is left out has never been updated here, so its state is as at the start.
    if (selection.tensor == nullptr && held.role != Role::state) continue;
    sources.push_back(source_in(*reader, held, selection, held.fields()));
  }
  LoadedCheckpoint loaded{checkpoint, static_cast<int>(reader->manifest().files.size())};
  local.consensus().together("the check of a checkpoint", [&] {
    read_pieces(local, sources, Pass::check);
    loaded.shared_bytes = reader->shared_bytes();
    for (int rank = local.rank(); rank < loaded.ranks; rank += local.transport().size()) {
      loaded.rank_bytes.push_back(reader->rank_bytes(rank));
    }
  });
  tell_differences(local, *reader, selections);
  overwrite_pieces(local, sources);
  local.restore_counters(reader->manifest(), histories);
  return loaded;
}

void load_weights_only(LocalState& local, const std::filesystem::path& path, Missing missing) {
  const std::string plain = local.rank() == 0 ? plain_weights_at(path).value_or("") : "";
  const std::string file = local.consensus().gather_text("the search for weights", plain).front();
  if (!file.empty()) return load_plain_weights(local, file, missing);
  const auto checkpoint = agree_on_checkpoint(local, path);
  if (!checkpoint) {
    fail("there is neither a complete checkpoint nor a model.safetensors in {}", path.string());
  }
  load_checkpoint_weights(local, *checkpoint, missing);
}

}  // namespace zerort::checkpoint
