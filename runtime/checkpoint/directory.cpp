#include "runtime/checkpoint/directory.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <string>
#include <utility>

#include "base/fail.hpp"
#include "base/file.hpp"
#include "runtime/checkpoint/manifest.hpp"

namespace zerort::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";
constexpr std::string_view kRankFilePrefix = "rank-";
constexpr std::string_view kPartial = ".partial";
constexpr std::string_view kReplaced = ".replaced";

fs::path step_path(const fs::path& directory, std::int64_t step, std::string_view suffix = "") {
  return directory / fmt::format("{}{:08}{}", kStepPrefix, step, suffix);
}

/// False only when it is certain: a checkpoint that cannot be reached must not pass for none.
bool is_there(const fs::path& path) {
  std::error_code error;
  const bool there = fs::exists(path, error);
  if (error) fail("cannot read {}: {}", path.string(), error.message());
  return there;
}

bool has_manifest(const fs::path& path) { return is_there(path / kManifestName); }

/// A save names its directory only after it has written the manifest, so one with rank files and no
/// manifest is damaged, and not merely unfinished.
void refuse_if_manifest_is_lost(const fs::path& path) {
  if (has_manifest(path)) return;
  std::error_code error;
  for (fs::directory_iterator entry(path, error), end; entry != end; entry.increment(error)) {
    const fs::path name = entry->path().filename();
    if (name.string().starts_with(kRankFilePrefix) && name.extension() == ".safetensors") {
      fail("{} is not a complete checkpoint: it has no {}; restore that, or delete the directory",
           path.string(), kManifestName);
    }
  }
}

/// In order, the steps that have an entry under any of our names. Other entries are the user's.
std::vector<std::int64_t> steps_in(const fs::path& directory) {
  std::vector<std::int64_t> steps;
  if (!is_there(directory)) return steps;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with(kStepPrefix)) continue;
    std::int64_t step = -1;
    std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
    if (step >= 0) steps.push_back(step);
  }
  if (error) fail("cannot list the checkpoints in {}: {}", directory.string(), error.message());
  std::ranges::sort(steps);
  steps.erase(std::unique(steps.begin(), steps.end()), steps.end());
  return steps;
}

void remove_tree(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) fail<Error>("cannot delete {}: {}", path.string(), error.message());
}

/// Renames first, so that a half-deleted checkpoint never looks complete.
void discard(const fs::path& directory, std::int64_t step, std::string_view suffix) {
  rename_durably(step_path(directory, step, suffix), draft_path(directory, step));
  remove_tree(draft_path(directory, step));
}

/// Leaves at most the plain name of a step.
void tidy(const fs::path& directory, std::int64_t step) {
  remove_tree(draft_path(directory, step));
  if (!is_there(step_path(directory, step, kReplaced))) return;
  if (is_there(step_path(directory, step))) return discard(directory, step, kReplaced);
  rename_durably(step_path(directory, step, kReplaced), step_path(directory, step));
}

}  // namespace

std::vector<Listed> list_checkpoints(const fs::path& directory) {
  std::vector<Listed> complete;
  for (const std::int64_t step : steps_in(directory)) {
    for (const std::string_view suffix : {std::string_view(), kReplaced}) {
      if (!has_manifest(step_path(directory, step, suffix))) continue;
      complete.push_back({step, step_path(directory, step, suffix)});
      break;
    }
  }
  return complete;
}

std::optional<fs::path> find_checkpoint(const fs::path& path) {
  if (has_manifest(path)) return path;
  refuse_if_manifest_is_lost(path);
  const std::vector<Listed> complete = list_checkpoints(path);
  for (const std::int64_t step : steps_in(path)) {
    if (complete.empty() || step >= complete.back().step) {
      refuse_if_manifest_is_lost(step_path(path, step));
    }
  }
  if (complete.empty()) return std::nullopt;
  return complete.back().path;
}

fs::path require_checkpoint(const fs::path& path) {
  if (auto found = find_checkpoint(path)) return std::move(*found);
  fail("there is no complete checkpoint in {}", path.string());
}

void prepare_directory(const fs::path& directory) {
  if (has_manifest(directory)) {
    fail("{} is itself a checkpoint; save to the directory that holds it, or to another",
         directory.string());
  }
  std::error_code error;
  const bool created = fs::create_directories(directory, error);
  if (error) fail("cannot create the directory {}: {}", directory.string(), error.message());
  if (::access(directory.c_str(), W_OK) != 0) {
    fail_errno<InputError>(fmt::format("cannot write in {}", directory.string()));
  }
  if (created) sync_directory(directory / "..");
}

fs::path draft_path(const fs::path& directory, std::int64_t step) {
  return step_path(directory, step, kPartial);
}

Draft::Lock::Lock(const fs::path& directory)
    : descriptor_(::open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail_errno(fmt::format("cannot open {}", directory.string()));
  // Any other error means a file system without locks, where saving must still work.
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    ::close(descriptor_);
    fail<Error>("another save is writing to {}", directory.string());
  }
}

Draft::Lock::~Lock() {
  ::flock(descriptor_, LOCK_UN);  // A forked child may hold the descriptor too.
  ::close(descriptor_);
}

Draft::Draft(fs::path directory, std::int64_t step)
    : directory_(std::move(directory)), step_(step), lock_(directory_) {
  for (const std::int64_t earlier : steps_in(directory_)) tidy(directory_, earlier);
  std::error_code error;
  const fs::path path = draft_path(directory_, step_);
  fs::create_directory(path, error);
  if (error) fail<Error>("cannot create the directory {}: {}", path.string(), error.message());
}

Draft::~Draft() {
  std::error_code left_for_the_next_save;
  fs::remove_all(draft_path(directory_, step_), left_for_the_next_save);
}

void Draft::commit(std::string_view manifest) {
  const fs::path draft = draft_path(directory_, step_);
  File file = File::create(draft / kManifestName);
  file.append(std::as_bytes(std::span(manifest)));
  file.sync();
  sync_directory(draft);

  const fs::path target = step_path(directory_, step_);
  if (is_there(target)) rename_durably(target, step_path(directory_, step_, kReplaced));
  rename_durably(draft, target);
}

void Draft::tidy_up(int keep_last) const {
  tidy(directory_, step_);
  if (keep_last == 0) return;
  std::vector<Listed> complete = list_checkpoints(directory_);
  std::erase_if(complete, [this](const Listed& listed) { return listed.step > step_; });
  for (std::ptrdiff_t i = 0; i + keep_last < std::ssize(complete); ++i) {
    discard(directory_, complete[static_cast<std::size_t>(i)].step, "");
  }
}

}  // namespace zerort::checkpoint
