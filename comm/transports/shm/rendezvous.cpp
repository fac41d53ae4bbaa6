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

/// Null if it is empty, as a template leaves a value that it lacks.
const char* chosen_host_name() {
  const char* name = std::getenv(kHostVariable);
  return name != nullptr && *name != '\0' ? name : nullptr;
}

/// Tells a thing of this kernel's from any other kernel's.
std::uint64_t identity_in_kernel(std::string_view thing) {
  std::string identity;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> identity;
  identity += thing;
  return XXH3_64bits(identity.data(), identity.size());
}

std::uint64_t machine_identity() {
  // Machines cloned from one snapshot differ in name only.
  utsname system{};
  uname(&system);
  const char* name = chosen_host_name();
  return identity_in_kernel(name != nullptr ? name : system.nodename);
}

std::uint64_t named_processes() {
  if (chosen_host_name() == nullptr) return 0;
  const std::array<std::uint64_t, 3> parts{namespace_identity("pid"), namespace_identity("user"),
                                           geteuid()};
  return XXH3_64bits(parts.data(), sizeof parts);
}

/// What a rank tells the others of where it is.
struct RankCard {
  int rank;
  int size;
  std::uint64_t loopback;
  /// Equal for ranks that may share memory: of their launcher, or else of their machine.
  std::uint64_t machine = 0;
  /// Equal for those of its ranks that can pass each other a descriptor, or have one launcher.
  std::uint64_t reach = 0;
  /// Under ZERORT_HOST: equal for those that can open each other's descriptors in /proc.
  std::uint64_t processes = 0;
  /// The ranks that its launcher has started, if that has given them their memory.
  int first_launched = 0;
  int last_launched = -1;
};

RankCard own_card(int rank, int size, int local_rank, const Segment* launchers) {
  const std::uint64_t network = namespace_identity("net");
  RankCard card{rank, size, identity_in_kernel(std::to_string(network))};
  if (launchers == nullptr) {
    card.machine = machine_identity();
    card.reach = network;
    card.processes = named_processes();
    return card;
  }
  const Segment::Address address = launchers->address();
  card.machine = identity_in_kernel(fmt::format("{}:{}", address.device, address.inode));
  card.first_launched = rank - local_rank;
  card.last_launched = card.first_launched + launchers->members() - 1;
  card.reach = card.first_launched;
  return card;
}

/// Two launchers with one number can each get some of their ranks into the meeting. Those would
/// then wait in their own memory for the rest.
void check_launchers_are_whole(const std::vector<RankCard>& cards) {
  for (std::size_t rank = 1; rank < cards.size(); ++rank) {
    const RankCard& before = cards[rank - 1];
    const RankCard& card = cards[rank];
    const bool belong_together = before.last_launched >= card.rank ||
                                 (card.last_launched >= 0 && card.first_launched < card.rank);
    if (!belong_together || before.machine == card.machine) continue;
    fail<CommunicationError>(
        "ranks {} and {} should have one `zerort launch`, but do not: two hosts have the same "
        "--node-rank, or two jobs the same port",
        before.rank, card.rank);
  }
}

}  // namespace

Rendezvous::Rendezvous(int rank, int size, const World::AllGather& all_gather,
                       std::optional<int> local_rank, std::shared_ptr<Segment> segment)
    : rank_(rank), size_(size), all_gather_(all_gather), launchers_segment_(std::move(segment)) {
  const RankCard mine = own_card(rank, size, local_rank.value_or(0), launchers_segment_.get());
  std::map<std::pair<std::uint64_t, std::uint64_t>, int> numbers;
  const std::vector<RankCard> cards = gather(mine);
  // A name joins network namespaces too, where no socket could pass a descriptor but /proc can.
  std::map<std::uint64_t, std::uint64_t> common_processes;
  for (const RankCard& card : cards) {
    std::uint64_t& common =
        common_processes.try_emplace(card.machine, card.processes).first->second;
    if (common != card.processes) common = 0;
  }
  for (const RankCard& card : cards) {
    if (card.rank != std::ssize(hosts_) || card.size != size) {
      fail("the all-gather put rank {} of {} where rank {} of {} belongs", card.rank, card.size,
           hosts_.size(), size);
    }
    const bool joined = common_processes[card.machine] != 0;
    const std::pair host(card.machine, joined ? 0 : card.reach);
    hosts_.push_back(numbers.try_emplace(host, numbers.size()).first->second);
    if (joined && card.machine == mine.machine && card.reach != mine.reach) through_proc_ = true;
    if (card.machine == mine.machine && card.rank < rank) ++local_rank_;
    if (card.loopback != mine.loopback && !first_beyond_loopback_)
      first_beyond_loopback_ = card.rank;
  }
  check_launchers_are_whole(cards);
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
