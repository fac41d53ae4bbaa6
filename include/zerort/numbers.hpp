// The number types that views carry. Conversions from float round to nearest, ties to even.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace zerort {

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  constexpr explicit BFloat16(float value) : bits(round(std::bit_cast<std::uint32_t>(value))) {}
  constexpr explicit operator float() const {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
  }

 private:
  static constexpr std::uint16_t round(std::uint32_t wide) {
    if ((wide & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;  // Rounding could carry a NaN to zero.
    return static_cast<std::uint16_t>((wide + 0x7FFF + ((wide >> 16) & 1)) >> 16);
  }
};

/// IEEE 754 half precision.
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  constexpr explicit Float16(float value) : bits(round(std::bit_cast<std::uint32_t>(value))) {}
  constexpr explicit operator float() const {
    const std::uint32_t magnitude = bits & 0x7FFFU;
    std::uint32_t wide = (magnitude << 13) + kRebias;
    if (magnitude >= 0x7C00) wide += kRebias;
    if (magnitude < 0x0400) {
      wide = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    }
    return std::bit_cast<float>(wide | ((bits & 0x8000U) << 16));
  }

 private:
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static constexpr std::uint16_t round(std::uint32_t wide) {
    const std::uint32_t magnitude = wide & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return 0x7E00;
    std::uint32_t narrow = (magnitude - kRebias + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    if (magnitude >= 0x47800000) narrow = 0x7C00;
    if (magnitude < 0x38800000) {
      // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so this add does the rounding.
      narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
    }
    return static_cast<std::uint16_t>(narrow | ((wide >> 16) & 0x8000));
  }
};

/// Trainable parameters are f32, bf16 or f16.
enum class DType : std::uint8_t { f32, bf16, f16, f64, i32, i64, u8, i8 };

constexpr std::size_t size_of(DType type) {
  constexpr std::size_t kSizes[] = {4, 2, 2, 8, 4, 8, 1, 1};
  return kSizes[static_cast<std::size_t>(type)];
}

constexpr std::string_view name_of(DType type) {
  constexpr std::string_view kNames[] = {"fp32",  "bf16",  "fp16",  "fp64",
                                         "int32", "int64", "uint8", "int8"};
  return kNames[static_cast<std::size_t>(type)];
}

template <class T>
constexpr DType dtype_of() {
  using Bare = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Bare, float>)
    return DType::f32;
  else if constexpr (std::is_same_v<Bare, BFloat16>)
    return DType::bf16;
  else if constexpr (std::is_same_v<Bare, Float16>)
    return DType::f16;
  else if constexpr (std::is_same_v<Bare, double>)
    return DType::f64;
  else if constexpr (std::is_same_v<Bare, std::int32_t>)
    return DType::i32;
  else if constexpr (std::is_same_v<Bare, std::int64_t>)
    return DType::i64;
  else if constexpr (std::is_same_v<Bare, std::int8_t>)
    return DType::i8;
  else {
    static_assert(std::is_same_v<Bare, std::uint8_t>, "zerort has no DType for this type");
    return DType::u8;
  }
}

}  // namespace zerort
