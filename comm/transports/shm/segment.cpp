#include "comm/transports/shm/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "base/blocks.hpp"
#include "base/fail.hpp"
#include "base/file.hpp"
#include "base/log.hpp"

namespace zerort {
namespace {

constexpr std::uint64_t kSegmentMagic = 0x3374726f72657a;  // "zerort3"
constexpr std::int64_t kSmallestSegment = 16 << 20;
/// A process gives the segment one part in so many of its address space, and keeps the rest.
constexpr std::int64_t kAddressSpaceParts = 4;
constexpr std::chrono::nanoseconds kRollCallEvery = std::chrono::milliseconds(50);

/// Several times the host's memory, since freed pages are reused only by the rank that freed them.
std::int64_t wanted_capacity() { return 4 * sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

struct stat status_of(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return status;
}

bool is_segment(const struct stat& status, const Segment::Address& address) {
  return status.st_dev == address.device && status.st_ino == address.inode;
}

/// A new descriptor, or -1 with errno set.
int reopen(const Segment::Address& address, const std::string& path) {
  if (is_segment(status_of(address.descriptor), address)) {
    fcntl(address.descriptor, F_SETFD, FD_CLOEXEC);  // The programs that a rank runs are no ranks.
    return fcntl(address.descriptor, F_DUPFD_CLOEXEC, 0);
  }
  struct stat status{};
  errno = ENOENT;
  if (stat(path.c_str(), &status) != 0 || !is_segment(status, address)) return -1;
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

/// The kernel drops a process's record locks when it ends, before it is even reaped.
flock life_lock(int member) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = member, .l_len = 1};
}

}  // namespace

std::uint64_t namespace_identity(std::string_view kind) {
  struct stat status{};
  return stat(fmt::format("/proc/self/ns/{}", kind).c_str(), &status) == 0 ? status.st_ino : 0;
}

std::uint64_t process_identity() { return namespace_identity("pid") << 32 | getpid(); }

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
  /// The shortest of the members' mappings.
  std::atomic<std::int64_t> capacity;
  std::atomic<std::int64_t> unused_from;
  std::atomic<std::int64_t> last_roll_call;
  std::atomic<bool> any_died;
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
  const std::int64_t bytes = std::min(wanted_capacity(), soft_limit(RLIMIT_FSIZE));
  if (ftruncate(descriptor, bytes) != 0) fail_errno<MemoryError>("cannot size shared memory");
  segment->map();
  Header& header = segment->header();
  header.magic = kSegmentMagic;
  header.members = members;
  header.capacity = segment->bytes_;
  for (int index = 0; index < members; ++index) header.table[index].job_rank = index;
  header.unused_from = round_up(sizeof(Header), kPage);
  return segment;
}

std::shared_ptr<Segment> Segment::open(const Address& address) {
  const std::string path = fmt::format("/proc/{}/fd/{}", address.process, address.descriptor);
  if (const int descriptor = reopen(address, path); descriptor >= 0) {
    if (std::shared_ptr<Segment> segment = adopt(descriptor, address)) return segment;
  }
  fail_errno<CommunicationError>(fmt::format("cannot open the job's shared memory at {}", path));
}

std::shared_ptr<Segment> Segment::adopt(int descriptor, const Address& address) {
  std::shared_ptr<Segment> segment(new Segment(descriptor));
  if (!is_segment(status_of(descriptor), address)) return nullptr;
  std::uint64_t magic = 0;
  if (pread(descriptor, &magic, sizeof magic, 0) < 0 || magic != kSegmentMagic) {
    fail<CommunicationError>("the job's shared memory was made by another version of zerort");
  }
  segment->map();
  std::atomic<std::int64_t>& capacity = segment->header().capacity;
  for (std::int64_t known = capacity; known > segment->bytes_;) {
    if (capacity.compare_exchange_weak(known, segment->bytes_)) break;
  }
  return segment;
}

