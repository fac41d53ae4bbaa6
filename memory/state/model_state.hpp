#pragma once

#include <span>
#include <vector>

#include "memory/ledger.hpp"
#include "memory/state/layout.hpp"
#include "memory/state/runs.hpp"
#include "memory/state/stager.hpp"
#include "zerort/engine.hpp"

namespace zerort {

constexpr Stored stored_as(Field field) { return static_cast<Stored>(field); }
/// The caller's own kinds follow the others. They are plain FP32, and lie where the moments do.
constexpr Stored callers_state(std::size_t index) {
  return static_cast<Stored>(kStoredKinds + index);
}

/// Where Encoding::base() lies, for a master or a first moment.
constexpr Stored base_of(Stored kind) {
  return kind == Stored::master ? Stored::weights : Stored::second_moment;
}

struct TileAccess {
  Side side;
  std::vector<Stored> reads;
  std::vector<Stored> writes;
  /// Of the tiles that are at hand together.
  std::int64_t most_elements = INT64_MAX / 2;
};

/// The one owner of a rank's weights, gradient sums, masters and moments. Each has an encoding and
/// a place, which nothing outside needs to know.
class ModelState {
 public:
  /// Its own copies go on `stream`.
  ModelState(const ModelSpec& model, const Plan& plan, Device& device, Disk& disk,
             CreateFile create_file, StateOptions options, Stream stream);

  // In two steps, so that the tensor being initialised between them does not add to the peak.
  /// Collective.
  void allocate_weights(const Allocator& allocator);
  void allocate_moments(const Allocator& allocator);
  void zero_moments();
  /// With the buffers that offloaded state is copied through. Neither holds anything between steps.
  void allocate_sums(const Allocator& allocator);
  void free_sums() { stores_[kSums].place.reset(); }

  /// Local. A copy with no sums, for what the model now trains and the states that it now has. It
  /// shares the memory that stays as it is. `changed` have been frozen or unfrozen.
  ModelState laid_out_anew(std::span<const std::size_t> changed, Medium sums,
                           const Allocator& allocator) const;
  void adopt(ModelState other);
  /// What it has of the host's memory that such a copy would not share.
  std::int64_t host_bytes_to_move() const;

  int moments() const { return options_.moments; }
  Encoding encoding(Stored kind, std::size_t parameter) const;
  /// Whether all weights are whole, so that stage 3 has nothing to copy.
  bool gathers_in_place() const { return layouts_->gathers_in_place; }
  const Offload& offload() const { return options_.offload; }
  /// No call here throws for its failure. They give garbage, so ask it before trusting them.
  Disk& disk() const { return disk_; }

  // What collectives and the caller use in place. Each is null if it is not in this rank's memory.
  float* sum(std::size_t piece) const { return static_cast<float*>(in_place(Stored::sum, piece)); }
  void* weights(std::size_t piece) const { return in_place(Stored::weights, piece); }

  /// Brings those that are offloaded to their places among the gathered weights.
  void fetch_shards(std::vector<ShardRun> shards, Stream stream);
  /// Starts reading for the calls of fetch_shards() that will probably come next.
  void expect_shards(std::vector<std::vector<ShardRun>> gathers);
  /// Drops all that has been read ahead.
  void forget_fetched();
  /// Where a gather finds one that has been fetched. Null if it is not this rank's to give.
  Encoded shard(const ShardRun& shard) const;
  /// Takes gathered weights into this rank's part of its group's copy.
  void keep_for_group(std::vector<ShardRun> shards, Stream stream);

  // A parameter's elements from `first` on, as far as this rank keeps them, in a host view. A
  // frozen parameter's master is its weights. No stream may be using them.
  void read(Stored kind, std::size_t parameter, std::int64_t first, const View& values) const;
  /// Of whole blocks. Weights follow their masters, on this rank.
  void write(Stored kind, std::size_t parameter, std::int64_t first, const ConstView& values);
  /// Bytes of a piece as they are stored, from `offset` on.
  void read_stored(Stored kind, std::size_t piece, std::int64_t offset,
                   std::span<std::byte> bytes) const;

  Side update_side() const { return offload().host_updates ? Side::host : Side::device; }
  /// Calls `work` on tiles that cover this rank's state of the trainable parameters. Work on the
  /// device goes on `stream`, and work on the host is done before `work` returns. A master comes
  /// with the weights that are part of it.
  void for_each_tile(std::span<const std::size_t> parameters, const TileAccess& access,
                     Stream stream, const std::function<void(std::span<const Tile>)>& work);
  /// Calls `work` with the sums where the device's kernels reach them. Sums on disk take several
  /// rounds, which are alike on ranks that list the same pieces and keepers.
  void with_sums(std::vector<SumRun> sums, Stream stream,
                 const std::function<void(std::span<const SumRun>)>& work);
  /// Starts reading for the next call of with_sums().
  void expect_sums(std::vector<SumRun> sums);
  /// Of a parameter whose sums are all here, in as few runs as they allow.
  std::vector<SumRun> whole_sum(std::size_t parameter, bool read, bool written) const;

