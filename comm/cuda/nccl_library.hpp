#pragma once

#include <nccl.h>

namespace zerort {

/// NCCL's functions. It is loaded when a group of GPUs first needs it: a program that stays on the
/// CPU or on one GPU then runs without it, and one that has its own copy shares that.
struct NcclLibrary {
  /// Throws Error, saying where it looked.
  static NcclLibrary load();

  decltype(&ncclGetVersion) get_version;
  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRankConfig) init_rank_config;
  decltype(&ncclCommGetAsyncError) get_async_error;
  decltype(&ncclCommDestroy) destroy;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;
  decltype(&ncclBroadcast) broadcast;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclReduceScatter) reduce_scatter;
  decltype(&ncclRedOpCreatePreMulSum) create_premultiplied_sum;
  decltype(&ncclRedOpDestroy) destroy_op;
};

}  // namespace zerort
