#include <algorithm>
#include <utility>

#include "base/fail.hpp"
#include "base/file_views.hpp"
#include "base/safetensors_header.hpp"

namespace zerort {

struct SafetensorsWriter::State {
  State(const std::filesystem::path& path, std::vector<TensorInfo> infos)
      : origin(path.string()), tensors(std::move(infos)), file(path) {}

  std::string origin;
  std::vector<TensorInfo> tensors;
  AtomicFile file;
  std::size_t current = 0;
  std::int64_t written = 0;  // Elements of the current tensor.
  bool usable = true;

  /// Null once all are full.
  const TensorInfo* unfilled() {
    if (!usable) fail("{}: the writer has finished, or failed", origin);
    for (; current < tensors.size(); ++current, written = 0) {
      if (written < tensors[current].shape.elements()) return &tensors[current];
    }
    return nullptr;
  }

  void append_as(DType type, const ConstView& values) {
    if (type == values.type()) return file.append(bytes_in(values));
    std::vector<float> staging(
        static_cast<std::size_t>(std::min(kCachedElements, values.elements())));
    for (std::int64_t done = 0; done < values.elements(); done += kCachedElements) {
      const View stored(staging.data(), type,
                        {std::min(kCachedElements, values.elements() - done)});
      convert(part_of(values, done, stored.elements()), stored);
      file.append(bytes_in(stored));
    }
  }
};

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& file,
                                     std::vector<TensorInfo> tensors)
    : state_(std::make_unique<State>(file, std::move(tensors))) {
  const std::string header = safetensors_header(state_->tensors);
  state_->file.append(std::as_bytes(std::span(header)));
}

SafetensorsWriter::SafetensorsWriter(SafetensorsWriter&&) noexcept = default;
SafetensorsWriter& SafetensorsWriter::operator=(SafetensorsWriter&&) noexcept = default;
SafetensorsWriter::~SafetensorsWriter() = default;

void SafetensorsWriter::write(const ConstView& values) {
  if (values.elements() == 0) return;
  State& state = *state_;
  const TensorInfo* tensor = state.unfilled();
  if (!tensor) fail("{}: all of its tensors are written already", state.origin);
  if (values.device() != DeviceKind::cpu || !converts(values.type(), tensor->type)) {
    fail("{}: {} is {}, and cannot be written from {} on {}", state.origin, tensor->name,
         name_of(tensor->type), name_of(values.type()), name_of(values.device()));
  }
  if (const std::int64_t room = tensor->shape.elements() - state.written;
      values.elements() > room) {
    fail("{}: {} has room for {} more elements, not {}", state.origin, tensor->name, room,
         values.elements());
  }
  state.usable = false;  // A write that throws leaves an unknown number of bytes.
  state.append_as(tensor->type, values);
  state.usable = true;
  state.written += values.elements();
}

void SafetensorsWriter::finish() {
  if (const TensorInfo* tensor = state_->unfilled()) {
    fail("{}: {} has {} of its {} elements", state_->origin, tensor->name, state_->written,
         tensor->shape.elements());
  }
  state_->usable = false;
  state_->file.commit();
}

}  // namespace zerort
