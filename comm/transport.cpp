#include "comm/transport.hpp"

#include <vector>

namespace zerort {

void Transport::sum_natively(const Tag& tag, const NativeReduce& reduce) {
  std::vector<ReducePiece> pieces;
  for (int owner = 0; owner < size(); ++owner) {
    const void* part = advance(reduce.terms, reduce.type, owner * reduce.count);
    pieces.push_back({owner, reduce.type, reduce.count, part, {reduce.result, reduce.type}});
  }
  reduce_scatter(tag, pieces);
}

}  // namespace zerort
