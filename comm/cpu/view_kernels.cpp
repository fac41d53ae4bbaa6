// The kernels that <zerort/view.hpp> offers to callers.
#include <algorithm>

#include "base/fail.hpp"
#include "comm/cpu/loops.hpp"
#include "device/cpu/parallel.hpp"

namespace zerort {
namespace {

void check_host_floats(std::string_view function, const ConstView& view) {
  if (view.device() != DeviceKind::cpu || !is_parameter_type(view.type())) {
    fail("{} was given {} on {}; it takes fp32, bf16 or fp16 on cpu", function,
         name_of(view.type()), name_of(view.device()));
  }
}

}  // namespace

void convert(const ConstView& from, const View& to) {
  check_host_floats("convert()", from);
  check_host_floats("convert()", to);
  if (from.elements() != to.elements()) {
    fail("convert() was given {} elements, and room for {}", from.elements(), to.elements());
  }
  if (to.elements() == 0) return;
  const StrictFloats strict;
  cpu::convert({from.address(), from.type(), to.address(), to.type(), to.elements()}, 0,
               to.elements());
}

double sum_of_squares(const ConstView& values) {
  check_host_floats("sum_of_squares()", values);
  constexpr std::int64_t kBlocksAtOnce = 64;
  const StrictFloats strict;
  ExactSum total;
  for (std::int64_t begin = 0; begin < values.elements(); begin += kBlocksAtOnce * kBlock) {
    const std::int64_t count = std::min(kBlocksAtOnce * kBlock, values.elements() - begin);
    const void* source = advance(values.address(), values.type(), begin);
    double squares[kBlocksAtOnce];
    cpu::accumulate({&source, 1}, values.type(), {.squares = squares}, 0, count);
    for (std::int64_t block = 0; block < blocks_in(count); ++block) total.add(squares[block]);
  }
  return total.value();
}

}  // namespace zerort
