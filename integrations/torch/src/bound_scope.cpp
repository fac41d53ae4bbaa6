#include "bound_scope.hpp"

#include <utility>

namespace zerort {

BoundScope::BoundScope(TorchDeclaration& declared, std::optional<std::size_t> unit, Scope scope)
    : count_(unit ? declared.units[*unit].scopes : declared.whole_model_scopes),
      scope_(std::move(scope)) {
  if (unit) {
    for (const std::size_t index : declared.units[*unit].weights) {
      weights_.push_back(&declared.weights[index]);
    }
  } else {
    for (TorchWeight& weight : declared.weights) weights_.push_back(&weight);
  }
  for (TorchWeight* weight : weights_) weight->show(scope_);
  ++count_;
}

BoundScope::~BoundScope() {
  for (TorchWeight* weight : weights_) weight->hide();
  --count_;
}

}  // namespace zerort
