#include <algorithm>

#include "base/fail.hpp"
#include "zerort/view.hpp"

namespace zerort {

Shape::Shape(std::span<const std::int64_t> extents) : dimensions_(extents.size()) {
  if (extents.size() > extents_.size()) {
    fail("a shape has {} dimensions; it may have at most {}", extents.size(), extents_.size());
  }
  std::copy(extents.begin(), extents.end(), extents_.begin());
  // Far beyond any memory, and low enough that sizes in bytes cannot overflow.
  constexpr std::int64_t kMostElements = std::int64_t{1} << 56;
  for (const std::int64_t extent : extents) {
    if (extent < 0) fail("the shape {} has a negative extent", to_string());
    if (__builtin_mul_overflow(elements_, extent, &elements_) || elements_ > kMostElements) {
      fail("the shape {} has more than 2^56 elements", to_string());
    }
  }
}

std::string Shape::to_string() const {
  std::string text;
  for (const std::int64_t extent : extents()) {
    text += fmt::format("{}{}", text.empty() ? "" : ", ", extent);
  }
  return fmt::format("[{}]", text);
}

}  // namespace zerort
