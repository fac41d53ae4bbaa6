// Views of contiguous, row-major tensors. Every call here is local.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>

#include "zerort/error.hpp"
#include "zerort/numbers.hpp"

namespace zerort {

enum class DeviceKind : std::uint8_t { cpu, cuda };

constexpr std::string_view name_of(DeviceKind device) {
  return device == DeviceKind::cpu ? "cpu" : "cuda";
}

/// The caller's `cudaStream_t`. The default is CUDA's default stream, or on the CPU, no stream.
struct Stream {
  void* handle = nullptr;
  bool operator==(const Stream&) const = default;
};

/// Up to eight extents. No extents at all is a scalar.
class ZERORT_API Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<std::int64_t> extents) : Shape(std::span(extents)) {}
  /// Throws InputError for a negative extent, or a size that no memory could hold.
  explicit Shape(std::span<const std::int64_t> extents);

  std::span<const std::int64_t> extents() const { return {extents_.data(), dimensions_}; }
  std::int64_t elements() const { return elements_; }
  /// Such as "[768, 3072]".
  std::string to_string() const;
  bool operator==(const Shape&) const = default;

 private:
  std::array<std::int64_t, 8> extents_{};
  std::size_t dimensions_ = 0;
  std::int64_t elements_ = 1;
};

/// Memory that someone else owns, with its type, shape and device. Use it as View or ConstView.
template <class Void>
class BasicView {
  template <class T>
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;

 public:
  BasicView(Void* data, DType type, const Shape& shape, DeviceKind device = DeviceKind::cpu)
      : data_(data), shape_(shape), type_(type), device_(device) {}

  /// A flat view of a std::vector, std::array or std::span on the host. Matrix types do not
  /// convert, since theirs may be strided or column-major.
  template <std::ranges::contiguous_range Range,
            class T = std::remove_reference_t<std::ranges::range_reference_t<Range>>>
    requires std::is_convertible_v<T*, Void*>
  BasicView(Range&& range)
      : BasicView(std::ranges::data(range), dtype_of<T>(), {std::ranges::ssize(range)}) {}

  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicView(const BasicView<Other>& other)
      : BasicView(other.address(), other.type(), other.shape(), other.device()) {}

  DType type() const { return type_; }
  DeviceKind device() const { return device_; }
  const Shape& shape() const { return shape_; }
  std::int64_t elements() const { return shape_.elements(); }
  std::size_t bytes() const { return static_cast<std::size_t>(elements()) * size_of(type_); }
  /// The first byte, unchecked.
  Void* address() const { return data_; }

  /// The elements. Throws InputError unless they are of type T and on `device`.
  template <class T>
  std::span<Element<T>> as(DeviceKind device = DeviceKind::cpu) const {
    if (dtype_of<T>() != type_ || device != device_) {
      throw InputError("a view of " + describe(type_, device_) + " was accessed as " +
                       describe(dtype_of<T>(), device));
    }
    return {static_cast<Element<T>*>(data_), static_cast<std::size_t>(elements())};
  }

 private:
  static std::string describe(DType type, DeviceKind device) {
    return std::string(name_of(type)).append(" on ").append(name_of(device));
  }

  Void* data_;
  Shape shape_;
  DType type_;
  DeviceKind device_;
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

/// Copies between host views of as many elements, converting among f32, bf16 and f16 with the
/// machine's vector units. Throws InputError for any other pair of views.
ZERORT_API void convert(const ConstView& from, const View& to);

/// The sum of the squares of a host view of f32, bf16 or f16, in one pass and in FP64. It has the
/// bits that the engine's norm has.
ZERORT_API double sum_of_squares(const ConstView& values);

}  // namespace zerort
