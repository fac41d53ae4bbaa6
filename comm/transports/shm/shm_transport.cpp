#include "comm/transports/shm/shm_transport.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <thread>
#include <utility>

#include "base/fail.hpp"
#include "comm/consensus.hpp"
#include "comm/cpu/loops.hpp"
#include "device/cpu/parallel.hpp"

namespace zerort {
namespace {

constexpr std::int64_t kUnlimited = INT64_MAX;
/// One shot has every rank add everything: fewer meetings, but more work.
constexpr std::int64_t kOneShotBytes = 4 << 10;
/// A larger gather leaves little of itself in cache, since its sources pass through there too.
constexpr std::int64_t kCachedBytes = 8 << 20;

/// Waits for member 0 to make the first channel, before which there is nowhere to meet.
std::int64_t await_first_channel(const Segment& segment, Member& self) {
  constexpr Seconds kShortestNap{200e-6};
  Stopwatch stopwatch;
  while (segment.first_channel() == 0) {
    const Seconds waited = stopwatch.elapsed();
    const std::atomic<Member::State>& first = segment.member(0).state;
    const bool gone =
        (segment.any_died() && first == Member::State::died) || first == Member::State::left;
    if (gone || waited > kDefaultTimeout) {
      if (segment.first_channel() != 0) break;
      self.failed_by_peer = true;
      fail<CommunicationError>("the first rank of this host {} joined the job",
                               gone ? "ended before it had" : "has not");
    }
    std::this_thread::sleep_for(std::clamp(waited / 8, kShortestNap, Stopwatch::kLongestNap));
  }
  segment.extend(0);  // Throws if it was made beyond the end of a later rank's mapping.
  return segment.first_channel();
}

int threads_for(double core_share) {
  const char* asked = std::getenv("OMP_NUM_THREADS");
  const long threads = asked == nullptr ? 0 : std::strtol(asked, nullptr, 10);
  return threads > 0 ? static_cast<int>(threads) : std::max(1, static_cast<int>(core_share));
}

}  // namespace

std::shared_ptr<ShmTransport> ShmTransport::join(std::shared_ptr<Segment> segment, int index,
                                                 int job_rank, int local_rank) {
  std::vector<int> members(segment->members());
  std::iota(members.begin(), members.end(), 0);
  const auto membership =
      make_process_local<Membership>(std::move(segment), index, job_rank, local_rank);
  Segment& joined = membership->segment();
  if (index == 0) joined.first_channel() = Channel::create(*membership, joined.members());

  auto transport = make_process_local<ShmTransport>(
      membership, members, index, await_first_channel(joined, membership->self()));
  transport->barrier("the start of the job");
  transport->channel_.spin = membership->core_share() >= 1;
  transport->threads_ = threads_for(membership->core_share());
  return transport;
}

ShmTransport::ShmTransport(std::shared_ptr<Membership> membership, std::vector<int> members,
                           int rank, std::int64_t channel)
    : channel_(std::move(membership), std::move(members), rank, channel) {}

void ShmTransport::reduce_scatter(const Tag& tag, std::span<const ReducePiece> pieces) {
  for (const Round& round : begin_reduction(tag, pieces)) {
    offer_terms(pieces, round);
    channel_.meet();
    add_terms(pieces, round);
  }
  channel_.meet();  // Peers may be reading this rank's sources until here.
}

void ShmTransport::all_gather(const Tag& tag, std::span<const GatherPiece> pieces) {
  channel_.begin(tag, signature_of(tag, pieces));
  const bool in_place =
      channel_.all_agree(std::all_of(pieces.begin(), pieces.end(), [&](const GatherPiece& piece) {
        return piece.owner == rank() || reachable(piece.destination);
      }));
  if (pieces.empty()) return;
  for (const Round& round : cut(pieces, in_place ? kUnlimited : Message::kStagingBytes)) {
    in_place ? push(pieces, round) : stage(pieces, round);
  }
  if (in_place) channel_.meet();  // Peers may be writing this rank's destinations until here.
}

void ShmTransport::all_reduce(const Tag& tag, void* values, DType type, std::int64_t count) {
  if (bytes_of(type, count) * (size() - 1) <= kOneShotBytes && size() > 1) {
    return all_reduce_in_one_shot(tag, values, type, count);
  }
  all_reduce_in_two_shots(tag, values, type, count);
}

std::shared_ptr<ShmTransport> ShmTransport::split_host(int color, int key) {
  const std::vector<int> ranks = agree_on_split(*this, color, key);
  const Consensus consensus(*this);
  std::int64_t made = 0;
  consensus.together("a split", [&] {
    if (rank() == ranks[0]) made = Channel::create(membership(), static_cast<int>(ranks.size()));
  });
  const std::int64_t channel = consensus.gather("a split", made)[ranks[0]];

  std::vector<int> members(ranks.size());
  std::transform(ranks.begin(), ranks.end(), members.begin(),
                 [&](int each) { return channel_.members()[each]; });
  const auto place =
      static_cast<int>(std::find(ranks.begin(), ranks.end(), rank()) - ranks.begin());
  auto group = make_process_local<ShmTransport>(channel_.membership(), members, place, channel);
  group->channel_.timeout = channel_.timeout;
  group->channel_.spin = channel_.spin;
  group->threads_ = threads_;
  return group;
}

Buffer ShmTransport::allocate_per_host(std::int64_t bytes) {
  const Tag tag = fmt::format("the allocation of {} bytes for a host", bytes);
  const Consensus consensus(*this);
  std::int64_t made = 0;
  consensus.together(tag, [&] {
    if (rank() == 0) made = membership().create_per_host(bytes, size());
  });
  return membership().hold_per_host(consensus.gather(tag, made)[0]);
}

void ShmTransport::report_error(std::string_view cause) noexcept {
  if (!membership().origin().forked()) membership().self().last_error.write(cause);
}

bool ShmTransport::reachable(const void* address) const {
  return address == nullptr || segment().contains(address);
}

std::vector<Round> ShmTransport::begin_reduction(const Tag& tag,
                                                 std::span<const ReducePiece> pieces) {
  channel_.begin(tag, signature_of(tag, pieces));
  std::vector<Round> rounds = cut(pieces, lane_bytes());
  if (rounds.size() <= 1) return rounds;
  const bool in_place = std::all_of(pieces.begin(), pieces.end(), [&](const ReducePiece& piece) {
    return piece.owner == rank() || reachable(piece.source);
  });
  return channel_.all_agree(in_place) ? cut(pieces, kUnlimited) : rounds;
}

std::byte* ShmTransport::staged_terms(const ReducePiece& piece, const Slice& slice) const {
  return channel_.outbox().staging + piece.owner * lane_bytes() + slice.staged_at;
}

void ShmTransport::offer_terms(std::span<const ReducePiece> pieces, const Round& round) {
  Message& outbox = channel_.outbox();
  for (std::size_t i = 0; i < round.size(); ++i) {
    const Slice& slice = round[i];
    const ReducePiece& piece = pieces[slice.piece];
    if (piece.owner == rank()) continue;
    const void* terms = advance(piece.source, piece.type, slice.begin);
    if (!reachable(terms)) {
      terms = std::memcpy(staged_terms(piece, slice), terms, bytes_of(piece.type, slice.count));
    }
    outbox.addresses[i] = terms == nullptr ? 0 : segment().offset_of(terms);
  }
}

void ShmTransport::add_terms(std::span<const ReducePiece> pieces, const Round& round) {
  add_round(pieces, round, rank(), size(), threads_, [&](int peer, std::size_t i) -> const void* {
    const std::int64_t offset = channel_.message(peer).addresses[i];
    return offset == 0 ? nullptr : segment().at(offset);
  });
}

void ShmTransport::push(std::span<const GatherPiece> pieces, const Round& round) {
  Message& outbox = channel_.outbox();
  for (std::size_t i = 0; i < round.size(); ++i) {
    const GatherPiece& piece = pieces[round[i].piece];
    if (piece.owner == rank()) continue;
    const void* destination = advance(piece.destination, piece.type, round[i].begin);
    outbox.addresses[i] = destination == nullptr ? 0 : segment().offset_of(destination);
  }
  channel_.meet();

  struct Task {
    ConvertTask convert;
    std::vector<void*> destinations;
    std::int64_t count;
  };
  std::vector<Task> tasks;
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < round.size(); ++i) {
    const Slice& slice = round[i];
    const GatherPiece& piece = pieces[slice.piece];
    bytes += bytes_of(piece.type, slice.count);
    if (piece.owner != rank()) continue;
    const void* source = advance(piece.source, piece.source_type, slice.begin);
    Task task{{source, piece.source_type, nullptr, piece.type, slice.count}, {}, slice.count};
    for (int peer = 0; peer < size(); ++peer) {
      void* to = advance(piece.destination, piece.type, slice.begin);
      if (peer != rank()) {
        const std::int64_t offset = channel_.message(peer).addresses[i];
        to = offset == 0 ? nullptr : segment().at(offset);
      }
      // Ranks with one buffer for their host all name the same destination.
      const auto& known = task.destinations;
      if (to != nullptr && to != source &&
          std::find(known.begin(), known.end(), to) == known.end()) {
        task.destinations.push_back(to);
      }
    }
    if (!task.destinations.empty()) tasks.push_back(std::move(task));
  }
  const cpu::Stores stores = bytes > kCachedBytes ? cpu::Stores::streamed : cpu::Stores::cached;
  for_each_range(tasks, threads_, [=](const Task& task, std::int64_t begin, std::int64_t count) {
    ConvertTask convert = task.convert;
    if (task.destinations.size() == 1) {
      convert.to = task.destinations.front();
      return cpu::convert_with(stores, convert, begin, count);
    }
    // In stretches that stay in cache, so that memory gives the source only once.
    constexpr std::int64_t kStretch = 16 * kBlock;
    for (std::int64_t at = begin; at < begin + count; at += kStretch) {
      for (void* destination : task.destinations) {
        convert.to = destination;
        cpu::convert(convert, at, std::min(kStretch, begin + count - at));
      }
    }
  });
}

