#include <zerort/error.hpp>

#include "common/gpu.hpp"

namespace example {
namespace {

[[noreturn]] void refuse_gpu() { throw zerort::InputError("this program was built without CUDA"); }

}  // namespace

std::shared_ptr<void> allocate_on_gpu(std::size_t /*bytes*/) { refuse_gpu(); }
void copy_to_gpu(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) { refuse_gpu(); }
void wait_for_gpu() { refuse_gpu(); }

}  // namespace example
