// A vector of floats for the instruction set that Highway is compiling for, with loads and stores
// that round as <zerort/numbers.hpp> does. Included once for each set, hence the toggled guard.
#if defined(ZERORT_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ZERORT_LANES_INL
#undef ZERORT_LANES_INL
#else
#define ZERORT_LANES_INL
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <bit>
#include <cstdint>

#include "zerort/numbers.hpp"

HWY_BEFORE_NAMESPACE();
namespace zerort::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using BitsTag = hn::RebindToUnsigned<FloatTag>;
using HalfBitsTag = hn::Rebind<std::uint16_t, FloatTag>;
using Bits = hn::Vec<BitsTag>;
constexpr std::int64_t kLanes = hn::MaxLanes(FloatTag());

/// Stands in for `float` in arithmetic that is written once. Highway's own operators must be
/// inlined, which a template from outside its target region cannot ask for; these need not be.
struct Lanes {
  Lanes() : vector(hn::Zero(FloatTag())) {}
  Lanes(float value) : vector(hn::Set(FloatTag(), value)) {}
  explicit Lanes(hn::Vec<FloatTag> values) : vector(values) {}
  // Not trivial, so that it is passed alike with and without wide registers.
  Lanes(const Lanes& other) : vector(other.vector) {}
  Lanes& operator=(const Lanes&) = default;

  hn::Vec<FloatTag> vector;
};

// No MulAdd: it fuses on some targets only.
inline Lanes operator+(const Lanes& a, const Lanes& b) { return Lanes(a.vector + b.vector); }
inline Lanes operator-(const Lanes& a, const Lanes& b) { return Lanes(a.vector - b.vector); }
inline Lanes operator*(const Lanes& a, const Lanes& b) { return Lanes(a.vector * b.vector); }
inline Lanes operator/(const Lanes& a, const Lanes& b) { return Lanes(a.vector / b.vector); }
inline Lanes sqrt(const Lanes& a) { return Lanes(hn::Sqrt(a.vector)); }
inline Lanes sign_of(const Lanes& a) {
  const auto zero = Lanes().vector;
  const auto one = Lanes(1).vector;
  return Lanes(hn::IfThenElseZero(a.vector > zero, one) - hn::IfThenElseZero(a.vector < zero, one));
}

inline Bits splat(std::uint32_t bits) { return hn::Set(BitsTag(), bits); }
inline Bits bits_of(const Lanes& values) { return hn::BitCast(BitsTag(), values.vector); }
inline Lanes from_bits(Bits bits) { return Lanes(hn::BitCast(FloatTag(), bits)); }

/// `then` where `magnitude` is above `limit`. Both are below 2^31, so a signed compare serves.
inline Bits if_above(Bits magnitude, std::uint32_t limit, Bits then, Bits otherwise) {
  const hn::RebindToSigned<BitsTag> tag;
  const auto above = hn::BitCast(tag, magnitude) > hn::BitCast(tag, splat(limit));
  return hn::IfThenElse(hn::RebindMask(BitsTag(), above), then, otherwise);
}

inline Bits load_halves(const void* from) {
  return hn::PromoteTo(BitsTag(),
                       hn::LoadU(HalfBitsTag(), static_cast<const std::uint16_t*>(from)));
}

inline void store_halves(Bits bits, void* to) {
  const auto halves = hn::DemoteTo(HalfBitsTag(), hn::BitCast(hn::RebindToSigned<BitsTag>(), bits));
  hn::StoreU(halves, HalfBitsTag(), static_cast<std::uint16_t*>(to));
}

inline Lanes load(const float* from) { return Lanes(hn::LoadU(FloatTag(), from)); }

inline void store(const Lanes& values, float* to) { hn::StoreU(values.vector, FloatTag(), to); }

inline Lanes load(const BFloat16* from) { return from_bits(hn::ShiftLeft<16>(load_halves(from))); }