void ShmTransport::stage(std::span<const GatherPiece> pieces, const Round& round) {
  std::vector<ConvertTask> tasks;
  for (const Slice& slice : round) {
    const GatherPiece& piece = pieces[slice.piece];
    if (piece.owner != rank()) continue;
    tasks.push_back({advance(piece.source, piece.source_type, slice.begin), piece.source_type,
                     channel_.outbox().staging + slice.staged_at, piece.type, slice.count});
  }
  for_each_range(tasks, threads_, cpu::convert);
  channel_.meet();

  tasks.clear();
  for (const Slice& slice : round) {
    const GatherPiece& piece = pieces[slice.piece];
    const bool has_it = piece.owner == rank() && piece.destination == piece.source;
    if (piece.destination == nullptr || has_it) continue;
    tasks.push_back({channel_.message(piece.owner).staging + slice.staged_at, piece.type,
                     advance(piece.destination, piece.type, slice.begin), piece.type, slice.count});
  }
  for_each_range(tasks, threads_, cpu::convert);
}

void ShmTransport::all_reduce_in_one_shot(const Tag& tag, void* values, DType type,
                                          std::int64_t count) {
  const ReducePiece whole{-1, type, count, values, {values, type}};
  channel_.begin(tag, signature_of(tag, {&whole, 1}));
  if (count > 0) std::memcpy(channel_.outbox().staging, values, bytes_of(type, count));
  channel_.meet();

  std::vector<const void*> sources(size());
  for (int peer = 0; peer < size(); ++peer) sources[peer] = channel_.message(peer).staging;
  const StrictFloats strict;
  cpu::accumulate(sources, type, whole.sum, 0, count);
}

