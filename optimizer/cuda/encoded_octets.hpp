// A lane's eight values of a master or a moment, in any encoding. A warp takes each branch as one.
#pragma once

#include "device/cuda/grid.hpp"
#include "memory/state/codes.hpp"

namespace zerort::gpu {

using codes::Word;
using Kind = Encoding::Kind;

/// A lane's part of a block. Encoded blocks are whole even where the task ends, and get zeros
/// there.
struct LaneOfBlock {
  std::int64_t block;
  int lane;
  Place place;

  ZERORT_KERNEL LaneOfBlock(std::int64_t in_block, int in_lane, std::int64_t count)
      : block(in_block), lane(in_lane), place(in_block, in_lane, count) {}

  template <class Block>
  ZERORT_KERNEL Block& in(void* blocks) const {
    return static_cast<Block*>(blocks)[block];
  }
  template <class T>
  ZERORT_KERNEL Octet<T>& of(T* values) const {
    return reinterpret_cast<Octet<T>*>(values)[lane];
  }
  ZERORT_KERNEL Word noise(Rounding rounding, int i) const {
    return rounding.noise(block * kBlock + lane * kOctet + i);
  }
};

ZERORT_KERNEL Octet<float> load_masters(void* data, Encoding encoding, const void* weights,
                                        const LaneOfBlock& at) {
  if (encoding.plain()) return load<float>(data, at.place);
  const Octet<Word> upper = cast<Word>(load<std::uint16_t>(weights, at.place));
  Octet<float> masters;
  if (encoding.kind == Kind::split_master) {
    auto& block = at.in<SplitBlock>(data);
    const Octet<Word> rests = cast<Word>(Octet(at.of(block.low_halves)));
    const Word flags = block.flags[at.lane];
    ZERORT_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      masters.at[i] =
          codes::from_bits(codes::split::decode({upper.at[i], rests.at[i]}, (flags >> i & 1) != 0));
    }
    return masters;
  }
  const Octet<std::int8_t> rests = at.of(at.in<std::int8_t[kBlock]>(data));
  ZERORT_UNROLL
  for (int i = 0; i < kOctet; ++i)
    masters.at[i] =
        codes::from_bits(codes::compact::decode({upper.at[i], static_cast<Word>(rests.at[i])}));
  return masters;
}

/// Not for plain ones.
ZERORT_KERNEL void store_masters(const Octet<float>& masters, void* data, Encoding encoding,
                                 void* weights, Rounding rounding, const LaneOfBlock& at) {
  const bool split = encoding.kind == Kind::split_master;
  Octet<Word> upper;
  Octet<Word> rests;
  Word flags = 0;
  ZERORT_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    const Word master = i < at.place.count ? codes::bits_of(masters.at[i]) : 0;
    bool flag = false;
    const codes::Halves halves = split ? codes::split::encode(master, flag)
                                       : codes::compact::encode(master, at.noise(rounding, i));
    upper.at[i] = halves.weight;
    rests.at[i] = halves.rest;
    flags |= (flag ? 1U : 0U) << i;
  }
  store(cast<std::uint16_t>(upper), weights, at.place);
  if (split) {
    auto& block = at.in<SplitBlock>(data);
    at.of(block.low_halves) = cast<std::int16_t>(rests);
    block.flags[at.lane] = static_cast<std::uint8_t>(flags);
  } else {
    at.of(at.in<std::int8_t[kBlock]>(data)) = cast<std::int8_t>(rests);
  }
}

ZERORT_KERNEL float root_at(const Octet<float>& squares, int i) {
  return codes::squares::root_of(codes::bits_of(squares.at[i]));
}

/// `squares` are the second moment's values, for a first that is measured by them.
ZERORT_KERNEL Octet<float> load_moments(void* data, Encoding encoding, const Octet<float>& squares,
                                        const LaneOfBlock& at) {
  if (encoding.plain()) return load<float>(data, at.place);
  auto& block = at.in<MomentBlock>(data);
  const Octet<std::uint8_t> stored = at.of(block.codes);
  const BlockScale scale = block.scale;
  Octet<float> moments;
  ZERORT_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    if (encoding.kind == Kind::squares) {
      moments.at[i] = codes::from_bits(codes::squares::decode(stored.at[i], scale));
    } else if (encoding.kind == Kind::signed_moment) {
      moments.at[i] = codes::small_float::decode(stored.at[i], scale);
    } else {
      moments.at[i] = codes::linear::decode(stored.at[i], scale, root_at(squares, i));
    }
  }
  return moments;
}

