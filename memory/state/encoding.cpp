#include "memory/state/encoding.hpp"

#include <xxhash.h>

#include <algorithm>
#include <vector>

#include "device/cpu/parallel.hpp"
#include "memory/state/codes.hpp"

namespace zerort {
namespace {

void copy_or_convert(const ConstView& from, const View& to) {
  if (!is_integer_type(from.type())) return convert(from, to);
  std::ranges::copy(bytes_in(from), bytes_in(to).begin());
}

}  // namespace

Rounding Rounding::stochastic(std::uint32_t parameter, std::int64_t update) {
  constexpr std::uint32_t kGoldenRatio = 0x9E3779B9;
  constexpr std::uint32_t kUnrelatedStride = 0xC13FA9A9;
  return {parameter + static_cast<std::uint32_t>(update) * kGoldenRatio, kUnrelatedStride,
          XXH32(&update, sizeof update, parameter)};
}

void Encoded::decode(std::int64_t skip, const View& values) const {
  const std::int64_t count = values.elements();
  if (encoding.plain())
    return copy_or_convert(ConstView(advance(data, encoding.type, skip), encoding.type, {count}),
                           values);
  if (skip > 0 || values.type() != DType::f32) {
    std::vector<float> whole(skip + count);
    decode(0, whole);
    return convert(std::span(whole).subspan(skip), values);
  }
  const StrictFloats strict;
  const std::span<float> floats = values.as<float>();
  cpu::decode(*this, floats.data(), count);
  if (encoding.kind != Encoding::Kind::compact_master) return;
  for (float& master : floats)
    master = codes::from_bits(codes::compact::past_halfway(codes::bits_of(master)));
}

void Encoded::encode(const ConstView& values) const {
  if (encoding.plain())
    return copy_or_convert(values, View(data, encoding.type, {values.elements()}));
  const StrictFloats strict;
  cpu::encode(*this, values.as<float>().data(), values.elements(), {});
}

}  // namespace zerort
