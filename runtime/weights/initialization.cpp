// Only the rank that runs `init` ever has a whole tensor. It sends a window at a time, and gives
// back the pages that it has sent while the owners take theirs.
#include "runtime/weights/initialization.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "device/cpu/host_memory.hpp"

namespace zerort {
namespace {

constexpr std::int64_t kWindow = 1 << 20;

bool is_source(const Job& job, const ParameterSpec& spec) {
  return spec.local() || job.groups.replicas(spec.options.placement).rank == 0;
}

DType initial_type(const ParameterSpec& spec) {
  return is_integer_type(spec.type()) ? spec.type() : DType::f32;
}

void write_initial_values(const ParameterSpec& spec, const View& values) {
  std::ranges::fill(bytes_in(values), std::byte{0});
  if (spec.init_integers) return spec.init_integers(values);
  spec.options.init(values.as<float>());
}

}  // namespace

std::int64_t initial_values_bytes(const Job& job) {
  std::int64_t largest = 0;
  for (const ParameterSpec& spec : job.model.parameters) {
    const std::int64_t held =
        is_source(job, spec) ? spec.elements() : std::min(spec.elements(), kWindow);
    largest = std::max(largest, bytes_of(initial_type(spec), held));
  }
  return largest;
}

void initialize_masters(const Job& job, Connections& connections, const Allocator& allocator,
                        ModelState& state) {
  const Consensus consensus = connections.consensus();
  Buffer buffer;
  consensus.together("the allocation of initial values", [&] {
    buffer = allocator(MemoryKind::pageable, "initial values")(initial_values_bytes(job));
  });

  std::exception_ptr error;
  for (std::size_t index = 0; index < job.model.parameters.size(); ++index) {
    const ParameterSpec& spec = job.model.parameters[index];
    const bool whole = is_source(job, spec) && (spec.options.init || spec.init_integers);
    const View values(buffer.data(), initial_type(spec), spec.shape);
    try {
      if (whole && !error) write_initial_values(spec, values);
    } catch (...) {
      error = std::current_exception();
    }
    const Tag tag = fmt::format("the initialisation of '{}'", spec.name);
    if (!spec.local()) consensus.share(tag, error);
    for (std::int64_t first = 0; first < spec.elements(); first += kWindow) {
      const View window =
          part_of(values, whole ? first : 0, std::min(kWindow, spec.elements() - first));
      if (!whole && is_source(job, spec)) std::ranges::fill(bytes_in(window), std::byte{0});
      if (!spec.local()) {
        const GatherPiece sent{
            0, window.type(), window.elements(), window.address(), window.address(), window.type()};
        connections.transport(job.groups.replicas(spec.options.placement))
            .all_gather(tag, {&sent, 1});
      }
      state.write(Stored::master, index, first, window);
      if (whole && first > 0) discard_private(window.address(), std::ssize(bytes_in(window)));
    }
  }
  consensus.share("the end of initialisation", error);
}

}  // namespace zerort
