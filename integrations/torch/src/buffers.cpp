#include "buffers.hpp"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <sstream>
#include <string>
#include <vector>

#include "tensors.hpp"

namespace zerort {
namespace {

View host_bytes(void* data, std::size_t size) {
  return {data, DType::u8, Shape{static_cast<std::int64_t>(size)}, DeviceKind::cpu};
}

/// Every rank's `text`.
std::vector<std::string> gather_texts(const World& group, std::string text) {
  std::vector<std::int64_t> sizes(static_cast<std::size_t>(group.size()));
  sizes[static_cast<std::size_t>(group.rank())] = std::ssize(text);
  group.all_reduce(sizes);
  text.resize(static_cast<std::size_t>(std::ranges::max(sizes)));
  std::string all(text.size() * sizes.size(), '\0');
  group.all_gather(host_bytes(text.data(), text.size()), host_bytes(all.data(), all.size()));

  std::vector<std::string> texts(sizes.size());
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    texts[rank] = all.substr(rank * text.size(), static_cast<std::size_t>(sizes[rank]));
  }
  return texts;
}

/// `list` has a line for each buffer.
void require_same_buffers(const World& group, const std::string& list) {
  const std::vector<std::string> lists = gather_texts(group, list);
  const auto next = [](std::istream& lines) {
    std::string line;
    return std::getline(lines, line) ? line : "none";
  };
  for (std::size_t rank = 1; rank < lists.size(); ++rank) {
    std::istringstream first(lists[0]);
    std::istringstream other(lists[rank]);
    while (first || other) {
      const std::string expected = next(first);
      const std::string found = next(other);
      if (found == expected) continue;
      throw InputError(c10::str("the ranks' buffers differ: where data-parallel rank 0 has ",
                                expected, ", rank ", rank, " has ", found));
    }
  }
}

}  // namespace

void broadcast_buffers(const World& group, std::span<const TorchDeclaration::Buffer> buffers) {
  if (group.size() == 1) return;
  std::string list;
  std::vector<at::Tensor> shared;
  for (const TorchDeclaration::Buffer& buffer : buffers) {
    if (buffer.local) continue;
    list += c10::str("'", buffer.name, "' ", shape_of(buffer.values).to_string(), " ",
                     buffer.values.scalar_type(), "\n");
    shared.push_back(buffer.values);
  }
  require_same_buffers(group, list);

  // Into copies, so that a failure halfway leaves the module as it was.
  std::vector<at::Tensor> copies;
  for (const at::Tensor& values : shared) {
    const at::Tensor& copy =
        copies.emplace_back(values.to(c10::kCPU, values.scalar_type(), false, /*copy=*/true));
    group.broadcast(host_bytes(copy.mutable_data_ptr(), copy.nbytes()), 0);
  }
  for (std::size_t index = 0; index < shared.size(); ++index) shared[index].copy_(copies[index]);
}

}  // namespace zerort
