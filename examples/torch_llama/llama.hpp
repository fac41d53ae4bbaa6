// The Llama family as a LibTorch module, under the names of transformers and PEFT.
//
// Only TorchUnit, gather() and recompute() are zerort's. The parameters start out empty:
// the engine fills them a tensor at a time, so no rank ever holds the whole model.
#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <vector>
#include <zerort/torch.hpp>

#include "torch_llama/training/architecture.hpp"
#include "torch_llama/training/lora.hpp"

namespace llama {

using at::Tensor;
using torch::nn::Module;

/// Under LoRA, only the adapters are trained.
inline bool trains_base(const Lora& lora) { return lora.rank == 0; }

/// A projection, to which an adapter may add scale * B * A.
struct Linear : Module {
  Linear(const Projection& shape, const Lora& lora) : scale(lora.scale()) {
    const bool trained = trains_base(lora);
    weight = register_parameter("weight", torch::empty({shape.outputs, shape.inputs}), trained);
    if (shape.bias) bias = register_parameter("bias", torch::empty({shape.outputs}), trained);
    if (!lora.adapts(shape)) return;
    a = add_factor("lora_A", torch::empty({lora.rank, shape.inputs}));
    b = add_factor("lora_B", torch::empty({shape.outputs, lora.rank}));
  }

  Tensor add_factor(const std::string& name, const Tensor& values) {
    return register_module(name, std::make_shared<Module>())->register_parameter("weight", values);
  }

  Tensor forward(const Tensor& x) const {
    const Tensor y = at::linear(x, weight, bias);
    return a.defined() ? y.add(at::linear(at::linear(x, a), b), scale) : y;
  }

  Tensor weight, bias, a, b;
  double scale;
};

inline std::shared_ptr<Linear> add_linear(Module& parent, const Projection& shape,
                                          const Lora& lora) {
  return parent.register_module(shape.name, std::make_shared<Linear>(shape, lora));
}

struct RmsNorm : Module {
  RmsNorm(const Architecture& sizes, const Lora& lora)
      : weight(register_parameter("weight", torch::empty({sizes.width}), trains_base(lora))),
        epsilon(sizes.epsilon) {}

  Tensor forward(const Tensor& x) const { return at::rms_norm(x, weight.sizes(), weight, epsilon); }

  Tensor weight;
  double epsilon;
};

/// Rotary position embedding. Element i of a head is paired with element i + head_width / 2.
struct Rope {
  /// For activations like `x`, [sequence, position, width]. The angles are always in FP32, since
  /// BF16 cannot count beyond 256.
  Rope(const std::vector<float>& frequencies, const Tensor& x) {
    const auto fp32 = x.options().dtype(at::kFloat);
    const Tensor angles = at::outer(at::arange(x.size(1), fp32), at::tensor(frequencies, fp32));
    cos = angles.cos().to(x.dtype());
    sin = angles.sin().to(x.dtype());
  }

  /// [sequence, head, position, head_width].
  Tensor rotate(const Tensor& x) const {
    const std::vector<Tensor> half = x.chunk(2, -1);
    return at::cat({half[0] * cos - half[1] * sin, half[1] * cos + half[0] * sin}, -1);
  }

  Tensor cos, sin;
};

struct Attention : Module {
  Attention(const Architecture& sizes, const Lora& lora) : head_width(sizes.head_width) {
    const auto [q, k, v, o] = sizes.attention();
    q_proj = add_linear(*this, q, lora);
    k_proj = add_linear(*this, k, lora);
    v_proj = add_linear(*this, v, lora);
    o_proj = add_linear(*this, o, lora);
  }

  Tensor forward(const Tensor& x, const Rope& rope) const {
    const auto heads_of = [&](const Linear& projection) {
      return projection.forward(x).unflatten(2, {-1, head_width}).transpose(1, 2);
    };
    const Tensor queries = rope.rotate(heads_of(*q_proj));
    const Tensor keys = rope.rotate(heads_of(*k_proj));
    const Tensor mixed = at::scaled_dot_product_attention(
        queries, keys, heads_of(*v_proj), {}, /*dropout_p=*/0, /*is_causal=*/true, /*scale=*/{},
        /*enable_gqa=*/true);
    return o_proj->forward(mixed.transpose(1, 2).flatten(2));
  }

