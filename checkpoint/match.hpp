// Which saved tensor stands for which of the model's. Each function throws InputError, naming the
// file and the tensor, for a pair that does not fit.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/local_state.hpp"
#include "checkpoint/reader.hpp"

namespace zerort::checkpoint {

struct OtherShape : InputError {
  using InputError::InputError;
};

/// By any of its names. None if the checkpoint lacks it.
std::optional<Selection> match_weights(const Reader& reader, const LocalTensor& held);
/// The name under which the file has it, if it does.
std::optional<std::string> match_weights(const SafetensorsReader& reader, std::string_view origin,
                                         const LocalTensor& held);

/// A selection for each of the local tensors, which may be frozen on one side only. It is empty for
/// a parameter that the checkpoint omits, and for a state of the caller's that it lacks.
std::vector<Selection> match_state(const Reader& reader, const LocalState& local);
/// Collective. Checks that nothing saved is left over but the caller's states, and that no two
/// ranks take the same rank-local parameter.
void require_all_taken(const Reader& reader, const LocalState& local,
                       const std::vector<Selection>& selections);

[[noreturn]] void refuse_missing(std::string_view origin, const LocalTensor& held);

}  // namespace zerort::checkpoint
