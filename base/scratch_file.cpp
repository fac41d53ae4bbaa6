#include "base/scratch_file.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <tuple>

#include "base/blocks.hpp"
#include "base/fail.hpp"
#include "base/file.hpp"
#include "base/log.hpp"

namespace zerort {
namespace {

/// Calls `visit(offset of some pages, memory for them, the part of it that is in the range)`.
template <class Visit>
void for_each_window(std::int64_t offset, std::int64_t bytes, const Visit& visit) {
  constexpr std::int64_t kWindowBytes = 4 << 20;
  const std::int64_t end = offset + bytes;
  const std::int64_t start = offset - offset % kDiskPage;
  const std::int64_t room = std::min(kWindowBytes, round_up(end - start, kDiskPage));
  const std::unique_ptr<void, decltype(&std::free)> buffer(std::aligned_alloc(kDiskPage, room),
                                                           std::free);
  if (!buffer) throw std::bad_alloc();
  for (std::int64_t at = start; at < end; at += room) {
    const std::span window(static_cast<std::byte*>(buffer.get()),
                           std::min(room, round_up(end - at, kDiskPage)));
    const std::int64_t skipped = std::max<std::int64_t>(offset - at, 0);
    visit(at, window, window.subspan(skipped, std::min(room, end - at) - skipped));
  }
}

}  // namespace

ScratchFile::ScratchFile(const std::filesystem::path& directory, std::int64_t bytes)
    : directory_(directory) {
  bytes = round_up(bytes, kDiskPage);
  // The system would end the process for it.
  if (const std::int64_t limit = soft_limit(RLIMIT_FSIZE); bytes > limit) {
    fail<MemoryError>("cannot reserve {} in {}: the limit on a file's size (ulimit -f) is {}",
                      format_bytes(bytes), directory_, format_bytes(limit));
  }
  std::string name = directory / "zerort-XXXXXX";
  descriptor_ = ::mkostemp(name.data(), O_CLOEXEC);
  if (descriptor_ < 0)
    fail_errno<InputError>(fmt::format("cannot create a file in {}", directory_));
  ::unlink(name.c_str());

  int code = EINTR;
  while (code == EINTR) code = ::posix_fallocate(descriptor_, 0, bytes);
  if (code != 0) {
    ::close(descriptor_);
    std::error_code unknown;
    const auto room =
        static_cast<std::int64_t>(std::filesystem::space(directory, unknown).available);
    fail<MemoryError>("cannot reserve {} in {}, which has {} free: {}", format_bytes(bytes),
                      directory_, format_bytes(room), std::generic_category().message(code));
  }
  // Some file systems refuse the flag, and some its use. Those go through the page cache.
  alignas(kDiskPage) std::byte page[kDiskPage];
  ::fcntl(descriptor_, F_SETFL, O_DIRECT);
  if (::pread(descriptor_, page, sizeof page, 0) < 0) ::fcntl(descriptor_, F_SETFL, 0);
}

ScratchFile::~ScratchFile() {
  // A forked child, such as a data loader's, would otherwise hold on to the space.
  if (!origin_.forked()) std::ignore = ::ftruncate(descriptor_, 0);
  ::close(descriptor_);
}

void ScratchFile::transfer(Pages pages) const {
  auto& [offset, memory, to_file] = pages;
  while (!memory.empty()) {
    const ssize_t count = to_file ? ::pwrite(descriptor_, memory.data(), memory.size(), offset)
                                  : ::pread(descriptor_, memory.data(), memory.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      fail<Error>("cannot {} a file in {}: {}", to_file ? "write" : "read", directory_,
                  count < 0 ? std::generic_category().message(errno) : "it has been truncated");
    }
    memory = memory.subspan(count);
    offset += count;
  }
}

void ScratchFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  auto next = bytes.begin();
  for_each_window(offset, std::ssize(bytes), [&](std::int64_t at, auto window, auto wanted) {
    transfer({at, window, false});
    next = std::ranges::copy(wanted, next).out;
  });
}

void ScratchFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  for_each_window(offset, std::ssize(bytes), [&](std::int64_t at, auto window, auto replaced) {
    if (replaced.data() != window.data()) transfer({at, window.first(kDiskPage), false});
    if (replaced.end() != window.end())
      transfer({at + std::ssize(window) - kDiskPage, window.last(kDiskPage), false});
    std::ranges::copy(bytes.first(replaced.size()), replaced.begin());
    bytes = bytes.subspan(replaced.size());
    transfer({at, window, true});
  });
}

}  // namespace zerort
