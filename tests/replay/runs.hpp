// Running `replay` as a user would, and reading what it wrote.
#pragma once

#include <map>
#include <zerort/safetensors.hpp>

#include "tests/support/check.hpp"
#include "tests/support/child.hpp"

namespace zerort::test {

inline const std::filesystem::path kRuns = ZERORT_SOURCE_DIR "/tests/data/deepspeed-runs";
inline const std::string kTrace = kRuns / "trace.safetensors";

using Tensors = std::map<std::string, std::vector<float>>;

inline Tensors tensors_in(const std::filesystem::path& file) {
  const SafetensorsReader reader(file);
  Tensors tensors;
  for (const std::string& name : reader.names()) {
    tensors[name].resize(static_cast<std::size_t>(reader.find(name)->shape.elements()));
    reader.read(name, tensors[name]);
  }
  return tensors;
}

inline void write_tensors(const std::filesystem::path& file, const Tensors& tensors,
                          DType type = DType::f32) {
  std::vector<TensorInfo> infos;
  for (const auto& [name, values] : tensors) infos.push_back({name, type, {std::ssize(values)}});
  SafetensorsWriter writer(file, infos);
  for (const auto& [name, values] : tensors) writer.write(values);
  writer.finish();
}

/// One value of each line of a metrics file.
inline std::vector<double> column_of(const std::string& metrics, const std::string& key) {
  std::vector<double> column;
  std::istringstream lines(metrics);
  for (std::string line; std::getline(lines, line);) {
    column.push_back(std::stod(line.substr(line.find('"' + key + "\":") + key.size() + 3)));
  }
  return column;
}

/// Runs of one config and trace, whose results go to the same two files.
struct Replay {
  std::string config;
  std::string trace = kTrace;
  Scratch scratch;

  Finished attempt(int ranks, Words options = {}) const {
    options.insert(options.begin(), {ZERORT_BIN_DIR "/replay", "--config", config, "--trace", trace,
                                     "--out", scratch / "out", "--metrics", scratch / "metrics"});
    std::filesystem::remove(scratch / "out");
    return run_to_end(launched(ranks, options));
  }

  void run(int ranks, const Words& options = {}) const {
    const Finished finished = attempt(ranks, options);
    INFO(finished.err);
    REQUIRE(finished.code == 0);
  }

  Tensors weights() const { return tensors_in(scratch / "out"); }
  std::string metrics() const { return contents_of(scratch / "metrics"); }
  /// Equal only for runs with the same bits in every weight, rate and norm.
  std::size_t fingerprint() const {
    return std::hash<std::string>()(contents_of(scratch / "out") + metrics());
  }
};

inline std::string config_of(const std::string& run) { return kRuns / run / "config.json"; }

inline Words layout(int stage, const std::string& bucket = "5e8") {
  return {"--set", "zero_optimization.stage=" + std::to_string(stage),
          "--set", "zero_optimization.reduce_bucket_size=" + bucket,
          "--set", "zero_optimization.stage3_param_persistence_threshold=10"};
}

inline Words operator+(Words a, const Words& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

}  // namespace zerort::test
