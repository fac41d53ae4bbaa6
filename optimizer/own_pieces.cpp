// The caller's own work on a rank's pieces. It sees plain floats, whatever their encoding.
#include <algorithm>
#include <utility>

#include "optimizer/optimizer.hpp"

namespace zerort {
namespace {

// On the CPU they are still in cache when the caller reads them. A GPU needs more to a launch.
constexpr std::int64_t kDecodedOnHost = 1 << 17;
constexpr std::int64_t kDecodedOnGpu = 1 << 22;

}  // namespace

void Optimizer::update_with(const PieceVisitor& rule, std::span<const std::size_t> parameters,
                            Stream stream) {
  for (const std::size_t index : parameters) ++counters.parameter_updates[index];
  show_pieces(rule, /*edits=*/true, /*with_gradient=*/true, parameters, stream);
  ++counters.updates;
}

void Optimizer::visit(const PieceVisitor& visitor, bool edits,
                      std::span<const std::size_t> parameters, Stream stream) {
  show_pieces(visitor, edits, /*with_gradient=*/false, parameters, stream);
}

void Optimizer::agree_on_copies(std::span<const std::size_t> parameters, Stream stream) {
  const Groups& groups = parts_.plan.groups();
  // Opening one takes all the ranks, also those that have no piece to send in it.
  Transport& data = parts_.connections.transport(groups.data);
  Transport& tensor = parts_.connections.transport(groups.tensor);
  std::vector<float> values;
  const auto broadcast = [&](Transport& group, Stored kind, const Piece& piece) {
    if (group.size() == 1) return;
    values.resize(piece.count);
    parts_.state.read(kind, piece.parameter, piece.offset, values);
    const GatherPiece copy{0, DType::f32, piece.count, values.data(), values.data(), DType::f32};
    group.all_gather("the copy of edited state", std::span(&copy, 1));
    parts_.state.write(kind, piece.parameter, piece.offset, values);
  };
  std::vector<Stored> kinds{Stored::master};
  for (std::size_t i = 0; i < parts_.model.states.size(); ++i) kinds.push_back(callers_state(i));

  parts_.device.synchronize(stream);
  for (const std::size_t parameter : parameters) {
    const ParameterSpec& spec = parts_.model.parameters[parameter];
    for (const std::size_t index : parts_.plan.pieces_of(parameter)) {
      const Piece& piece = parts_.plan.pieces()[index];
      if (spec.local() || !parts_.plan.holds_state(piece)) continue;
      for (const Stored kind : kinds) {
        if (!groups.state) broadcast(data, kind, piece);
        if (spec.options.placement == Placement::replicated) broadcast(tensor, kind, piece);
      }
    }
  }
}

void Optimizer::show_pieces(const PieceVisitor& visitor, bool edits, bool with_gradient,
                            std::span<const std::size_t> parameters, Stream stream) {
  using enum Stored;
  const Side side = parts_.state.update_side();
  const bool on_host = side == Side::host || parts_.device.is_host();
  TileAccess access{side, {master}, {}, on_host ? kDecodedOnHost : kDecodedOnGpu};
  if (parts_.settings.state == StateKind::compact) access.reads.push_back(weights);
  if (with_gradient) access.reads.push_back(sum);
  if (edits) {
    access.writes = {master, weights};
    for (const std::size_t index : parameters) trained[index] = true;
  }
  for (std::size_t state = 0; state < parts_.model.states.size(); ++state) {
    access.reads.push_back(callers_state(state));
    access.writes.push_back(callers_state(state));
  }
  if (!decoded_.memory) {
    decoded_ = allocator_(side == Side::host ? MemoryKind::pinned : MemoryKind::device,
                          "optimizer buffers")(bytes_of(DType::f32, access.most_elements));
  }
  // The caller's code runs on this thread, so the host's kernels do too.
  if (parts_.device.is_host()) parts_.device.synchronize(std::exchange(stream, {}));
  UpdateKernels& kernels = on_host ? host_updates_ : parts_.updates;
  const Stream work_stream = on_host ? Stream{} : stream;
  const DeviceKind device = on_host ? DeviceKind::cpu : parts_.device.kind();

  const auto piece_for = [&](const Tile& tile, void* floats) {
    const auto view = [&](void* data) { return View(data, DType::f32, {tile.count}, device); };
    const Piece& held = parts_.plan.pieces()[tile.piece];
    const UpdateStep step = step_for(held.parameter);
    OwnPiece piece{.parameter = parts_.model.handle(held.parameter),
                   .first = held.offset + tile.first,
                   .master = view(floats),
                   .updates = step.count,
                   .lr = step.settings.lr,
                   .weight_decay = step.settings.weight_decay,
                   .stream = work_stream};
    if (edits) piece.new_master = view(floats);
    if (with_gradient) piece.gradient = view(tile[sum].data);
    for (std::size_t state = 0; state < parts_.model.states.size(); ++state) {
      piece.state.push_back(view(tile[callers_state(state)].data));
    }
    return piece;
  };

  parts_.state.for_each_tile(parameters, access, stream, [&](std::span<const Tile> tiles) {
    parts_.state.disk().check();
    // An edit works on a copy, so that one which throws leaves no master apart from its weight.
    std::vector<UpdateTask> tasks;
    std::vector<UpdateTask> decodings;
    auto* room = reinterpret_cast<float*>(decoded_.data());
    for (const Tile& tile : tiles) {
      UpdateTask& task = tasks.emplace_back(task_for(tile, rounding_for(tile)));
      const bool in_place = task.master_encoding.plain() && !edits;
      task.sum = in_place ? static_cast<float*>(task.master) : room;
      room += round_up(tile.count, kBlock);
      if (!in_place) decodings.push_back(task);
    }
    kernels.update(ReadMasterRule(), 1, std::move(decodings), work_stream);
    for (std::size_t i = 0; i < tiles.size(); ++i) visitor(piece_for(tiles[i], tasks[i].sum));
    if (edits) kernels.update(WriteMasterRule(), 1, std::move(tasks), work_stream);
  });
}

}  // namespace zerort
