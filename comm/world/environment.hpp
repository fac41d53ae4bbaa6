// What the launchers' variables say of a job. Bad values are an InputError.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "comm/world/meeting/socket.hpp"

namespace zerort {

inline constexpr int kDefaultMeetingPort = 29500;

/// A process's place in its job.
struct Position {
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank;
  /// The launcher's name for the job, if it has one.
  std::string job;
  /// Where the ranks meet, unless ZERORT_MEETING says otherwise. The host may be empty.
  HostPort meeting;
  bool at_store = false;
};

/// Empty if it is not set.
std::string text_in(const char* variable);
std::optional<int> number_in(const char* variable);

/// From ZERORT_MEETING.
std::optional<HostPort> chosen_meeting();
/// Refuses HOST:PORT and URLs, which would be looked up in vain until the meeting's deadline.
void check_host(std::string_view setting, std::string_view host);

/// From RANK and WORLD_SIZE, as torchrun, `deepspeed` and Kubernetes operators set them.
std::optional<Position> position_by_variables();
/// If srun has started this as one of several tasks.
std::optional<Position> position_by_slurm();

/// Of a list such as "n[01-03,7],m5".
std::string first_of_node_list(std::string_view list);

}  // namespace zerort
