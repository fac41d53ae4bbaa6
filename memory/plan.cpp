#include "memory/plan.hpp"

#include <algorithm>
#include <tuple>

#include "base/blocks.hpp"

namespace zerort {
namespace {

std::int64_t choose_bucket(std::int64_t upper_bound, DeviceKind device, int ranks) {
  // On the CPU, a gradient is still in cache when its bucket is added. A GPU's links need more
  // to reach their speed, and so does each rank of a large job.
  const std::int64_t suited = std::max<std::int64_t>(device == DeviceKind::cpu ? 1 << 20 : 16 << 20,
                                                     std::int64_t{ranks} << 16);
  return round_up(std::clamp<std::int64_t>(upper_bound, 1, suited), kBlock * ranks);
}

void extend(IndexRange& range, std::size_t index) {
  if (range.size() == 0) range.first = index;
  range.last = index + 1;
}

}  // namespace

Plan::Plan(const ModelSpec& model, const ZeroSettings& zero, DeviceKind device,
           const Groups& groups)
    : groups_(groups),
      flat_(device != DeviceKind::cpu),
      bucket_elements_(choose_bucket(zero.reduce_bucket_size, device, groups.data.size)),
      parameters_(model.parameters.size()) {
  if (groups.weights) choose_residents(model, zero);
  for (std::size_t unit = model.units.size(); unit-- > 0;) plan_unit(model, unit);
  choose_buckets(model);
}

void Plan::choose_buckets(const ModelSpec& model) {
  buckets_.clear();
  largest_share_ = 0;
  for (ParameterPlan& parameter : parameters_) parameter.buckets = {};
  for (const Cut& cut : cuts_) {
    Bucket bucket{cut.pieces, cut.flat_tensors};
    for (const Piece& piece : std::span(pieces_).subspan(cut.pieces.first, cut.pieces.size())) {
      if (!model.parameters[piece.parameter].trainable()) {
        bucket.flat_tensors = {};
        continue;
      }
      IndexRange& own = parameters_[piece.parameter].buckets;
      if (own.last != buckets_.size() + 1) bucket.parameters.push_back(piece.parameter);
      extend(own, buckets_.size());
      bucket.elements += piece.count;
    }
    if (bucket.parameters.empty()) continue;
    largest_share_ =
        std::max(largest_share_, std::min(cut.share, bucket_elements_ / groups_.data.size));
    buckets_.push_back(std::move(bucket));
  }
}

IndexRange Plan::pieces_of(std::size_t parameter, std::int64_t first, std::int64_t count) const {
  const IndexRange all = pieces_of(parameter);
  const auto own = std::span(pieces_).subspan(all.first, all.size());
  return {
      all.first + (std::ranges::upper_bound(own, first, {}, &Piece::end) - own.begin()),
      all.first + (std::ranges::lower_bound(own, first + count, {}, &Piece::offset) - own.begin())};
}

void Plan::choose_residents(const ModelSpec& model, const ZeroSettings& zero) {
  std::int64_t room = zero.model_persistence_threshold;
  for (std::size_t unit = 0; unit < model.units.size(); ++unit) {
    for (const std::size_t index : model.units[unit].parameters) {
      const ParameterSpec& parameter = model.parameters[index];
      if (parameter.local() || parameter.units.front() != unit) continue;
      parameters_[index].resident =
          parameter.elements() <= std::min(zero.param_persistence_threshold, room);
      if (parameters_[index].resident) room -= parameter.elements();
    }
  }
}

void Plan::plan_unit(const ModelSpec& model, std::size_t unit) {
  std::vector<std::size_t> trainable;
  std::vector<std::size_t> frozen;
  std::vector<std::size_t> tied;
  const std::vector<std::size_t>& members = model.units[unit].parameters;
  for (auto index = members.rbegin(); index != members.rend(); ++index) {
    const ParameterSpec& parameter = model.parameters[*index];
    if (parameter.units.front() != unit || parameter.elements() == 0) continue;
    if (parameter.local()) {
      add_piece({*index, 0, parameter.elements(), groups_.data.rank});
    } else if (parameter.units.size() > 1) {
      tied.push_back(*index);
    } else {
      (parameter.trainable() ? trainable : frozen).push_back(*index);
    }
  }
  cut(model, trainable);
  cut(model, frozen);
  // A tied gradient comes late, and would hold up whatever shared its bucket.
  for (const std::size_t index : tied) cut(model, {index});
}

// Small parameters gather in a bucket. One that overflows it also ends its own last bucket, so that
// a large gradient never waits for the next.
void Plan::cut(const ModelSpec& model, std::vector<std::size_t> parameters) {
  const auto type_of = [&](std::size_t index) { return model.parameters[index].type(); };
  if (flat_) {
    // The wider type is that of a few small tensors, for which the others should not wait.
    std::ranges::stable_sort(parameters, {}, [&](std::size_t index) {
      return std::tuple(size_of(type_of(index)), type_of(index), resident(index));
    });
  }
  // A unit's weights are gathered as one flat tensor, and their owners must own their gradients.
  const std::int64_t capacity = flat_ && groups_.weights ? INT64_MAX : bucket_elements_;
  std::vector<Span> spans;
  std::int64_t room = capacity;
  const auto end_bucket = [&] {
    if (!spans.empty()) add_cut(model, spans);
    spans.clear();
    room = capacity;
  };
  for (const std::size_t index : parameters) {
    if (flat_ && !spans.empty() && type_of(spans.back().parameter) != type_of(index)) end_bucket();
    const std::int64_t elements = model.parameters[index].elements();
    for (std::int64_t offset = 0; offset < elements;) {
      const std::int64_t count = std::min(elements - offset, room);
      spans.push_back({index, offset, count});
      room -= round_up(count, kBlock);
      if (room == 0 || offset > 0) end_bucket();
      offset += count;
    }
  }
  end_bucket();
}

void Plan::add_cut(const ModelSpec& model, std::span<const Span> spans) {
  const ParameterSpec& first = model.parameters[spans.front().parameter];
  const std::size_t first_piece = pieces_.size();
  const std::size_t first_flat_tensor = flat_tensors_.size();
  std::int64_t share = 0;
  if (flat_) {
    // Resident weights are gathered at another time, and to another place.
    const auto residents =
        std::ranges::find_if(spans, [&](const Span& span) { return resident(span.parameter); });
    share += share_equally({spans.begin(), residents}, first.type());
    share += share_equally({residents, spans.end()}, first.type());
  } else {
    share = share_in_turn(spans, first.trainable());
  }
  cuts_.push_back(
      {{first_piece, pieces_.size()}, {first_flat_tensor, flat_tensors_.size()}, share});
}

// The odd blocks go round, so no rank ends up with more than one extra.
std::int64_t Plan::share_in_turn(std::span<const Span> spans, bool trainable) {
  const int ranks = groups_.data.size;
  const std::int64_t blocks = blocks_of(spans);
  std::int64_t& turn = turns_[trainable ? 1 : 0];
  assign_owners(spans, [&](int rank) {
    const bool odd = (rank - turn + ranks) % ranks < blocks % ranks;
    return (blocks / ranks + (odd ? 1 : 0)) * kBlock;
  });
  turn = (turn + blocks) % ranks;
  return divide_up(blocks, ranks) * kBlock;
}

// The last ranks' shards end in padding, or are nothing else.
std::int64_t Plan::share_equally(std::span<const Span> spans, DType type) {
  if (spans.empty()) return 0;
  const std::int64_t blocks = blocks_of(spans);
  const std::int64_t shard = divide_up(blocks, groups_.data.size) * kBlock;
  const std::size_t first = pieces_.size();
  assign_owners(spans, [&](int /*rank*/) { return shard; });
  for (Piece& piece : std::span(pieces_).subspan(first)) {
    piece.padding = round_up(piece.count, kBlock) - piece.count;
  }
  pieces_.back().padding += shard * groups_.data.size - blocks * kBlock;
  for (const Span& span : spans) {
    extend(parameters_[span.parameter].flat_tensors, flat_tensors_.size());
  }
  flat_tensors_.push_back({{first, pieces_.size()}, type, shard});
  return shard;
}

// Each rank gets a run of blocks.
template <class ShareOf>
void Plan::assign_owners(std::span<const Span> spans, const ShareOf& share_of) {
  int owner = 0;
  std::int64_t room = share_of(owner);
  for (const Span& span : spans) {
    for (std::int64_t done = 0; done < span.count;) {
      while (room == 0) room = share_of(++owner);
      const std::int64_t count = std::min(span.count - done, room);
      add_piece({span.parameter, span.offset + done, count, owner});
      room -= round_up(count, kBlock);
      done += count;
    }
  }
}

std::int64_t Plan::blocks_of(std::span<const Span> spans) {
  std::int64_t blocks = 0;
  for (const Span& span : spans) blocks += blocks_in(span.count);
  return blocks;
}

void Plan::add_piece(const Piece& piece) {
  extend(parameters_[piece.parameter].pieces, pieces_.size());
  pieces_.push_back(piece);
}

}  // namespace zerort