// A reduce-scatter whose owners write each sum back over its terms, while they hold those lines.
void ShmTransport::all_reduce_in_two_shots(const Tag& tag, void* values, DType type,
                                           std::int64_t count) {
  const std::vector<ReducePiece> pieces = TwoShots(values, type, count, size()).reduce;
  for (const Round& round : begin_reduction(tag, pieces)) {
    offer_terms(pieces, round);
    channel_.meet();
    for (std::size_t i = 0; i < round.size(); ++i) {
      if (pieces[round[i].piece].owner == rank()) return_sums(pieces[round[i].piece], round[i], i);
    }
    channel_.meet();
    if (reachable(values)) continue;
    // After two meetings, the outbox is again the one that held the terms.
    for (const Slice& slice : round) {
      const ReducePiece& piece = pieces[slice.piece];
      if (piece.owner == rank()) continue;
      std::memcpy(advance(piece.sum.values, type, slice.begin), staged_terms(piece, slice),
                  bytes_of(type, slice.count));
    }
  }
}

void ShmTransport::return_sums(const ReducePiece& piece, const Slice& slice, std::size_t index) {
  std::vector<void*> terms(size());
  for (int peer = 0; peer < size(); ++peer) {
    terms[peer] = peer == rank() ? advance(piece.sum.values, piece.type, slice.begin)
                                 : segment().at(channel_.message(peer).addresses[index]);
  }
  for_each_range(std::array{slice}, threads_, [&](const Slice&, auto begin, auto count) {
    cpu::sum_into_all(terms, piece.type, begin, count);
  });
}

}  // namespace zerort
