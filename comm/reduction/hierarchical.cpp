#include "comm/reduction/hierarchical.hpp"

#include <utility>

namespace zerort {

HierarchicalReduction::HierarchicalReduction(const ReductionMethod& method,
                                             const ReductionParts& parts, Hosts hosts)
    : Reduction(method),
      parts_(parts),
      hosts_(std::move(hosts)),
      rank_(parts.group.rank),
      rails_(hosts_.fewest_residents()),
      within_(parts.connections.reducer(parts.group, hosts_.residents(hosts_.host_of(rank_)))),
      between_(parts.connections.reducer(parts.group, own_rail(), on_rail(rank_))),
      owners_on_rail_(rails_),
      host_sums_(parts.network_stream == parts.stream ? 1 : 2) {
  for (int owner = 0; owner < parts.group.size; ++owner) {
    place_on_rail_.push_back(owners_on_rail_[rail_of(owner)]++);
  }
}

void HierarchicalReduction::allocate(const ReductionScratch& scratch) {
  const std::int64_t served = on_rail(rank_) ? owners_on_rail_[rail_of(rank_)] : 0;
  for (HostSums& sums : host_sums_) sums.memory = scratch.shares(DType::f32, served);
  if (method_.wire) cast_ = scratch.shares(*method_.wire, served);
  if (!parts_.device.is_host()) packed_ = scratch.shares(scratch.widest_terms, parts_.group.size);
}

void HierarchicalReduction::reduce(const Tag& tag, std::vector<ReducePiece> pieces) {
  Device& device = parts_.device;
  parts_.connections.communicator(parts_.group).announce(tag, pieces);
  for (const PackedRound& round : pack_into_rounds(pieces, parts_.group.size, largest_share_)) {
    HostSums& sums = host_sums_[rounds_++ % host_sums_.size()];
    device.wait(parts_.stream, sums.sent);
    within_->reduce_scatter(
        tag,
        device.is_host() ? as_they_lie(round, sums.memory) : packed_by_rail(round, sums.memory),
        parts_.stream);
    device.order(parts_.stream, parts_.network_stream);
    sum_across_hosts(tag, round, sums.memory);
    sums.sent = device.record(parts_.network_stream);
  }
}

void HierarchicalReduction::finish() {
  for (const HostSums& sums : host_sums_) parts_.device.wait(parts_.stream, sums.sent);
}

std::vector<int> HierarchicalReduction::own_rail() const {
  if (!on_rail(rank_)) return {rank_};
  std::vector<int> rail(hosts_.count());
  for (int host = 0; host < hosts_.count(); ++host)
    rail[host] = hosts_.residents(host)[rail_of(rank_)];
  return rail;
}

void* HierarchicalReduction::host_sum(const PackedRound& round, const PackedRound::Piece& piece,
                                      const Buffer& sums) const {
  return serves(piece.owner) ? round.place(sums, DType::f32, place_on_rail_[piece.owner], piece)
                             : nullptr;
}

std::vector<ReducePiece> HierarchicalReduction::as_they_lie(const PackedRound& round,
                                                            const Buffer& sums) const {
  std::vector<ReducePiece> terms;
  terms.reserve(round.pieces.size());
  for (const PackedRound::Piece& piece : round.pieces) {
    terms.push_back({rail_of(piece.owner),
                     piece.type,
                     piece.count,
                     piece.source,
                     {host_sum(round, piece, sums)}});
  }
  return terms;
}

// A launch takes only so many pieces, and a round has one for each rank of the job. Packed, it has
// one for each rail. The gaps between pieces are summed as well, and nothing reads the result.
std::vector<ReducePiece> HierarchicalReduction::packed_by_rail(const PackedRound& round,
                                                               const Buffer& sums) const {
  const DType type = round.pieces.front().type;  // A GPU's bucket has only one.
  std::vector<ReducePiece> terms;
  std::vector<ConvertTask> copies;
  std::int64_t first = 0;
  for (int rail = 0; rail < rails_; first += owners_on_rail_[rail++]) {
    for (const PackedRound::Piece& piece : round.pieces) {
      if (rail_of(piece.owner) != rail) continue;
      const std::int64_t index = first + place_on_rail_[piece.owner];
      copies.push_back(piece.cast_to(round.place(packed_, type, index, piece), type));
    }
    terms.push_back({rail,
                     type,
                     owners_on_rail_[rail] * round.share,
                     advance(packed_.data(), type, first * round.share),
                     {sums.data()}});
  }
  parts_.kernels.convert(std::move(copies), parts_.stream);
  return terms;
}

void HierarchicalReduction::sum_across_hosts(const Tag& tag, const PackedRound& round,
                                             const Buffer& sums) const {
  const DType wire = method_.wire.value_or(DType::f32);
  std::vector<ConvertTask> casts;
  std::vector<ReducePiece> across;
  std::vector<ReducePiece> handed;
  for (const PackedRound::Piece& piece : round.pieces) {
    void* sum = host_sum(round, piece, sums);
    if (serves(piece.owner)) {
      void* sent =
          method_.wire ? round.place(cast_, wire, place_on_rail_[piece.owner], piece) : sum;
      if (method_.wire) casts.push_back({sum, DType::f32, sent, wire, piece.count});
      across.push_back({hosts_.host_of(piece.owner), wire, piece.count, sent,
                        on_rail(piece.owner) ? piece.sum : Sum{sum}});
    }
    if (!on_rail(piece.owner) && hosts_.host_of(piece.owner) == hosts_.host_of(rank_)) {
      handed.push_back(
          {hosts_.local_rank_of(piece.owner), DType::f32, piece.count, sum, piece.sum});
    }
  }
  const Stream stream = parts_.network_stream;
  if (!casts.empty()) parts_.kernels.convert(std::move(casts), stream);
  if (between_) between_->reduce_scatter(tag, std::move(across), stream);
  if (!handed.empty()) within_->reduce_scatter(tag, std::move(handed), stream);
}

}  // namespace zerort
