#pragma once

#include <vector>

#include "comm/hosts.hpp"
#include "comm/reduction/packing.hpp"
#include "comm/reduction/reduction.hpp"

namespace zerort {

/// Each host first sums its own ranks' terms, and only those sums cross the network.
///
/// A rail is the ranks that have the same local rank on every host, and it carries the pieces of
/// the owners that have it. Hosts with more ranks than the smallest have owners on no rail: each of
/// those is served by a neighbour, who hands it the result.
class HierarchicalReduction final : public Reduction {
 public:
  HierarchicalReduction(const ReductionMethod& method, const ReductionParts& parts, Hosts hosts);

  void reduce(const Tag& tag, std::vector<ReducePiece> pieces) override;
  void finish() override;

 private:
  /// This host's sums for the owners on this rank's rail.
  struct HostSums {
    Buffer memory;
    Event sent;
  };

  int rail_of(int owner) const { return hosts_.local_rank_of(owner) % rails_; }
  bool on_rail(int rank) const { return hosts_.local_rank_of(rank) < rails_; }
  bool serves(int owner) const { return rail_of(owner) == hosts_.local_rank_of(rank_); }
  std::vector<int> own_rail() const;
  /// Null where another rail carries the piece.
  void* host_sum(const PackedRound& round, const PackedRound::Piece& piece,
                 const Buffer& sums) const;

  std::vector<ReducePiece> as_they_lie(const PackedRound& round, const Buffer& sums) const;
  std::vector<ReducePiece> packed_by_rail(const PackedRound& round, const Buffer& sums) const;
  void sum_across_hosts(const Tag& tag, const PackedRound& round, const Buffer& sums) const;

  ReductionParts parts_;
  Hosts hosts_;
  int rank_;
  int rails_;
  Reducer* within_;
  Reducer* between_;
  std::vector<std::int64_t> owners_on_rail_;
  std::vector<std::int64_t> place_on_rail_;  // By owner.
  /// Two, where one can be sent while the other is filled.
  std::vector<HostSums> host_sums_;
  std::size_t rounds_ = 0;
  Buffer packed_;
  Buffer cast_;
};

}  // namespace zerort
