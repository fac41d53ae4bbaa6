#include "optimizer/tensor_norms.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace zerort {
namespace {

constexpr std::int64_t kTensorsOfParameter = 2;
constexpr std::int64_t kTotalBytes = sizeof(ExactSum);

}  // namespace

std::int64_t TensorNorms::device_bytes(const ModelSpec& model, const Plan& plan) {
  std::int64_t blocks = 0;
  for (const Piece& piece : plan.pieces()) {
    if (plan.owns(piece) && model.parameters[piece.parameter].trainable()) {
      blocks += blocks_in(piece.count);
    }
  }
  return host_bytes(model) + bytes_of(DType::f64, kTensorsOfParameter * blocks);
}

std::int64_t TensorNorms::host_bytes(const ModelSpec& model) {
  return kTensorsOfParameter * std::ssize(model.parameters) * kTotalBytes;
}

TensorNorms::TensorNorms(const OptimizerParts& parts, const Allocate& device_memory,
                         const Allocate& host_memory)
    : parts_(parts),
      device_memory_(device_memory(device_bytes(parts.model, parts.plan))),
      host_memory_(host_memory(host_bytes(parts.model))) {}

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
  const bool first_tensor_rank = parts_.everyone.rank() % parts_.settings.tensor_parallel_size == 0;
  auto* totals = reinterpret_cast<ExactSum*>(device_memory_.data());

  std::vector<AccumulateTask> tasks;
  // Tensor i's squares run from edge i to edge i + 1.
  std::vector<double*> edges{reinterpret_cast<double*>(totals + tensors.size())};
  for (const auto& [store, parameter] : tensors) {
    const bool copy = !first_tensor_rank &&
                      parts_.model.parameters[parameter].options.placement == Placement::replicated;
    double* squares = edges.back();
    for (const std::size_t index : plan.pieces_of(parameter)) {
      const Piece& piece = plan.pieces()[index];
      if (copy || !plan.owns(piece)) continue;
      tasks.push_back({store->at(index), DType::f32, piece.count, {.squares = squares}});
      squares += blocks_in(piece.count);
    }
    edges.push_back(squares);
  }

  parts_.device.zero(totals, std::ssize(tensors) * kTotalBytes, stream);
  parts_.kernels.accumulate(std::move(tasks), stream);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::int64_t blocks = edges[i + 1] - edges[i];
    if (blocks > 0) parts_.kernels.add_exactly(edges[i], blocks, totals + i, stream);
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
  parts_.everyone.all_reduce("the norms of whole tensors", bins.data(), DType::i64,
                             std::ssize(bins));
  for (std::size_t i = 0; i < shared.size(); ++i) {
    std::copy_n(&bins[i * ExactSum::kBins], ExactSum::kBins, shared[i]->bins);
  }
}

}  // namespace zerort
