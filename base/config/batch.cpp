#include <algorithm>
#include <climits>

#include "base/fail.hpp"
#include "base/settings.hpp"

namespace zerort {
namespace {

std::string describe_ranks(const Settings& settings, std::int64_t data_ranks) {
  return fmt::format("{} {}rank{}", data_ranks,
                     settings.tensor_parallel_size > 1 ? "data-parallel " : "",
                     data_ranks == 1 ? "" : "s");
}

/// Equal micro-batches that take `rounds` rounds, with as few ranks idle in the last as can be.
BatchSizes split_batch(const Settings& settings, std::int64_t rounds, std::int64_t data_ranks) {
  const std::int64_t total = *settings.train_batch_size;
  for (auto count = std::min(total, rounds * data_ranks); count > (rounds - 1) * data_ranks;
       --count) {
    if (total % count == 0) return {total / count, count};
  }
  fail(
      "{}train_batch_size is {}, which does not split into equal micro-batches for "
      "gradient_accumulation_steps {} on {}",
      settings.batch_place, total, rounds, describe_ranks(settings, data_ranks));
}

}  // namespace

BatchSizes resolve_batch(const Settings& settings, int world_size) {
  if (world_size < 1) fail("the number of ranks is {}; it must be at least 1", world_size);
  if (world_size % settings.tensor_parallel_size != 0) {
    fail("{}tensor_parallel.autotp_size is {}; it must divide the number of ranks (world size), {}",
         settings.tensor_parallel_place, settings.tensor_parallel_size, world_size);
  }
  const std::int64_t data_ranks = world_size / settings.tensor_parallel_size;
  const std::int64_t rounds = settings.accumulation_steps.value_or(1);
  if (!settings.train_batch_size) {
    const BatchSizes sizes{settings.micro_batch_size.value_or(1), rounds * data_ranks};
    if (sizes.micro_batches > INT64_MAX / sizes.micro_batch_size) {
      fail("{}train_micro_batch_size_per_gpu {} x gradient_accumulation_steps {} x {} is too large",
           settings.batch_place, sizes.micro_batch_size, rounds,
           describe_ranks(settings, data_ranks));
    }
    return sizes;
  }
  if (!settings.micro_batch_size) return split_batch(settings, rounds, data_ranks);

  const std::int64_t total = *settings.train_batch_size;
  const std::int64_t micro = *settings.micro_batch_size;
  if (settings.accumulation_steps && (total % micro != 0 || total / micro != rounds * data_ranks)) {
    fail(
        "{}train_batch_size is {}; it must be train_micro_batch_size_per_gpu {} x "
        "gradient_accumulation_steps {} x {}. Leave one of the three out, and it follows from the "
        "others",
        settings.batch_place, total, micro, rounds, describe_ranks(settings, data_ranks));
  }
  if (total % micro != 0) {
    fail("{}train_batch_size is {}; it must be a multiple of train_micro_batch_size_per_gpu, {}",
         settings.batch_place, total, micro);
  }
  return {micro, total / micro};
}

int implied_world_size(const Settings& settings) {
  std::int64_t data_ranks = 1;
  if (settings.train_batch_size && settings.micro_batch_size && settings.accumulation_steps) {
    const std::int64_t per_rank = *settings.micro_batch_size * *settings.accumulation_steps;
    if (*settings.train_batch_size % per_rank != 0) {
      fail(
          "{}train_batch_size is {}; it must be train_micro_batch_size_per_gpu {} x "
          "gradient_accumulation_steps {} x a whole number of ranks",
          settings.batch_place, *settings.train_batch_size, *settings.micro_batch_size,
          *settings.accumulation_steps);
    }
    data_ranks = *settings.train_batch_size / per_rank;
  }
  const std::int64_t ranks = data_ranks * settings.tensor_parallel_size;
  if (ranks > INT_MAX) {
    fail("{}the batch sizes imply {} ranks, which is too many", settings.batch_place, ranks);
  }
  return static_cast<int>(ranks);
}

}  // namespace zerort
