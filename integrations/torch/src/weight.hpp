#pragma once

#include <cstdint>
#include <string>
#include <zerort/torch.hpp>

namespace zerort {

/// A module's parameter, whose memory is the engine's.
///
/// Autograd saves views of a weight, such as its transpose, and each has the storage in common with
/// it. So it is the storage's pointer that follows the engine's buffers: set_data() would leave
/// those views on memory that by then holds another unit.
class TorchWeight {
 public:
  TorchWeight(std::string name, at::Tensor tensor, Parameter handle, DType type, bool frozen);

  const std::string& name() const { return name_; }
  const at::Tensor& tensor() const { return tensor_; }
  Parameter handle() const { return handle_; }
  bool frozen() const { return frozen_; }

  /// Drops the tensor's own values. Reading it is an error until show().
  void attach(c10::Device device);
  /// Gives the tensor its own copy, if it is being shown.
  void detach() noexcept;

  /// These nest, since a tied weight is in several scopes.
  void show(const Scope& scope);
  void hide();

  /// Lets autograd refuse a graph that was recorded before the update.
  void mark_updated();
  /// Throws InputError if the program has written to the tensor, replaced it or changed
  /// requires_grad.
  void check_untouched();

 private:
  void point_at(const void* data);
  void forbid(const std::string& reason);

  std::string name_;
  at::Tensor tensor_;
  Parameter handle_;
  DType type_;
  bool frozen_;
  c10::intrusive_ptr<c10::StorageImpl> storage_;
  int scopes_ = 0;
  std::int64_t version_ = 0;
};

}  // namespace zerort
