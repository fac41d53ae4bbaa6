#include "comm/mpi/native_sum.hpp"

#include "comm/cpu/loops.hpp"
#include "device/cpu/parallel.hpp"

namespace zerort {
namespace {

template <DType Type>
void add_for_mpi(void* terms, void* totals, int* count, MPI_Datatype* /*datatype*/) {
  const StrictFloats strict;
  const void* source = terms;
  cpu::accumulate({&source, 1}, Type, {.values = totals, .type = Type, .replace = false}, 0,
                  *count);
}

}  // namespace

NativeSum::NativeSum(DType type) {
  if (type == DType::f32) return;
  datatype_ = MPI_UINT16_T;
  check_mpi(MPI_Op_create(type == DType::bf16 ? add_for_mpi<DType::bf16> : add_for_mpi<DType::f16>,
                          /*commute=*/1, &addition_),
            "MPI_Op_create");
}

NativeSum::~NativeSum() {
  if (addition_ != MPI_SUM) MPI_Op_free(&addition_);
}

void NativeSum::start(const void* terms, void* result, std::int64_t count, MPI_Comm group,
                      Requests& requests) const {
  check_mpi(MPI_Ireduce_scatter_block(terms, result, static_cast<int>(count), datatype_, addition_,
                                      group, requests.add_collective()),
            "MPI_Ireduce_scatter_block");
}

}  // namespace zerort
