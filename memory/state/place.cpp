#include "memory/state/place.hpp"

#include <algorithm>
#include <utility>

namespace zerort {
namespace {

class MemoryPlace final : public Place {
 public:
  MemoryPlace(Device& device, Medium medium, Buffer buffer)
      : device_(device), medium_(medium), buffer_(std::move(buffer)) {}

  Medium medium() const override { return medium_; }
  bool reachable_from(Side side) const override {
    return side == Side::device || medium_ == Medium::host || device_.is_host();
  }
  std::byte* address(std::int64_t offset) const override { return buffer_.data() + offset; }
  SharedFile file() const override { return nullptr; }

  void read(std::int64_t offset, std::int64_t bytes, void* to, Stream stream) const override {
    device_.copy(to, address(offset), bytes, stream);
  }
  void write(std::int64_t offset, std::int64_t bytes, const void* from, Stream stream) override {
    device_.copy(address(offset), from, bytes, stream);
  }
  void zero(std::int64_t bytes, Stream stream) override {
    if (medium_ == Medium::device) return device_.zero(address(0), bytes, stream);
    std::fill_n(address(0), bytes, std::byte{0});
  }

 private:
  Device& device_;
  Medium medium_;
  Buffer buffer_;
};

class FilePlace final : public Place {
 public:
  FilePlace(Disk& disk, SharedFile file) : disk_(disk), file_(std::move(file)) {}

  Medium medium() const override { return Medium::disk; }
  bool reachable_from(Side /*side*/) const override { return false; }
  std::byte* address(std::int64_t /*offset*/) const override { return nullptr; }
  SharedFile file() const override { return file_; }

  void read(std::int64_t offset, std::int64_t bytes, void* to, Stream /*stream*/) const override {
    disk_.in_turn([&] { file_->read(offset, std::span(static_cast<std::byte*>(to), bytes)); });
  }
  void write(std::int64_t offset, std::int64_t bytes, const void* from,
             Stream /*stream*/) override {
    disk_.in_turn(
        [&] { file_->write(offset, std::span(static_cast<const std::byte*>(from), bytes)); });
  }
  void zero(std::int64_t /*bytes*/, Stream /*stream*/) override {}  // A new file is zeros.

 private:
  Disk& disk_;
  SharedFile file_;
};

}  // namespace

std::unique_ptr<Place> place_in_memory(Device& device, Medium medium, Buffer buffer) {
  return std::make_unique<MemoryPlace>(device, medium, std::move(buffer));
}

std::unique_ptr<Place> place_on_disk(Disk& disk, SharedFile file) {
  return std::make_unique<FilePlace>(disk, std::move(file));
}

}  // namespace zerort
