// What checkpoints need of an engine: named tensors, and this rank's ranges of each.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "base/log.hpp"
#include "checkpoint/manifest.hpp"
#include "comm/consensus.hpp"

namespace zerort::checkpoint {

struct LocalPiece {
  std::int64_t first = 0;
  std::int64_t count = 0;
  /// Other ranks may hold the same elements, but only one owns them, and saves them.
  bool owned = false;
};

struct History {
  std::int64_t updates = 0;
  /// It may have been without a count, which freezing and set_updates() reset.
  bool trained = false;
};

struct LocalTensor : TensorSpec {
  int part = 0;  ///< As SavedPart::index.
  History history;
  std::vector<LocalPiece> pieces;

  int slice() const { return per_rank ? 0 : part; }
  bool untrained() const { return role == Role::frozen && !history.trained; }
};

/// It does not change, except through these calls, for as long as this lives.
class LocalState {
 public:
  virtual ~LocalState() = default;

  /// Of the whole job.
  virtual Transport& transport() const = 0;
  virtual const Log& log() const = 0;
  Consensus consensus() const { return Consensus(transport()); }
  int rank() const { return transport().rank(); }
  /// Collective. Each of the ranks' `lines`, which end in null characters, once. A rank that does
  /// not want them gets none.
  std::set<std::string> gather_lines(const Tag& tag, std::string_view lines,
                                     bool wanted = true) const;

  /// The parameters in the model's order, then its buffers, and then the caller's states.
  virtual const std::vector<LocalTensor>& tensors() const = 0;
  /// The counters, and the pieces that this rank owns. Its file is yet to be added.
  virtual Manifest manifest() const = 0;

  // Elements of one of tensors() from `first` on, within one piece, in a host view of its type.
  virtual void read(const LocalTensor& tensor, int field, std::int64_t first,
                    const View& values) const = 0;
  /// The compact blocks, or their weights, of the piece that starts at `first`: bytes from
  /// `offset`.
  virtual void read_stored(const LocalTensor& tensor, int field, std::int64_t first,
                           std::int64_t offset, std::span<std::byte> bytes) const = 0;
  /// Of whole blocks.
  virtual void write(const LocalTensor& tensor, int field, std::int64_t first,
                     const ConstView& values) = 0;
  /// Those three do not throw if the state's own files fail. From then on this does, and so does
  /// the next.
  virtual void check() const = 0;
  /// Collective. Gives every rank the weights that have been written.
  virtual void refresh_weights() = 0;
  /// `histories` has one for each of tensors().
  virtual void restore_counters(const Manifest& manifest, std::span<const History> histories) = 0;
};

}  // namespace zerort::checkpoint
