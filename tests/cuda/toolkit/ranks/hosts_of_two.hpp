#pragma once

#include <utility>

#include "comm/transport.hpp"

namespace zerort::test {

/// Has the processes of one host pass for hosts of two ranks each.
class HostsOfTwo final : public Transport {
 public:
  explicit HostsOfTwo(std::shared_ptr<Transport> real) : real_(std::move(real)) {}

  int host_of(int rank) const override { return job_rank(rank) / 2; }
  std::shared_ptr<Transport> split(int color, int key) override {
    return std::make_shared<HostsOfTwo>(real_->split(color, key));
  }

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  int job_rank(int rank) const override { return real_->job_rank(rank); }
  int local_rank() const override { return real_->local_rank(); }
  void reduce_scatter(const Tag& tag, std::span<const ReducePiece> pieces) override {
    real_->reduce_scatter(tag, pieces);
  }
  void all_gather(const Tag& tag, std::span<const GatherPiece> pieces) override {
    real_->all_gather(tag, pieces);
  }
  void all_reduce(const Tag& tag, void* values, DType type, std::int64_t count) override {
    real_->all_reduce(tag, values, type, count);
  }
  Buffer allocate_peer_visible(std::int64_t bytes) override {
    return real_->allocate_peer_visible(bytes);
  }
  Buffer allocate_per_host(std::int64_t bytes) override { return real_->allocate_per_host(bytes); }
  Seconds timeout() const override { return real_->timeout(); }
  void set_timeout(Seconds timeout) override { real_->set_timeout(timeout); }
  int threads() const override { return real_->threads(); }
  void set_threads(int threads) override { real_->set_threads(threads); }
  void report_error(std::string_view cause) noexcept override { real_->report_error(cause); }
  void cancel() noexcept override { real_->cancel(); }
  std::optional<std::string> lost_peer(const Tag& during) const override {
    return real_->lost_peer(during);
  }
  void summon() noexcept override { real_->summon(); }
  bool summoned() const override { return real_->summoned(); }
  Seconds time_waiting() const override { return real_->time_waiting(); }
  std::int64_t network_bytes() const override { return real_->network_bytes(); }

 private:
  std::shared_ptr<Transport> real_;
};

}  // namespace zerort::test
