#pragma once

#include "common/lm/export.hpp"
#include "gpt/training/job.hpp"

namespace gpt {

/// What --export is to write: a folder that transformers loads as a GPT2LMHeadModel, in FP32.
lm::Export describe_export(const Job& job);

}  // namespace gpt
