// An update of encoded state, laid out in plain bytes so that any device can be given a copy.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "optimizer/update_kernels.hpp"

namespace zerort::test {

class EncodedTask {
 public:
  /// Adds random state to `bytes`, in the encodings that an engine would choose for the rule.
  EncodedTask(std::vector<std::byte>& bytes, const Rule& rule, bool compact, std::int64_t count)
      : task_{.type = DType::bf16, .count = count, .rounding = Rounding::stochastic(count, 3)} {
    using enum Encoding::Kind;
    task_.master_encoding.kind = compact ? compact_master : split_master;
    if (compact) {
      const bool adagrad = std::holds_alternative<AdagradRule>(rule);
      const bool two = std::visit([](const auto& one) { return one.kMoments == 2; }, rule);
      task_.moment_encodings[0].kind = two ? relative_moment : adagrad ? squares : signed_moment;
      task_.moment_encodings[1].kind = squares;
    }
    const Encoding encodings[] = {{},
                                  {DType::bf16},
                                  task_.master_encoding,
                                  task_.moment_encodings[0],
                                  task_.moment_encodings[1]};
    for (int i = 0; i < 5; ++i) {
      offsets_[i] = round_up(std::ssize(bytes), kAlignment);
      bytes.resize(offsets_[i] + encodings[i].bytes(count) + 16, std::byte{0x5A});
    }

    std::minstd_rand random(bytes.size());
    const auto values = [&](bool positive) {
      std::vector<float> made(count);
      // With nine bits, half are ties between two weights.
      for (std::size_t i = 0; i < made.size(); ++i) {
        const float value = std::ldexp(static_cast<float>(256 + random() % 256),
                                       -8 - static_cast<int>(random() % 12));
        made[i] = i % 7 == 3 ? 0 : positive || random() % 2 == 0 ? value : -value;
      }
      return made;
    };
    const UpdateTask task = at(bytes.data());
    Encoded{task.sum, {}}.encode(values(false));
    Encoded{task.master, task.master_encoding, task.weights}.encode(values(false));
    Encoded{task.moments[1], task.moment_encodings[1]}.encode(values(true));
    Encoded{task.moments[0], task.moment_encodings[0], task.moments[1]}.encode(
        values(std::holds_alternative<AdagradRule>(rule)));
  }

  UpdateTask at(std::byte* base) const {
    UpdateTask task = task_;
    task.sum = reinterpret_cast<float*>(base + offsets_[0]);
    task.weights = base + offsets_[1];
    task.master = base + offsets_[2];
    task.moments[0] = base + offsets_[3];
    task.moments[1] = base + offsets_[4];
    return task;
  }

 private:
  UpdateTask task_;
  std::int64_t offsets_[5] = {};
};

}  // namespace zerort::test
