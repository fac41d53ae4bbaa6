#include "optimizer/tensor_norms.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace zerort {
namespace {

constexpr std::int64_t kTensorsOfParameter = 2;
constexpr std::int64_t kTotalBytes = sizeof(ExactSum);

}  // namespace

TensorNorms::TensorNorms(const OptimizerParts& parts, const Allocate& device_memory,
                         const Allocate& host_memory)
    : parts_(parts) {
  std::int64_t blocks = 0;
  for (const Piece& piece : parts.plan.pieces()) {
    if (parts.plan.owns(piece) && parts.model.parameters[piece.parameter].trainable()) {
      blocks += blocks_in(piece.count);
    }
  }
  if (parts.settings.optimizer.type == OptimizerType::lamb) {
    batch_elements_ = std::clamp(blocks * kBlock, kBlock, parts.plan.bucket_elements());
    decoded_ = device_memory(bytes_of(DType::f32, batch_elements_));
  }
  const std::int64_t totals =
      kTensorsOfParameter * std::ssize(parts.model.parameters) * kTotalBytes;
  device_memory_ = device_memory(totals + bytes_of(DType::f64, kTensorsOfParameter * blocks));
  host_memory_ = host_memory(totals);
}

std::vector<double> TensorNorms::measure(std::span<const Tensor> tensors, Stream stream) const {
  add_own_squares(tensors, stream);
  auto* totals = reinterpret_cast<ExactSum*>(host_memory_.data());
  parts_.device.copy(totals, device_memory_.data(), std::ssize(tensors) * kTotalBytes, stream);
  parts_.device.synchronize(stream);
  add_up(tensors, totals);

  std::vector<double> norms(tensors.size());
  std::transform(totals, totals + tensors.size(), norms.begin(),
                 [](const ExactSum& total) { return std::sqrt(total.value()); });
  return norms;
}

void TensorNorms::add_own_squares(std::span<const Tensor> tensors, Stream stream) const {
  const Plan& plan = parts_.plan;
  auto* totals = reinterpret_cast<ExactSum*>(device_memory_.data());
  auto* squares = reinterpret_cast<double*>(totals + tensors.size());
  parts_.device.zero(totals, std::ssize(tensors) * kTotalBytes, stream);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (plan.groups().is_spare_copy(parts_.model.parameters[tensor.parameter].options.placement))
      continue;
    const double* first = squares;
    parts_.state.for_each_tile(
        {&tensor.parameter, 1}, {Side::device, {tensor.kind}, {}, batch_elements_}, stream,
        [&](std::span<const Tile> tiles) {
          std::vector<UpdateTask> decodings;
          std::vector<AccumulateTask> tasks;
          auto* room = reinterpret_cast<float*>(decoded_.data());
          for (const Tile& tile : tiles) {
            if (!plan.owns(plan.pieces()[tile.piece])) continue;
            const void* values = tile[tensor.kind].data;
            if (!tile[tensor.kind].encoding.plain()) {
              decodings.emplace_back(task_for(tile)).sum = room;
              values = room;
              room += round_up(tile.count, kBlock);
            }
            tasks.push_back({values, DType::f32, tile.count, {.squares = squares}});
            squares += blocks_in(tile.count);
          }
          if (!decodings.empty())
            parts_.updates.update(ReadMasterRule(), 1, std::move(decodings), stream);
          parts_.kernels.accumulate(std::move(tasks), stream);
        });
    if (squares > first) parts_.kernels.add_exactly(first, squares - first, totals + i, stream);
  }
}

void TensorNorms::add_up(std::span<const Tensor> tensors, ExactSum* totals) const {
  std::vector<ExactSum*> shared;
  std::vector<std::int64_t> bins;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (parts_.model.parameters[tensors[i].parameter].local()) continue;
    totals[i].carry();
    shared.push_back(totals + i);
    bins.insert(bins.end(), std::begin(totals[i].bins), std::end(totals[i].bins));
  }
  if (shared.empty()) return;
  parts_.connections.everyone().all_reduce("the norms of whole tensors", bins.data(), DType::i64,
                                           std::ssize(bins));
  for (std::size_t i = 0; i < shared.size(); ++i) {
    std::copy_n(&bins[i * ExactSum::kBins], ExactSum::kBins, shared[i]->bins);
  }
}

}  // namespace zerort
