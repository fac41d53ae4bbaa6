#include "optimizer/schedule.hpp"

#include <filesystem>
#include <fstream>

#include "tests/config/reading.hpp"

namespace zerort::test {
namespace {

Settings scheduled(const std::string& type, const std::string& params,
                   const std::string& optimizer = "type: 'AdamW', params: {lr: 1e-3}") {
  return read("optimizer: {" + optimizer + "}\nscheduler: {type: '" + type + "', params: {" +
              params + "}}");
}

Rates rates(const Settings& settings, std::int64_t update) {
  return rates_at(settings.schedule, settings.optimizer, update);
}

void check_rates(const Settings& settings, const std::vector<double>& expected) {
  std::int64_t update = 0;
  for (const double lr : expected) {
    CAPTURE(++update);
    CHECK(rates(settings, update).lr == Approx(lr).epsilon(1e-4).margin(1e-15));
  }
}

}  // namespace

TEST_CASE("rates match those that DeepSpeed used") {
  int compared = 0;
  for (const auto& run :
       std::filesystem::directory_iterator(ZERORT_SOURCE_DIR "/tests/data/deepspeed-runs")) {
    if (!run.is_directory()) continue;
    const Settings settings = settings_of(Config::load(run.path() / "config.json"));
    std::ifstream metrics(run.path() / "metrics.jsonl");
    std::int64_t update = 0;
    for (std::string line; std::getline(metrics, line); ++compared) {
      CAPTURE(run.path(), line);
      const double lr = std::stod(line.substr(line.find("\"lr\":") + 5));
      CHECK(rates(settings, ++update).lr == Approx(lr).epsilon(1e-12));
    }
  }
  CHECK(compared >= 7 * 3);
}

TEST_CASE("the first update already follows the warm-up") {
  const std::string params = "warmup_max_lr: 1e-4, warmup_num_steps: 4";
  check_rates(scheduled("WarmupLR", params + ", warmup_type: 'linear'"),
              {0, 0, 2.5e-5, 5e-5, 7.5e-5, 1e-4, 1e-4});
  check_rates(scheduled("WarmupLR", params), {0, 0, 5e-5, 7.925e-5, 1e-4, 1e-4});
}

TEST_CASE("a scheduler's default never silently beats the optimizer's rate") {
  const std::string optimizer = "type: 'Adam', params: {lr: 1e-5}";
  check_rates(scheduled("WarmupLR", "warmup_num_steps: 2", optimizer), {0, 0, 1e-5, 1e-5});
  CHECK_HAS(joined(scheduled("WarmupDecayLR", "total_num_steps: 5000", optimizer).warnings),
            "WarmupDecayLR peaks at 0.001");
}

TEST_CASE("WarmupDecayLR falls to its lowest rate and stays there") {
  check_rates(scheduled("WarmupDecayLR",
                        "warmup_min_lr: 1, warmup_max_lr: 5, warmup_num_steps: 0, "
                        "warmup_type: 'linear', total_num_steps: 6"),
              {1, 1, 3, 5, 4, 3, 2, 1, 1});
}

TEST_CASE("LRRangeTest rises by intervals") {
  const std::string params =
      "lr_range_test_min_lr: 1, lr_range_test_step_size: 2, lr_range_test_step_rate: 4";
  check_rates(scheduled("LRRangeTest", params), {1, 3, 5, 7, 9});
  check_rates(scheduled("LRRangeTest", params + ", lr_range_test_staircase: true"),
              {1, 1, 5, 5, 9});
}

TEST_CASE("OneCycle moves the first beta against the rate") {
  const std::string params = "cycle_min_lr: 1, cycle_max_lr: 5, cycle_first_step_size: 4";
  const Settings settings = scheduled("OneCycle", params);
  check_rates(settings, {1, 2, 3, 4, 5, 4, 3, 2, 1, 1, 1});
  CHECK(rates(settings, 1).beta1 == 0.8);
  CHECK(*rates(settings, 2).beta1 == Approx(0.875));
  CHECK(*rates(settings, 5).beta1 == Approx(0.8));
  CHECK(rates(settings, 20).beta1 == 0.9);
  CHECK(rates(settings, 2).beta2 == 0.99);
  CHECK_FALSE(rates(scheduled("OneCycle", params, "type: 'SGD'"), 2).beta1);
  CHECK_FALSE(rates(scheduled("OneCycle", params + ", cycle_momentum: false"), 2).beta1);
  check_rates(scheduled("OneCycle", params + ", cycle_first_stair_count: 2"),
              {1, 1, 3, 3, 5, 3, 3, 1, 1});
}

}  // namespace zerort::test
