#pragma once

#include <stdexcept>

/// Marks what the shared library exports.
#define ZERORT_API __attribute__((visibility("default")))

namespace zerort {

/// The base of everything that zerort throws.
class ZERORT_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A malformed config, file or call. Nothing was lost: the engine and the world still work.
class ZERORT_API InputError : public Error {
 public:
  using Error::Error;
};

/// A rank died, stalled or ran a different collective. That world or engine is no longer usable.
class ZERORT_API CommunicationError : public Error {
 public:
  using Error::Error;
};

/// An allocation failed. The message lists what holds the memory.
class ZERORT_API MemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace zerort
