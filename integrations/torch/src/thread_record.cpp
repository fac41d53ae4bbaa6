#include "thread_record.hpp"

#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>

#include <algorithm>
#include <utility>

#include "rewinder.hpp"
#include "state.hpp"

namespace zerort {

TorchThreadRecord& TorchThreadRecord::current() {
  thread_local TorchThreadRecord record;
  return record;
}

void TorchThreadRecord::join(TorchState& trainer) {
  const auto same = [&](const auto& known) { return known.lock().get() == &trainer; };
  if (std::ranges::any_of(trainers_, same)) return;
  trainers_.push_back(trainer.weak_from_this());
  // A GPU's nodes would run on a thread of autograd's, which has a record and numbers of its own.
  if (trainer.device().is_cuda()) {
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  }
  if (std::exchange(watching_, true)) return;
  // The only notice of a graph that the program runs itself is the one meant for profilers.
  const auto before_node = [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
    TorchRewinder::follow_autograd();
    return nullptr;
  };
  at::addThreadLocalCallback(
      at::RecordFunctionCallback(before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

std::vector<std::shared_ptr<TorchState>> TorchThreadRecord::trainers() {
  std::erase_if(trainers_, [](const auto& trainer) { return trainer.expired(); });
  return {trainers_.begin(), trainers_.end()};
}

void TorchThreadRecord::merge_visits(std::uint64_t start, std::uint64_t node) {
  for (const auto& trainer : trainers()) trainer->tape().merge(start, node);
}

}  // namespace zerort
