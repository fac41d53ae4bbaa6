// convert() without the vector kernels, which would take minutes to compile for a fuzzer and which
// see only sizes that the readers have checked. It touches the same bytes.
#include "device/cpu/parallel.hpp"
#include "zerort/view.hpp"

void zerort::convert(const ConstView& from, const View& to) {
  for (std::size_t i = 0; i < static_cast<std::size_t>(from.elements()); ++i) {
    const float value = from.type() == DType::f32    ? from.as<float>()[i]
                        : from.type() == DType::bf16 ? static_cast<float>(from.as<BFloat16>()[i])
                                                     : static_cast<float>(from.as<Float16>()[i]);
    if (to.type() == DType::f32) {
      to.as<float>()[i] = value;
    } else if (to.type() == DType::bf16) {
      to.as<BFloat16>()[i] = BFloat16(value);
    } else {
      to.as<Float16>()[i] = Float16(value);
    }
  }
}

// The real one comes with OpenMP, and the mode of floats changes no address.
zerort::StrictFloats::StrictFloats() : saved_mode_(0) {}
zerort::StrictFloats::~StrictFloats() = default;
