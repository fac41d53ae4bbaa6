#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "declaration.hpp"

namespace zerort {

/// An engine's scope, with the module's tensors pointing into it.
class BoundScope {
 public:
  /// No unit stands for the whole model.
  BoundScope(TorchDeclaration& declared, std::optional<std::size_t> unit, Scope scope);
  ~BoundScope();
  BoundScope(const BoundScope&) = delete;
  BoundScope& operator=(const BoundScope&) = delete;

  /// Collective. Lets the engine start on the gradients of a backward scope.
  void close() { scope_.close(); }

 private:
  std::vector<TorchWeight*> weights_;
  int& count_;
  Scope scope_;
};

}  // namespace zerort
