// What is said at a meeting. No version may change the sizes or the order, or it could not tell
// another why it is turned away.
//
// A rank cannot know whether rank 0 or PyTorch's store holds the job's port. So it opens with the
// store's request to wait for a key. The store answers once rank 0 has put its address there, and
// rank 0 itself answers kMeetingIsHere. The rank then sends a Greeting, and gets one Verdict at
// once and another when all have come.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace zerort {

inline constexpr char kMeetingIsHere = 'Z';
/// The key is this, and then a hash of the job's name in so many hexadecimal digits.
inline constexpr std::string_view kMeetingKey = "zerort/meeting/";
inline constexpr std::size_t kJobDigits = 16;

/// Cut to fit, and safe to read whatever a peer has put there.
template <std::size_t kBytes>
struct FixedText {
  FixedText(std::string_view text = {}) { text.copy(letters.data(), kBytes); }
  std::string text() const { return {letters.begin(), std::ranges::find(letters, '\0')}; }
  bool operator==(const FixedText&) const = default;

  std::array<char, kBytes> letters{};
};

struct Greeting {
  FixedText<56> version;
  FixedText<176> job;
  std::array<std::uint64_t, 2> token_hash;
  std::int32_t rank;
  std::int32_t size;
};
static_assert(sizeof(Greeting) == 256);

/// Empty for "go on".
using Verdict = FixedText<512>;

}  // namespace zerort
