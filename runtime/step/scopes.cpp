#include "runtime/step/scopes.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "base/fail.hpp"

namespace zerort {
namespace {

/// How many of their last elements agree.
template <class Move>
std::size_t common_ending(std::span<const Move> a, std::span<const Move> b) {
  return std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin();
}

}  // namespace

void Scopes::open(const Visit& visit, Stream stream) {
  if (visit.unit) pass_.open_scope(*visit.unit);
  gatherer_.open(visit.unit, visit.backward, stream);
  note({visit, Action::open});
}

void Scopes::begin_backward() {
  if (pass_.needs_schedule()) pass_.agree_on_schedule();
  note({{}, Action::begin_backward});
}

void Scopes::end_backward() {
  pass_.end();
  note({{}, Action::end_backward});
}

void Scopes::close(const Visit& visit, Stream stream) {
  if (visit.unit) pass_.close_scope(*visit.unit, visit.backward);
  gatherer_.close(visit.unit, stream);
  note({visit, Action::close});
}

void Scopes::leave(const Visit& visit, Stream stream) {
  if (cut_short_ && failure_.recorded()) return put_off(visit, stream);
  carry_on();
  close(visit, stream);
}

void Scopes::put_off(const Visit& visit, Stream stream) {
  if (!visit.unit || !job_.groups.weights) return close(visit, stream);
  abandoned_.emplace_back(visit, stream);
}

void Scopes::abandon(const Visit& visit, Stream stream) {
  put_off(visit, stream);
  cut_short_ = true;
  if (!visit.backward) return;  // It may have been an evaluation.
  failure_.record(fmt::format("an exception left the backward scope of unit '{}'",
                              job_.model.units[*visit.unit].name));
}

void Scopes::give_up() {
  const bool passes_remain = pass_.passes_ended() < last_backward_passes_;
  if (!pass_.under_way() || pass_.awaits_gradients() || passes_remain) cut_short_ = true;
}

void Scopes::carry_on() {
  cut_short_ = false;
  for (const auto& [visit, stream] : std::exchange(abandoned_, {})) close(visit, stream);
}

void Scopes::end_pass(Stream stream) {
  if (cut_short_) {
    failure_.record("an exception left a forward scope, and no backward pass followed");
    play_the_rest(stream);
    carry_on();
    while (pass_.passes_ended() < last_backward_passes_) pass_.end();
  } else {
    last_backward_passes_ = pass_.passes_ended();
    if (!last_pass_ || last_pass_->empty() ||
        common_ending<Move>(this_pass_, *last_pass_) < last_pass_->size()) {
      last_pass_ = this_pass_;  // Otherwise it is the same pass, perhaps after an evaluation.
    }
  }
  this_pass_.clear();
  gatherer_.end_pass();
}

void Scopes::note(const Move& move) {
  if (!job_.groups.weights) return;
  // A program that only evaluates never ends its pass.
  const std::size_t longest = 64 * (job_.model.units.size() + 1024);
  if (this_pass_.size() == longest) this_pass_.clear();
  this_pass_.push_back(move);
}

void Scopes::play_the_rest(Stream stream) {
  if (!job_.groups.weights) return;
  const std::vector<Move> known = last_pass_ ? *last_pass_ : declared_order();
  std::size_t done = 0;
  // A rank cannot be past the beginning or the end of a backward pass that it has not come to.
  const auto is_landmark = [](const Move& move) { return move.action >= Action::begin_backward; };
  auto landmarks = std::ranges::count_if(this_pass_, is_landmark);
  for (std::size_t end = 1, best = 0; end <= known.size(); ++end) {
    if (is_landmark(known[end - 1]) && landmarks-- == 0) break;
    const std::size_t agreeing = common_ending<Move>(this_pass_, std::span(known).first(end));
    // The latest of equals, since an evaluation may have come before the last pass.
    if (agreeing > 0 && agreeing >= std::exchange(best, std::max(best, agreeing))) done = end;
  }
  for (const auto& [visit, action] : std::span(known).subspan(done)) {
    pass_.advance();
    if (action == Action::begin_backward) {
      begin_backward();
    } else if (action == Action::end_backward) {
      end_backward();
    } else if (action == Action::open) {
      open(visit, stream);
      abandoned_.emplace(abandoned_.begin(), visit, stream);
    } else if (const auto held =
                   std::ranges::find(abandoned_, visit, &std::pair<Visit, Stream>::first);
               held != abandoned_.end()) {
      close(visit, held->second);
      abandoned_.erase(held);
    }
  }
}

// Before any pass has ended: forward through the units and back, but for those that the caller
// keeps open.
std::vector<Scopes::Move> Scopes::declared_order() const {
  std::vector<int> kept_open(job_.model.units.size());
  for (const auto& [visit, action] : this_pass_) {
    if (visit.unit) kept_open[*visit.unit] += action == Action::open ? 1 : -1;
  }
  for (const auto& [visit, stream] : abandoned_) {
    if (visit.unit) --kept_open[*visit.unit];
  }
  std::vector<Move> moves;
  for (const bool backward : {false, true}) {
    if (backward && pass_.needs_schedule()) moves.push_back({{}, Action::begin_backward});
    for (std::size_t i = 0; i < kept_open.size(); ++i) {
      const std::size_t unit = backward ? kept_open.size() - 1 - i : i;
      if (kept_open[unit] > 0) continue;
      moves.insert(moves.end(),
                   {{{unit, backward}, Action::open}, {{unit, backward}, Action::close}});
    }
  }
  return moves;
}

}  // namespace zerort
