#include "comm/transports/shm/rendezvous.hpp"

#include <sys/utsname.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <map>

#include "base/fail.hpp"
#include "comm/transports/shm/descriptor_inbox.hpp"

namespace zerort {
namespace {

std::uint64_t machine_identity() {
  std::string identity;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> identity;
  // Machines cloned from one snapshot differ in name only.
  utsname system{};
  uname(&system);
  const char* name = std::getenv(kHostVariable);
  identity += name != nullptr ? name : system.nodename;
  return XXH3_64bits(identity.data(), identity.size());
}

std::uint64_t named_processes() {
  if (std::getenv(kHostVariable) == nullptr) return 0;
  const std::array<std::uint64_t, 3> parts{namespace_identity("pid"), namespace_identity("user"),
                                           geteuid()};
  return XXH3_64bits(parts.data(), sizeof parts);
}

}  // namespace

Rendezvous::Rendezvous(int rank, int size, const World::AllGather& all_gather,
                       std::optional<int> local_rank, std::shared_ptr<Segment> segment)
    : rank_(rank), size_(size), all_gather_(all_gather), launchers_segment_(std::move(segment)) {
  struct Card {
    std::uint64_t machine;
    /// Equal for those of its ranks that can pass each other a descriptor, or have one launcher.
    std::uint64_t reach;
    /// Under ZERORT_HOST: equal for those that can open each other's descriptors in /proc.
    std::uint64_t processes;
    int rank;
    int size;
  };
  const int launchers_first = rank - local_rank.value_or(0);
  const Card mine =
      launchers_segment_
          ? Card{0, static_cast<std::uint64_t>(launchers_first), 0, rank, size}
          : Card{machine_identity(), namespace_identity("net"), named_processes(), rank, size};
  std::map<std::pair<std::uint64_t, std::uint64_t>, int> numbers;
  const std::vector<Card> cards = gather(mine);
  // A name joins network namespaces too, where no socket could pass a descriptor but /proc can.
  std::map<std::uint64_t, std::uint64_t> common_processes;
  for (const Card& card : cards) {
    std::uint64_t& common =
        common_processes.try_emplace(card.machine, card.processes).first->second;
    if (common != card.processes) common = 0;
  }
  for (const Card& card : cards) {
    if (card.rank != std::ssize(hosts_) || card.size != size) {
      fail("the all-gather put rank {} of {} where rank {} of {} belongs", card.rank, card.size,
           hosts_.size(), size);
    }
    const bool joined = common_processes[card.machine] != 0;
    const std::pair host(card.machine, joined ? 0 : card.reach);
    hosts_.push_back(numbers.try_emplace(host, numbers.size()).first->second);
    if (joined && card.machine == mine.machine && card.reach != mine.reach) through_proc_ = true;
    if (card.machine == mine.machine && card.rank < rank) ++local_rank_;
  }
  local_rank_ = local_rank.value_or(local_rank_);
}

std::optional<int> Rendezvous::first_on_another_host() const {
  const auto found = std::find(hosts_.begin(), hosts_.end(), 1);
  if (found == hosts_.end()) return std::nullopt;
  return static_cast<int>(found - hosts_.begin());
}

std::shared_ptr<ShmTransport> Rendezvous::join_host() const {
  std::vector<int> residents;
  for (int rank = 0; rank < size_; ++rank) {
    if (hosts_[rank] == hosts_[rank_]) residents.push_back(rank);
  }
  const auto index = static_cast<int>(std::ranges::find(residents, rank_) - residents.begin());
  return ShmTransport::join(share_segment(residents), index, rank_, local_rank_);
}

/// The first of a host's ranks makes it, and sends it to the others. Those that have a launcher's
/// only keep step, since other hosts may have been started in another way.
std::shared_ptr<Segment> Rendezvous::share_segment(const std::vector<int>& residents) const {
  struct Offer {
    Segment::Address segment;
    DescriptorInbox::Name inbox;
  };
  std::shared_ptr<Segment> segment = launchers_segment_;
  const bool makes_it = !segment && rank_ == residents[0];
  std::optional<DescriptorInbox> inbox;
  together([&] {
    if (makes_it) segment = Segment::create(static_cast<int>(residents.size()));
    if (!segment) inbox.emplace();
  });
  const std::vector<Offer> offers =
      gather(inbox ? Offer{.inbox = inbox->name()} : Offer{.segment = segment->address()});
  together([&] {
    for (std::size_t i = 1; makes_it && !through_proc_ && i < residents.size(); ++i) {
      try {
        DescriptorInbox::send(segment->descriptor(), offers[residents[i]].inbox);
      } catch (const CommunicationError& error) {
        fail<CommunicationError>(
            "{}; if it cannot share memory with rank {}, give the two different values of {}",
            error.what(), residents[i], kHostVariable);
      }
    }
  });
  together([&] {
    if (!segment && through_proc_) segment = Segment::open(offers[residents[0]].segment);
    while (!segment) {
      const std::optional<int> descriptor = inbox->receive();
      if (!descriptor) fail<CommunicationError>("the host's shared memory did not arrive");
      segment = Segment::adopt(*descriptor, offers[residents[0]].segment);
    }
  });
  return segment;
}

void Rendezvous::together(const std::function<void()>& work) const {
  std::array<char, 512> problem{};
  try {
    work();
  } catch (const std::exception& error) {
    std::string_view(error.what()).copy(problem.data(), problem.size() - 1);
  }
  const std::vector<char> first_letters = gather(problem[0]);
  const auto failed = std::ranges::find_if(first_letters, std::identity());
  if (failed == first_letters.end()) return;
  const auto rank = failed - first_letters.begin();
  fail<CommunicationError>("rank {}: {}", rank, gather(problem)[rank].data());
}

}  // namespace zerort