/// What `combine` makes of `term(lane, i)` over the whole block, in every lane.
template <class Warp, class Term, class Combine>
ZERORT_KERNEL Word over_block(const Term& term, const Combine& combine) {
  typename Warp::template Each<Word> words;
  Warp::each([&](int lane) {
    words[lane] = 0;
    ZERORT_UNROLL
    for (int i = 0; i < kOctet; ++i) words[lane] = combine(words[lane], term(lane, i));
  });
  ZERORT_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) {
    auto others = Warp::swap(words, mask);
    Warp::each([&](int lane) { words[lane] = combine(words[lane], others[lane]); });
  }
  return words[0];
}

/// The whole warp's. Leaves `moments` as load_moments() would give them, if they are squares.
template <class Warp, class Octets>
ZERORT_KERNEL void store_moments(Octets& moments, void* data, Encoding encoding, Octets& squares,
                                 Rounding rounding, std::int64_t block, std::int64_t count) {
  if (encoding.plain())
    return Warp::each([&](int lane) { store(moments[lane], data, Place(block, lane, count)); });
  const auto value = [&](int lane, int i) {
    return i < Place(block, lane, count).count ? moments[lane].at[i] : 0.0F;
  };
  const auto greatest = [](const auto& term) {
    return over_block<Warp>(term, [](Word a, Word b) { return codes::greater(a, b); });
  };
  const auto store_codes = [&](BlockScale scale, Rounding chosen, const auto& code_of) {
    Warp::each([&](int lane) {
      const LaneOfBlock at(block, lane, count);
      Octet<Word> made;
      ZERORT_UNROLL
      for (int i = 0; i < kOctet; ++i) made.at[i] = code_of(lane, i, at.noise(chosen, i));
      auto& stored = at.in<MomentBlock>(data);
      at.of(stored.codes) = cast<std::uint8_t>(made);
      if (lane == 0) stored.scale = scale;
    });
  };

  if (encoding.kind == Kind::squares) {
    const auto magnitude = [&](int lane, int i) {
      return codes::squares::magnitude_of(value(lane, i));
    };
    const Word least = 0 - greatest([&](int lane, int i) { return 0 - magnitude(lane, i); });
    const BlockScale scale = codes::squares::scale_for(least, greatest(magnitude));
    store_codes(scale, rounding, [&](int lane, int i, Word noise) {
      const Word code = codes::squares::encode(magnitude(lane, i), scale, noise);
      moments[lane].at[i] = codes::from_bits(codes::squares::decode(code, scale));
      return code;
    });
  } else if (encoding.kind == Kind::signed_moment) {
    const auto magnitude = [&](int lane, int i) {
      return codes::small_float::magnitude_of(value(lane, i));
    };
    const Word most = greatest(magnitude);
    const Word tally = over_block<Warp>(
        [&](int lane, int i) { return codes::small_float::tally_of(magnitude(lane, i)); },
        [](Word a, Word b) { return a + b; });
    const BlockScale scale =
        codes::small_float::scale_for(most, codes::small_float::shift_for(most, tally));
    store_codes(scale, rounding.random(), [&](int lane, int i, Word noise) {
      return codes::small_float::encode(value(lane, i), scale, noise);
    });
  } else {
    const auto ratio = [&](int lane, int i) {
      return codes::linear::ratio_of(value(lane, i), root_at(squares[lane], i));
    };
    const BlockScale scale = codes::linear::scale_for(
        greatest([&](int lane, int i) { return ratio(lane, i) & codes::kMagnitude; }));
    store_codes(scale, rounding.random(), [&](int lane, int i, Word noise) {
      return codes::linear::encode(ratio(lane, i), scale, noise);
    });
  }
}

}  // namespace zerort::gpu
