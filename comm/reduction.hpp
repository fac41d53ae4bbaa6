#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "comm/communicator.hpp"

namespace zerort {

/// How the ranks' gradients get into their owners' FP32 sums.
class Reduction {
 public:
  virtual ~Reduction() = default;

  /// Collective, in stream order.
  virtual void reduce(Tag tag, std::vector<ReducePiece> pieces, Stream stream) = 0;
  /// What the terms are multiplied by on the way. The update divides it out again.
  virtual double factor() const = 0;
  /// For the start-up log.
  virtual std::string description() const = 0;
};

/// What a reduction may build on. It all outlives the reduction.
struct ReductionParts {
  Transport& transport;
  Communicator& communicator;
  Device& device;
  Kernels& kernels;
  Connect connect;
  /// Device memory that peers can reach.
  Allocate scratch;
};

/// Collective.
std::unique_ptr<Reduction> make_reduction(const Settings& settings, const ReductionParts& parts);

}  // namespace zerort
