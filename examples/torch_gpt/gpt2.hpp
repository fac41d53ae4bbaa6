// GPT-2 as a LibTorch module, under Hugging Face's names and with no dropout.
//
// Only the TorchUnit bases and the gather() calls are zerort's. The parameters start out empty:
// the engine fills them a tensor at a time, so no rank ever holds the whole model.
#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <vector>
#include <zerort/torch.hpp>

#include "gpt/training/architecture.hpp"

namespace torch_gpt {

using at::Tensor;
using gpt::Architecture;
using torch::nn::Module;

/// transformers' Conv1D: a linear layer whose weight is [inputs, outputs].
struct Linear : Module {
  Linear(std::int64_t inputs, std::int64_t outputs)
      : weight(register_parameter("weight", torch::empty({inputs, outputs}))),
        bias(register_parameter("bias", torch::empty({outputs}))) {}

  Tensor forward(const Tensor& x) const { return at::linear(x, weight.t(), bias); }

  Tensor weight, bias;
};

struct LayerNorm : Module {
  explicit LayerNorm(const Architecture& sizes)
      : weight(register_parameter("weight", torch::empty({sizes.width}))),
        bias(register_parameter("bias", torch::empty({sizes.width}))),
        epsilon(sizes.epsilon) {}

  Tensor forward(const Tensor& x) const {
    return at::layer_norm(x, weight.sizes(), weight, bias, epsilon);
  }

  Tensor weight, bias;
  double epsilon;
};

struct Attention : Module {
  explicit Attention(const Architecture& sizes)
      : c_attn(register_module("c_attn", std::make_shared<Linear>(sizes.width, 3 * sizes.width))),
        c_proj(register_module("c_proj", std::make_shared<Linear>(sizes.width, sizes.width))),
        heads(sizes.heads) {}

  Tensor forward(const Tensor& x) const {
    // [sequence, position, 3 * width] to three of [sequence, head, position, width / heads].
    const std::vector<Tensor> qkv =
        c_attn->forward(x).unflatten(2, {3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const Tensor mixed = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {},
                                                          /*dropout_p=*/0, /*is_causal=*/true);
    return c_proj->forward(mixed.transpose(1, 2).flatten(2));
  }

  std::shared_ptr<Linear> c_attn, c_proj;
  std::int64_t heads;
};

struct Mlp : Module {
  explicit Mlp(const Architecture& sizes)
      : c_fc(register_module("c_fc", std::make_shared<Linear>(sizes.width, sizes.inner_width))),
        c_proj(
            register_module("c_proj", std::make_shared<Linear>(sizes.inner_width, sizes.width))) {}

  Tensor forward(const Tensor& x) const {
    return c_proj->forward(at::gelu(c_fc->forward(x), "tanh"));
  }

  std::shared_ptr<Linear> c_fc, c_proj;
};

struct Block : Module, zerort::TorchUnit {
  explicit Block(const Architecture& sizes)
      : ln_1(register_module("ln_1", std::make_shared<LayerNorm>(sizes))),
        attn(register_module("attn", std::make_shared<Attention>(sizes))),
        ln_2(register_module("ln_2", std::make_shared<LayerNorm>(sizes))),
        mlp(register_module("mlp", std::make_shared<Mlp>(sizes))) {}

  Tensor forward(const Tensor& x) const {
    const auto scope = gather();
    const Tensor attended = x + attn->forward(ln_1->forward(x));
    return attended + mlp->forward(ln_2->forward(attended));
  }

  std::shared_ptr<LayerNorm> ln_1;
  std::shared_ptr<Attention> attn;
  std::shared_ptr<LayerNorm> ln_2;
  std::shared_ptr<Mlp> mlp;
};

/// A row for each token or position. Two tables that are given one tensor are tied.
struct Table : Module, zerort::TorchUnit {
  explicit Table(const Tensor& rows) : weight(register_parameter("weight", rows)) {}

  Tensor look_up(const Tensor& indices) const {
    const auto scope = gather();
    // A sparse gradient is added into the head's, where a dense one would be a second whole table.
    return at::embedding(weight, indices, -1, false, /*sparse=*/weight.is_cpu());
  }

  Tensor score(const Tensor& x) const {
    const auto scope = gather();
    return at::linear(x, weight);
  }

  Tensor weight;
};

struct Gpt2 : Module {
  explicit Gpt2(const Architecture& sizes) {
    const Tensor tokens = torch::empty({sizes.vocabulary, sizes.width});
    const Tensor positions = torch::empty({sizes.positions, sizes.width});
    const auto body = register_module("transformer", std::make_shared<Module>());
    wte = body->register_module("wte", std::make_shared<Table>(tokens));
    wpe = body->register_module("wpe", std::make_shared<Table>(positions));
    const auto h = body->register_module("h", std::make_shared<Module>());
    for (std::int64_t layer = 0; layer < sizes.layers; ++layer) {
      blocks.push_back(h->register_module(std::to_string(layer), std::make_shared<Block>(sizes)));
    }
    ln_f = body->register_module("ln_f", std::make_shared<LayerNorm>(sizes));
    lm_head = register_module("lm_head", std::make_shared<Table>(tokens));
  }

  /// From [sequence, position] to the input of lm_head, [sequence, position, width].
  Tensor encode(const Tensor& tokens) const {
    Tensor x = wte->look_up(tokens);
    x = x + wpe->look_up(at::arange(tokens.size(1), tokens.options()));
    for (const auto& block : blocks) x = block->forward(x);
    return ln_f->forward(x);
  }

  Tensor forward(const Tensor& tokens) const { return lm_head->score(encode(tokens)); }

  std::shared_ptr<Table> wte, wpe, lm_head;
  std::vector<std::shared_ptr<Block>> blocks;
  std::shared_ptr<LayerNorm> ln_f;
};

}  // namespace torch_gpt
