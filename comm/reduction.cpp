#include "comm/reduction.hpp"

#include <utility>

#include "base/fail.hpp"

namespace zerort {
namespace {

class OrderedReduction final : public Reduction {
 public:
  explicit OrderedReduction(Communicator& communicator) : communicator_(communicator) {}

  void reduce(Tag tag, std::vector<ReducePiece> pieces, Stream stream) override {
    communicator_.reduce_scatter(std::move(tag), std::move(pieces), stream);
  }
  double factor() const override { return 1; }
  std::string description() const override { return "ordered reduction"; }

 private:
  Communicator& communicator_;
};

}  // namespace

std::unique_ptr<Reduction> make_reduction(const Settings& settings, const ReductionParts& parts) {
  if (settings.reduction.algorithm > ReductionAlgorithm::ordered) {
    fail("zerort.reduction.algorithm must be \"auto\" or \"ordered\" in this build");
  }
  return std::make_unique<OrderedReduction>(parts.communicator);
}

}  // namespace zerort