// Highway's own conversions to 16 bits truncate on some targets.
inline void store(const Lanes& values, BFloat16* to) {
  const Bits wide = bits_of(values);
  const Bits odd = hn::ShiftRight<16>(wide) & splat(1);
  const Bits rounded = hn::ShiftRight<16>(wide + splat(0x7FFF) + odd);
  store_halves(if_above(wide & splat(0x7FFFFFFF), 0x7F800000, splat(0x7FC0), rounded), to);
}

constexpr std::uint32_t kHalfRebias = (127 - 15) << 23;

inline Lanes load(const Float16* from) {
  const Bits half = load_halves(from);
  const Bits magnitude = half & splat(0x7FFF);
  const Bits normal = hn::ShiftLeft<13>(magnitude) + splat(kHalfRebias);
  const Bits subnormal = bits_of(from_bits(magnitude | bits_of(0.5F)) - 0.5F);
  const Bits finite = if_above(magnitude, 0x03FF, normal, subnormal);
  const Bits wide = if_above(magnitude, 0x7BFF, normal + splat(kHalfRebias), finite);
  return from_bits(wide | hn::ShiftLeft<16>(half & splat(0x8000)));
}

inline void store(const Lanes& values, Float16* to) {
  const Bits wide = bits_of(values);
  const Bits magnitude = wide & splat(0x7FFFFFFF);
  const Bits odd = hn::ShiftRight<13>(magnitude) & splat(1);
  const Bits normal = hn::ShiftRight<13>(magnitude - splat(kHalfRebias) + splat(0xFFF) + odd);
  const Bits subnormal = bits_of(from_bits(magnitude) + 0.5F) - bits_of(0.5F);
  Bits half = if_above(magnitude, 0x387FFFFF, normal, subnormal);
  half = if_above(magnitude, 0x477FFFFF, splat(0x7C00), half);
  half = half | (hn::ShiftRight<16>(wide) & splat(0x8000));
  store_halves(if_above(magnitude, 0x7F800000, splat(0x7E00), half), to);
}

/// Asks early for what a loop will soon read: the hardware's own prefetch falls behind on several
/// streams at once. An address past the end of an array does no harm.
inline void prefetch_ahead(const void* now) {
  constexpr std::uintptr_t kBytesAhead = 2048;
  const std::uintptr_t soon = std::bit_cast<std::uintptr_t>(now) + kBytesAhead;
  hwy::Prefetch(std::bit_cast<const char*>(soon));
}

/// Loads and stores kLanes elements at once. With `Scalars`, it lets a loop's body and its tail be
/// one piece of code.
struct Vectors {
  using Value = Lanes;
  template <class T>
  static Lanes get(const T* from) {
    return load(from);
  }
  template <class T>
  static void put(const Lanes& values, T* to) {
    store(values, to);
  }
};

/// Stores past the cache, which saves reading what is about to be overwritten. That pays for output
/// that would have left the cache before its next use. End with hwy::FlushStream().
struct StreamedVectors : Vectors {
  static bool suits(const void* to, std::int64_t count) {
    return count >= 1 << 15 && reinterpret_cast<std::uintptr_t>(to) % sizeof(Lanes) == 0;
  }
  template <class T>
  static void put(const Lanes& values, T* to) {
    // Narrower vectors have no such instruction.
    if constexpr (kLanes * sizeof(T) < 16) {
      store(values, to);
    } else {
      const hn::CappedTag<std::uint32_t, kLanes * sizeof(T) / 4> tag;
      alignas(Lanes) std::uint32_t words[kLanes];
      store(values, reinterpret_cast<T*>(words));
      hn::Stream(hn::Load(tag, words), tag, reinterpret_cast<std::uint32_t*>(to));
    }
  }
};

struct Scalars {
  using Value = float;
  template <class T>
  static float get(const T* from) {
    return static_cast<float>(*from);
  }
  template <class T>
  static void put(float value, T* to) {
    *to = static_cast<T>(value);
  }
};

}  // namespace zerort::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
