// Lending the gradient sums to kernels and collectives, wherever they are kept.
#include <algorithm>
#include <utility>

#include "memory/state/model_state.hpp"

namespace zerort {

void ModelState::with_sums(std::vector<SumRun> sums, Stream stream,
                           const std::function<void(std::span<const SumRun>)>& work) {
  if (offload().sums != Medium::disk) {
    for (SumRun& run : sums) {
      if (run.read || run.written) run.values = sum(run.piece) + run.first;
    }
    if (!sums.empty()) work(sums);
    return;
  }
  auto rounds = cut_into_batches(std::move(sums), tile_limits());
  std::vector<Stager::Batch> ranges(rounds.size());
  std::ranges::transform(rounds, ranges.begin(), [&](const auto& each) { return ranges_of(each); });
  stager_->run(ranges, Side::device, stream, [&](std::size_t round, auto addresses) {
    auto address = addresses.begin();
    for (SumRun& run : rounds[round]) run.values = reinterpret_cast<float*>(*address++);
    work(rounds[round]);
  });
}

void ModelState::expect_sums(std::vector<SumRun> sums) {
  std::vector<Stager::Batch> ranges;
  for (const auto& round : cut_into_batches(std::move(sums), tile_limits()))
    ranges.push_back(ranges_of(round));
  stager_->expect(ranges, Side::device);
}

std::vector<SumRun> ModelState::whole_sum(std::size_t parameter, bool read, bool written) const {
  std::vector<SumRun> runs;
  for (const std::size_t index : plan_.pieces_of(parameter)) {
    if (offload().sums != Medium::disk)
      return {{{index, 0, model_.parameters[parameter].elements()}, read, written}};
    runs.push_back({{index, 0, plan_.pieces()[index].count}, read, written});
  }
  return runs;
}

Stager::Batch ModelState::ranges_of(std::span<const SumRun> sums) const {
  Stager::Batch ranges;
  for (const SumRun& run : sums) {
    const Location at =
        run.read || run.written ? locate(Stored::sum, run.piece, run.first) : Location{};
    ranges.push_back({at.place, at.offset, at.encoding.bytes(run.count), run.read, run.written});
  }
  return ranges;
}

}  // namespace zerort
