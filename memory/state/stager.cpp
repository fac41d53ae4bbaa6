#include "memory/state/stager.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/blocks.hpp"
#include "base/fail.hpp"

namespace zerort {
namespace {

bool is_staged(const PlaceRange& range, Side side) {
  return range.place != nullptr && !range.place->reachable_from(side);
}

bool any_staged(std::span<const Stager::Batch> batches, Side side) {
  return std::ranges::any_of(batches, [&](const Stager::Batch& batch) {
    return std::ranges::any_of(batch, [&](const auto& range) { return is_staged(range, side); });
  });
}

std::vector<std::byte*> addresses_of(const Stager::Batch& batch, Side side, const Buffer& buffer,
                                     std::int64_t bytes) {
  std::int64_t room = round_up(std::bit_cast<std::int64_t>(buffer.data()), kDiskPage);
  const std::int64_t end = room + bytes;
  std::vector<std::byte*> addresses;
  addresses.reserve(batch.size());
  for (const PlaceRange& range : batch) {
    if (is_staged(range, side)) {
      addresses.push_back(std::bit_cast<std::byte*>(room));
      room += round_up(range.bytes, kDiskPage);
    } else {
      addresses.push_back(range.place == nullptr ? nullptr : range.place->address(range.offset));
    }
  }
  if (room > end) fail<Error>("a batch of offloaded state is larger than its buffer");
  return addresses;
}

}  // namespace

void Stager::reserve(std::int64_t bytes, const Allocate& allocate) {
  forget();
  if (bytes == slot_bytes_) return;
  slot_bytes_ = -1;  // Until all have been allocated.
  for (Slot& each : slots_) {
    settle(each);
    each.buffer = {};
  }
  for (Slot& each : std::span(slots_).first(bytes > 0 ? slots_.size() : 0)) {
    if (each.stream == Stream{}) each.stream = device_.create_stream("offload");
    each.buffer = allocate(bytes + kDiskPage);
  }
  slot_bytes_ = bytes;
}

void Stager::run(std::span<const Batch> batches, Side side, Stream stream, const Work& work) {
  if (side == Side::host) device_.synchronize(stream);
  if (!any_staged(batches, side)) {
    for (std::size_t i = 0; i < batches.size(); ++i) work(i, addresses_of(batches[i], side, {}, 0));
    return;
  }
  for (std::size_t i = 0; i < batches.size(); ++i) {
    fetch_ahead(batches.subspan(i, 1), side);
    Slot& current = slot(0);
    settle(current);
    fetch_ahead(batches.subspan(i), side);
    try {
      work(i, current.addresses);
    } catch (...) {
      // What it did stays, as it would in place. What it was to fill may be garbage.
      for (PlaceRange& range : current.batch) range.written = range.written && range.read;
      release(current, side, stream);
      forget();
      throw;
    }
    release(current, side, stream);
  }
}

void Stager::expect(std::span<const Batch> batches, Side side) {
  if (any_staged(batches, side)) fetch_ahead(batches, side);
}

// One slot is left for the batch that is being written back.
void Stager::fetch_ahead(std::span<const Batch> batches, Side side) {
  for (std::size_t ahead = 0; ahead < std::min(batches.size(), slots_.size() - 1); ++ahead) {
    Slot& into = slot(ahead);
    if (ahead < fetched_ && into.batch == batches[ahead]) continue;
    fetched_ = ahead;
    settle(into);
    into.batch = batches[ahead];
    into.addresses = addresses_of(into.batch, side, into.buffer, slot_bytes_);
    transfer(into, side, /*back=*/false);
    ++fetched_;
  }
}

void Stager::transfer(Slot& slot, Side side, bool back) {
  std::vector<Disk::Transfer> transfers;
  for (std::size_t i = 0; i < slot.batch.size(); ++i) {
    const auto& [place, offset, bytes, read, written] = slot.batch[i];
    if (!is_staged(slot.batch[i], side) || !(back ? written : read)) continue;
    if (place->medium() == Medium::disk) {
      const std::span memory(slot.addresses[i], round_up(bytes, kDiskPage));
      transfers.push_back({place->file(), {offset, memory, back}});
    } else if (back) {
      place->write(offset, bytes, slot.addresses[i], slot.stream);
    } else {
      place->read(offset, bytes, slot.addresses[i], slot.stream);
    }
  }
  std::function<void()> wait_for_work;
  if (back && side == Side::device)
    wait_for_work = [&device = device_, stream = slot.stream] { device.synchronize(stream); };
  slot.ticket = disk_.submit(std::move(transfers), std::move(wait_for_work));
}

void Stager::release(Slot& slot, Side side, Stream stream) {
  ++next_;
  --fetched_;
  if (side == Side::device) device_.order(stream, slot.stream);
  transfer(slot, side, /*back=*/true);
  if (side == Side::host) device_.order(slot.stream, stream);
}

void Stager::settle(const Slot& slot) {
  if (slot.stream != Stream{}) device_.synchronize(slot.stream);
  disk_.wait(slot.ticket);
}

}  // namespace zerort
