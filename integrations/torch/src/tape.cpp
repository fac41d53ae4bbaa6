#include "tape.hpp"

#include <algorithm>
#include <utility>

#include "thread_record.hpp"

namespace zerort {
namespace {

/// Nothing says when a graph is gone, so this many visits are kept for those that may remain.
constexpr std::size_t kVisitsKept = 1 << 14;

}  // namespace

TorchVisit TorchTape::enter(std::size_t unit, Stream stream, bool recorded) {
  const std::uint64_t now = TorchThreadRecord::current().tick();
  if (recorded) {
    const bool again = depth_++ == 0 && !waiting_.empty() && waiting_.back().first_unit == unit;
    if (again || waiting_.empty()) waiting_.push_back({unit, now});
  }
  return {unit, stream, recorded, thread_number(), {next_node_number(), 0}, now};
}

void TorchTape::leave(TorchVisit visit) {
  visit.nodes.end = next_node_number();
  visit.left = TorchThreadRecord::current().tick();
  if (!visit.recorded) {
    if (unrecorded_.size() == kVisitsKept) unrecorded_.pop_front();
    return unrecorded_.push_back(visit);
  }
  --depth_;
  if (!waiting_.empty()) return waiting_.back().visits.push_back(visit);
  retire({.visits = {visit}});  // It has stayed open through a backward pass.
}

// Each visit is left anew, so that a backward pass opens them all before it closes any.
void TorchTape::merge(std::uint64_t start, std::uint64_t node) {
  const auto since = [&](const TorchVisit& visit) {
    return visit.thread == thread_number() && visit.entered > start;
  };
  // What the function runs with no gradients, it runs again all the same.
  for (; !unrecorded_.empty() && since(unrecorded_.back()); unrecorded_.pop_back()) {
    TorchVisit& visit = unrecorded_.back();
    visit.recorded = true;
    if (waiting_.empty()) waiting_.push_back({visit.unit, visit.entered});
    waiting_.back().visits.push_back(visit);
  }
  auto pass = std::ranges::upper_bound(waiting_, start, {}, &ForwardPass::began);
  if (pass != waiting_.begin()) --pass;
  for (; pass != waiting_.end(); ++pass) {
    for (TorchVisit& visit : pass->visits) {
      if (!since(visit)) continue;
      visit.nodes.first = node;
      visit.left = TorchThreadRecord::current().tick();
    }
  }
}

void TorchTape::stop_waiting() {
  for (ForwardPass& pass : std::exchange(waiting_, {})) retire(std::move(pass));
}

std::vector<TorchVisit> TorchTape::select(const TorchGraph& graph, Purpose purpose) {
  std::vector<TorchVisit> chosen;
  const auto choose = [&](const ForwardPass& pass, bool anyway) {
    const auto needed = [&](const TorchVisit& visit) {
      return graph.has_any(visit.thread, visit.nodes);
    };
    if (!anyway && std::ranges::none_of(pass.visits, needed)) return false;
    chosen.insert(chosen.end(), pass.visits.begin(), pass.visits.end());
    return true;
  };
  for (const ForwardPass& pass : retired_) choose(pass, false);
  for (ForwardPass& pass : std::exchange(waiting_, {})) {
    if (choose(pass, purpose == Purpose::own_backward) && purpose != Purpose::autograd) {
      retire(std::move(pass));
    } else {
      waiting_.push_back(std::move(pass));
    }
  }
  for (TorchVisit visit : unrecorded_) {
    const std::optional<std::uint64_t> caller = graph.caller_at(visit.thread, visit.nodes.first);
    if (!caller) continue;
    visit.nodes = {*caller, *caller + 1};
    chosen.push_back(visit);
  }
  return chosen;
}

void TorchTape::retire(ForwardPass pass) {
  if (pass.visits.empty()) return;
  for (; retired_visits_ > kVisitsKept; retired_.pop_front()) {
    retired_visits_ -= retired_.front().visits.size();
  }
  retired_visits_ += pass.visits.size();
  retired_.push_back(std::move(pass));
}

}  // namespace zerort
