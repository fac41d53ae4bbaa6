#pragma once

#include <mpi.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "comm/mpi/job.hpp"
#include "comm/mpi/requests.hpp"
#include "comm/shm/channel.hpp"

namespace zerort {

/// A group as MPI knows it.
struct MpiGroup {
  std::shared_ptr<MpiJob> job;
  int rank;
  std::vector<Mailbox> members;
  std::vector<int> hosts;
};

/// Where a group's ranks on all hosts meet, and how they fail together.
class Link {
 public:
  /// `host` is the channel of the members on this host.
  Link(MpiGroup group, Channel& host);
  ~Link();
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  const MpiGroup& group() const { return group_; }
  int size() const { return static_cast<int>(group_.members.size()); }

  /// Runs `operation` once every rank has come to the same one. Whatever it throws fails this and
  /// every later operation, on all ranks.
  void run(const Tag& tag, std::uint64_t signature, const std::function<void()>& operation);

  // Within an operation. Ranks are the group's.

  void send(Requests& requests, const void* data, std::int64_t bytes, int to) const;
  void receive(Requests& requests, void* data, std::int64_t bytes, int from) const;
  /// Throws once the requests can no longer finish.
  void wait(Requests& requests);
  /// Collective the first time. The group's own, for MPI's collectives.
  MPI_Comm communicator();

  void cancel() noexcept { cancelled_ = true; }
  Seconds time_waiting() const { return Seconds(seconds_waiting_.load()); }

  Seconds timeout = kDefaultTimeout;

 private:
  /// What a rank is about to do.
  struct Header {
    std::uint64_t signature;
    char tag[248];
  };

  void meet(std::uint64_t signature);
  void confirm_meeting();
  void look_for_farewell() const;
  void look_for_trouble(const Requests& requests, Seconds waited) const;
  const Mailbox& mailbox() const { return group_.members[group_.rank]; }
  std::string departure_of(int job_rank) const;
  Suspect suspect(int rank) const { return group_.job->suspect(group_.members[rank].rank); }

  MpiGroup group_;
  Channel& host_;
  std::shared_ptr<Header[]> headers_;
  Requests header_requests_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  const Tag* tag_ = nullptr;
  std::uint64_t operations_ = 0;
  std::string failure_;
  bool committed_ = false;
  std::atomic<bool> cancelled_ = false;
  std::atomic<double> seconds_waiting_ = 0;
};

}  // namespace zerort
