#include "optimizer/orthogonalizer.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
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
    return muon_takes(parameter) && MatrixShape(parameter).sliced;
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
  const int rank = parts_.plan.groups().data.rank;
  Communicator& communicator = parts_.connections.communicator(parts_.plan.groups().data);
  const std::string& name = parts_.model.parameters[round.front().parameter].name;
  std::vector<GatherPiece> pieces = pieces_for_workers(round);
  communicator.all_gather(fmt::format("Muon's gather of matrices (from '{}')", name), pieces,
                          stream);

  const float* result = rank < std::ssize(round) ? iterate(round[rank], stream) : nullptr;

  // Each piece goes back the way that it came, or to every rank if all keep the state.
  for (GatherPiece& piece : pieces) {
    const int holder = parts_.plan.groups().state ? piece.owner : kEveryone;
    void* sum = holder == rank || holder == kEveryone ? const_cast<void*>(piece.source) : nullptr;
    const float* part = piece.receiver == rank
                            ? result + (static_cast<float*>(piece.destination) - values_)
                            : nullptr;
    piece = {piece.receiver, DType::f32, piece.count, sum, part, DType::f32, holder};
  }
  // A host's pieces then lie together, and travel as one message.
  std::ranges::stable_sort(pieces, {}, &GatherPiece::receiver);
  communicator.all_gather(fmt::format("Muon's return of matrices (from '{}')", name),
                          std::move(pieces), stream);
}

std::vector<GatherPiece> Orthogonalizer::pieces_for_workers(std::span<const Matrix> round) const {
  const Plan& plan = parts_.plan;
  std::vector<GatherPiece> pieces;
  for (int worker = 0; worker < std::ssize(round); ++worker) {
    const auto add = [&](int owner, std::size_t index, std::int64_t count) {
      void* to =
          worker == plan.groups().data.rank ? values_ + plan.pieces()[index].offset : nullptr;
      pieces.push_back({owner, DType::f32, count, to, parts_.state.sum(index), DType::f32, worker});
    };
    const std::size_t parameter = round[worker].parameter;
    if (!plan.groups().state) {
      // The worker has the whole matrix already.
      add(worker, plan.pieces_of(parameter).first, parts_.model.parameters[parameter].elements());
      continue;
    }
    for (const std::size_t index : plan.pieces_of(parameter)) {
      add(plan.pieces()[index].owner, index, plan.pieces()[index].count);
    }
  }
  return pieces;
}

void Orthogonalizer::run_alone(const Matrix& matrix, Stream stream) {
  void* sum = parts_.state.sum(parts_.plan.pieces_of(matrix.parameter).first);
  const std::int64_t size =
      bytes_of(DType::f32, parts_.model.parameters[matrix.parameter].elements());
  parts_.device.copy(values_, sum, size, stream);
  parts_.device.copy(sum, iterate(matrix, stream), size, stream);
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
