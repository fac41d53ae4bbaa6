#include "tests/support/check.hpp"
#include "tests/support/child.hpp"

namespace zerort::test {
namespace {

Finished run_plan(const Words& options) {
  const Scratch scratch;
  set_contents(scratch / "ds.json",
               R"({"bf16": {"enabled": true}, "zero_optimization": {"stage": 2},
                                        "zerort": {"device": "cuda"}})");
  Words words{ZERORT_BIN_DIR "/zerort", "plan", scratch / "ds.json"};
  words.insert(words.end(), options.begin(), options.end());
  return run_to_end(std::move(words));
}

/// The numbers under `key` in the JSON, one for each stage.
std::vector<double> figures(const Finished& run, const std::string& key) {
  std::vector<double> found;
  const std::string quoted = '"' + key + "\":";
  for (auto at = run.out.find(quoted); at != std::string::npos; at = run.out.find(quoted, at + 1)) {
    found.push_back(std::stod(run.out.substr(at + quoted.size())));
  }
  REQUIRE(found.size() == 4);
  return found;
}

}  // namespace

TEST_CASE("plan's state is the manual's bytes a parameter, at full precision and compact") {
  const auto [kind, bytes] =
      GENERATE(table<std::string, double>({{"full", 10.125}, {"compact", 3.0625}}));
  const Finished run =
      run_plan({"--parameters", "7.5B", "--ranks", "64", "--json", "--set", "zerort.state=" + kind,
                "--set", "zero_optimization.stage3_param_persistence_threshold=0"});
  CHECK_HAS(run.out, R"("state": ")" + kind);
  const double formulas[] = {6 + bytes, 6 + bytes / 64, 2 + (4 + bytes) / 64, (6 + bytes) / 64};
  for (int stage = 0; stage < 4; ++stage) {
    double state = 0;
    for (const char* label : {"weights", "masters", "moments", "gradient sums"}) {
      state += figures(run, label)[stage];
    }
    CHECK(state == Approx(7.5e9 * formulas[stage]).epsilon(0.005));
    CHECK(figures(run, "peak")[stage] > state);
  }
}

// As in the ZeRO paper: a reduce-scatter or an all-gather each send (N - 1) / N of the model.
TEST_CASE("plan's traffic follows the stage's collectives") {
  const Finished run = run_plan({"--parameters", "7.5e9", "--ranks", "16", "--ranks-per-host", "1",
                                 "--set", "gradient_accumulation_steps=3", "--json"});
  const double bytes[] = {4 + 4, 4 + 2, 3 * 2 + 2, 3 * (2 + 2 + 2)};
  for (int stage = 0; stage < 4; ++stage) {
    CHECK(figures(run, "between_hosts")[stage] ==
          Approx(7.5e9 * bytes[stage] * 15 / 16).epsilon(0.02));
    CHECK(figures(run, "within_hosts")[stage] == 0);
  }
}

TEST_CASE("plan's time is the bytes over the speeds that it is given, and a latency for each hop") {
  const auto plan = [](const char* speed, const char* latency) {
    return run_plan({"--parameters", "7.5B", "--ranks", "16", "--ranks-per-host", "1", "--json",
                     "--set", "zerort.reduction.algorithm=native", "--network-link", speed,
                     "--latency", latency});
  };
  const auto seconds = [](const Finished& run) { return figures(run, "communication_seconds")[3]; };
  const Finished instant = plan("10GB/s", "0");
  CHECK(seconds(instant) == Approx(7.5e9 * (2 + 2 + 2) * 15 / 16 / 10e9).epsilon(0.02));
  for (const char* same : {"80Gbit/s", "80 Gb/s", "80Gbps"}) {
    CHECK(seconds(plan(same, "0")) == seconds(instant));
  }
  // A ring of 16 has 15 hops. One group at the boundary holds the gathers of all the small tensors.
  const double rings = (seconds(plan("10GB/s", "1000")) - seconds(instant)) / 15e-3;
  CHECK(rings == Approx(std::round(rings)));
  CHECK(rings > figures(instant, "reduce")[3]);
  CHECK(rings < figures(instant, "reduce")[3] + figures(instant, "gather")[3]);
}

