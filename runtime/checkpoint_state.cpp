#include "runtime/checkpoint_state.hpp"

#include <algorithm>

#include "base/fail.hpp"

namespace zerort {

using namespace checkpoint;

namespace {

/// By OptimizerType. These are part of the format.
constexpr std::array kSavedNames = {"adam", "adamw", "sgd", "adagrad", "lion", "lamb", "muon"};
constexpr std::array kSavedFields = {Field::master, Field::first_moment, Field::second_moment};

Stored kind_of(int field, std::optional<std::size_t> state = {}) {
  if (state) return callers_state(*state);
  return field == kWeightsField ? Stored::weights : stored_as(kSavedFields[field]);
}

}  // namespace

CheckpointState::CheckpointState(const Parts& parts, std::string_view action) : parts_(parts) {
  const Tag tag = fmt::format("the call to {}", action);
  parts.disk_failure.confirm(tag);
  consensus().together(tag, [&] {
    if (parts.step.position() != Step::Position::between_steps) {
      fail("cannot {} in the middle of a step; wait until step() has reported a boundary", action);
    }
    for (std::size_t index = 0; index < parts.job.model.parameters.size(); ++index)
      add_parameter(index);
    for (const BufferSpec& buffer : parts.job.model.buffers) add_buffer(buffer);
    for (std::size_t state = 0; state < parts.job.model.states.size(); ++state) {
      for (const std::size_t index : parts.job.model.trainable_parameters())
        add_state(state, index);
    }
  });
}

Manifest CheckpointState::manifest() const {
  Manifest manifest{
      .progress = parts_.clock.progress,
      .samples = parts_.clock.samples,
      .micro_batch_size = parts_.job.batch.micro_batch_size,
      .optimizer = kSavedNames.at(static_cast<std::size_t>(parts_.job.settings.optimizer.type)),
      .learning_rate = parts_.optimizer.counters.lr};
  if (parts_.job.settings.dtype == DType::f16) manifest.loss_scale = parts_.loss_scaler.state();
  for (const LocalTensor& held : tensors_) {
    SavedPart part{.index = held.part, .updates = held.history.updates};
    // The format has only the count to say that a frozen one was trained.
    if (held.role == Role::frozen && held.history.trained) part.updates = 1;
    for (const LocalPiece& piece : held.pieces) {
      if (piece.owned) part.pieces.push_back({rank(), piece.first, piece.count});
    }
    // Rank 0 describes the whole model, so the others need speak only of what they add to it.
    if (rank() > 0 && part.pieces.empty() && held.shape.elements() > 0) continue;
    manifest.tensors.push_back({static_cast<const TensorSpec&>(held), {std::move(part)}});
  }
  return manifest;
}

void CheckpointState::read(const LocalTensor& tensor, int field, std::int64_t first,
                           const View& values) const {
  const Home& home = home_of(tensor);
  if (home.buffer) return copy(part_of(*home.buffer, first, values.elements()), values);
  parts_.state.read(kind_of(field, home.state), home.parameter, first, values);
}

void CheckpointState::read_stored(const LocalTensor& tensor, int field, std::int64_t first,
                                  std::int64_t offset, std::span<std::byte> bytes) const {
  const std::size_t piece = parts_.job.plan.pieces_of(home_of(tensor).parameter, first, 1).first;
  parts_.state.read_stored(kind_of(field), piece, offset, bytes);
}

void CheckpointState::write(const LocalTensor& tensor, int field, std::int64_t first,
                            const ConstView& values) {
  const Home& home = home_of(tensor);
  if (home.buffer) return copy(values, part_of(*home.buffer, first, values.elements()));
  parts_.state.write(kind_of(field, home.state), home.parameter, first, values);
}

void CheckpointState::restore_counters(const Manifest& manifest,
                                       std::span<const History> histories) {
  restore_clock(manifest);
  Optimizer::Counters& counters = parts_.optimizer.counters;
  counters.updates = manifest.progress.steps - manifest.progress.skipped_steps;
  for (std::size_t index = 0; index < counters.parameter_updates.size(); ++index) {
    counters.parameter_updates[index] = histories[index].updates;
    parts_.optimizer.trained[index] = histories[index].trained;
  }
  restore_learning_rate(manifest.learning_rate);
  if (manifest.loss_scale) parts_.loss_scaler.restore(*manifest.loss_scale);
}

void CheckpointState::add_parameter(std::size_t parameter) {
  const Groups& groups = parts_.job.groups;
  const Plan& plan = parts_.job.plan;
  const ParameterSpec& spec = parts_.job.model.parameters[parameter];
  LocalTensor& tensor = tensors_.emplace_back(
      LocalTensor{{.name = spec.name, .aliases = spec.tied_names, .shape = spec.shape}});
  homes_.push_back({parameter});
  tensor.history = {parts_.optimizer.counters.parameter_updates[parameter],
                    parts_.optimizer.trained[parameter]};
  if (spec.trainable()) {
    tensor.moments = parts_.state.moments();
    // Full precision is saved as plain floats, as every release reads it.
    for (int field = 0; parts_.job.settings.state == StateKind::compact && field < tensor.fields();
         ++field)
      tensor.encodings[field] = parts_.state.encoding(kind_of(field), parameter).kind;
  } else {
    tensor.role = Role::frozen;
    tensor.type = spec.type();
  }
  if (spec.local()) {
    tensor.per_rank = true;
    tensor.part = rank();
  } else if (spec.options.placement == Placement::tensor_sharded) {
    tensor.slicing = {groups.tensor.size, spec.options.split_dimension};
    tensor.part = groups.tensor.rank;
    std::vector<std::int64_t> extents(spec.shape.extents().begin(), spec.shape.extents().end());
    extents[tensor.slicing.dimension] *= tensor.slicing.slices;
    tensor.shape = Shape(extents);
  }
  for (const std::size_t index : plan.pieces_of(parameter)) {
    const Piece& piece = plan.pieces()[index];
    const bool saves = plan.owns(piece) && !groups.is_spare_copy(spec.options.placement);
    if (plan.holds_state(piece)) tensor.pieces.push_back({piece.offset, piece.count, saves});
  }
}

void CheckpointState::add_state(std::size_t state, std::size_t parameter) {
  LocalTensor tensor = tensors_[parameter];
  tensor.name = fmt::format("{}:{}", parts_.job.model.states[state], tensor.name);
  tensor.role = Role::state;
  tensor.aliases = {};
  tensor.moments = 0;
  tensor.encodings = {};
  tensors_.push_back(std::move(tensor));
  homes_.push_back({parameter, state});
}

void CheckpointState::add_buffer(const BufferSpec& buffer) {
  const View values = buffer.locate();
  homes_.push_back({.buffer = values});
  const DeviceKind device = parts_.streams.device.kind();
  if (values.device() != DeviceKind::cpu && values.device() != device) {
    fail("the buffer '{}' is on {}, which an engine on {} cannot reach", buffer.name,
         name_of(values.device()), name_of(device));
  }
  const TensorSpec spec{.name = buffer.name,
                        .role = Role::buffer,
                        .type = values.type(),
                        .shape = values.shape(),
                        .per_rank = true};
  tensors_.push_back({spec, rank()});
  if (values.elements() > 0) tensors_.back().pieces = {{0, values.elements(), true}};
}

void CheckpointState::copy(const ConstView& from, const View& to) const {
  parts_.streams.device.copy(to.address(), from.address(), bytes_of(from.type(), from.elements()),
                             parts_.streams.reduce);
  parts_.streams.device.synchronize(parts_.streams.reduce);
}

void CheckpointState::restore_clock(const Manifest& manifest) {
  const std::int64_t size = parts_.job.batch.micro_batch_size;
  parts_.clock.progress = manifest.progress;
  parts_.clock.samples = manifest.samples.value_or(
      std::min(manifest.progress.micro_batches, INT64_MAX / 2 / size) * size);
  if (manifest.micro_batch_size.value_or(size) == size) return;
  parts_.log.announce(
      LogLevel::warning,
      fmt::format("the micro-batch size has changed from {} to {}, so micro_batch() times the size "
                  "is not the place in the data; samples() is, and stands at {}",
                  *manifest.micro_batch_size, size, parts_.clock.samples));
}

void CheckpointState::restore_learning_rate(std::optional<double> saved) {
  Optimizer::Counters& counters = parts_.optimizer.counters;
  if (counters.lr_is_from_loop) return;
  counters.lr.reset();
  const double configured = parts_.optimizer.learning_rate();
  counters.lr = saved;
  const bool scheduled = parts_.job.settings.schedule.type != ScheduleType::constant;
  if (!saved || (*saved == configured && !scheduled)) return;
  parts_.log.announce(
      LogLevel::warning,
      fmt::format("the saved job's loop set the learning rate to {}, which overrides the config's "
                  "{}{}; set_learning_rate() changes it",
                  *saved, configured, scheduled ? " and its schedule" : ""));
}

}  // namespace zerort
