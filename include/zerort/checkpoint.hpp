// Saving, resuming and exporting. Every rank must see the same files under the paths given here.
//
// These calls belong between steps. Whatever goes wrong on one rank is thrown on all, and a file
// that is refused has changed nothing.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "zerort/engine.hpp"

namespace zerort {

/// The program's own state, such as its place in the data and its random generators.
struct ProgramState {
  std::string shared_bytes;  ///< Rank 0's are saved.
  std::string rank_bytes;    ///< Each rank's are saved.
};

struct LoadedCheckpoint {
  std::filesystem::path path;
  int ranks = 0;  ///< How many saved it.
  std::string shared_bytes;
  /// Those of the saved ranks r, r + N, r + 2N and so on, on rank r of N. So if the number of ranks
  /// has not changed, there is one entry: this rank's own.
  std::vector<std::string> rank_bytes;
};

/// `trained` leaves out the frozen parameters that were never trained, such as the base under LoRA.
/// The program that loads the file must bring those itself.
enum class Contents : std::uint8_t { everything, trained };

/// A directory with a checkpoint for each saved step. One thread at a time may use it.
///
/// A save deletes and replaces only files that a save wrote. While this job saves to the
/// directory, another that tries to gets an InputError.
class ZERORT_API Checkpoints {
 public:
  /// Collective. Creates the directory if need be. With `keep_last` above 0, each save then deletes
  /// all but that many.
  Checkpoints(Engine& engine, const std::filesystem::path& directory, int keep_last = 0);
  Checkpoints(Engine& engine, const std::filesystem::path& directory, int keep_last,
              Contents contents);
  Checkpoints(Checkpoints&&) noexcept;
  Checkpoints& operator=(Checkpoints&&) noexcept;
  /// Lets a background save end, and logs its error if wait() has not thrown it.
  ~Checkpoints();

  /// Collective. Loads the complete checkpoint that was saved last, if there is one. Throws
  /// InputError if the directory has only another trainer's checkpoints.
  std::optional<LoadedCheckpoint> resume();
  /// Collective. Returns once the checkpoint is complete and on the disk.
  void save(const ProgramState& state = {});
  /// Collective. Returns once this rank's part is copied to host memory, and writes that copy while
  /// training goes on.
  void save_in_background(const ProgramState& state = {});
  /// Collective. Waits for a background save and throws its error, as resume() does first. A save
  /// waits too, but logs that error as a warning and goes ahead.
  void wait();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

/// Collective. `path` is a checkpoint, or a directory whose newest complete one is meant. It may
/// have been saved at any number of ranks, stage, bucket size and device.
///
/// Call Checkpoints::wait() first if a background save to `path` may be running. This does not wait
/// for it, so it could take the checkpoint before, or fail as `keep_last` deletes that one.
ZERORT_API LoadedCheckpoint load_checkpoint(Engine& engine, const std::filesystem::path& path);

/// What to do about a parameter or buffer that a file lacks. One that lacks all is refused.
enum class Missing : std::uint8_t {
  refuse,
  keep,
  keep_other_shapes,  ///< Also one that the file has in another shape, such as a new head.
};

/// Collective. Loads weights and buffers by name, and leaves the optimizer and the step as they
/// are. `path` is as for load_checkpoint(), or else a safetensors file, an index of several, or a
/// directory with model.safetensors or its index. Nor does this wait for a background save.
ZERORT_API void load_weights(Engine& engine, const std::filesystem::path& path,
                             Missing missing = Missing::refuse);

struct ExportOptions {
  /// `trained` leaves out the buffers as well.
  Contents contents = Contents::everything;
  /// Writes a tied parameter under its first name alone.
  bool tied_once = false;
};

/// Collective. Streams every parameter, whole and under each of its names, and rank 0's buffers
/// into one safetensors file, whose directory is created if need be. `type` is f32, bf16 or f16;
/// buffers and integers keep their own.
ZERORT_API void export_weights(Engine& engine, const std::filesystem::path& file,
                               DType type = DType::f32);
ZERORT_API void export_weights(Engine& engine, const std::filesystem::path& file, DType type,
                               const ExportOptions& options);

/// Lets a job that is told to stop, on any one rank, do so at the same step on all.
class StopRequest {
 public:
  /// Local, and safe in a signal handler.
  void raise() noexcept { raised_ = true; }

  /// Collective. Whether any rank has raised it.
  bool raised_on_any(const Engine& engine) const {
    std::int32_t ranks[] = {raised_ ? 1 : 0};
    engine.data_group().all_reduce(ranks);
    engine.tensor_group().all_reduce(ranks);
    return ranks[0] > 0;
  }

 private:
  static_assert(std::atomic<bool>::is_always_lock_free);
  std::atomic<bool> raised_ = false;
};

}  // namespace zerort
