#include "comm/cuda/nccl_links.hpp"

#include <atomic>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/fail.hpp"
#include "comm/consensus.hpp"
#include "device/cuda/cuda_device.hpp"

namespace zerort {
namespace {

bool is_failure(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

ncclDataType_t nccl_type(DType type) {
  if (type == DType::f32) return ncclFloat32;
  return type == DType::bf16 ? ncclBfloat16 : ncclFloat16;
}

/// A premultiplied sum reads its factor in the type of its terms.
union NcclFactor {
  NcclFactor(float factor, DType type) : f32(factor) {
    if (type == DType::bf16) bf16 = BFloat16(factor);
    if (type == DType::f16) f16 = Float16(factor);
  }

  float f32;
  BFloat16 bf16;
  Float16 f16;
};

}  // namespace

/// All that a call uses, which may outlive the links.
struct NcclLinks::Comm {
  void start(const ncclUniqueId& id) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    ncclComm_t made = nullptr;
    const ncclResult_t result = nccl.init_rank_config(&made, ranks, id, rank, &config);
    if (!is_failure(result)) {
      std::unique_lock lock(asking);
      handle = made;
      const bool given_up = released;
      lock.unlock();
      if (given_up) nccl.abort(made);
    }
    check("ncclCommInitRankConfig", result);
  }

  void transfer(std::span<const Transfer> transfers, cudaStream_t stream) {
    check("ncclGroupStart", nccl.group_start());
    ncclResult_t posted = ncclSuccess;
    for (const Transfer& each : transfers) {
      if (!is_failure(posted) && !released) posted = post(each, stream);
    }
    // A group left open would swallow the thread's later calls.
    const ncclResult_t ended = nccl.group_end();
    check("a group of NCCL transfers", is_failure(posted) ? posted : ended);
  }

  ncclResult_t post(const Transfer& each, cudaStream_t stream) const {
    const auto& [kind, peer, data, bytes] = each;
    switch (kind) {
      case Transfer::Kind::send:
        return nccl.send(data, bytes, ncclUint8, peer, handle, stream);
      case Transfer::Kind::receive:
        return nccl.receive(data, bytes, ncclUint8, peer, handle, stream);
      case Transfer::Kind::broadcast:
        return nccl.broadcast(data, data, bytes, ncclUint8, peer, handle, stream);
      default:
        // In place, as NCCL defines it: what a rank sends is its own shard of what it receives.
        return nccl.all_gather(advance(data, DType::u8, rank * bytes), data, bytes, ncclUint8,
                               handle, stream);
    }
  }

  void reduce(const NativeReduce& reduce, cudaStream_t stream) {
    const ncclDataType_t type = nccl_type(reduce.type);
    const bool premultiplied = reduce.op == NativeReduce::Op::premultiplied_sum;
    ncclRedOp_t op = reduce.op == NativeReduce::Op::average ? ncclAvg : ncclSum;
    if (premultiplied) {
      NcclFactor factor(reduce.factor, reduce.type);
      check("ncclRedOpCreatePreMulSum",
            nccl.create_premultiplied_sum(&op, &factor, type, ncclScalarHostImmediate, handle));
    }
    check("ncclReduceScatter",
          nccl.reduce_scatter(reduce.terms, reduce.result, reduce.count, type, op, handle, stream));
    if (premultiplied) check("ncclRedOpDestroy", nccl.destroy_op(op, handle));
  }

  // NCCL_COMM_BLOCKING=0 overrides the config. Until such a call is over its kernels may not be on
  // the stream, and an event would pass them by.
  void check(const char* name, ncclResult_t result) {
    for (; result == ncclInProgress && !released; result = state()) std::this_thread::yield();
    if (released) fail<CommunicationError>("NCCL was aborted");
    if (result != ncclSuccess) fail<CommunicationError>("{} failed: {}", name, describe(result));
  }

  ncclResult_t state() {
    const std::lock_guard lock(asking);
    ncclResult_t found = ncclInProgress;
    const ncclResult_t asked = released ? ncclSuccess : nccl.get_async_error(handle, &found);
    return asked == ncclSuccess ? found : asked;
  }

