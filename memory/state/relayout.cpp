// Moving state when parameters are frozen or unfrozen. Every piece keeps its owner, so it is local.
#include <algorithm>
#include <utility>

#include "memory/state/model_state.hpp"

namespace zerort {

ModelState ModelState::laid_out_anew(std::span<const std::size_t> changed, Medium sums,
                                     const Allocator& allocator) const {
  ModelState next = *this;
  next.last_first_moment_ = {};
  next.options_.offload.sums = sums;
  next.layouts_ = std::make_shared<StateLayouts>(model_, plan_, next.options_, layouts_.get());
  next.stores_[kSums] = {};
  next.allocate_weights(allocator);
  next.allocate_moments(allocator);
  for (std::size_t kind = 0; kind < kStoredKinds + model_.states.size(); ++kind) {
    next.copy_unchanged(*this, static_cast<Stored>(kind));
  }
  device_.synchronize(stream_);

  // A new master comes from the weights, and weights that were only cast come from the old master.
  std::vector<float> window(kCachedElements);
  for (const std::size_t parameter : changed) {
    for (const std::size_t index : plan_.pieces_of(parameter)) {
      const Piece& piece = plan_.pieces()[index];
      for (std::int64_t done = 0; plan_.holds_state(piece) && done < piece.count;
           done += kCachedElements) {
        const auto values = std::span(window).first(std::min(kCachedElements, piece.count - done));
        read(Stored::master, parameter, piece.offset + done, values);
        next.write(Stored::master, parameter, piece.offset + done, values);
      }
    }
  }
  return next;
}

void ModelState::adopt(ModelState other) {
  forget_fetched();
  options_ = std::move(other.options_);
  layouts_ = std::move(other.layouts_);
  stores_ = std::move(other.stores_);
  last_first_moment_ = {};
}

std::int64_t ModelState::host_bytes_to_move() const {
  const StateLayouts next(model_, plan_, options_, layouts_.get());
  std::int64_t bytes = 0;
  const auto count = [&](std::size_t store, const Layout& layout) {
    const auto& [held, place] = stores_[store];
    if (place && place->reachable_from(Side::host) && *held != layout) bytes += held->bytes();
  };
  count(kOwn, next.own_weights);
  count(kOffloaded, next.offloaded_weights);
  count(kMasters, next.masters);
  for (int i = 0; i < moments(); ++i) count(kMoments + i, next.moments[i]);
  for (std::size_t store = kCallers; store < stores_.size(); ++store)
    count(store, next.callers_state);
  return bytes;
}

void ModelState::copy_unchanged(const ModelState& earlier, Stored kind) {
  for (const Store& store : stores_of(kind)) {
    const std::size_t slot = &store - stores_.data();
    const bool is_new = slot >= earlier.stores_.size();
    if (!store.place || (!is_new && store.place == earlier.stores_[slot].place)) continue;
    store.place->zero(store.layout->bytes(), stream_);
    for (std::size_t piece = 0; !is_new && piece < plan_.pieces().size(); ++piece) {
      const Location from = store.layout->has(piece) ? earlier.locate(kind, piece) : Location{};
      if (from.place != nullptr)
        copy_piece(from, locate_in(store, piece, 0), plan_.pieces()[piece].count);
    }
  }
}

void ModelState::copy_piece(const Location& from, const Location& to, std::int64_t count) const {
  const std::int64_t bytes = from.encoding.bytes(count);
  if (from.place->medium() != Medium::disk && to.place->medium() != Medium::disk)
    return to.place->write(to.offset, bytes, from.place->address(from.offset), stream_);
  std::vector<std::byte> window(std::min<std::int64_t>(bytes, 4 << 20));
  for (std::int64_t done = 0; done < bytes; done += std::ssize(window)) {
    const std::int64_t length = std::min(std::ssize(window), bytes - done);
    from.place->read(from.offset + done, length, window.data(), stream_);
    device_.synchronize(stream_);
    to.place->write(to.offset + done, length, window.data(), stream_);
    device_.synchronize(stream_);
  }
}

}  // namespace zerort
