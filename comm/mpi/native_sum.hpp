#pragma once

#include <mpi.h>

#include <cstdint>

#include "comm/mpi/requests.hpp"

namespace zerort {

/// MPI's own reduce-scatter. MPI has no 16-bit floats, so it is lent an addition for them.
class NativeSum {
 public:
  explicit NativeSum(DType type);
  ~NativeSum();
  NativeSum(const NativeSum&) = delete;
  NativeSum& operator=(const NativeSum&) = delete;

  /// `terms` has `count` elements for each rank.
  void start(const void* terms, void* result, std::int64_t count, MPI_Comm group,
             Requests& requests) const;

 private:
  MPI_Datatype datatype_ = MPI_FLOAT;
  MPI_Op addition_ = MPI_SUM;
};

}  // namespace zerort
