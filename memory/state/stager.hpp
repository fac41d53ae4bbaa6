#pragma once

#include <functional>
#include <span>
#include <vector>

#include "memory/state/place.hpp"

namespace zerort {

/// Bytes that some work needs at hand. On disk they start a page, and have their last to
/// themselves.
struct PlaceRange {
  Place* place = nullptr;  ///< Null gets a null address.
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  bool read = false;
  bool written = false;

  bool operator==(const PlaceRange&) const = default;
};

/// Brings state to the side that works on it, through a ring of pinned buffers. While one batch is
/// worked on, the next are fetched and the last is written back. What the side reaches stays put.
class Stager {
 public:
  using Batch = std::vector<PlaceRange>;
  /// It gets an address for each of the batch's ranges.
  using Work = std::function<void(std::size_t batch, std::span<std::byte* const> addresses)>;

  Stager(Device& device, Disk& disk, std::size_t slots)
      : device_(device), disk_(disk), slots_(slots) {}

  /// For batches of so many bytes, with each range in whole pages.
  void reserve(std::int64_t bytes, const Allocate& allocate);
  /// Work on the device goes on `stream`, and work on the host is done before `work` returns. Files
  /// may still be being written afterwards.
  void run(std::span<const Batch> batches, Side side, Stream stream, const Work& work);
  /// Starts fetching what run() will probably be given next. A wrong guess costs only the reading.
  void expect(std::span<const Batch> batches, Side side);
  /// Drops what has been fetched ahead, since something else is about to change it.
  void forget() { fetched_ = 0; }

 private:
  struct Slot {
    Buffer buffer;
    Stream stream;  // Carries its copies, and stands for the work that uses it.
    Disk::Ticket ticket = 0;
    Batch batch;
    std::vector<std::byte*> addresses;
  };

  Slot& slot(std::size_t ahead) { return slots_[(next_ + ahead) % slots_.size()]; }
  void fetch_ahead(std::span<const Batch> batches, Side side);
  void transfer(Slot& slot, Side side, bool back);
  void release(Slot& slot, Side side, Stream stream);
  void settle(const Slot& slot);

  Device& device_;
  Disk& disk_;
  std::vector<Slot> slots_;
  std::int64_t slot_bytes_ = 0;
  std::size_t next_ = 0;     // The slot of the next batch.
  std::size_t fetched_ = 0;  // Slots from there on that have one.
};

}  // namespace zerort
