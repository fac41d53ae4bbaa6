// Where a rank keeps each piece of each kind of state.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "device/device.hpp"
#include "memory/plan.hpp"

namespace zerort {

/// Some of a plan's pieces, end to end. A parameter whose pieces are all there is contiguous.
class Layout {
 public:
  /// `type_of` gives the type in which a piece is kept, or nothing to leave it out.
  Layout(const Plan& plan, const std::function<std::optional<DType>(const Piece&)>& type_of);

  std::int64_t bytes() const { return bytes_; }
  bool has(std::size_t piece) const { return offsets_[piece] >= 0; }
  std::int64_t offset(std::size_t piece) const { return offsets_[piece]; }

 private:
  std::vector<std::int64_t> offsets_;
  std::int64_t bytes_ = 0;
};

/// All that one rank keeps for good.
struct StateLayouts {
  StateLayouts(const ModelSpec& model, const Plan& plan);

  /// The whole weights of the resident parameters that ranks share. The same on every rank.
  Layout resident_weights;
  /// The weights that only this rank has: rank-local parameters, and its pieces of frozen ones.
  /// Trainable pieces are cast from the master as they are gathered, unless that is offloaded.
  Layout own_weights;
  /// Under `offload_param`, the pieces that would be among own_weights.
  Layout offloaded_weights;
  Layout sums;
  /// The master, and likewise each moment.
  Layout masters;
};

/// A layout with its memory.
class Store {
 public:
  Store() = default;
  Store(const Layout& layout, const Allocate& allocate)
      : layout_(&layout), buffer_(allocate(layout.bytes())) {}

  /// Null for a piece that is not here.
  template <class T = void>
  T* at(std::size_t piece) const {
    if (!layout_->has(piece)) return nullptr;
    void* address = buffer_.data() + layout_->offset(piece);
    return static_cast<T*>(address);
  }
  bool contains(const void* address) const {
    return std::less_equal<>()(data(), address) &&
           std::less<const void*>()(address, buffer_.data() + bytes());
  }
  void* data() const { return buffer_.data(); }
  std::int64_t bytes() const { return layout_->bytes(); }

 private:
  const Layout* layout_ = nullptr;
  Buffer buffer_;
};

}  // namespace zerort
