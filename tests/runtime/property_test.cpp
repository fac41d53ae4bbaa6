// Random models and gradients, trained in many ways and by a plain float64 model.
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "tests/runtime/rig.hpp"

namespace zerort::test {
namespace {

constexpr int kSteps = 3;
constexpr double kRate = 0.01;
constexpr double kDecay = 0.1;

/// Everything that the result may depend on.
struct Problem {
  explicit Problem(unsigned from, std::int64_t largest = 3000) : seed(from) {
    std::mt19937 random(seed);
    micro_batches = 1 + static_cast<int>(random() % 7);
    clip = random() % 2 == 0 ? 0 : 1;
    for (int i = 0, unit = 0; i < 7; ++i) {
      const std::int64_t sizes[] = {1, 255, 256, 257,
                                    static_cast<std::int64_t>(random() % largest)};
      unit += static_cast<int>(random() % 2);
      Tensor tensor{"t" + std::to_string(i),
                    {i == 3 ? largest : sizes[random() % 5]},
                    "u" + std::to_string(unit)};
      if (random() % 4 == 0) tensor.options.type = DType::f32;
      tensors.push_back(tensor);
    }
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      tensors[i].options.init = [values = numbers(-1, i)](std::span<float> out) {
        std::copy(values.begin(), values.end(), out.begin());
      };
    }
  }

  /// Exact in BF16, and of such different sizes that the order of adding shows.
  Floats numbers(std::int64_t micro_batch, std::size_t tensor) const {
    std::minstd_rand random(seed * 7919 + (micro_batch + 2) * 131 + tensor);
    Floats values(tensors[tensor].shape.elements());
    for (float& value : values) {
      const auto bits = static_cast<int>(random() >> 8);
      value = std::ldexp(static_cast<float>(bits % 255 - 127), -7 - (bits >> 8) % 24);
    }
    return values;
  }
  bool missing(std::int64_t micro_batch, std::size_t tensor) const {
    return (seed + micro_batch * 3 + tensor * 7) % 5 == 0;
  }

  unsigned seed;
  int micro_batches;
  double clip;
  std::vector<Tensor> tensors;
};

/// Everything that it must not depend on.
struct Way {
  int ranks = 1;
  int stage = 2;
  Keys keys;
  int threads = 1;
  bool shuffle_hooks = false;
  bool own_buffers = false;
};

struct Outcome {
  Floats masters;
  Floats weights;
  std::vector<double> norms;

