// How `zerort launch` tells a process its place in the job.
#pragma once

#include <fmt/core.h>

#include <optional>
#include <sstream>
#include <string>

#include "comm/transports/shm/segment.hpp"

namespace zerort {

inline constexpr const char* kRankVariable = "ZERORT_RANK";
inline constexpr const char* kSizeVariable = "ZERORT_WORLD_SIZE";
/// Where the launcher holds the job's Segment open, as format_address() writes it.
inline constexpr const char* kSegmentVariable = "ZERORT_SEGMENT";
/// HOST:PORT, for a job on several hosts. A user may set it too, under any launcher.
inline constexpr const char* kMeetingVariable = "ZERORT_MEETING";
inline constexpr const char* kJobVariable = "ZERORT_JOB";

inline std::string format_address(const Segment::Address& address) {
  return fmt::format("{}:{}:{}:{}", address.process, address.descriptor, address.device,
                     address.inode);
}

inline std::optional<Segment::Address> parse_address(const std::string& text) {
  Segment::Address address;
  char colon = 0;
  std::istringstream(text) >> address.process >> colon >> address.descriptor >> colon >>
      address.device >> colon >> address.inode;
  return format_address(address) == text ? std::optional(address) : std::nullopt;
}

}  // namespace zerort
