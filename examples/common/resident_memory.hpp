#pragma once

#include <cstdint>
#include <fstream>
#include <string>

namespace example {

/// The bytes that this process has resident, where shared pages count by their share.
inline std::int64_t proportional_set_size() {
  std::ifstream rollup("/proc/self/smaps_rollup");
  std::string word;
  while (rollup >> word && word != "Pss:") {
  }
  std::int64_t kibibytes = 0;
  rollup >> kibibytes;
  return kibibytes * 1024;
}

}  // namespace example