TEST_CASE("plan refuses a link's speed that is wrong or missing, and names it") {
  const auto error = [](const Words& options) {
    Words all{"--parameters", "1B", "--ranks", "16"};
    all.insert(all.end(), options.begin(), options.end());
    return run_plan(all).err;
  };
  for (const char* speed : {"50", "50GB", "fast", "0GB/s", "-1GB/s", "nanGB/s", "B/s"}) {
    CHECK_HAS(error({"--network-link", "1GB/s", "--host-link", speed}), "--host-link is '");
  }
  CHECK_HAS(error({"--host-link", "450GB/s"}), "also needs --network-link");
  CHECK_HAS(error({"--latency", "nan"}), "--latency is 'nan'");
  CHECK_HAS(error({"--latency", "50"}), "--latency needs");
}

TEST_CASE("plan counts a host's one copy of the weights on the CPU") {
  const Finished run = run_plan({"--parameters", "124439808", "--ranks", "8", "--ranks-per-host",
                                 "4", "--set", "zerort.device=cpu", "--json"});
  CHECK(figures(run, "weights")[0] == 2 * 124439808.0);
  CHECK(figures(run, "weights")[2] == 2 * 124439808.0 / 4);
}

TEST_CASE("plan says when its figures are for the CPU, and how to get a GPU's") {
  Words options{"--parameters", "1B", "--ranks", "8"};
  CHECK(run_plan(options).out.find("CPU figures") == std::string::npos);
  options.insert(options.end(), {"--set", "zerort.device=null"});
  const Finished on_cpu = run_plan(options);
  CHECK_HAS(on_cpu.out, "These are CPU figures");
  CHECK_HAS(on_cpu.out, "--set zerort.device=cuda");
  options.emplace_back("--json");
  CHECK_HAS(run_plan(options).out, R"("device": "cpu")");
}

TEST_CASE("plan's stand-in has the parameters that were asked for, at any size") {
  const double count = GENERATE(1e6, 3e6, 13.8e6, 20e6, 350e6, 70e9);
  const Finished run = run_plan({"--parameters", std::to_string(count), "--ranks", "1", "--set",
                                 "zerort.device=cpu", "--json"});
  CHECK(figures(run, "weights")[0] == Approx(2 * count).epsilon(0.001));
}

TEST_CASE("plan marks the config's stage, and says which stages fit") {
  const Finished run = run_plan({"--parameters", "1.5b", "--ranks", "2048", "--memory", "8 GiB"});
  CHECK(run.code == 0);
  CHECK_HAS(run.out, "stage 1    *stage 2     stage 3");
  CHECK_HAS(run.out, "no          no         yes         yes");
  CHECK_HAS(run_plan({"--parameters", "7B", "--ranks", "2", "--memory", "8GiB"}).out,
            "with zero_optimization's stage 3 and offload_optimizer.device cpu");
}

TEST_CASE("plan gives the space and the traffic on disk") {
  const std::string optimizer =
      R"(zero_optimization.offload_optimizer={"device": "nvme", "nvme_path": "/nvme"})";
  const Finished run = run_plan({"--parameters", "1B", "--ranks", "2", "--set", optimizer});
  const Finished tight = run_plan({"--parameters", "1B", "--ranks", "2", "--set", optimizer,
                                   "--set", "zerort.host_memory=100MiB"});
  CHECK_HAS(tight.out, "For a host, this config needs ");
  // Of a rank's 500 million, a whole master and two moments go each way: 12 bytes.
  CHECK_HAS(run.out,
            "  space                                  -     5.6 GiB     5.6 GiB     5.6 GiB");
  CHECK_HAS(run.out,
            "  read in a step                         -     5.6 GiB     5.6 GiB     5.6 GiB");
}

TEST_CASE("plan refuses what is not a count or a size, and names it") {
  for (const char* count : {"seven", "7.5X", "-1B", "0", "12", "nan", "inf", "1e99", ""}) {
    const Finished run = run_plan({"--parameters", count, "--ranks", "2"});
    CHECK(run.code == 2);
    CHECK_HAS(run.err, "--parameters");
  }
  CHECK_HAS(run_plan({"--parameters", "1B", "--ranks", "2", "--memory", "80"}).err, "--memory");
  CHECK(run_plan({"--parameters", "1B", "--ranks", "0"}).code == 2);
  CHECK_HAS(run_plan({"--parameters", "1T", "--ranks", "8", "--set",
                      "zero_optimization.reduce_bucket_size=1"})
                .err,
            "reduce_bucket_size");
}

}  // namespace zerort::test
