// A header has only names and shapes. The order of the layers, what is a buffer and what is tied
// all follow from the names that transformers uses.
#include "cli/saved_model.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <optional>
#include <set>

#include "base/blocks.hpp"
#include "base/fail.hpp"
#include "base/json.hpp"
#include "base/safetensors_header.hpp"

namespace zerort::cli {
namespace {

using Patterns = std::vector<std::string>;

bool matches(const std::string& name, const Patterns& patterns) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

/// Whether the last parts of a dotted name are one of `endings`.
bool ends_in(const std::string& name, std::initializer_list<const char*> endings) {
  return std::ranges::any_of(endings, [&](const std::string& ending) {
    return name == ending || name.ends_with('.' + ending);
  });
}

/// Up to the name's first number, such as "model.layers.7". Empty if it has none.
std::string layer_of(const std::string& name) {
  for (std::size_t start = 0, end = 0; (end = name.find('.', start)) != std::string::npos;
       start = end + 1) {
    if (end > start && name.find_first_not_of("0123456789", start) == end)
      return name.substr(0, end);
  }
  return "";
}

bool is_buffer(const SafetensorsReader& reader, const std::string& name) {
  if (ends_in(name, {"inv_freq", "position_ids", "masked_bias", "running_mean", "running_var",
                     "num_batches_tracked"})) {
    return true;
  }
  // Old files hold GPT-2's and GPT-NeoX's causal masks. A layer's true bias has a weight beside it.
  return ends_in(name, {"attn.bias", "attention.bias"}) &&
         !std::ranges::binary_search(reader.names(), name.substr(0, name.rfind('.')) + ".weight");
}

// In the order in which transformers looks for them.
constexpr std::string_view kWeightsFiles[] = {"model.safetensors", "model.safetensors.index.json",
                                              "adapter_model.safetensors"};

std::filesystem::path weights_file(const std::filesystem::path& path) {
  std::error_code absent;
  if (!std::filesystem::is_directory(path, absent)) {
    if (matches(path.filename(), {"*-[0-9]*-of-[0-9]*.safetensors"})) {
      fail("{} is one shard of a model; give its folder or its index", path.string());
    }
    return path;
  }
  for (const std::string_view name : kWeightsFiles) {
    if (std::filesystem::exists(std::filesystem::symlink_status(path / name, absent))) {
      return path / name;
    }
  }
  fail(
      "{} has neither model.safetensors nor model.safetensors.index.json; name another safetensors "
      "file itself, and convert a pytorch_model.bin first",
      path.string());
}

std::vector<TensorInfo> parameters_in(const std::filesystem::path& file) {
  const SafetensorsReader reader(file);
  std::vector<TensorInfo> parameters;
  for (const std::string& name : reader.names()) {
    if (is_buffer(reader, name)) continue;
    parameters.push_back(*reader.find(name));
  }
  if (parameters.empty()) fail("{}: it has no parameters", file.string());
  return parameters;
}

/// Whether the config.json of a Hugging Face folder gives it a head that is tied to the embedding.
bool has_tied_head(const std::filesystem::path& weights) {
  const std::filesystem::path file = weights.parent_path() / "config.json";
  if (std::ranges::count(kWeightsFiles, weights.filename().string()) == 0) return false;
  if (!std::filesystem::exists(file)) return false;
  try {
    const Json config = Json::parse(File::open(file).read_text(kMostJsonBytes));
    const Json architectures = config.value("architectures", Json());
    const bool has_head =
        std::any_of(architectures.begin(), architectures.end(), [](const Json& name) {
          return matches(name.get<std::string>(),
                         {"*LM", "*LMHead*", "*ForConditionalGeneration", "*ForPreTraining"});
        });
    // Left out, it is true, as in transformers.
    const bool inner = config.value(Json::json_pointer("/text_config/tie_word_embeddings"), true);
    return has_head && config.value("tie_word_embeddings", inner);
  } catch (const Json::exception& error) {
    fail("{}: {}", file.string(), error.what());
  }
}

/// A model's tensors, in the order of a forward pass.
class Outline {
 public:
  explicit Outline(const std::filesystem::path& file) {
    add(parameters_in(file));
    tie_embeddings(has_tied_head(file));
  }

  void add(std::vector<TensorInfo> tensors) {
    const std::set<std::string> layers = layers_;
    for (TensorInfo& tensor : tensors) {
      Member member = place(std::move(tensor), layers);
      if (member.part == Part::layers) layers_.insert(member.unit);
      members_.push_back(std::move(member));
    }
  }

