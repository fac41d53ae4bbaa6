#include "optimizer/orthogonalizer.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "base/fail.hpp"

namespace zerort {
namespace {

constexpr int kIterations = 5;
// Each iteration takes a singular value s to kLinear s + kCubic s^3 + kQuintic s^5.
constexpr float kLinear = 3.4445F;
constexpr float kCubic = -4.775F;
constexpr float kQuintic = 2.0315F;

bool names_an_embedding(std::string name) {
  for (char& letter : name) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return name.find("embed") != std::string::npos || name.find("lm_head") != std::string::npos;
}

/// A matrix X, or this tensor rank's slice of one, as the iteration sees it. A convolution's
/// filters are one row each.
struct MatrixShape {
  explicit MatrixShape(const ParameterSpec& spec)
      : rows(spec.shape.extents()[0]),
        columns(spec.elements() / rows),
        sliced(spec.options.placement == Placement::tensor_sharded),
        // Either Gram matrix gives the same result. The smaller is cheaper, but only the one of the
        // side that is not cut is the sum of the slices' own.
        by_columns(sliced ? spec.options.split_dimension == 0 : rows > columns),
        side(by_columns ? columns : rows),
        length(by_columns ? rows : columns) {}

  double cost() const {
    return static_cast<double>(side * side) * static_cast<double>(3 * length + side);
  }
  /// In floats, with each of the four buffers aligned.
  std::int64_t matrix_room() const { return round_up(rows * columns, kBlock); }
  std::int64_t gram_room() const { return round_up(side * side, kBlock); }