  bool operator==(const Outcome& other) const {
    return same_bits(masters, other.masters) && same_bits(weights, other.weights) &&
           norms == other.norms;
  }
};

void backward_pass(Rig& rig, const Problem& problem, const Way& way, std::mt19937& random) {
  const std::optional<std::int64_t> micro_batch = rig.engine.micro_batch();
  const auto give_all = [&](std::vector<std::size_t> tensors) {
    if (way.shuffle_hooks) std::shuffle(tensors.begin(), tensors.end(), random);
    for (const std::size_t tensor : tensors) {
      if (!micro_batch || problem.missing(*micro_batch, tensor)) continue;
      const Floats values = problem.numbers(*micro_batch, tensor);
      way.own_buffers&& random() % 2 == 0 ? rig.hand_in(tensor, values) : rig.give(tensor, values);
    }
  };
  std::vector<std::size_t> all(problem.tensors.size());
  std::iota(all.rbegin(), all.rend(), 0);
  if (way.stage < 3) return give_all(all);
  for (auto first = all.begin(); first != all.end();) {
    const auto last = std::find_if(first, all.end(), [&](std::size_t tensor) {
      return problem.tensors[tensor].unit != problem.tensors[*first].unit;
    });
    const Scope scope = rig.engine.backward(rig.unit_of(*first));
    give_all({first, last});
    first = last;
  }
}

Outcome train(const Problem& problem, const Way& way, const std::string& optimizer) {
  Keys keys = way.keys;
  keys.insert(keys.end(),
              {{"optimizer", optimizer}, {"gradient_clipping", std::to_string(problem.clip)}});
  const Config config = config_for(way.stage, problem.micro_batches, keys);
  const std::vector<Outcome> outcomes = on_ranks(way.ranks, [&](World& world) {
    Rig rig(world, config, problem.tensors, {.threads = way.threads});
    std::mt19937 random(world.rank());
    Outcome outcome;
    while (rig.engine.progress().steps < kSteps) {
      backward_pass(rig, problem, way, random);
      const StepResult result = rig.engine.step();
      if (result.boundary) outcome.norms.push_back(result.grad_norm);
    }
    for (std::size_t i = 0; i < problem.tensors.size(); ++i) {
      for (const float value : rig.read(i)) outcome.masters.push_back(value);
      for (const float value : rig.weights(i)) outcome.weights.push_back(value);
    }
    return outcome;
  });
  CHECK(std::count(outcomes.begin(), outcomes.end(), outcomes[0]) == way.ranks);
  return outcomes[0];
}

/// An optimizer as a config, and as its textbook arithmetic.
struct Textbook {
  const char* json;
  void (*update)(double& p, double g, double& m, double& v, int t);
};

void adam_step(double& p, double g, double& m, double& v, int t, double decay) {
  m = 0.9 * m + 0.1 * g;
  v = 0.999 * v + 0.001 * g * g;
  const double m_hat = m / (1 - std::pow(0.9, t));
  const double v_hat = v / (1 - std::pow(0.999, t));
  p -= kRate * (m_hat / (std::sqrt(v_hat) + 1e-8) + decay * p);
}

const Textbook kTextbooks[] = {
    {R"({"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}})",
     [](double& p, double g, double& m, double& v, int t) { adam_step(p, g, m, v, t, kDecay); }},
    {R"({"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1, "adam_w_mode": false}})",
     [](double& p, double g, double& m, double& v, int t) {
       adam_step(p, g + kDecay * p, m, v, t, 0);
     }},
    {R"({"type": "SGD", "params": {"lr": 0.01, "weight_decay": 0.1}})",
     [](double& p, double g, double&, double&, int) { p -= kRate * (g + kDecay * p); }},
    {R"({"type": "SGD", "params": {"lr": 0.01, "momentum": 0.9, "dampening": 0.5}})",
     [](double& p, double g, double& m, double&, int t) {
       m = t == 1 ? g : 0.9 * m + 0.5 * g;
       p -= kRate * m;
     }},
    {R"({"type": "SGD", "params": {"lr": 0.01, "momentum": 0.9, "nesterov": true}})",
     [](double& p, double g, double& m, double&, int) {
       m = 0.9 * m + g;
       p -= kRate * (g + 0.9 * m);
     }},
};

struct Expected {
  std::vector<double> start;
  std::vector<double> masters;
  std::vector<double> norms;
};

Expected train_in_float64(const Problem& problem, const Textbook& optimizer) {
  Expected expected;
  for (std::size_t i = 0; i < problem.tensors.size(); ++i) {
    for (const float value : problem.numbers(-1, i)) expected.start.push_back(value);
  }
  std::vector<double>& p = expected.masters = expected.start;
  std::vector<double> m(p.size());
  std::vector<double> v(p.size());
  for (int step = 0; step < kSteps; ++step) {
    std::vector<double> g(p.size());
    for (int k = step * problem.micro_batches; k < (step + 1) * problem.micro_batches; ++k) {
      auto sum = g.begin();
      for (std::size_t i = 0; i < problem.tensors.size(); ++i) {
        const double weight = problem.missing(k, i) ? 0 : 1.0 / problem.micro_batches;
        for (const float value : problem.numbers(k, i)) *sum++ += weight * value;
      }
    }
    const double norm = std::sqrt(std::inner_product(g.begin(), g.end(), g.begin(), 0.0));
    const double clip = problem.clip > 0 ? std::min(1.0, problem.clip / (norm + 1e-6)) : 1;
    for (std::size_t i = 0; i < p.size(); ++i)
      optimizer.update(p[i], g[i] * clip, m[i], v[i], step + 1);
    expected.norms.push_back(norm);
  }
  return expected;
}

double distance(const auto& a, const auto& b) {
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(squares);
}

Way random_way(std::mt19937& random) {
  const auto flip = [&] { return random() % 2 == 0; };
  const auto word = [&] { return flip() ? "true" : "false"; };
  const std::int64_t buckets[] = {1, 64, 1000, 500'000'000};
  return {.ranks = 1 + static_cast<int>(random() % 6),
          .stage = flip() ? 2 : 3,
          .keys = {bucket(buckets[random() % 4]),
                   {"zero_optimization.overlap_comm", word()},
                   {"bf16.immediate_grad_update", word()},
                   {"zero_optimization.stage3_param_persistence_threshold", flip() ? "0" : "256"}},
          .shuffle_hooks = flip(),
          .own_buffers = flip()};
}

}  // namespace

