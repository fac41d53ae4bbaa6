// The tiny models that make_models.py has saved with transformers.
#pragma once

#include <filesystem>
#include <string>

#include "tests/support/check.hpp"
#include "tests/support/scratch.hpp"

namespace llama::test {

using zerort::test::contents_of;
using zerort::test::Scratch;
using zerort::test::set_contents;

/// "llama3" is sharded and untied, and has biases, a head_dim and Llama 3's RoPE. "qwen2" is tied,
/// and has a padding token.
inline std::filesystem::path model_folder(const std::string& name) {
  return ZERORT_SOURCE_DIR "/tests/llama/models/" + name;
}

}  // namespace llama::test
