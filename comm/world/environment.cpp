#include "comm/world/environment.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/fail.hpp"
#include "comm/world/launch_variables.hpp"

namespace zerort {
namespace {

Position rank_and_size_in(const char* rank_variable, const char* size_variable) {
  const std::optional<int> rank = number_in(rank_variable);
  const int size = *number_in(size_variable);
  if (!rank) fail("{} is {}, but {} is not set", size_variable, size, rank_variable);
  if (*rank >= size) fail("{} is {}, but {} is {}", rank_variable, *rank, size_variable, size);
  return {*rank, size};
}

HostPort master_or(HostPort place) {
  if (std::string host = text_in("MASTER_ADDR"); !host.empty()) place.host = std::move(host);
  if (!chosen_meeting()) check_host("MASTER_ADDR", place.host);
  place.port = number_in("MASTER_PORT").value_or(place.port);
  if (place.port < 1 || place.port > UINT16_MAX) {
    fail("MASTER_PORT is {}; it must be from 1 to {}", place.port, UINT16_MAX);
  }
  return place;
}

}  // namespace

std::string text_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? "" : text;
}

std::optional<int> number_in(const char* variable) {
  if (std::getenv(variable) == nullptr) return std::nullopt;
  const std::string text = text_in(variable);
  const char* end = text.data() + text.size();
  int value = 0;
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc{} || stop != end || value < 0) {
    fail("the environment has {}={}; it must be a whole number", variable, text);
  }
  return value;
}

std::optional<HostPort> chosen_meeting() {
  const std::string text = text_in(kMeetingVariable);
  if (text.empty()) return std::nullopt;
  std::optional<HostPort> place = HostPort::parse(text);
  if (!place || text.find('/') != std::string::npos) {
    fail("the environment has {}={}; it must be HOST:PORT", kMeetingVariable, text);
  }
  return place;
}

void check_host(std::string_view setting, std::string_view host) {
  // An IPv6 address has two colons or more.
  if (std::ranges::count(host, ':') == 1 || host.find_first_of("/[") != std::string_view::npos) {
    fail("{} is {}; it must be a host's name or address alone, with no port or brackets", setting,
         host);
  }
}

std::optional<Position> position_by_variables() {
  // Unless torchrun says so, a world of one is what some script has left behind.
  if (number_in("WORLD_SIZE").value_or(1) == 1)
    return text_in("TORCHELASTIC_RUN_ID").empty() ? std::nullopt : std::optional(Position{});
  if (!number_in("RANK")) return std::nullopt;
  Position position = rank_and_size_in("RANK", "WORLD_SIZE");
  // Some scripts write -1 for "none".
  if (text_in("LOCAL_RANK") != "-1") position.local_rank = number_in("LOCAL_RANK");
  position.job = text_in("TORCHELASTIC_RUN_ID");
  position.meeting = master_or({"", kDefaultMeetingPort});
  position.at_store = text_in("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return position;
}

std::optional<Position> position_by_slurm() {
  // Only a step has this one. A batch script has SLURM_PROCID and SLURM_NTASKS too.
  if (number_in("SLURM_STEP_NUM_TASKS").value_or(1) < 2) return std::nullopt;
  Position position = rank_and_size_in("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  position.local_rank = number_in("SLURM_LOCALID");
  const std::int64_t job = number_in("SLURM_JOB_ID").value_or(0);
  const std::int64_t step = number_in("SLURM_STEP_ID").value_or(0);
  position.job = fmt::format("{}.{}", job, step);
  // Steps that share a node get different ports, below those that Linux hands out by itself.
  const auto port = static_cast<int>(20000 + (97 * job + step) % 9000);
  position.meeting = master_or({first_of_node_list(text_in("SLURM_STEP_NODELIST")), port});
  return position;
}

std::string first_of_node_list(std::string_view list) {
  std::string name;
  while (true) {
    const std::size_t stop = list.find_first_of("[,");
    name += list.substr(0, stop);
    if (stop == std::string_view::npos || list[stop] == ',') return name;
    const std::size_t close = list.find(']', stop);
    if (close == std::string_view::npos) fail("the list of nodes {} lacks a ]", list);
    name += list.substr(stop + 1, list.find_first_of("-,]", stop) - stop - 1);
    list.remove_prefix(close + 1);
  }
}

}  // namespace zerort