  std::int64_t rows;
  std::int64_t columns;
  bool sliced;
  /// Whether the Gram matrix is X'X, and not XX'.
  bool by_columns;
  std::int64_t side;
  std::int64_t length;
};

}  // namespace

bool muon_takes(const ParameterSpec& parameter) {
  const std::size_t dimensions = parameter.shape.extents().size();
  return parameter.trainable() && (dimensions == 2 || dimensions == 4) &&
         parameter.elements() > 0 && !names_an_embedding(parameter.name) &&
         std::ranges::none_of(parameter.tied_names, names_an_embedding);
}

Orthogonalizer::Orthogonalizer(const OptimizerParts& parts) : parts_(parts) {
  const RankGroup& tensor = parts.plan.groups().tensor;
  const auto sliced = [](const ParameterSpec& parameter) {
    return parameter.options.placement == Placement::tensor_sharded;  // Even one frozen for now.
  };
  if (tensor.size > 1 && std::ranges::any_of(parts.model.parameters, sliced)) {
    tensor_group_ = &parts.connections.reducer(tensor);
  }
}

void Orthogonalizer::allocate(const Allocate& device_memory) {
  matrices_ = parts_.updates.open_matrices();
  if (!matrices_) fail("optimizer.type is Muon, but this device cannot multiply matrices");
  std::int64_t most = 0;
  for (const ParameterSpec& parameter : parts_.model.parameters) {
    if (!muon_takes(parameter)) continue;
    const MatrixShape shape(parameter);
    most = std::max(most, 2 * (shape.matrix_room() + shape.gram_room()));
  }
  workspace_ = device_memory(bytes_of(DType::f32, most));
  values_ = reinterpret_cast<float*>(workspace_.data());
}

void Orthogonalizer::orthogonalize(std::vector<Matrix> matrices, Stream stream) {
  const auto spec_of = [&](const Matrix& matrix) -> const ParameterSpec& {
    return parts_.model.parameters[matrix.parameter];
  };
  std::ranges::sort(matrices, std::greater(), [&](const Matrix& matrix) {
    return std::tuple(!spec_of(matrix).local(), MatrixShape(spec_of(matrix)).cost(),
                      matrix.parameter);
  });
  const auto local =
      std::ranges::find_if(matrices, [&](const Matrix& matrix) { return spec_of(matrix).local(); });

  for (auto next = matrices.begin(); next != local;) {
    const auto end = next + std::min<std::ptrdiff_t>(parts_.plan.groups().data.size, local - next);
    run_round({next, end}, stream);
    next = end;
  }
  std::for_each(local, matrices.end(), [&](const Matrix& matrix) { run_alone(matrix, stream); });
}

double Orthogonalizer::step_scale(std::size_t parameter) const {
  const ParameterSpec& spec = parts_.model.parameters[parameter];
  const auto whole_extent = [&](std::int64_t dimension) {
    const bool cut = MatrixShape(spec).sliced && spec.options.split_dimension == dimension;
    return static_cast<double>(spec.shape.extents()[dimension]) *
           (cut ? parts_.plan.groups().tensor.size : 1);
  };
  // The last two extents, as in DeepSpeed, even of filters.
  const std::int64_t last = std::ssize(spec.shape.extents()) - 1;
  const double tallness = whole_extent(last - 1) / whole_extent(last);
  return std::sqrt(std::max(1.0, tallness));
}

void Orthogonalizer::run_round(std::span<const Matrix> round, Stream stream) {
  const Plan& plan = parts_.plan;
  const int rank = plan.groups().data.rank;
  Communicator& communicator = parts_.connections.communicator(plan.groups().data);
  const std::string& name = parts_.model.parameters[round.front().parameter].name;
  std::map<std::size_t, int> workers;
  for (const Matrix& matrix : round) workers.emplace(matrix.parameter, std::ssize(workers));
  const auto worker_of = [&](const SumRun& run) {
    return workers.at(plan.pieces()[run.piece].parameter);
  };

  parts_.state.with_sums(sums_of(round, /*returning=*/false), stream, [&](auto runs) {
    std::vector<GatherPiece> pieces;
    for (const SumRun& run : runs) {
      const int worker = worker_of(run);
      void* to = worker == rank ? values_ + plan.pieces()[run.piece].offset + run.first : nullptr;
      pieces.push_back({run.keeper, DType::f32, run.count, to, run.values, DType::f32, worker});
    }
    communicator.all_gather(fmt::format("Muon's gather of matrices (from '{}')", name),
                            std::move(pieces), stream);
  });

  const float* result = rank < std::ssize(round) ? iterate(round[rank], stream) : nullptr;

  // Each piece goes back the way that it came, or to every rank if all keep the state.
  parts_.state.with_sums(sums_of(round, /*returning=*/true), stream, [&](auto runs) {
    std::vector<GatherPiece> pieces;
    for (const SumRun& run : runs) {
      const int worker = worker_of(run);
      const float* from =
          worker == rank ? result + plan.pieces()[run.piece].offset + run.first : nullptr;
      pieces.push_back({worker, DType::f32, run.count, run.values, from, DType::f32,
                        plan.groups().state ? run.keeper : kEveryone});
    }
    // A host's pieces then lie together, and travel as one message.
    std::ranges::stable_sort(pieces, {}, &GatherPiece::receiver);
    communicator.all_gather(fmt::format("Muon's return of matrices (from '{}')", name),
                            std::move(pieces), stream);
  });
}

std::vector<SumRun> Orthogonalizer::sums_of(std::span<const Matrix> round, bool returning) const {
  const Plan& plan = parts_.plan;
  std::vector<SumRun> runs;
  for (int worker = 0; worker < std::ssize(round); ++worker) {
    const std::size_t parameter = round[worker].parameter;
    if (!plan.groups().state) {
      // The worker has the whole matrix already.
      runs.push_back(parts_.state.whole_sum(parameter, !returning, returning).front());
      runs.back().keeper = worker;
      continue;
    }
    for (const std::size_t index : plan.pieces_of(parameter)) {
      const Piece& piece = plan.pieces()[index];
      const bool own = plan.owns(piece);
      runs.push_back({{index, 0, piece.count, piece.owner}, own && !returning, own && returning});
    }
  }
  return runs;
}

void Orthogonalizer::run_alone(const Matrix& matrix, Stream stream) {
  ModelState& state = parts_.state;
  state.with_sums(state.whole_sum(matrix.parameter, true, false), stream, [&](auto runs) {
    for (const SumRun& run : runs)
      parts_.device.copy(values_ + run.first, run.values, bytes_of(DType::f32, run.count), stream);
  });
  const float* result = iterate(matrix, stream);
  state.with_sums(state.whole_sum(matrix.parameter, false, true), stream, [&](auto runs) {
    for (const SumRun& run : runs)
      parts_.device.copy(run.values, result + run.first, bytes_of(DType::f32, run.count), stream);
  });
}

const float* Orthogonalizer::iterate(const Matrix& matrix, Stream stream) {
  using enum Product::Transposed;
  const ParameterSpec& spec = parts_.model.parameters[matrix.parameter];
  const MatrixShape shape(spec);
  const std::int64_t side = shape.side;
  float* x = values_;
  float* next = x + shape.matrix_room();
  float* gram = next + shape.matrix_room();
  float* polynomial = gram + shape.gram_room();

  const auto to_unit_norm = static_cast<float>(1 / (matrix.norm + 1e-7));
  parts_.kernels.convert({{x, DType::f32, x, DType::f32, spec.elements(), to_unit_norm}}, stream);
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    matrices_->multiply(
        {x, x, shape.by_columns ? left : right, gram, side, side, shape.length, 1, 0, true},
        stream);
    if (shape.sliced && tensor_group_) {
      tensor_group_->all_reduce(fmt::format("the Gram matrix of '{}'", spec.name), gram, DType::f32,
                                side * side, stream);
    }
    parts_.device.copy(polynomial, gram, bytes_of(DType::f32, side * side), stream);
    matrices_->multiply({gram, gram, neither, polynomial, side, side, side, kQuintic, kCubic, true},
                        stream);
    parts_.device.copy(next, x, bytes_of(DType::f32, spec.elements()), stream);
    matrices_->multiply({shape.by_columns ? x : polynomial, shape.by_columns ? polynomial : x,
                         neither, next, shape.rows, shape.columns, side, 1, kLinear},
                        stream);
    std::swap(x, next);
  }
  return x;
}

}  // namespace zerort
