#pragma once

#include <span>

#include "state.hpp"

namespace zerort {

/// Collective. One backward pass, whose gradients these trainers take.
void run_backward(const at::Tensor& loss, std::span<TorchState* const> trainers);

}  // namespace zerort
