// The algorithms are written against Communicator and Kernels, so that they serve every device.
#include "comm/reduction/reduction.hpp"

#include "comm/reduction/hierarchical.hpp"
#include "comm/reduction/packing.hpp"

namespace zerort {
namespace {

/// Each owner adds the ranks' terms in rank order.
class OrderedReduction final : public Reduction {
 public:
  OrderedReduction(const ReductionMethod& method, const ReductionParts& parts)
      : Reduction(method), parts_(parts), reducer_(parts.connections.reducer(parts.group)) {}

  void reduce(const Tag& tag, std::vector<ReducePiece> pieces) override {
    if (!method_.wire) return reducer_.reduce_scatter(tag, std::move(pieces), parts_.stream);
    for (const PackedRound& round : pack_into_rounds(pieces, parts_.group.size, largest_share_)) {
      reducer_.reduce_scatter(tag, cast_to(*method_.wire, round), parts_.stream);
    }
  }

 private:
  void allocate(const ReductionScratch& scratch) override {
    if (method_.wire) cast_ = scratch.shares(*method_.wire, parts_.group.size);
  }

  std::vector<ReducePiece> cast_to(DType wire, const PackedRound& round) {
    std::vector<ReducePiece> terms;
    std::vector<ConvertTask> casts;
    for (const PackedRound::Piece& piece : round.pieces) {
      void* cast = piece.source == nullptr ? nullptr : round.place(cast_, wire, piece.owner, piece);
      if (cast != nullptr) casts.push_back(piece.cast_to(cast, wire));
      terms.push_back({piece.owner, wire, piece.count, cast, piece.sum});
    }
    parts_.kernels.convert(std::move(casts), parts_.stream);
    return terms;
  }

  ReductionParts parts_;
  Reducer& reducer_;
  Buffer cast_;
};

/// Packs the terms, has the library reduce-scatter them, and adds what comes back.
class NativeReduction final : public Reduction {
 public:
  NativeReduction(const ReductionMethod& method, const ReductionParts& parts)
      : Reduction(method),
        parts_(parts),
        communicator_(parts.connections.communicator(parts.group)) {}

  void reduce(const Tag& tag, std::vector<ReducePiece> pieces) override {
    for (const PackedRound& round : pack_into_rounds(pieces, parts_.group.size, largest_share_)) {
      reduce_round(tag, round);
    }
  }

 private:
  void allocate(const ReductionScratch& scratch) override {
    packed_ = scratch.shares(*method_.wire, parts_.group.size);
    result_ = scratch.shares(*method_.wire, 1);
  }

  void reduce_round(const Tag& tag, const PackedRound& round) {
    const DType wire = *method_.wire;
    std::vector<ConvertTask> casts;
    std::vector<AccumulateTask> additions;
    for (const PackedRound::Piece& piece : round.pieces) {
      void* packed = round.place(packed_, wire, piece.owner, piece);
      casts.push_back(piece.cast_to(packed, wire, method_.prescale));
      if (piece.owner != parts_.group.rank) continue;
      additions.push_back({round.place(result_, wire, 0, piece), wire, piece.count, piece.sum});
    }
    parts_.kernels.convert(std::move(casts), parts_.stream);
    // The gaps between pieces are summed as well, and nothing reads the result.
    communicator_.reduce_natively(
        tag,
        {packed_.data(), result_.data(), wire, round.share, method_.op, method_.collective_factor},
        parts_.stream);
    parts_.kernels.accumulate(std::move(additions), parts_.stream);
  }

  ReductionParts parts_;
  Communicator& communicator_;
  Buffer packed_;
  Buffer result_;
};

}  // namespace

std::unique_ptr<Reduction> make_reduction(const Settings& settings, const ReductionParts& parts) {
  const Transport& transport = parts.connections.transport(parts.group);
  std::vector<int> names(transport.size());
  for (int rank = 0; rank < std::ssize(names); ++rank) names[rank] = transport.host_of(rank);
  Hosts hosts(names);
  ReductionMethod method(settings, {transport.size(), hosts.count()});
  if (method.algorithm == ReductionAlgorithm::native) {
    if (parts.device.is_host()) {
      // MPI can only sum. The cast that packs the terms takes the factor, and still rounds once.
      method.prescale *= std::exchange(method.collective_factor, 1.0F);
      method.op = NativeReduce::Op::sum;
    }
    return std::make_unique<NativeReduction>(method, parts);
  }
  if (method.algorithm == ReductionAlgorithm::hierarchical) {
    return std::make_unique<HierarchicalReduction>(method, parts, std::move(hosts));
  }
  return std::make_unique<OrderedReduction>(method, parts);
}

}  // namespace zerort
