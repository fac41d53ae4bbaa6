#include "rewinder.hpp"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "thread_record.hpp"

namespace zerort {

TorchRewinder::TorchRewinder(const TorchGraph& graph, std::span<TorchState* const> takers)
    : has_takers_(!takers.empty()), taping_(!has_takers_ && c10::GradMode::is_enabled()) {
  const auto select = [&](TorchState& trainer, TorchTape::Purpose purpose) {
    for (const TorchVisit& visit : trainer.tape().select(graph, purpose)) {
      replays_.push_back({trainer.shared_from_this(), visit});
    }
  };
  for (TorchState* taker : takers) select(*taker, TorchTape::Purpose::own_backward);
  for (const auto& other : TorchThreadRecord::current().trainers()) {
    if (std::ranges::find(takers, other.get()) != takers.end()) continue;
    select(*other, has_takers_ ? TorchTape::Purpose::other_backward : TorchTape::Purpose::autograd);
  }
  merge_unrecorded_visits();
  for (Replay& replay : replays_) moves_.insert(moves_.end(), {{&replay, false}, {&replay, true}});
  std::ranges::stable_sort(moves_, {}, [](const Move& move) {
    return std::pair(move.replay->visit.thread, move.tick());
  });
  choose_backward_scopes(takers);
}

TorchRewinder::~TorchRewinder() {
  for (Replay& replay : replays_) stop_taping(replay);
}

void TorchRewinder::follow_autograd() {
  TorchThreadRecord& thread = TorchThreadRecord::current();
  if (!thread.rewinder.expired() || thread.trainers().empty()) return;

  const TorchGraph graph = TorchGraph::running();
  const auto rewinder = std::make_shared<TorchRewinder>(graph, std::span<TorchState*>());
  thread.rewinder = rewinder;
  const auto rewind_to = [rewinder](std::optional<std::uint64_t> node) {
    while (rewinder->move_towards(node)) {
    }
  };
  const auto before = std::make_shared<const TorchGraph::BeforeNode>(rewind_to);
  graph.call_before_each_node(before);
  // Autograd drops this with the graph's run, even one that throws, and the rewinder goes with it.
  TorchGraph::call_after_running([rewind_to, before] { rewind_to(std::nullopt); });
  rewind_to(graph.root_number());
}

bool TorchRewinder::move_towards(std::optional<std::uint64_t> node) {
  if (moves_.empty() || (node && moves_.back().node() <= *node)) return false;
  const Move move = moves_.back();
  moves_.pop_back();  // First, so that one that throws is not made twice.
  Replay& replay = *move.replay;
  const TorchVisit& visit = replay.visit;
  if (move.opens) {
    replay.scope = replay.trainer->open(visit.unit, replay.backward, visit.stream);
    if (taping_) replay.taped = replay.trainer->tape().enter(visit.unit, visit.stream, true);
  } else if (replay.scope) {
    stop_taping(replay);
    std::exchange(replay.scope, nullptr)->close();
  }
  return true;
}

std::int64_t TorchRewinder::moves_before(std::uint64_t node) const {
  std::int64_t moves = 0;
  for (auto move = moves_.rbegin(); move != moves_.rend() && move->node() > node; ++move) {
    if (move->replay->trainer->declared().units[move->replay->visit.unit].shared) ++moves;
  }
  return moves;
}

bool TorchRewinder::left_alone(const TorchState& trainer) const {
  return std::all_of(moves_.rbegin(), moves_.rend(),
                     [&](const Move& move) { return move.replay->trainer.get() == &trainer; });
}

// A custom function needs all of its units at once, so none may close before the last has opened.
void TorchRewinder::merge_unrecorded_visits() {
  std::map<std::uint64_t, std::uint64_t> last_left;  // By node.
  for (const Replay& replay : replays_) {
    if (replay.visit.recorded) continue;
    std::uint64_t& left = last_left[replay.visit.nodes.first];
    left = std::max(left, replay.visit.left);
  }
  for (Replay& replay : replays_) {
    if (!replay.visit.recorded) replay.visit.left = last_left[replay.visit.nodes.first];
  }
}

void TorchRewinder::choose_backward_scopes(std::span<TorchState* const> takers) {
  std::set<std::pair<const TorchState*, std::size_t>> seen;
  for (const Move& move : moves_) {
    TorchState* trainer = move.replay->trainer.get();
    const std::size_t unit = move.replay->visit.unit;
    if (!seen.emplace(trainer, unit).second) continue;
    // A scope that the program still holds is an earlier visit.
    move.replay->backward = std::ranges::find(takers, trainer) != takers.end() &&
                            trainer->declared().units[unit].scopes == 0;
  }
}

void TorchRewinder::stop_taping(Replay& replay) {
  if (replay.taped) replay.trainer->tape().leave(*std::exchange(replay.taped, std::nullopt));
}

}  // namespace zerort