 private:
  /// The first four are as in Stored. A piece's weights are in one of those from kWhole up to
  /// kGroup.
  enum : std::size_t {
    kMasters,
    kSums,
    kMoments,
    kWhole = 4,
    kLocal,
    kOwn,
    kOffloaded,
    kGroup,
    kCallers
  };
  struct Store {
    const Layout* layout = nullptr;
    std::shared_ptr<Place> place;
  };
  /// Where a run of a piece lies. `place` is null if it is not here.
  struct Location {
    Place* place = nullptr;
    std::int64_t offset = 0;
    Encoding encoding;
  };
  /// A run's blocks on the host: where they lie, or else in a copy.
  struct HostBlocks {
    Location at;
    std::byte* data = nullptr;
    std::vector<std::byte> copy;
  };
  struct Written {
    std::size_t parameter = 0;
    std::int64_t first = 0;
    std::vector<float> values;
  };

  /// Unless the store has that layout already. `kind` is for the device's own memory.
  void allocate(std::size_t store, const Layout& layout, const Allocator& allocator,
                const std::string& label, MemoryKind kind = MemoryKind::device);
  void copy_piece(const Location& from, const Location& to, std::int64_t count) const;
  void copy_unchanged(const ModelState& earlier, Stored kind);
  std::span<const Store> stores_of(Stored kind) const {
    const auto index = static_cast<std::size_t>(kind);
    if (index >= kStoredKinds) return {&stores_[kCallers + index - kStoredKinds], 1};
    return {&stores_[index], kind == Stored::weights ? kGroup - kWhole : 1};
  }
  bool reaches(Side side, Stored kind) const;
  Location locate(Stored kind, std::size_t piece, std::int64_t first = 0) const;
  Location locate_in(const Store& store, std::size_t piece, std::int64_t first) const;
  Location locate(const ShardRun& shard) const;
  void* in_place(Stored kind, std::size_t piece) const;
  /// The weights, for a master that is nothing more. Otherwise `kind`.
  Stored holder_of(Stored kind, std::size_t piece) const;
  HostBlocks on_host(const Location& at, std::int64_t count, bool fetch) const;
  void put_back(const HostBlocks& blocks) const;
  /// Calls `visit(piece, start of a block in it, values to skip there, part of values)` for each
  /// piece that this rank keeps.
  template <class Values, class Visit>
  void for_each_run(Stored kind, std::size_t parameter, std::int64_t first, const Values& values,
                    const Visit& visit) const;
  void encode(Stored kind, std::size_t parameter, std::int64_t first, const ConstView& values);
  void write_base_of_first_moment(std::size_t parameter, std::int64_t first,
                                  const ConstView& values);
  void allocate_staging(const Allocator& allocator);
  BatchLimits batch_limits(std::int64_t capacity) const;
  BatchLimits tile_limits() const;
  void list_ranges(const PieceRun& run, const TileAccess& access, Stager::Batch& ranges) const;
  Stager::Batch ranges_of(std::span<const SumRun> sums) const;
  Stager::Batch ranges_of(std::span<const ShardRun> shards, bool written) const;
  std::vector<std::vector<ShardRun>> offloaded_batches(std::vector<ShardRun> shards) const;
  std::vector<std::vector<ShardRun>> batches_of(std::vector<ShardRun> shards) const;
  void copy_shards(const std::vector<std::vector<ShardRun>>& batches, bool written, Stream stream);

  const ModelSpec& model_;
  const Plan& plan_;
  Device& device_;
  Disk& disk_;
  CreateFile create_file_;
  StateOptions options_;
  Stream stream_;
  std::shared_ptr<const StateLayouts> layouts_;
  std::vector<Store> stores_ = std::vector<Store>(kCallers);
  /// Until the next update. It may have been measured by a second moment that is about to be
  /// replaced.
  Written last_first_moment_;
  /// For tiles and sums: one buffer is filled, one worked on and one emptied.
  std::shared_ptr<Stager> stager_ = std::make_shared<Stager>(device_, disk_, 3);
  /// Apart, and deeper, to keep the disk busy while the caller computes.
  std::shared_ptr<Stager> shard_stager_ = std::make_shared<Stager>(device_, disk_, 6);
  /// For filling a group's copy, which must not disturb that reading.
  std::shared_ptr<Stager> copy_stager_ = std::make_shared<Stager>(device_, disk_, 2);
};

}  // namespace zerort
