#pragma once

#if __has_include(<malloc.h>)
#include <malloc.h>
#endif

namespace example {

/// Makes malloc keep the pages of large blocks, which are slow to map. Every pass frees and
/// allocates the same matrices, and neither Eigen nor LibTorch caches memory on the CPU.
inline void keep_freed_pages() {
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
}

}  // namespace example
