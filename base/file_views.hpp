// Between typed views and the bytes of files.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <type_traits>
#include <vector>

#include "base/blocks.hpp"
#include "zerort/view.hpp"

namespace zerort {

/// Few enough elements that they are still in the core's cache when the next pass wants them.
constexpr std::int64_t kCachedElements = 1 << 16;

/// Whether values of one type can be read or written as the other.
constexpr bool converts(DType from, DType to) {
  return from == to || (is_parameter_type(from) && is_parameter_type(to));
}

/// Elements `first` to `first + count` of a view, flattened.
template <class Void>
BasicView<Void> part_of(const BasicView<Void>& view, std::int64_t first, std::int64_t count) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  Byte* address = static_cast<Byte*>(view.address()) + bytes_of(view.type(), first);
  return {address, view.type(), {count}, view.device()};
}

inline std::span<std::byte> bytes_in(const View& view) {
  return {static_cast<std::byte*>(view.address()), view.bytes()};
}

inline std::span<const std::byte> bytes_in(const ConstView& view) {
  return {static_cast<const std::byte*>(view.address()), view.bytes()};
}

/// Puts wider types first, so that each tensor of a file is aligned, and otherwise keeps the order.
template <class Item, class TypeOf>
std::vector<Item> widest_first(const std::vector<Item>& items, TypeOf type_of) {
  std::vector<Item> ordered;
  for (const std::size_t size : {8, 4, 2, 1}) {
    std::ranges::copy_if(items, std::back_inserter(ordered),
                         [&](const Item& item) { return size_of(type_of(item)) == size; });
  }
  return ordered;
}

/// Fills a host view from elements of type `stored`, which `read(byte_offset, bytes)` supplies.
template <class Read>
void read_converted(DType stored, const View& values, Read read) {
  if (stored == values.type()) return read(0, bytes_in(values));
  const std::int64_t total = values.elements();
  std::vector<float> staging(static_cast<std::size_t>(std::min(kCachedElements, total)));
  for (std::int64_t done = 0; done < total; done += kCachedElements) {
    const View raw(staging.data(), stored, {std::min(kCachedElements, total - done)});
    read(bytes_of(stored, done), bytes_in(raw));
    convert(raw, part_of(values, done, raw.elements()));
  }
}

}  // namespace zerort
