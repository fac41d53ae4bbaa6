#include <algorithm>
#include <cmath>

#include "tests/gpt/runs.hpp"
#include "tests/support/child.hpp"

namespace gpt::test {

TEST_CASE("every public config that zerort check accepts trains") {
  const std::filesystem::path folder = ZERORT_SOURCE_DIR "/../shared/deepspeed-configs";
  if (!exists(folder)) SKIP_TEST("there is no " + folder.string());

  Options options = small_model();
  options.run.steps = 24;  // A loss scale that starts at 2^32 takes this long to come down.
  options.layers = 1;
  int trained = 0;
  for (const std::string& name : zerort::test::names_in(folder)) {
    if (!name.ends_with(".json")) continue;
    if (zerort::test::run_to_end({ZERORT_BIN_DIR "/zerort", "check", folder / name}).code != 0) {
      continue;
    }
    CAPTURE(name);
    const auto config = zerort::Config::load(folder / name)
                            .set("train_batch_size", "2")
                            .set("tensorboard.enabled", "false")
                            .set("zero_optimization.offload_optimizer.nvme_path", ZERORT_BIN_DIR)
                            .set("zero_optimization.offload_param.nvme_path", ZERORT_BIN_DIR)
                            .set("train_micro_batch_size_per_gpu", "1")
                            .set("gradient_accumulation_steps", "auto");
    Run result;
    CHECK_NOTHROW(result = run(2, config, options));
    const std::vector<double> losses = result.column("loss");
    CHECK(std::count_if(losses.begin(), losses.end(), [](double loss) {
            return loss > 0 && loss < 1.05 * std::log(256);
          }) == options.run.steps);
    CHECK_HAS(result.metrics, R"("skipped": false)");
    ++trained;
  }
  CHECK(trained >= 42);
}

}  // namespace gpt::test
