#include "comm/shm/rendezvous.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <map>

#include "base/fail.hpp"

namespace zerort {
namespace {

std::uint64_t inode_of(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

/// Equal for processes that can open each other's descriptors, and are meant to be one host.
std::uint64_t host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::string identity = fmt::format("{} {} {} ", boot, inode_of("/proc/self/ns/pid"), geteuid());
  if (const char* name = std::getenv(kHostVariable)) {
    identity += name;
  } else {
    // Machines cloned from one snapshot differ in name only.
    utsname system{};
    uname(&system);
    identity += fmt::format("{} {}", system.nodename, inode_of("/proc/self/ns/net"));
  }
  return XXH3_64bits(identity.data(), identity.size());
}

/// Where a host's first rank holds the segment open.
struct SegmentAddress {
  int process = 0;
  int descriptor = 0;
  std::uint64_t inode = 0;

  std::string path() const { return fmt::format("/proc/{}/fd/{}", process, descriptor); }
};

SegmentAddress address_of(const Segment& segment) {
  SegmentAddress address{getpid(), segment.descriptor()};
  address.inode = inode_of(address.path());
  return address;
}

std::shared_ptr<Segment> open_segment(const SegmentAddress& address, int holder) {
  const std::string path = address.path();
  errno = ENOENT;
  const int descriptor =
      inode_of(path) == address.inode ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
  if (descriptor < 0) {
    fail<CommunicationError>(
        "cannot open rank {}'s shared memory at {} ({}); if they cannot share memory, give them "
        "different values of {}",
        holder, path, std::generic_category().message(errno), kHostVariable);
  }
  return Segment::adopt(descriptor);
}

}  // namespace

Rendezvous::Rendezvous(int rank, int size, const World::AllGather& all_gather)
    : rank_(rank), size_(size), all_gather_(all_gather) {
  struct Card {
    std::uint64_t host;
    int rank;
    int size;
  };
  std::map<std::uint64_t, int> numbers;
  for (const Card& card : gather(Card{host_identity(), rank, size})) {
    if (card.rank != std::ssize(hosts_) || card.size != size) {
      fail("the all-gather put rank {} of {} where rank {} of {} belongs", card.rank, card.size,
           hosts_.size(), size);
    }
    hosts_.push_back(numbers.try_emplace(card.host, numbers.size()).first->second);
  }
}

std::optional<int> Rendezvous::first_on_another_host() const {
  const auto found = std::find(hosts_.begin(), hosts_.end(), 1);
  if (found == hosts_.end()) return std::nullopt;
  return static_cast<int>(found - hosts_.begin());
}

std::shared_ptr<ShmTransport> Rendezvous::join_host() const {
  const int host = hosts_[rank_];
  const auto first = static_cast<int>(std::ranges::find(hosts_, host) - hosts_.begin());
  const auto index = static_cast<int>(std::count(hosts_.begin(), hosts_.begin() + rank_, host));
  std::shared_ptr<Segment> segment;
  together([&] {
    if (index == 0) segment = Segment::create(static_cast<int>(std::ranges::count(hosts_, host)));
  });
  const SegmentAddress address = gather(segment ? address_of(*segment) : SegmentAddress{})[first];
  together([&] {
    if (index != 0) segment = open_segment(address, first);
  });
  return ShmTransport::join(std::move(segment), index, rank_);
}

void Rendezvous::together(const std::function<void()>& work) const {
  std::array<char, 256> problem{};
  try {
    work();
  } catch (const std::exception& error) {
    std::string_view(error.what()).copy(problem.data(), problem.size() - 1);
  }
  const auto problems = gather(problem);
  for (int rank = 0; rank < size_; ++rank) {
    if (problems[rank][0] == '\0') continue;
    fail<CommunicationError>("rank {}: {}", rank, problems[rank].data());
  }
}

}  // namespace zerort
