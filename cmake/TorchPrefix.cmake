set(ZERORT_TORCH AUTO CACHE STRING "Build the LibTorch adapter: AUTO (if it is found), ON or OFF")
set_property(CACHE ZERORT_TORCH PROPERTY STRINGS AUTO ON OFF)

# A conda environment with LibTorch also holds an fmt, an OpenMP and more, which would not fit the
# system's spdlog and compiler. For all but the adapter, such a prefix is the last resort.
set(ZERORT_TORCH_PREFIXES "")
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
  if(EXISTS "${prefix}/share/cmake/Torch/TorchConfig.cmake")
    list(APPEND ZERORT_TORCH_PREFIXES "${prefix}")
  endif()
endforeach()
list(REMOVE_ITEM CMAKE_PREFIX_PATH ${ZERORT_TORCH_PREFIXES})
list(APPEND CMAKE_SYSTEM_PREFIX_PATH ${ZERORT_TORCH_PREFIXES})
