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
  const Octet<Word> rests = cast<Word>(Octet(at.of(at.in<std::int8_t[kBlock]>(data))));
  ZERORT_UNROLL
  for (int i = 0; i < kOctet; ++i)
    masters.at[i] = codes::from_bits(codes::compact::decode({upper.at[i], rests.at[i]}));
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
                                 : rounding.nearest()
                                     ? codes::compact::encode_nearest(master)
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

/// `squares` are the second moment's values, or zeros where the first is not measured by them.
ZERORT_KERNEL Octet<float> load_moments(void* data, Encoding encoding, const Octet<float>& squares,
                                        const LaneOfBlock& at) {
  if (encoding.plain()) return load<float>(data, at.place);
  auto& block = at.in<MomentBlock>(data);
  const Octet<std::uint8_t> stored = at.of(block.codes);
  const BlockScale scale = block.scale;
  Octet<float> moments;
  ZERORT_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    moments.at[i] =
        encoding.kind == Kind::squares
            ? codes::from_bits(codes::squares::decode(Word{stored.at[i]}, scale))
            : codes::linear::decode(stored.at[i], scale,
                                    codes::squares::root_of(codes::bits_of(squares.at[i])));
  }
  return moments;
}

/// Leaves each lane with the greatest of the warp's.
template <class Warp, class Words>
ZERORT_KERNEL void spread_greatest(Words& words) {
  ZERORT_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) {
    auto others = Warp::swap(words, mask);
    Warp::each([&](int lane) { words[lane] = codes::greater(words[lane], others[lane]); });
  }
}

/// The whole warp's. Leaves `moments` as load_moments() would give them, if they are squares.
template <class Warp, class Octets>
ZERORT_KERNEL void store_moments(Octets& moments, void* data, Encoding encoding, Octets& squares,
                                 Rounding rounding, std::int64_t block, std::int64_t count) {
  if (encoding.plain())
    return Warp::each([&](int lane) { store(moments[lane], data, Place(block, lane, count)); });
  const bool are_squares = encoding.kind == Kind::squares;
  typename Warp::template Each<Octet<Word>> words;
  typename Warp::template Each<Word> most;
  typename Warp::template Each<Word> minus_least;  // Its greatest is the least but zero.
  Warp::each([&](int lane) {
    const Place place(block, lane, count);
    most[lane] = minus_least[lane] = 0;
    ZERORT_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      const float moment = i < place.count ? moments[lane].at[i] : 0;
      const Word word = words[lane].at[i] =
          are_squares ? codes::squares::magnitude_of(moment)
                      : codes::linear::ratio_of(
                            moment, codes::squares::root_of(codes::bits_of(squares[lane].at[i])));
      most[lane] = codes::greater(most[lane], word & codes::kMagnitude);
      minus_least[lane] = codes::greater(minus_least[lane], 0 - word);
    }
  });
  spread_greatest<Warp>(most);
  if (are_squares) spread_greatest<Warp>(minus_least);

  Warp::each([&](int lane) {
    const LaneOfBlock at(block, lane, count);
    const BlockScale scale = are_squares
                                 ? codes::squares::scale_for(0 - minus_least[lane], most[lane])
                                 : codes::linear::scale_for(most[lane]);
    Octet<Word>& mine = words[lane];
    ZERORT_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if (are_squares) {
        mine.at[i] = codes::squares::encode(mine.at[i], scale, at.noise(rounding, i));
        moments[lane].at[i] = codes::from_bits(codes::squares::decode(mine.at[i], scale));
      } else {
        mine.at[i] = codes::linear::encode(mine.at[i], scale, at.noise(rounding.independent(), i));
      }
    }
    auto& stored = at.in<MomentBlock>(data);
    at.of(stored.codes) = cast<std::uint8_t>(mine);
    if (lane == 0) stored.scale = scale;
  });
}

}  // namespace zerort::gpu
