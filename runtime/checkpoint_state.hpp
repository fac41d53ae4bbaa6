#pragma once

#include "checkpoint/local_state.hpp"
#include "runtime/step/step.hpp"

namespace zerort {

/// An engine's state, as checkpoints see it. The engine must be locked, with its streams empty.
class CheckpointState final : public checkpoint::LocalState {
 public:
  struct Parts {
    const Job& job;
    const Streams& streams;
    const Log& log;
    Transport& everyone;
    const Step& step;
    DiskFailure& disk_failure;
    ModelState& state;
    BatchClock& clock;
    Optimizer& optimizer;
    LossScaler& loss_scaler;
    WeightGatherer& gatherer;
  };

  /// Collective. Throws InputError on every rank unless all are between steps. `action` is such as
  /// "save a checkpoint".
  CheckpointState(const Parts& parts, std::string_view action);

  Transport& transport() const override { return parts_.everyone; }
  const Log& log() const override { return parts_.log; }
  const std::vector<checkpoint::LocalTensor>& tensors() const override { return tensors_; }
  checkpoint::Manifest manifest() const override;
  void read(const checkpoint::LocalTensor& tensor, int field, std::int64_t first,
            const View& values) const override;
  void read_stored(const checkpoint::LocalTensor& tensor, int field, std::int64_t first,
                   std::int64_t offset, std::span<std::byte> bytes) const override;
  void write(const checkpoint::LocalTensor& tensor, int field, std::int64_t first,
             const ConstView& values) override;
  void check() const override { parts_.state.disk().check(); }
  void refresh_weights() override {
    parts_.disk_failure.share("the end of a load");
    parts_.gatherer.refresh_all();
  }
  void restore_counters(const checkpoint::Manifest& manifest,
                        std::span<const checkpoint::History> histories) override;

 private:
  /// Where one of the tensors is: a parameter's own state, one of the caller's for it, or a buffer.
  struct Home {
    std::size_t parameter = 0;
    std::optional<std::size_t> state;
    std::optional<View> buffer;
  };

  const Home& home_of(const checkpoint::LocalTensor& tensor) const {
    return homes_[&tensor - tensors_.data()];
  }
  void add_parameter(std::size_t parameter);
  void add_state(std::size_t state, std::size_t parameter);
  void add_buffer(const BufferSpec& buffer);
  void copy(const ConstView& from, const View& to) const;
  void restore_clock(const checkpoint::Manifest& manifest);
  void restore_learning_rate(std::optional<double> saved);

  const Parts parts_;
  std::vector<checkpoint::LocalTensor> tensors_;
  std::vector<Home> homes_;
};

}  // namespace zerort
