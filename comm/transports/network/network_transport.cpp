#include "comm/transports/network/network_transport.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/fail.hpp"
#include "comm/consensus.hpp"
#include "device/cpu/host_memory.hpp"

namespace zerort {
namespace {

/// Long enough that a message's handshake is small beside it, until the boxes would grow too large.
std::int64_t lane_bytes_for(int ranks) {
  constexpr std::int64_t kBoxBytes = 4 << 20;
  return round_up(std::clamp<std::int64_t>(kBoxBytes / ranks, 16 << 10, 512 << 10), kAlignment);
}

/// The part of an owner's lane that one message carries, with the gaps between its slices.
struct Load {
  void add(const Slice& slice, DType type) {
    if (payload == 0) start = slice.staged_at;
    extent = slice.staged_at + bytes_of(type, slice.count) - start;
    payload += bytes_of(type, slice.count);
  }

  std::int64_t start = 0;
  std::int64_t extent = 0;
  std::int64_t payload = 0;
};

std::vector<Load> loads_of(std::span<const ReducePiece> pieces, const Round& round, int owners) {
  std::vector<Load> loads(owners);
  for (const Slice& slice : round) {
    loads[pieces[slice.piece].owner].add(slice, pieces[slice.piece].type);
  }
  return loads;
}

}  // namespace

std::shared_ptr<Transport> NetworkTransport::join(std::shared_ptr<Network> network,
                                                  const Rendezvous& rendezvous, Seconds timeout,
                                                  std::string advice) {
  const auto endpoint = std::make_shared<Endpoint>(std::move(network), rendezvous.rank(),
                                                   std::ssize(rendezvous.hosts()));
  NetworkGroup group{endpoint, rendezvous.rank(), rendezvous.gather(endpoint->new_address()),
                     rendezvous.hosts()};
  auto transport = make_process_local<NetworkTransport>(std::move(group), rendezvous.join_host());
  transport->set_timeout(timeout);
  // This connects every pair, so that a notice can later go out without waiting.
  transport->channel_.connecting_advice = std::move(advice);
  transport->barrier("the start of the job");
  transport->channel_.connecting_advice.reset();
  transport->set_timeout(kDefaultTimeout);
  return transport;
}

NetworkTransport::NetworkTransport(NetworkGroup group, std::shared_ptr<ShmTransport> host)
    : host_(std::move(host)),
      channel_(std::move(group), host_->channel()),
      hosts_(channel_.group().hosts),
      lane_bytes_(lane_bytes_for(channel_.size())) {}

void NetworkTransport::reduce_scatter(const Tag& tag, std::span<const ReducePiece> pieces) {
  if (alone()) return host_->reduce_scatter(tag, pieces);
  channel_.run(tag, signature_of(tag, pieces), [&] {
    const std::vector<Round> rounds = cut_into_rounds(pieces, size(), {lane_bytes_});
    pipeline(
        rounds.size(),
        [&](std::size_t index, RoundBuffers& buffers) {
          send_terms(pieces, rounds[index], buffers);
        },
        [&](std::size_t index, const RoundBuffers& buffers) {
          const Round& round = rounds[index];
          pass_terms_on_host(tag, pieces, round, buffers);
          add_round(pieces, round, rank(), size(), threads(), [&](int peer, std::size_t i) {
            return static_cast<const void*>(buffers.from(peer) + round[i].staged_at);
          });
        });
  });
}

void NetworkTransport::all_gather(const Tag& tag, std::span<const GatherPiece> pieces) {
  if (alone()) return host_->all_gather(tag, pieces);
  channel_.run(tag, signature_of(tag, pieces), [&] {
    const std::vector<Round> rounds = cut_into_rounds(pieces, size(), {lane_bytes_});
    pipeline(
        rounds.size(),
        [&](std::size_t index, RoundBuffers& buffers) {
          send_slices(pieces, rounds[index], buffers);
        },
        [&](std::size_t index, const RoundBuffers& buffers) {
          hand_out_slices(tag, pieces, rounds[index], buffers);
        });
  });
}

void NetworkTransport::all_reduce(const Tag& tag, void* values, DType type, std::int64_t count) {
  if (alone()) return host_->all_reduce(tag, values, type, count);
  const TwoShots shots(values, type, count, size());
  reduce_scatter(tag, shots.reduce);
  all_gather(tag, shots.gather);
}

std::shared_ptr<Transport> NetworkTransport::split(int color, int key) {
  const std::vector<int> ranks = agree_on_split(*this, color, key);
  const Consensus consensus(*this);
  const std::shared_ptr<Endpoint>& endpoint = channel_.group().endpoint;
  const std::vector<Address> addresses = consensus.gather("a split", endpoint->new_address());
  NetworkGroup group{endpoint, static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin())};
  for (const int member : ranks) {
    group.members.push_back(addresses[member]);
    group.hosts.push_back(host_of(member));
  }
  std::shared_ptr<ShmTransport> host;
  consensus.together("a split", [&] { host = host_->split_host(ranks[0], group.rank); });
  auto transport = make_process_local<NetworkTransport>(std::move(group), std::move(host));
  transport->set_timeout(channel_.timeout);
  return transport;
}

