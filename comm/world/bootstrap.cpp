// The ways to join a job.
#include <exception>
#include <thread>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "comm/consensus.hpp"
#include "comm/transports/libfabric/libfabric_network.hpp"
#include "comm/transports/mpi/join.hpp"
#include "comm/transports/network/network_transport.hpp"
#include "comm/transports/shm/lifeline.hpp"
#include "comm/transports/shm/rendezvous.hpp"
#include "comm/transports/shm/shm_transport.hpp"
#include "comm/world/environment.hpp"
#include "comm/world/launch_variables.hpp"
#include "comm/world/meeting/meeting.hpp"
#include "comm/world/world_state.hpp"

namespace zerort {
namespace {

/// The last number changes with what ranks send each other.
constexpr const char* kMeetingVersion = ZERORT_VERSION " (protocol 2)";

Seconds joining_timeout() {
  const std::optional<int> seconds = number_in("ZERORT_MEETING_TIMEOUT");
  if (seconds == 0) fail("ZERORT_MEETING_TIMEOUT is 0; it must be 1 second or more");
  return seconds ? Seconds(*seconds) : kDefaultTimeout;
}

World join_hosts(const Rendezvous& rendezvous, const std::string& ip_address) {
  if (!rendezvous.first_on_another_host()) return WorldState::wrap(rendezvous.join_host());
  return WorldState::wrap(NetworkTransport::join(
      libfabric_network(rendezvous, ip_address), rendezvous, joining_timeout(),
      " (ZERORT_MEETING_TIMEOUT); see to any firewall between the hosts, and to ZERORT_INTERFACE"));
}

MeetingTerms meeting_terms(const Position& position) {
  MeetingTerms terms{position.meeting,        position.at_store, position.job,
                     text_in("ZERORT_TOKEN"), joining_timeout(), kMeetingVersion};
  if (const std::optional<HostPort> place = chosen_meeting()) {
    terms.place = *place;
    terms.at_store = false;
  }
  if (terms.place.host.empty()) {
    fail<CommunicationError>("the job has {} ranks, but MASTER_ADDR does not say where they meet",
                             position.size);
  }
  return terms;
}

/// `segment` is the launcher's, if it has made one.
World join_at(const Position& position, std::shared_ptr<Segment> segment = {}) {
  if (position.size == 1) return WorldState::wrap(ShmTransport::join(Segment::create(1), 0, 0, 0));
  const Meeting meeting(meeting_terms(position), position.rank, position.size);
  const World::AllGather all_gather = [&](auto mine, auto all) { meeting.all_gather(mine, all); };
  const std::string ip_address = meeting.ip_address();
  return join_hosts(
      {position.rank, position.size, all_gather, position.local_rank, std::move(segment)},
      ip_address);
}

World join_launched(int size) {
  const std::optional<int> rank = number_in(kRankVariable);
  const std::string where = text_in(kSegmentVariable);
  if (!rank || where.empty()) {
    fail<CommunicationError>("{} is {}, but {} is not set; start the ranks with `zerort launch`",
                             kSizeVariable, size, rank ? kSegmentVariable : kRankVariable);
  }
  const std::optional<Segment::Address> address = parse_address(where);
  if (!address) {
    fail<CommunicationError>(
        "the environment has {}={}; start the ranks with this version's `zerort launch`",
        kSegmentVariable, where);
  }
  std::shared_ptr<Segment> segment = Segment::open(*address);
  const int here = segment->members();
  const bool spans_hosts = size % here == 0 && size > here && !text_in(kMeetingVariable).empty();
  if ((size != here && !spans_hosts) || *rank >= size) {
    fail<CommunicationError>("the environment says rank {} of {}, but the job has {} ranks", *rank,
                             size, here);
  }
  tie_to_lifeline(*segment, address->process);
  if (spans_hosts) {
    return join_at({*rank, size, *rank % here, text_in(kJobVariable)}, std::move(segment));
  }
  return WorldState::wrap(ShmTransport::join(std::move(segment), *rank, *rank, *rank));
}

/// The variable by which MPI's launcher has announced several ranks, or null.
const char* mpi_size_variable() {
  if (number_in("OMPI_COMM_WORLD_SIZE") > 1) return "OMPI_COMM_WORLD_SIZE";
  const std::optional<int> size = number_in("PMI_SIZE");
  const std::optional<int> tasks = number_in("SLURM_STEP_NUM_TASKS");
  if (size > 1 && size != tasks) return "PMI_SIZE";
  // srun may offer a PMI that this MPI lacks, so any but PMIx is only the last resort.
  const bool by_mpi = number_in("PMIX_RANK") || (size && !built_with_libfabric());
  return tasks > 1 && by_mpi && built_with_mpi() ? "SLURM_STEP_NUM_TASKS" : nullptr;
}

/// The error that caused the others, rather than one that only reports a peer's.
std::exception_ptr root_cause(const std::vector<std::exception_ptr>& errors) {
  std::exception_ptr consequence;
  for (const std::exception_ptr& error : errors) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const CommunicationError&) {
      if (!consequence) consequence = error;
    } catch (...) {
      return error;
    }
  }
  return consequence;
}

}  // namespace

// In the order in which launchers nest, from the inside out.
World World::from_environment() {
  if (const std::optional<int> size = number_in(kSizeVariable)) return join_launched(*size);
  const bool under_torchrun = !text_in("TORCHELASTIC_RUN_ID").empty();
  if (const char* variable = under_torchrun ? nullptr : mpi_size_variable()) {
    return WorldState::wrap(join_mpi_job(variable, *number_in(variable)));
  }
  if (const std::optional<Position> given = position_by_variables()) return join_at(*given);
  if (const std::optional<Position> task = position_by_slurm()) return join_at(*task);
  if (const int size = number_in("WORLD_SIZE").value_or(1); size > 1) {
    fail<CommunicationError>("WORLD_SIZE is {}, but RANK is not set", size);
  }
  // A script may have left these behind, or each rank of a job is about to train alone.
  const std::string rank = text_in("RANK");
  if (!number_in("WORLD_SIZE") && !rank.empty() && rank != "-1" &&
      !text_in("MASTER_ADDR").empty()) {
    Log({}, 0).announce(
        LogLevel::warning,
        "RANK and MASTER_ADDR are set, but WORLD_SIZE is not, so this process is the only rank");
  }
  return join_at({});
}

World World::from_callback(int rank, int size, const AllGather& all_gather) {
  if (rank < 0 || rank >= size) fail("from_callback() was given rank {} of {}", rank, size);
  if (!all_gather) fail("from_callback() was given no all-gather");
  return join_hosts({rank, size, all_gather}, {});
}

void World::run_threads(int size, const std::function<void(World&)>& body) {
  const std::shared_ptr<Segment> segment = Segment::create(size);
  std::vector<std::exception_ptr> errors(size);
  const auto run_rank = [&](int rank) {
    std::optional<World> world;
    try {
      world = WorldState::wrap(ShmTransport::join(segment, rank, rank, rank));
      body(*world);
    } catch (...) {
      errors[rank] = std::current_exception();
      if (world) world->report_error(message_of(errors[rank]));
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank) threads.emplace_back(run_rank, rank);
  }
  if (const std::exception_ptr error = root_cause(errors)) std::rethrow_exception(error);
}

}  // namespace zerort