Segment::~Segment() {
  const bool keep_open = base_ != nullptr && holds_watched_lock();
  if (base_ != nullptr) munmap(base_, bytes_);
  if (!keep_open) close(descriptor_);
}

Segment::Address Segment::address() const {
  const struct stat status = status_of(descriptor_);
  return {getpid(), descriptor_, status.st_dev, status.st_ino};
}

int Segment::members() const { return header().members; }

Member& Segment::member(int index) const { return header().table[index]; }

void Segment::claim(int index) const {
  flock lock = life_lock(index);
  if (member(index).state != Member::State::expected || fcntl(descriptor_, F_SETLK, &lock) != 0) {
    fail<CommunicationError>("local rank {} has joined this job before; a rank joins once", index);
  }
  member(index).process = process_identity();
  member(index).state = Member::State::present;
}

std::optional<pid_t> Segment::claimant(int index) const {
  flock lock = life_lock(index);
  if (fcntl(descriptor_, F_GETLK, &lock) != 0) return 0;  // Unknown is not dead.
  return lock.l_type == F_UNLCK ? std::nullopt : std::optional(lock.l_pid);
}

bool Segment::any_died() const {
  const std::int64_t now =
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  std::int64_t last = header().last_roll_call;
  // Either way, since processes in different time namespaces have different clocks.
  const bool due = std::abs(now - last) >= kRollCallEvery.count();
  if (due && header().last_roll_call.compare_exchange_strong(last, now)) {
    const std::uint64_t process = process_identity();
    for (int index = 0; index < members(); ++index) {
      Member& peer = member(index);
      auto present = Member::State::present;
      if (peer.state == present && peer.process != process && !claimant(index)) {
        peer.state.compare_exchange_strong(present, Member::State::died);
      }
      if (peer.state == Member::State::died) header().any_died = true;
    }
  }
  return header().any_died;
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
    const std::int64_t capacity = header().capacity;
    if (bytes > capacity - start) refuse(start + bytes, capacity);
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

void Segment::map() {
  std::int64_t bytes = std::min<std::int64_t>(status_of(descriptor_).st_size,
                                              soft_limit(RLIMIT_AS) / kAddressSpaceParts);
  for (; bytes >= kSmallestSegment; bytes /= 2) {
    void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    if (base == MAP_FAILED) continue;
    madvise(base, bytes, MADV_DONTDUMP);  // A core dump would fill in every hole.
    base_ = static_cast<std::byte*>(base);
    bytes_ = bytes;
    return;
  }
  refuse(kSmallestSegment, bytes);
}

void Segment::refuse(std::int64_t needed, std::int64_t capacity) const {
  const std::int64_t file_bytes = status_of(descriptor_).st_size;
  const std::string shortage =
      fmt::format("the host's ranks need at least {} of shared memory", format_bytes(needed));
  if (capacity < file_bytes) {
    fail<MemoryError>(
        "{}, but `ulimit -v` leaves room for {}: every rank maps all of it, into at most a quarter "
        "of its address space",
        shortage, format_bytes(capacity));
  }
  if (file_bytes < wanted_capacity()) {
    fail<MemoryError>("{}, but `ulimit -f` allows {}: the system counts it as a file", shortage,
                      format_bytes(capacity));
  }
  fail<MemoryError>("the host's shared memory is used up");
}

// Closing any descriptor of the file drops all of the process's locks. Where two ranks of a process
// have each opened it, the first to leave would make the second look dead to other processes.
bool Segment::holds_watched_lock() const {
  bool here = false;
  bool elsewhere = false;
  const std::uint64_t process = process_identity();
  for (int index = 0; index < members(); ++index) {
    if (member(index).state != Member::State::present) continue;
    (member(index).process == process ? here : elsewhere) = true;
  }
  return here && elsewhere;
}

Segment::Header& Segment::header() const { return *reinterpret_cast<Header*>(base_); }

}  // namespace zerort