Buffer NetworkTransport::allocate_per_host(std::int64_t bytes) {
  const Tag tag = fmt::format("the allocation of {} bytes for a host", bytes);
  Buffer buffer;
  barrier(tag);
  Consensus(*this).together(tag, [&] { buffer = host_->allocate_per_host(bytes); });
  return buffer;
}

void NetworkTransport::set_timeout(Seconds timeout) {
  channel_.timeout = timeout;
  host_->set_timeout(timeout);
}

void NetworkTransport::report_error(std::string_view cause) noexcept {
  host_->report_error(cause);
  channel_.group().endpoint->report_error(cause);
}

void NetworkTransport::cancel() noexcept {
  channel_.cancel();
  // Otherwise the host's operations are parts of the link's, and must run to their end.
  if (alone()) host_->cancel();
}

void NetworkTransport::sum_natively(const Tag& tag, const NativeReduce& reduce) {
  if (alone()) return Transport::sum_natively(tag, reduce);
  const ReducePiece whole{-1, reduce.type, reduce.count, nullptr, {}};
  channel_.run(tag, signature_of(tag, {&whole, 1}), [&] {
    const NativeSum& sum = channel_.native_sum();
    if (!sum) return;
    const std::int64_t most = lane_bytes_ / bytes_of(reduce.type, 1);
    const auto count_in = [&](std::size_t round) {
      return std::min(most, reduce.count - static_cast<std::int64_t>(round) * most);
    };
    pipeline(
        divide_up(reduce.count, most),
        [&](std::size_t round, RoundBuffers& buffers) {
          const std::int64_t bytes = bytes_of(reduce.type, count_in(round));
          for (int owner = 0; owner < size(); ++owner) {
            const std::int64_t begin =
                owner * reduce.count + static_cast<std::int64_t>(round) * most;
            std::memcpy(buffers.to(0) + owner * bytes, advance(reduce.terms, reduce.type, begin),
                        bytes);
          }
          sum(buffers.to(0), buffers.from(0), reduce.type, count_in(round), *buffers.transfers);
        },
        [&](std::size_t round, const RoundBuffers& buffers) {
          std::memcpy(advance(reduce.result, reduce.type, static_cast<std::int64_t>(round) * most),
                      buffers.from(0), bytes_of(reduce.type, count_in(round)));
        });
  });
  if (!channel_.native_sum()) return Transport::sum_natively(tag, reduce);
  // The library does not say what it sent. This is what a ring would have.
  if (!is_near((rank() + 1) % size())) {
    count_network_bytes((size() - 1) * bytes_of(reduce.type, reduce.count));
  }
}

/// The rank on `receiver`'s host that gets a far owner's slices, and hands them to the others
/// there.
int NetworkTransport::relay(int owner, int receiver) const {
  const std::vector<int>& residents = hosts_.residents(hosts_.host_of(receiver));
  return residents[owner % residents.size()];
}

template <class Start, class Finish>
void NetworkTransport::pipeline(std::size_t rounds, const Start& start, const Finish& finish) {
  const auto start_round = [&](std::size_t round) {
    std::unique_ptr<RoundBuffers>& buffers = in_flight_[round % 2];
    if (!buffers) {
      const Buffer out = allocate_private(size() * lane_bytes_);
      const Buffer in = host_->allocate_peer_visible(size() * lane_bytes_);
      buffers = std::make_unique<RoundBuffers>(
          RoundBuffers{out, in, lane_bytes_, channel_.network().open({out.memory, in.memory})});
    }
    start(round, *buffers);
  };
  if (rounds > 0) start_round(0);
  for (std::size_t round = 0; round < rounds; ++round) {
    if (round + 1 < rounds) start_round(round + 1);
    channel_.wait(*in_flight_[round % 2]->transfers);
    finish(round, *in_flight_[round % 2]);
  }
}