  std::string describe(ncclResult_t result) const {
    const std::string_view detail = nccl.get_last_error(nullptr);
    return fmt::format("{}{}{}", nccl.get_error_string(result), detail.empty() ? "" : ": ", detail);
  }

  NcclLibrary nccl;
  int gpu;
  int rank;
  int ranks;
  std::atomic<ncclComm_t> handle = nullptr;
  std::atomic<bool> released = false;
  std::mutex asking;
};

NcclLinks::NcclLinks(const NcclLibrary& nccl, int gpu, const std::shared_ptr<Transport>& transport,
                     Seconds patience)
    : comm_(new Comm{nccl, gpu, transport->rank(), transport->size()}), patience_(patience) {
  const Tag tag = "the start of NCCL";
  const Consensus consensus(*transport);
  ncclUniqueId id{};
  consensus.together(tag, [&] {
    const CurrentGpu current(gpu);
    if (comm_->rank == 0) comm_->check("ncclGetUniqueId", nccl.get_unique_id(&id));
  });
  id = consensus.gather(tag, id)[0];

  // Later calls have a watchdog for this.
  const auto watch = [&](Seconds waited) {
    if (waited > transport->timeout()) {
      fail<CommunicationError>("{} did not finish within {:g} s (zerort.timeout_seconds)", tag,
                               transport->timeout().count());
    }
    if (waited < kLostPeerGrace) return;
    if (const auto loss = transport->lost_peer(tag)) throw CommunicationError(*loss);
  };
  try {
    call([id](Comm& comm) { comm.start(id); }, watch);
  } catch (const Error& error) {
    // The others are waiting in NCCL and not in the transport, but they do look for a lost peer.
    transport->report_error(error.what());
    transport->cancel();
    abort();
    throw;
  }
}

// Aborting could drop what this rank's proxy thread has yet to send.
NcclLinks::~NcclLinks() { release(comm_->nccl.destroy); }

void NcclLinks::transfer(std::span<const Transfer> transfers, Stream stream) {
  call([all = std::vector(transfers.begin(), transfers.end()), stream](Comm& comm) {
    comm.transfer(all, cuda_stream(stream));
  });
}

void NcclLinks::reduce(const NativeReduce& reduce, Stream stream) {
  call([=](Comm& comm) { comm.reduce(reduce, cuda_stream(stream)); });
}

std::optional<std::string> NcclLinks::failure() {
  if (comm_->released) return "NCCL was aborted";
  const ncclResult_t result = comm_->state();
  if (!is_failure(result)) return std::nullopt;
  return comm_->describe(result);
}

void NcclLinks::abort() noexcept { release(comm_->nccl.abort); }

void NcclLinks::call(std::function<void(Comm&)> work, const std::function<void(Seconds)>& watch) {
  std::future<void> over = calls_.start([comm = comm_, work = std::move(work)] {
    const CurrentGpu current(comm->gpu);
    if (comm->released) fail<CommunicationError>("NCCL was aborted");
    work(*comm);
  });
  Stopwatch stopwatch;
  while (over.wait_for(Stopwatch::kLongestNap) != std::future_status::ready) {
    if (comm_->released) fail<CommunicationError>("NCCL was aborted");
    if (watch) watch(stopwatch.elapsed());
  }
  over.get();
}

// Both ends join NCCL's proxy thread, which can wait for this host's other ranks without end.
void NcclLinks::release(ncclResult_t (*end)(ncclComm_t)) noexcept {
  {
    const std::lock_guard lock(comm_->asking);
    if (comm_->released.exchange(true) || comm_->handle == nullptr) return;
  }
  const auto await = [](const std::future<void>& over, Seconds longest) {
    for (Stopwatch stopwatch; stopwatch.elapsed() < longest;) {
      if (over.wait_for(Stopwatch::kLongestNap) == std::future_status::ready) return;
    }
  };
  // A call that is only queueing work returns at once, and must not have the communicator freed
  // under it. One that is still there after this is waiting for peers, which the abort ends.
  await(calls_.start([] {}), patience_ / 5);
  const auto finish = [end, comm = comm_] {
    const CurrentGpu current(comm->gpu);
    end(comm->handle);
  };
  await(ending_.start(finish), patience_);
}

}  // namespace zerort