  std::shared_ptr<Linear> q_proj, k_proj, v_proj, o_proj;
  std::int64_t head_width;
};

struct Mlp : Module {
  Mlp(const Architecture& sizes, const Lora& lora) {
    const auto [gate, up, down] = sizes.mlp();
    gate_proj = add_linear(*this, gate, lora);
    up_proj = add_linear(*this, up, lora);
    down_proj = add_linear(*this, down, lora);
  }

  Tensor forward(const Tensor& x) const {
    const Tensor gate = at::silu(gate_proj->forward(x));
    return down_proj->forward(gate * up_proj->forward(x));
  }

  std::shared_ptr<Linear> gate_proj, up_proj, down_proj;
};

struct Block : Module, zerort::TorchUnit {
  Block(const Architecture& sizes, const Lora& lora)
      : attention_norm(register_module("input_layernorm", std::make_shared<RmsNorm>(sizes, lora))),
        attention(register_module("self_attn", std::make_shared<Attention>(sizes, lora))),
        mlp_norm(
            register_module("post_attention_layernorm", std::make_shared<RmsNorm>(sizes, lora))),
        mlp(register_module("mlp", std::make_shared<Mlp>(sizes, lora))) {}

  Tensor forward(const Tensor& x, const Rope& rope) const {
    const auto scope = gather();
    const Tensor attended = x + attention->forward(attention_norm->forward(x), rope);
    return attended + mlp->forward(mlp_norm->forward(attended));
  }

  std::shared_ptr<RmsNorm> attention_norm;
  std::shared_ptr<Attention> attention;
  std::shared_ptr<RmsNorm> mlp_norm;
  std::shared_ptr<Mlp> mlp;
};

/// A row for each token. Two tables that are given one tensor are tied.
struct Table : Module, zerort::TorchUnit {
  Table(const Tensor& rows, const Lora& lora)
      : weight(register_parameter("weight", rows, trains_base(lora))) {}

  Tensor look_up(const Tensor& tokens, std::int64_t padding) const {
    const auto scope = gather();
    return at::embedding(weight, tokens, padding);
  }

  Tensor score(const Tensor& x) const {
    const auto scope = gather();
    return at::linear(x, weight);
  }

  Tensor weight;
};

struct Llama : Module {
  Llama(const Architecture& architecture, const Lora& lora, bool recompute_blocks)
      : sizes(architecture), recompute(recompute_blocks) {
    const Tensor rows = torch::empty({sizes.vocabulary, sizes.width});
    const auto body = register_module("model", std::make_shared<Module>());
    embed_tokens = body->register_module("embed_tokens", std::make_shared<Table>(rows, lora));
    const auto layers = body->register_module("layers", std::make_shared<Module>());
    for (std::int64_t layer = 0; layer < sizes.layers; ++layer) {
      blocks.push_back(
          layers->register_module(std::to_string(layer), std::make_shared<Block>(sizes, lora)));
    }
    norm = body->register_module("norm", std::make_shared<RmsNorm>(sizes, lora));
    const Tensor head = sizes.tied ? rows : torch::empty_like(rows);
    lm_head = register_module("lm_head", std::make_shared<Table>(head, lora));
  }

  /// From tokens, [sequence, position], to logits, [sequence, position, vocabulary].
  Tensor forward(const Tensor& tokens) const {
    Tensor x = embed_tokens->look_up(tokens, sizes.padding_token);
    const Rope rope(sizes.rope_frequencies, x);
    for (const auto& block : blocks) {
      const auto run = [block, rope](const Tensor& input) { return block->forward(input, rope); };
      x = recompute ? zerort::recompute(run, x) : run(x);
    }
    return lm_head->score(norm->forward(x));
  }

  Architecture sizes;
  bool recompute;
  std::shared_ptr<Table> embed_tokens, lm_head;
  std::vector<std::shared_ptr<Block>> blocks;
  std::shared_ptr<RmsNorm> norm;
};

}  // namespace llama