void NetworkTransport::send_terms(std::span<const ReducePiece> pieces, const Round& round,
                                  RoundBuffers& buffers) {
  for (const Slice& slice : round) {
    const ReducePiece& piece = pieces[slice.piece];
    if (piece.owner == rank()) continue;
    std::byte* packed = buffers.to(piece.owner) + slice.staged_at;
    const std::int64_t bytes = bytes_of(piece.type, slice.count);
    if (piece.source == nullptr) {
      std::memset(packed, 0, bytes);
    } else {
      std::memcpy(packed, advance(piece.source, piece.type, slice.begin), bytes);
    }
  }
  const std::vector<Load> loads = loads_of(pieces, round, size());
  // Each rank starts with another, so that they do not all flood the same one.
  for (int step = 1; step < size(); ++step) {
    const int peer = (rank() + step) % size();
    if (is_near(peer)) continue;
    if (const std::int64_t bytes = loads[rank()].extent; bytes > 0) {
      channel_.receive(*buffers.transfers, buffers.from(peer), bytes, peer);
    }
    if (const std::int64_t bytes = loads[peer].extent; bytes > 0) {
      channel_.send(*buffers.transfers, buffers.to(peer), bytes, peer);
      count_network_bytes(loads[peer].payload);
    }
  }
}

void NetworkTransport::pass_terms_on_host(const Tag& tag, std::span<const ReducePiece> pieces,
                                          const Round& round, const RoundBuffers& buffers) {
  if (host_->size() == 1) return;
  const std::vector<Load> loads = loads_of(pieces, round, size());
  const std::vector<int>& near = hosts_.residents(hosts_.host_of(rank()));
  std::vector<GatherPiece> lanes;
  for (const int sender : near) {
    for (const int owner : near) {
      if (sender == owner) continue;
      lanes.push_back({hosts_.local_rank_of(sender), DType::u8, loads[owner].extent,
                       owner == rank() ? buffers.from(sender) : nullptr, buffers.to(owner),
                       DType::u8});
    }
  }
  host_->all_gather(tag, lanes);
}

void NetworkTransport::send_slices(std::span<const GatherPiece> pieces, const Round& round,
                                   RoundBuffers& buffers) {
  std::vector<ConvertTask> casts;
  std::vector<Load> from_owners(size());
  std::vector<Load> to_hosts(hosts_.count());
  for (const Slice& slice : round) {
    const GatherPiece& piece = pieces[slice.piece];
    if (goes_to_host(piece, hosts_.host_of(rank())))
      from_owners[piece.owner].add(slice, piece.type);
    if (piece.owner != rank()) continue;
    casts.push_back({advance(piece.source, piece.source_type, slice.begin), piece.source_type,
                     buffers.to(0) + slice.staged_at, piece.type, slice.count});
    for (int host = 0; host < hosts_.count(); ++host) {
      if (goes_to_host(piece, host)) to_hosts[host].add(slice, piece.type);
    }
  }
  for_each_range(casts, threads(), cpu::convert);

  for (int step = 1; step < size(); ++step) {
    const int peer = (rank() + step) % size();
    if (is_near(peer)) continue;
    if (const Load& in = from_owners[peer]; in.extent > 0 && relay(peer, rank()) == rank()) {
      channel_.receive(*buffers.transfers, buffers.from(peer) + in.start, in.extent, peer);
    }
    const Load& out = to_hosts[hosts_.host_of(peer)];
    if (out.extent > 0 && relay(rank(), peer) == peer) {
      channel_.send(*buffers.transfers, buffers.to(0) + out.start, out.extent, peer);
      count_network_bytes(out.payload);
    }
  }
}

void NetworkTransport::hand_out_slices(const Tag& tag, std::span<const GatherPiece> pieces,
                                       const Round& round, const RoundBuffers& buffers) {
  std::vector<GatherPiece> slices;
  for (const Slice& slice : round) {
    const GatherPiece& piece = pieces[slice.piece];
    if (!goes_to_host(piece, hosts_.host_of(rank()))) continue;
    GatherPiece& near = slices.emplace_back(piece);
    if (piece.receiver != kEveryone) near.receiver = hosts_.local_rank_of(piece.receiver);
    near.count = slice.count;
    near.destination = advance(piece.destination, piece.type, slice.begin);
    if (is_near(piece.owner)) {
      near.owner = hosts_.local_rank_of(piece.owner);
      near.source = advance(piece.source, piece.source_type, slice.begin);
    } else {
      near.owner = hosts_.local_rank_of(relay(piece.owner, rank()));
      near.source = buffers.from(piece.owner) + slice.staged_at;
      near.source_type = piece.type;
    }
  }
  host_->all_gather(tag, slices);
}

}  // namespace zerort
