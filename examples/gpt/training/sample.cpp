#include "gpt/training/sample.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <random>

namespace gpt {
namespace {

/// Adding Gumbel noise to the logits and taking the largest draws from their softmax.
Token draw(std::vector<float> logits, std::mt19937_64& random) {
  constexpr float kTemperature = 0.7F;
  std::extreme_value_distribution<float> gumbel(0, kTemperature);
  for (float& logit : logits) logit += gumbel(random);
  return static_cast<Token>(std::max_element(logits.begin(), logits.end()) - logits.begin());
}

std::vector<Token> generate(const Job& job, Network& network, const zerort::Scope& whole_model) {
  const auto context = static_cast<std::size_t>(job.context);
  const auto prompt = job.corpus.tokens().first(std::min<std::size_t>(4, context));
  std::vector<Token> tokens(prompt.begin(), prompt.end());
  std::mt19937_64 random(job.options.seed);
  for (std::int64_t made = 0; made < job.sample; ++made) {
    const auto recent = std::span(tokens).last(std::min(context, tokens.size()));
    tokens.push_back(draw(network.predict(whole_model, recent), random));
  }
  return tokens;
}

/// A young model writes any bytes. Control codes and broken UTF-8 would upset a terminal.
std::string printable(std::string text) {
  const auto control = [](unsigned char byte) { return std::iscntrl(byte) && !std::isspace(byte); };
  std::replace_if(text.begin(), text.end(), control, '?');
  // Writing JSON replaces what is not UTF-8.
  using nlohmann::json;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace

void print_sample(const zerort::World& world, const Job& job, Network& network) {
  if (job.sample == 0) return;

  zerort::Scope whole_model = network.engine().gather_all();
  // The ranks of one tensor group get the same logits, so they draw the same tokens.
  if (network.engine().data_group().rank() == 0) {
    const std::string text = job.vocabulary.decode(generate(job, network, whole_model));
    if (world.rank() == 0) fmt::print("\nSample:\n{}\n", printable(text));
  }
  whole_model.close();
}

}  // namespace gpt
