#include "comm/transports/mpi/join.hpp"

#include <mpi.h>

#include <cstdlib>
#include <cstring>

#include "base/fail.hpp"
#include "comm/transports/mpi/mpi_network.hpp"
#include "comm/transports/network/network_transport.hpp"
#include "comm/transports/shm/rendezvous.hpp"
#include "comm/world/world_state.hpp"

namespace zerort {
namespace {

/// `memory` is what the collective uses, and stays if it never ends.
void await_job(std::vector<std::shared_ptr<void>> memory, std::string_view call,
               const std::function<int(MPI_Request*)>& start) {
  MpiTransfers requests(MPI_COMM_NULL, std::move(memory));
  check_mpi(start(requests.add()), call);
  if (!requests.wait([](Seconds waited) { return waited < kDefaultTimeout; })) {
    fail<CommunicationError>("not all ranks joined the job within {:g} s", kDefaultTimeout.count());
  }
}

MPI_Comm duplicate(MPI_Comm original) {
  const auto copy = std::make_shared<MPI_Comm>();
  await_job({copy}, "MPI_Comm_idup",
            [&](MPI_Request* request) { return MPI_Comm_idup(original, copy.get(), request); });
  MPI_Comm_set_errhandler(*copy, MPI_ERRORS_RETURN);
  return *copy;
}

void gather_for_rendezvous(MPI_Comm group, std::span<const std::byte> mine,
                           std::span<std::byte> all) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(mine.begin(), mine.end());
  bytes->resize(mine.size() + all.size());
  const auto count = static_cast<int>(mine.size());
  await_job({bytes}, "MPI_Iallgather", [&](MPI_Request* request) {
    return MPI_Iallgather(bytes->data(), count, MPI_BYTE, bytes->data() + count, count, MPI_BYTE,
                          group, request);
  });
  std::memcpy(all.data(), bytes->data() + count, all.size());
}

std::shared_ptr<Transport> join_communicator(MPI_Comm callers) {
  MPI_Comm communicator = duplicate(callers);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(communicator, &rank);
  MPI_Comm_size(communicator, &size);
  const World::AllGather all_gather = [&](auto mine, auto all) {
    gather_for_rendezvous(communicator, mine, all);
  };
  const Rendezvous rendezvous(rank, size, all_gather);
  if (!rendezvous.first_on_another_host()) {
    std::shared_ptr<Transport> host = rendezvous.join_host();
    MPI_Comm_free(&communicator);
    return host;
  }

  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  const std::vector<int> levels = rendezvous.gather(level);
  if (std::ranges::min(levels) < MPI_THREAD_MULTIPLE) {
    MPI_Comm_free(&communicator);
    fail(
        "the ranks are on several hosts, where zerort calls MPI from threads of its own; MPI must "
        "be started with MPI_Init_thread(), and provide MPI_THREAD_MULTIPLE");
  }
  return NetworkTransport::join(mpi_network(communicator), rendezvous);
}

/// What the process needs in order to end MPI.
struct Ending {
  Origin origin;
  MPI_Comm communicator;
};

/// MPI_Finalize() waits for every rank. One that has failed gives the others a moment to say why
/// they fail too. If they do not come, it exits without them, and the launcher then ends them.
void end_mpi(int status, void* argument) {
  constexpr Seconds kGrace{2};
  const std::unique_ptr<Ending> ending(static_cast<Ending*>(argument));
  if (ending->origin.forked() || mpi_has_ended()) return;
  try {
    MpiTransfers requests(ending->communicator, {});
    check_mpi(MPI_Ibarrier(ending->communicator, requests.add()), "MPI_Ibarrier");
    if (requests.wait([&](Seconds waited) { return status == 0 || waited < kGrace; })) {
      MPI_Finalize();
    }
  } catch (const std::exception&) {
    return;  // The launcher reports a rank that did not finalise.
  }
}

}  // namespace

bool built_with_mpi() { return true; }

std::shared_ptr<Transport> join_mpi_job(std::string_view variable, int size) {
  if (mpi_has_ended()) fail("the job cannot be joined once MPI has been finalised");
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    int level = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
    on_exit(end_mpi, new Ending{Origin(), duplicate(MPI_COMM_WORLD)});
  }
  int found = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &found);
  if (found != size) {
    fail<CommunicationError>(
        "{} is {}, but MPI found {}; use the mpirun of the MPI that zerort was built with, or give "
        "srun its --mpi option",
        variable, size, found);
  }
  return join_communicator(MPI_COMM_WORLD);
}

namespace detail {

ZERORT_API World world_from_mpi_handle(std::int64_t handle) {
  MPI_Comm communicator = MPI_Comm_f2c(static_cast<MPI_Fint>(handle));
  if (communicator == MPI_COMM_NULL) fail("world_from_mpi() was given MPI_COMM_NULL");
  int between_groups = 0;
  MPI_Comm_test_inter(communicator, &between_groups);
  if (between_groups != 0) fail("world_from_mpi() was given an intercommunicator");
  return WorldState::wrap(join_communicator(communicator));
}

}  // namespace detail
}  // namespace zerort
