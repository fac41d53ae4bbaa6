#include "runtime/weights/whole_tensors.hpp"

#include <xxhash.h>

#include <algorithm>

#include "base/fail.hpp"

namespace zerort {
namespace {

std::string_view field_name(Field field) {
  constexpr std::string_view kNames[] = {"master", "gradient", "first moment", "second moment"};
  return kNames[static_cast<std::size_t>(field)];
}

Tag access_tag(std::string_view action, Field field, const ParameterSpec& spec) {
  return fmt::format("the {} of the {} of '{}'", action, field_name(field), spec.name);
}

void scale_values(std::span<float> values, double scale) {
  if (scale == 1) return;
  for (float& value : values) value *= static_cast<float>(scale);
}

}  // namespace

void WholeTensors::read(Parameter parameter, Field field, std::span<float> values) {
  const std::size_t index = agree_on_access(parameter, field, values.size(), false);
  collect(index, field, values);
  check_disks(index);
}

void WholeTensors::collect(std::size_t index, Field field, std::span<float> values) {
  const ParameterSpec& spec = parts_.job.model.parameters[index];
  Transport& owners = parts_.connections.transport(parts_.job.groups.data);
  const Tag tag = access_tag("read", field, spec);

  // In mid-accumulation, partial sums have not been reduced yet.
  if (field == Field::gradient && !parts_.step.gradients_finished() && parts_.sums.partial(index)) {
    std::ranges::fill(values, 0.0F);
    if (parts_.sums.started(index)) parts_.state.read(stored_as(field), index, 0, values);
    if (!spec.local()) owners.all_reduce(tag, values.data(), DType::f32, spec.elements());
    return scale_values(values,
                        parts_.step.scale_so_far(spec.local()) / parts_.sums.partial_factor(index));
  }

  // Each owner applies its own scale: one that has written a gradient has scaled its sums already.
  const double scale = field == Field::gradient ? parts_.step.scale_of_reduced_sums() : 1;
  std::vector<GatherPiece> pieces;
  for (const std::size_t each : parts_.job.plan.pieces_of(index)) {
    const Piece& piece = parts_.job.plan.pieces()[each];
    const std::span<float> part = values.subspan(piece.offset, piece.count);
    if (parts_.job.plan.owns(piece)) {
      parts_.state.read(stored_as(field), index, piece.offset, part);
      scale_values(part, scale);
    }
    pieces.push_back({piece.owner, DType::f32, piece.count, part.data(), part.data(), DType::f32});
  }
  if (!spec.local()) owners.all_gather(tag, pieces);
}

void WholeTensors::write(Parameter parameter, Field field, std::span<const float> values) {
  const std::size_t index = agree_on_access(parameter, field, values.size(), true);
  const ParameterSpec& spec = parts_.job.model.parameters[index];
  if (!spec.local()) require_same_values(spec, field, values);
  if (field == Field::gradient) parts_.step.prepare_edit(index);
  parts_.streams.drain();
  parts_.state.write(stored_as(field), index, 0, values);
  if (field == Field::master) parts_.gatherer.refresh({&index, 1}, parts_.streams.reduce);
  parts_.streams.drain();
  check_disks(index);
}

void WholeTensors::check_disks(std::size_t index) const {
  if (parts_.job.model.parameters[index].local()) return parts_.state.disk().check();
  parts_.disk_failure.share("the end of a read or a write");
}

void WholeTensors::check_access(const ParameterSpec& spec, Field field, std::size_t size,
                                bool writing) const {
  if (size != static_cast<std::size_t>(spec.elements())) {
    fail("'{}' has {} elements, but the span for its {} has {}", spec.name, spec.elements(),
         field_name(field), size);
  }
  if (is_integer_type(spec.type())) {
    fail("'{}' has integers, which floats cannot hold; use its scope, or load_weights()",
         spec.name);
  }
  if (field == Field::master) return;
  if (!spec.trainable()) fail("'{}' is frozen, and has no {}", spec.name, field_name(field));
  if (field != Field::gradient) {
    if (parts_.state.moments() > (field == Field::first_moment ? 0 : 1)) return;
    fail("this optimizer keeps no {} for '{}'", field_name(field), spec.name);
  }
  if (parts_.step.gradients_finished()) return;
  // Only then is the divisor known without asking peers, which a rank-local read must not do.
  const bool needs_boundary =
      spec.local() && parts_.job.settings.reduction.average == Averaging::tokens;
  if (writing || needs_boundary) {
    fail("the gradient of '{}' can be {} only between finish_gradients() and apply()", spec.name,
         writing ? "written" : "read");
  }
  if (parts_.step.position() != Step::Position::between_micro_batches) {
    fail(
        "the gradient of '{}' can be read only after finish_gradients(), and before the next "
        "backward pass or update",
        spec.name);
  }
}

std::size_t WholeTensors::agree_on_access(Parameter parameter, Field field, std::size_t size,
                                          bool writing) {
  const ModelSpec& model = parts_.job.model;
  std::optional<std::size_t> index;
  std::exception_ptr error;
  try {
    index = model.index_of(parameter);
    check_access(model.parameters[*index], field, size, writing);
  } catch (const InputError&) {
    error = std::current_exception();
  }
  if (!index || !model.parameters[*index].local()) {
    parts_.connections.consensus().share(writing ? "a write" : "a read", error);
  } else if (error) {
    parts_.failure.record(error);
    std::rethrow_exception(error);
  }
  return *index;
}

void WholeTensors::require_same_values(const ParameterSpec& spec, Field field,
                                       std::span<const float> values) {
  const Tag tag = access_tag("write", field, spec);
  Transport& replicas =
      parts_.connections.transport(parts_.job.groups.replicas(spec.options.placement));
  const auto hashes = Consensus(replicas).gather<std::uint64_t>(
      tag, XXH3_64bits(values.data(), values.size_bytes()));
  parts_.connections.consensus().together(tag, [&] {
    if (std::count(hashes.begin(), hashes.end(), hashes[0]) == std::ssize(hashes)) return;
    fail("the ranks gave different values for the {} of '{}'", field_name(field), spec.name);
  });
}

}  // namespace zerort
