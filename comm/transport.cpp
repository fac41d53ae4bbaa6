#include "comm/transport.hpp"

#include <array>
#include <vector>

#include "comm/cpu/loops.hpp"
#include "device/cpu/parallel.hpp"

namespace zerort {

void Transport::reduce_natively(const Tag& tag, const NativeReduce& reduce) {
  // NCCL scales each term as it loads it. MPI has no such operation, so here it is a pass.
  if (reduce.op != NativeReduce::Op::sum) {
    const float factor =
        reduce.op == NativeReduce::Op::average ? 1 / static_cast<float>(size()) : reduce.factor;
    const ConvertTask scale{reduce.terms, reduce.type,           reduce.terms,
                            reduce.type,  reduce.count * size(), factor};
    for_each_range(std::array{scale}, threads(), cpu::convert);
  }
  sum_natively(tag, reduce);
}

void Transport::sum_natively(const Tag& tag, const NativeReduce& reduce) {
  std::vector<ReducePiece> pieces;
  for (int owner = 0; owner < size(); ++owner) {
    const void* part = advance(reduce.terms, reduce.type, owner * reduce.count);
    pieces.push_back({owner, reduce.type, reduce.count, part, {reduce.result, reduce.type}});
  }
  reduce_scatter(tag, pieces);
}

}  // namespace zerort
