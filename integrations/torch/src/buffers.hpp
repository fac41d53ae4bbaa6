#pragma once

#include <span>
#include <zerort/torch.hpp>

#include "declaration.hpp"

namespace zerort {

/// Collective. Gives each buffer that is not local the values that the group's first rank has.
/// If the ranks' buffers differ, it throws InputError on all of them, and changes none.
void broadcast_buffers(const World& group, std::span<const TorchDeclaration::Buffer> buffers);

}  // namespace zerort
