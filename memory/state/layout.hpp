// Which pieces of each kind of state a rank keeps, and in what encoding.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "memory/plan.hpp"
#include "memory/state/encoding.hpp"

namespace zerort {

inline constexpr int kMostMoments = 2;

/// What an update rule keeps beside a master.
struct Moments {
  int count = 0;
  bool last_is_squares = false;
};

/// Where each kind of state is kept. On the CPU none is Medium::host.
struct Offload {
  Medium optimizer = Medium::device;  ///< Masters, moments and the caller's states.
  Medium weights = Medium::device;    ///< Stage 3's shards.
  Medium sums = Medium::device;
  /// Whether the update runs on the host beside a GPU.
  bool host_updates = false;
  std::string optimizer_path;  ///< The sums' too.
  std::string weights_path;
};

struct StateOptions {
  /// The most that any parameter's rule keeps. All have room for as many.
  int moments = 0;
  std::function<Moments(const ParameterSpec&)> moments_of;
  bool compact = false;
  /// If so, the ranks that shard the weights can read each other's.
  bool on_one_cpu_host = false;
  Offload offload;
};

/// Some of a plan's pieces, end to end. In memory, a parameter whose pieces are all there is
/// contiguous. On disk each piece starts a page.
class Layout {
 public:
  using EncodingOf = std::function<Encoding(const ParameterSpec&)>;
  using Keeps = std::function<bool(const Piece&, const ParameterSpec&)>;
  Layout() = default;
  /// `flat` leaves room for the padding of flat tensors, which `keeps` must then keep whole.
  Layout(const ModelSpec& model, const Plan& plan, Medium medium, const EncodingOf& encoding_of,
         const Keeps& keeps, bool flat = false);

  Medium medium() const { return medium_; }
  std::int64_t bytes() const { return bytes_; }
  bool has(std::size_t piece) const { return offsets_[piece] >= 0; }
  std::int64_t offset(std::size_t piece) const { return offsets_[piece]; }
  Encoding encoding(std::size_t parameter) const { return encodings_[parameter]; }
  bool operator==(const Layout&) const = default;

 private:
  Medium medium_ = Medium::device;
  std::vector<Encoding> encodings_;
  std::vector<std::int64_t> offsets_;
  std::int64_t bytes_ = 0;
};

struct StateLayouts {
  /// With `earlier` ones, whole_weights stay as they are there.
  StateLayouts(const ModelSpec& model, const Plan& plan, const StateOptions& options = {},
               const StateLayouts* earlier = nullptr);

  /// Whether stage 3 reads all weights where they lie, among whole_weights.
  bool gathers_in_place = false;
  /// Of the resident parameters that ranks share. The same on every rank.
  Layout whole_weights;
  /// Of rank-local parameters. The caller has their addresses, so freezing must not move them.
  Layout local_weights;
  /// Stage 3's shards. There is none where a gather can cast it from a whole master on the device.
  Layout own_weights;
  /// Under `offload_param`, the shards that would be among own_weights.
  Layout offloaded_weights;
  /// This rank's part of its group's copy of the weights, where the groups have copies.
  Layout group_weights;
  Layout sums;
  /// What the weights do not hold of the masters, which for FP32 weights may be nothing.
  Layout masters;
  std::array<Layout, kMostMoments> moments;
  /// Of each state of the caller's own.
  Layout callers_state;
};

}  // namespace zerort
