#include "comm/transports/network/endpoint.hpp"

#include "base/fail.hpp"

namespace zerort {
namespace {

/// Notices travel under it, and one that is about no group reports an error.
constexpr int kNoticeTag = 0;

}  // namespace

/// Small enough that a network sends it without waiting for the receiver.
struct Endpoint::Notice {
  std::uint64_t operations;
  int group;
  char text[1024];
};

Endpoint::Endpoint(std::shared_ptr<Network> network, int rank, int size)
    : network_(std::move(network)), rank_(rank), last_errors_(size) {
  for (int each = 0; each < size; ++each) everyone_.push_back({each, kNoticeTag});
}

Address Endpoint::new_address() {
  const int tag = ++tags_;
  if (tag >= network_->tags())
    fail<CommunicationError>("the network has tags for {} groups only", tag);
  return {rank_, tag};
}

void Endpoint::report_error(std::string_view cause) noexcept { notify(everyone_, 0, cause); }

bool Endpoint::summoned(const Address& mine) {
  const std::lock_guard lock(mutex_);
  collect();
  return summoned_groups_.contains(mine.tag);
}

std::optional<Farewell> Endpoint::find_farewell(const Address& mine, std::uint64_t operations) {
  const std::lock_guard lock(mutex_);
  collect();
  std::optional<Farewell> found;
  for (auto [each, end] = farewells_.equal_range(mine.tag); each != end; ++each) {
    const Farewell& farewell = each->second;
    if (farewell.operations > operations) continue;
    if (!farewell.failure.empty()) return farewell;
    if (!found) found = farewell;
  }
  return found;
}

Suspect Endpoint::suspect(int rank) {
  const std::lock_guard lock(mutex_);
  collect();
  return {rank, last_errors_[rank]};
}

void Endpoint::notify(std::span<const Address> to, std::uint64_t operations,
                      std::string_view text) noexcept {
  if (origin_.forked() || network_->closed()) return;
  try {
    const std::lock_guard lock(mutex_);
    for (const Address& member : to) {
      const auto notice = std::make_shared<Notice>(Notice{operations, member.tag, {}});
      const std::size_t letters = text.copy(notice->text, sizeof notice->text - 1);
      if (member.rank == rank_) {
        if (member.tag == kNoticeTag) last_errors_[rank_] = notice->text;
        continue;
      }
      sent_.emplace_back(network_->open({notice}))
          ->send(notice.get(), static_cast<std::int64_t>(offsetof(Notice, text) + letters),
                 {member.rank, kNoticeTag});
    }
    sent_.remove_if([](const auto& each) { return each->test(); });
  } catch (const std::exception&) {
    return;  // The peers' deadlines remain.
  }
}

void Endpoint::collect() {
  while (true) {
    Notice notice{};
    const auto rank = network_->poll(std::as_writable_bytes(std::span(&notice, 1)), kNoticeTag);
    if (!rank) return;
    if (notice.group == kNoticeTag) {
      last_errors_[*rank] = notice.text;
    } else if (notice.operations == kSummons) {
      summoned_groups_.insert(notice.group);
    } else {
      farewells_.emplace(notice.group, Farewell{*rank, notice.operations, notice.text});
    }
  }
}

}  // namespace zerort
