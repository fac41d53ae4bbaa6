// Which saved tensor stands for which of the model's. Each function throws InputError, naming the
// file and the tensor, for a pair that does not fit.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/checkpoint/holdings.hpp"
#include "runtime/checkpoint/reader.hpp"

namespace zerort::checkpoint {

/// By any of its names. None if the checkpoint lacks it.
std::optional<Selection> match_weights(const Reader& reader, const HeldTensor& held);
/// The name under which the file has it, if it does.
std::optional<std::string> match_weights(const SafetensorsReader& reader, std::string_view origin,
                                         const HeldTensor& held);

/// A selection for each of the holdings' tensors, with all of its state.
std::vector<Selection> match_state(const Reader& reader, const Holdings& holdings);
/// Collective. Checks that nothing saved is left over, and that no two ranks take the same
/// rank-local parameter.
void require_all_taken(const Reader& reader, const Holdings& holdings,
                       const std::vector<Selection>& selections);

[[noreturn]] void refuse_missing(std::string_view origin, const HeldTensor& held);

}  // namespace zerort::checkpoint