TEST_CASE("every stage follows a float64 model of every optimizer") {
  const unsigned seed = GENERATE(range(0U, 20U));
  const Problem problem(seed);
  const Textbook& optimizer = kTextbooks[seed % std::size(kTextbooks)];
  std::mt19937 random(seed);
  Way way = random_way(random);
  way.stage = static_cast<int>(seed % 4);
  CAPTURE(seed, way.ranks, way.stage, optimizer.json);

  const Outcome outcome = train(problem, way, optimizer.json);
  const Expected expected = train_in_float64(problem, optimizer);
  CHECK(distance(outcome.masters, expected.masters) <
        5e-5 * distance(expected.start, expected.masters));
  for (int step = 0; step < kSteps; ++step) {
    CHECK(outcome.norms[step] == Approx(expected.norms[step]).epsilon(1e-6));
  }
  Floats rounded;
  for (const Tensor& tensor : problem.tensors) {
    for (std::int64_t i = 0; i < tensor.shape.elements(); ++i) {
      const float master = outcome.masters[rounded.size()];
      rounded.push_back(tensor.options.type ? master : static_cast<float>(BFloat16(master)));
    }
  }
  CHECK(same_bits(outcome.weights, rounded));
}

TEST_CASE("the bits do not depend on ranks, stage, buckets, overlap, deferral or hook order") {
  const unsigned seed = GENERATE(range(100U, 106U));
  const Problem problem(seed);
  const Outcome alone = train(problem, {}, kTextbooks[0].json);
  std::mt19937 random(seed);
  for (const int ranks : {1, 2, 3, 4, 6}) {
    Way way = random_way(random);
    way.ranks = ranks;
    CAPTURE(seed, ranks, way.stage, way.keys[0].second, way.keys[1].second, way.keys[2].second);
    CHECK(train(problem, way, kTextbooks[0].json) == alone);
  }
}

TEST_CASE("the bits do not depend on threads, or on staging tensors larger than a round") {
  const Problem problem(7, 300'001);
  const Outcome alone = train(problem, {}, kTextbooks[0].json);
  CHECK(train(problem, {.threads = 3}, kTextbooks[0].json) == alone);
  CHECK(train(problem, {.ranks = 2, .stage = 3, .threads = 2, .own_buffers = true},
              kTextbooks[0].json) == alone);
}

TEST_CASE("the bits do not depend on the instruction set", "[cpu]") {
  const Problem problem(11);
  for (const Textbook& optimizer : kTextbooks) {
    const Outcome widest = train(problem, {}, optimizer.json);
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      CAPTURE(hwy::TargetName(target), optimizer.json);
      hwy::SetSupportedTargetsForTest(target);
      const Outcome outcome = train(problem, {.ranks = 2}, optimizer.json);
      hwy::SetSupportedTargetsForTest(0);
      CHECK(outcome == widest);
    }
  }
}

TEST_CASE("overlap never reads a buffer before it is ready, or after it is released") {
  const std::int64_t bucket_size = GENERATE(1, 64, 500'000'000);
  const int stage = GENERATE(1, 2, 3);
  const std::vector<Tensor> tensors = {
      {"a", {1}, "0"}, {"b", {63}, "1"}, {"c", {64}, "2"}, {"d", {65}, "3"}, {"e", {1000}, "4"}};
  const auto run = [&](const char* overlap) {
    const Config config = config_for(
        stage, 3, {kAdam, bucket(bucket_size), {"zero_optimization.overlap_comm", overlap}});
    return on_ranks(3, [&](World& world) {
      Rig rig(world, config, tensors);
      std::minstd_rand random(world.rank() + 1);
      for (int step = 0; step < 50; ++step) {
        for (std::size_t i = tensors.size(); i-- > 0;) {
          const Scope scope = rig.engine.backward(rig.unit_of(i));
          Floats values(rig.size(i));
          for (float& value : values) value = static_cast<float>(random() % 9) - 4;
          if (random() % 16 == 0)
            std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
          rig.hand_in(i, values);
        }
        rig.engine.step();
      }
      Floats all;
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        for (const float value : rig.read(i)) all.push_back(value);
      }
      return rig.engine.progress().skipped_steps == 0 ? all : Floats{};
    })[0];
  };
  const Floats plain = run("false");
  CHECK(plain.size() == 1193);
  CHECK(same_bits(run("true"), plain));
}

}  // namespace zerort::test