  DescribedModel declare(const Patterns& trainable) {
    check_patterns(trainable);
    std::ranges::stable_sort(members_, [](const Member& a, const Member& b) {
      if (a.part != b.part) return a.part < b.part;
      if (a.unit != b.unit) return ::strverscmp(a.unit.c_str(), b.unit.c_str()) < 0;
      return a.tied < b.tied;
    });
    Model model;
    Unit unit;
    std::optional<std::string> unit_name;
    Parameter tokens;
    std::int64_t total = 0;
    std::int64_t trained = 0;
    for (const Member& member : members_) {
      if (unit_name != member.unit) unit = model.add_unit(unit_name.emplace(member.unit));
      if (member.tied) {
        unit.tie(member.tensor.name, tokens);
        continue;
      }
      const auto& [name, type, shape] = member.tensor;
      const bool frozen =
          is_integer_type(type) || (!trainable.empty() && !is_chosen(member, trainable));
      const Parameter parameter = is_integer_type(type)
                                      ? unit.add_integers(name, shape, {.type = type})
                                      : unit.add(name, shape, {.frozen = frozen});
      if (member.tensor.name == tokens_) tokens = parameter;
      total += member.tensor.shape.elements();
      if (!frozen) trained += member.tensor.shape.elements();
    }
    const bool tied = std::ranges::any_of(members_, &Member::tied);
    return {std::move(model),
            fmt::format("{} parameters, {} trainable, in {} layers{}", total, trained,
                        layers_.size(), tied ? " with tied embeddings" : "")};
  }

 private:
  enum class Part : std::uint8_t { embeddings, layers, head };
  struct Member {
    TensorInfo tensor;
    Part part;
    std::string unit;
    bool tied = false;  ///< It is another name for the embedding of tokens.
  };

  /// An adapter's tensor joins the one of `layers` that its own names after a prefix.
  static Member place(TensorInfo tensor, const std::set<std::string>& layers) {
    const std::string layer = layer_of(tensor.name);
    if (layer.empty()) {
      const bool input = matches(tensor.name, {"*embed*", "*wte.*", "*wpe.*", "*shared.weight"}) &&
                         !ends_in(tensor.name, {"embed_out.weight"});
      return {std::move(tensor), input ? Part::embeddings : Part::head,
              input ? "embeddings" : "head"};
    }
    for (std::size_t dot = 0; (dot = layer.find('.', dot)) != std::string::npos;) {
      const auto known = layers.find(layer.substr(++dot));
      if (known != layers.end()) return {std::move(tensor), Part::layers, *known};
    }
    return {std::move(tensor), Part::layers, layer};
  }

  /// A file may hold a tied matrix once, or under each of its names.
  void tie_embeddings(bool tied_head) {
    const auto find = [&](std::initializer_list<const char*> endings) {
      return std::ranges::find_if(members_, [&](const Member& member) {
        return member.part == Part::embeddings && ends_in(member.tensor.name, endings);
      });
    };
    auto tokens = find({"shared.weight"});
    const bool shared = tokens != members_.end();  // By an encoder and a decoder.
    if (!shared) {
      tokens = find({"embed_tokens.weight", "wte.weight", "word_embeddings.weight",
                     "embed_in.weight", "tok_embeddings.weight"});
    }
    if (tokens == members_.end()) return;
    const TensorInfo embedding = tokens->tensor;
    tokens_ = embedding.name;

    bool head_is_stored = false;
    for (Member& member : members_) {
      const std::string& name = member.tensor.name;
      const bool head = ends_in(name, {"lm_head.weight", "embed_out.weight", "proj_out.weight",
                                       "decoder.weight"}) &&
                        member.part == Part::head;
      head_is_stored = head_is_stored || head;
      member.tied = member.tensor.shape == embedding.shape &&
                    (head ? tied_head : shared && ends_in(name, {"embed_tokens.weight"}));
    }
    if (tied_head && !head_is_stored) {
      const TensorInfo head{"lm_head.weight", embedding.type, embedding.shape};
      members_.push_back({head, Part::head, "head", true});
    }
  }

  bool is_chosen(const Member& member, const Patterns& trainable) const {
    if (matches(member.tensor.name, trainable)) return true;
    return member.tensor.name == tokens_ && std::ranges::any_of(members_, [&](const Member& other) {
             return other.tied && matches(other.tensor.name, trainable);
           });
  }

  void check_patterns(const Patterns& trainable) const {
    for (const std::string& pattern : trainable) {
      const auto chosen = [&](const Member& member) {
        return matches(member.tensor.name, {pattern});
      };
      if (std::ranges::any_of(members_, chosen)) continue;
      fail(
          "--trainable '{}' matches no parameter; it is a shell's pattern, such as '*.bias', for a "
          "whole name, such as {}",
          pattern, members_[members_.size() / 2].tensor.name);
    }
  }

  std::vector<Member> members_;
  std::set<std::string> layers_;
  std::string tokens_;  ///< The name of the embedding of tokens, if there is one.
};

}  // namespace

DescribedModel read_saved_model(const std::vector<std::string>& paths,
                                const std::vector<std::string>& trainable) {
  Outline outline(weights_file(paths.front()));
  for (const std::string& path : std::span(paths).subspan(1)) {
    outline.add(parameters_in(weights_file(path)));
  }
  return outline.declare(trainable);
}

}  // namespace zerort::cli
