// The kernels behind comm/kernels/kernels.hpp, in the form that device/cuda/grid.hpp describes.
#pragma once

#include <bit>
#include <cstdint>

#include "comm/cuda/slices.hpp"
#include "device/cuda/grid.hpp"

namespace zerort::gpu {

/// Folds lanes that are `mask` apart. Each of the two takes `Keep` of their terms, so that every
/// shuffle carries something of use both ways.
template <class Warp, int Keep, class Terms>
ZERORT_KERNEL void fold_and_halve(Terms& terms, int mask) {
  ZERORT_UNROLL
  for (int i = 0; i < Keep; ++i) {
    typename Warp::template Each<double> given;
    Warp::each([&](int lane) {
      const double low = terms[lane].at[i];
      const double high = terms[lane].at[i + Keep];
      given[lane] = (lane & mask) != 0 ? low : high;
      terms[lane].at[i] = (lane & mask) != 0 ? high : low;
    });
    auto taken = Warp::swap(given, mask);
    Warp::each([&](int lane) { terms[lane].at[i] += taken[lane]; });
  }
}

/// fold_sum<256>() of the lanes' octets, in twelve shuffles where the plain way takes forty.
template <class Warp, class Terms>
ZERORT_KERNEL void fold_block(Terms& terms, double* result) {
  fold_and_halve<Warp, 4>(terms, 16);
  fold_and_halve<Warp, 2>(terms, 8);
  fold_and_halve<Warp, 1>(terms, 4);
  typename Warp::template Each<double> total;
  Warp::each([&](int lane) { total[lane] = terms[lane].at[0]; });
  const auto fold = [&](int mask) {
    auto taken = Warp::swap(total, mask);
    Warp::each([&](int lane) { total[lane] += taken[lane]; });
  };
  fold(2);
  fold(1);
  // The place within an octet, which folds last, has moved into the lane's top three bits.
  fold(16);
  fold(8);
  fold(4);
  Warp::each([&](int lane) {
    if (lane == 0) *result = total[lane];
  });
}

/// A host's ranks. Their FP32 terms take 64 of a thread's registers.
inline constexpr int kTermsInFlight = 8;

ZERORT_KERNEL const void* terms_of(int rank, const ReduceSlice& slice, const Inbox& inbox) {
  return rank == inbox.rank ? slice.source : inbox.mailbox(rank) + slice.staged_at;
}

template <class T, class Term>
ZERORT_KERNEL void add_octet(Octet<T>& total, const Octet<Term>& terms) {
  ZERORT_UNROLL
  for (int i = 0; i < kOctet; ++i) total.at[i] += static_cast<T>(terms.at[i]);
}

/// An octet as it lies in memory. The compiler would unpack 16-bit values as each load arrives.
template <class Term>
struct [[gnu::may_alias]] alignas(Octet<Term>) Words {
  std::uint32_t at[sizeof(Octet<Term>) / 4];
};

/// A load's latency is paid where its value is first used, so `InFlight` ranks' terms are asked for
/// before any is added. They must all be there, whole and aligned.
template <int InFlight, class Term, class T>
ZERORT_KERNEL void add_in_flights(Octet<T>& total, const ReduceSlice& slice, const Inbox& inbox,
                                  std::int64_t octet) {
  for (int first = 0; first < inbox.ranks; first += InFlight) {
    Words<Term> terms[InFlight]{};
    ZERORT_UNROLL
    for (int i = 0; i < InFlight; ++i) {
      const auto* octets = static_cast<const Words<Term>*>(terms_of(first + i, slice, inbox));
      if (first + i < inbox.ranks) terms[i] = octets[octet];
    }
    ZERORT_UNROLL
    for (int i = 0; i < InFlight; ++i) {
      if (first + i < inbox.ranks) add_octet(total, std::bit_cast<Octet<Term>>(terms[i]));
    }
  }
}

/// Adds every rank's terms to `total`, in rank order.
template <int InFlight, class Term, class T>
ZERORT_KERNEL void add_terms(Octet<T>& total, const ReduceSlice& slice, const Inbox& inbox,
                             Place place) {
  // Mailboxes are aligned, which the caller's own buffer need not be.
  const auto* own = static_cast<const Term*>(slice.source);
  if (InFlight > 1 && own != nullptr && place.is_octet(own + place.first)) {
    return add_in_flights<InFlight, Term>(total, slice, inbox, place.first / kOctet);
  }
  for (int rank = 0; rank < inbox.ranks; ++rank) {
    const void* terms = terms_of(rank, slice, inbox);
    if (terms != nullptr) add_octet(total, load<Term>(terms, place));
  }
}

template <class Warp, int InFlight>
ZERORT_KERNEL void add_floats(const ReduceSlice& slice, const Inbox& inbox, std::int64_t block) {
  const Sum& sum = slice.sum;
  const bool changes = sum.replace || slice.source != nullptr || inbox.ranks > 1;
  typename Warp::template Each<Octet<float>> totals;
  Warp::each([&](int lane) {
    const Place place(block, lane, slice.count);
    Octet<float> total{};
    if (sum.values != nullptr && !sum.replace) total = load_floats(sum.values, sum.type, place);
    if (slice.type == DType::f32) add_terms<InFlight, float>(total, slice, inbox, place);
    if (slice.type == DType::bf16) add_terms<InFlight, BFloat16>(total, slice, inbox, place);
    if (slice.type == DType::f16) add_terms<InFlight, Float16>(total, slice, inbox, place);
    if (sum.values != nullptr && changes) store_floats(total, sum.values, sum.type, place);
    totals[lane] = total;
  });
  if (sum.squares == nullptr) return;

  typename Warp::template Each<Octet<double>> squares;
  Warp::each([&](int lane) {
    squares[lane] = cast<double>(totals[lane]);
    ZERORT_UNROLL
    for (double& value : squares[lane].at) value *= value;
  });
  fold_block<Warp>(squares, sum.squares + block);
}

/// Only counts and the like have these types, so they are added one rank at a time.
template <class Warp, class T>
ZERORT_KERNEL void add_plainly(const ReduceSlice& slice, const Inbox& inbox, std::int64_t block) {
  Warp::each([&](int lane) {
    const Place place(block, lane, slice.count);
    Octet<T> total{};
    if (!slice.sum.replace) total = load<T>(slice.sum.values, place);
    add_terms<1, T>(total, slice, inbox, place);
    store(total, slice.sum.values, place);
  });
}

template <class Warp, int InFlight>
ZERORT_KERNEL void add_block(const ReduceSlice& slice, const Inbox& inbox, std::int64_t block) {
  if (is_parameter_type(slice.type)) return add_floats<Warp, InFlight>(slice, inbox, block);
  if (slice.type == DType::f64) return add_plainly<Warp, double>(slice, inbox, block);
  // Integers are added as unsigned, which wraps where signed would be undefined.
  if (slice.type == DType::i64) return add_plainly<Warp, std::uint64_t>(slice, inbox, block);
  if (slice.type == DType::i32) return add_plainly<Warp, std::uint32_t>(slice, inbox, block);
  add_plainly<Warp, std::uint8_t>(slice, inbox, block);
}

template <class T>
ZERORT_KERNEL void copy_as(const void* from, void* to, Place place) {
  store(from == nullptr ? Octet<T>{} : load<T>(from, place), to, place);
}

/// Null is zeros.
ZERORT_KERNEL void copy_octet(const void* from, void* to, DType type, Place place) {
  if (type == DType::bf16 || type == DType::f16) return copy_as<std::uint16_t>(from, to, place);
  if (type == DType::f32 || type == DType::i32) return copy_as<std::uint32_t>(from, to, place);
  if (type == DType::u8) return copy_as<std::uint8_t>(from, to, place);
  copy_as<std::uint64_t>(from, to, place);
}

template <class Warp>
ZERORT_KERNEL void convert_block(const ConvertTask& task, std::int64_t block) {
  Warp::each([&](int lane) {
    const Place place(block, lane, task.count);
    if (task.from_type == task.to_type && task.scale == 1) {
      if (task.from != task.to) copy_octet(task.from, task.to, task.to_type, place);
      return;
    }
    Octet<float> values = load_floats(task.from, task.from_type, place);
    ZERORT_UNROLL
    for (float& value : values.at) value *= task.scale;
    store_floats(values, task.to, task.to_type, place);
  });
}

/// Adds this rank's terms and those in its inbox, and takes the squares while it has the sum. A
/// rank alone has one term in flight, which leaves registers for more warps.
template <int InFlight>
struct SumKernel {
  Batch<ReduceSlice> batch;
  Inbox inbox;

