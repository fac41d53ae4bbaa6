// How `zerort launch` tells a process its place in the job.
#pragma once

namespace zerort {

inline constexpr const char* kRankVariable = "ZERORT_RANK";
inline constexpr const char* kSizeVariable = "ZERORT_WORLD_SIZE";
/// The inherited file descriptor of the job's Segment.
inline constexpr const char* kSegmentVariable = "ZERORT_SEGMENT";

}  // namespace zerort
