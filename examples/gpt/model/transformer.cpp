// How a hand-written model drives the engine. A layer's forward() keeps what its backward() needs,
// and backward() fires the layer's hooks in the reverse order of declaration.
#include "gpt/model/transformer.hpp"

#include <utility>
#include <vector>

#include "gpt/model/block.hpp"
#include "gpt/model/embeddings.hpp"
#include "gpt/model/head.hpp"

namespace gpt {
namespace {

std::vector<Block> make_blocks(Parameters& parameters, const Architecture& architecture) {
  std::vector<Block> blocks;
  blocks.reserve(architecture.layers);
  for (std::int64_t layer = 0; layer < architecture.layers; ++layer) {
    blocks.emplace_back(parameters, "transformer.h." + std::to_string(layer), architecture);
  }
  return blocks;
}

class Transformer final : public Network {
 public:
  Transformer(const zerort::World& world, const zerort::Config& config,
              const Architecture& architecture, const Initializer& initializer)
      : parameters_(initializer, zerort::eigen::TensorRank::of(world, config)),
        embeddings_(parameters_, architecture),
        blocks_(make_blocks(parameters_, architecture)),
        head_(parameters_, architecture, embeddings_.token_table()),
        engine_(world, config, parameters_.model(), {.device = zerort::DeviceKind::cpu}) {}

  Engine& engine() override { return engine_; }

  double backpropagate(const Batch& batch, double scale) override {
    Matrix logits = forward(batch);
    const double loss = cross_entropy(logits, batch.targets, static_cast<float>(scale));
    engine_.record_loss(loss * scale / engine_.loss_scale());
    backward(batch, logits);
    return loss;
  }

  void sit_out() override {
    std::vector<zerort::Unit> units{embeddings_.unit()};
    for (const Block& block : blocks_) units.push_back(block.unit());
    units.push_back(head_.unit());
    for (const zerort::Unit& unit : units) engine_.forward(unit).close();
    for (auto unit = units.rbegin(); unit != units.rend(); ++unit) engine_.backward(*unit).close();
  }

  std::vector<float> predict(const Scope& whole_model, std::span<const Token> tokens) override {
    Matrix x = embeddings_.forward(whole_model, tokens, std::ssize(tokens));
    for (Block& block : blocks_) block.forward(engine_, whole_model, x, std::ssize(tokens));
    const Matrix logits = head_.forward(whole_model, x.bottomRows(1));
    return {logits.data(), logits.data() + logits.size()};
  }

  void read(const std::string& name, zerort::Field field, std::span<float> values) override {
    parameters_.named(name).read(engine_, field, values);
  }

 private:
  // Each scope is a temporary, which closes at the end of its line.
  Matrix forward(const Batch& batch) {
    Matrix x = embeddings_.forward(engine_.forward(embeddings_.unit()), batch.inputs, batch.length);
    for (Block& block : blocks_) {
      block.forward(engine_, engine_.forward(block.unit()), x, batch.length);
    }
    return head_.forward(engine_.forward(head_.unit()), x);
  }

  void backward(const Batch& batch, const Matrix& d_logits) {
    Scope scope = engine_.backward(head_.unit());
    // The tied table takes one gradient, so its loan stays open from its last use to its first.
    Loan d_table(engine_, embeddings_.token_table(), zerort::Fill::uninitialized);
    Matrix dx = head_.backward(engine_, scope, d_logits, d_table);
    scope.close();

    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
      scope = engine_.backward(block->unit());
      block->backward(engine_, scope, dx);
      scope.close();
    }

    scope = engine_.backward(embeddings_.unit());
    embeddings_.backward(engine_, batch, dx, std::move(d_table));
    scope.close();
  }

  Parameters parameters_;
  Embeddings embeddings_;
  std::vector<Block> blocks_;
  Head head_;
  Engine engine_;
};

}  // namespace

std::unique_ptr<Network> make_transformer(const zerort::World& world, const zerort::Config& config,
                                          const Architecture& architecture,
                                          const Initializer& initializer) {
  return std::make_unique<Transformer>(world, config, architecture, initializer);
}

}  // namespace gpt