  ZERORT_ARITHMETIC std::int64_t blocks() const { return batch.blocks(); }
  template <class Warp>
  ZERORT_KERNEL void run(std::int64_t block) const {
    const ReduceSlice& slice = batch.find(block);
    add_block<Warp, InFlight>(slice, inbox, block);
  }
};

/// ConvertTasks that differ only in evenly spaced addresses. Packing a tensor's pieces for their
/// owners is then one task, however many ranks there are.
struct ConvertRows {
  const void* from;
  void* to;
  std::int64_t count;        ///< Of all the rows, each in whole blocks.
  std::int64_t length;       ///< Of one.
  std::int32_t from_stride;  ///< In bytes.
  std::int32_t to_stride;
  float scale;
  DType from_type;
  DType to_type;
};

struct ConvertKernel {
  Batch<ConvertRows> batch;

  ZERORT_ARITHMETIC std::int64_t blocks() const { return batch.blocks(); }
  template <class Warp>
  ZERORT_KERNEL void run(std::int64_t block) const {
    const ConvertRows& rows = batch.find(block);
    const std::int64_t row_blocks = blocks_in(rows.length);
    const std::int64_t row = block < row_blocks ? 0 : block / row_blocks;
    convert_block<Warp>({static_cast<const std::byte*>(rows.from) + row * rows.from_stride,
                         rows.from_type, static_cast<std::byte*>(rows.to) + row * rows.to_stride,
                         rows.to_type, rows.length, rows.scale},
                        block - row * row_blocks);
  }
};

/// Nearly all terms fall into the same few bins, where atomics would queue. So each lane reads all
/// of its warp's terms, and keeps the bins that have its number in registers.
struct ExactSumKernel {
  static constexpr std::int64_t kTermsForWarp = 64;
  static constexpr int kBinsForLane = static_cast<int>(divide_up(ExactSum::kBins, kLanes));

  const double* terms;
  std::int64_t count;
  ExactSum* sum;

  ZERORT_ARITHMETIC std::int64_t blocks() const { return divide_up(count, kTermsForWarp); }
  template <class Warp>
  ZERORT_KERNEL void run(std::int64_t block) const {
    const std::int64_t first = block * kTermsForWarp;
    const std::int64_t last = first + kTermsForWarp < count ? first + kTermsForWarp : count;
    Warp::each([&](int lane) {
      std::int64_t mine[kBinsForLane] = {};
      for (std::int64_t term = first; term < last; ++term) {
        ExactSum::split(std::bit_cast<std::uint64_t>(terms[term]), [&](int bin, std::int64_t part) {
          ZERORT_UNROLL
          for (int i = 0; i < kBinsForLane; ++i) mine[i] += bin == i * kLanes + lane ? part : 0;
        });
      }
      ZERORT_UNROLL
      for (int i = 0; i < kBinsForLane; ++i) {
        if (mine[i] != 0) Warp::add(&sum->bins[i * kLanes + lane], mine[i]);
      }
    });
  }
};

}  // namespace zerort::gpu
