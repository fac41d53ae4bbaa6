#include "comm/shm/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/blocks.hpp"
#include "base/fail.hpp"

namespace zerort {
namespace {

constexpr std::uint64_t kSegmentMagic = 0x3174726f72657a;  // "zerort1"
constexpr std::int64_t kSmallestSegment = 16 << 20;

/// Several times the host's memory, since freed pages are reused only by the rank that freed them.
std::int64_t wanted_capacity() {
  std::int64_t bytes = 4 * sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto resource : {RLIMIT_FSIZE, RLIMIT_AS}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
      const rlim_t allowed = resource == RLIMIT_AS ? limit.rlim_cur / 4 : limit.rlim_cur;
      bytes = static_cast<std::int64_t>(std::min<rlim_t>(bytes, allowed));
    }
  }
  return bytes;
}

/// The kernel drops a process's record locks when it ends, before it is even reaped.
flock life_lock(int member) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = member, .l_len = 1};
}

}  // namespace

void SharedText::write(std::string_view text) noexcept {
  text = text.substr(0, std::size(letters_) - 1);
  // The first letter goes last, so that a reader of an empty text never sees half of the new one.
  letters_[text.size()] = '\0';
  for (std::size_t i = text.size(); i-- > 0;) letters_[i] = text[i];
}

std::string SharedText::read() const {
  std::string text;
  for (const char letter : letters_) {
    if (letter == '\0') break;
    text.push_back(letter);
  }
  return text;
}

struct Segment::Header {
  std::uint64_t magic;
  int members;
  std::atomic<std::int64_t> unused_from;
  std::atomic<std::int64_t> first_channel;
  Member table[kMostMembers];
};

std::shared_ptr<Segment> Segment::create(int members) {
  if (members < 1 || members > kMostMembers) {
    fail("{} ranks were asked for; a host takes from 1 to {}", members, kMostMembers);
  }
  const int descriptor = memfd_create("zerort", MFD_CLOEXEC);
  if (descriptor < 0) fail_errno<CommunicationError>("cannot create shared memory");
  std::shared_ptr<Segment> segment(new Segment(descriptor));
  std::int64_t bytes = wanted_capacity();
  if (bytes < kSmallestSegment)
    fail<MemoryError>("ulimit -f or -v leaves no room for shared memory");
  while (ftruncate(descriptor, bytes) != 0 || !segment->map(bytes)) {
    bytes /= 2;
    if (bytes < kSmallestSegment) fail_errno<MemoryError>("cannot map shared memory");
  }
  Header& header = segment->header();
  header.magic = kSegmentMagic;
  header.members = members;
  for (int index = 0; index < members; ++index) header.table[index].job_rank = index;
  header.unused_from = round_up(sizeof(Header), kPage);
  return segment;
}

std::shared_ptr<Segment> Segment::adopt(int descriptor) {
  std::uint64_t magic = 0;
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || pread(descriptor, &magic, sizeof magic, 0) < 0 ||
      magic != kSegmentMagic) {
    fail<CommunicationError>("file descriptor {} is not the job's shared memory", descriptor);
  }
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  std::shared_ptr<Segment> segment(new Segment(descriptor));
  if (!segment->map(status.st_size)) fail_errno<MemoryError>("cannot map the job's shared memory");
  return segment;
}

Segment::~Segment() {
  const bool keep_open = base_ != nullptr && holds_watched_lock();
  if (base_ != nullptr) munmap(base_, bytes_);
  if (!keep_open) close(descriptor_);
}

int Segment::members() const { return header().members; }

Member& Segment::member(int index) const { return header().table[index]; }

void Segment::claim(int index) const {
  flock lock = life_lock(index);
  if (member(index).state != Member::State::expected || fcntl(descriptor_, F_SETLK, &lock) != 0) {
    fail<CommunicationError>("local rank {} has joined this job before; a rank joins once", index);
  }
  member(index).process = getpid();
  member(index).state = Member::State::present;
}

std::optional<pid_t> Segment::claimant(int index) const {
  flock lock = life_lock(index);
  if (fcntl(descriptor_, F_GETLK, &lock) != 0) return 0;  // Unknown is not dead.
  return lock.l_type == F_UNLCK ? std::nullopt : std::optional(lock.l_pid);
}

bool Segment::died(int index) const {
  const Member& peer = member(index);
  if (peer.state != Member::State::present) return peer.state == Member::State::died;
  if (peer.process == getpid()) return false;
  return !claimant(index) && peer.state != Member::State::left;
}

bool Segment::contains(const void* address) const {
  const std::int64_t offset = offset_of(address);
  return offset >= 0 && offset < bytes_;
}

std::int64_t Segment::offset_of(const void* address) const {
  return static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(address) -
                                   reinterpret_cast<std::uintptr_t>(base_));
}

std::atomic<std::int64_t>& Segment::first_channel() const { return header().first_channel; }

std::int64_t Segment::extend(std::int64_t bytes) const {
  std::int64_t start = header().unused_from;
  do {
    if (bytes > bytes_ - start) fail<MemoryError>("the host's shared memory is used up");
  } while (!header().unused_from.compare_exchange_weak(start, start + bytes));
  return start;
}

void Segment::commit(std::int64_t offset, std::int64_t bytes) const {
  // The kernel would grant more than the host has, page by page, until it killed a process.
  if (bytes > sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)) {
    fail<MemoryError>("that is more than the host has");
  }
  while (fallocate(descriptor_, 0, offset, bytes) != 0) {
    if (errno == EOPNOTSUPP) return;
    if (errno != EINTR) fail_errno<MemoryError>("the host refused the shared memory");
  }
}

void Segment::discard(std::int64_t offset, std::int64_t bytes) const noexcept {
  if (fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) != 0) {
    std::fill_n(at(offset), bytes, std::byte{0});
  }
}

bool Segment::map(std::int64_t bytes) {
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (base == MAP_FAILED) return false;
  madvise(base, bytes, MADV_DONTDUMP);  // A core dump would fill in every hole.
  base_ = static_cast<std::byte*>(base);
  bytes_ = bytes;
  return true;
}

// Closing any descriptor of the file drops all of the process's locks. Where two ranks of a process
// have each opened it, the first to leave would make the second look dead to other processes.
bool Segment::holds_watched_lock() const {
  bool here = false;
  bool elsewhere = false;
  for (int index = 0; index < members(); ++index) {
    if (member(index).state != Member::State::present) continue;
    (member(index).process == getpid() ? here : elsewhere) = true;
  }
  return here && elsewhere;
}

Segment::Header& Segment::header() const { return *reinterpret_cast<Header*>(base_); }

}  // namespace zerort
