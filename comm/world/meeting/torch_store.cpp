#include "comm/world/meeting/torch_store.hpp"

#include <cstdint>

#include "base/fail.hpp"

namespace zerort::torch_store {
namespace {

enum class Command : char { validate = 0, set = 1, get = 3, wait = 6 };
constexpr std::uint32_t kMagic = 0x3C85F7CE;
constexpr std::uint64_t kLongestValue = 256;

template <class Plain>
std::string field(Plain value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string text_field(std::string_view text) {
  return field<std::uint64_t>(text.size()).append(text);
}

std::string validation() { return field(Command::validate) + field(kMagic); }

std::string wait_for(std::string_view key) {
  return field(Command::wait) + field<std::uint64_t>(1) + text_field(key);
}

void request(const Socket& store, const std::string& bytes, Deadline& deadline) {
  store.write(std::as_bytes(std::span(bytes)), deadline);
}

}  // namespace

std::string opening_wait(std::string_view key) { return validation() + wait_for(key); }

std::string get(const Socket& store, std::string_view key, Deadline& deadline) {
  request(store, field(Command::get) + text_field(key), deadline);
  const auto length = store.read_value<std::uint64_t>(deadline);
  if (length > kLongestValue) fail<SocketError>("the answer makes no sense");
  std::string value(length, '\0');
  store.read(std::as_writable_bytes(std::span(value)), deadline);
  return value;
}

void set(const Socket& store, std::string_view key, std::string_view value, Deadline& deadline) {
  request(store,
          validation() + field(Command::set) + text_field(key) + text_field(value) + wait_for(key),
          deadline);
  if (store.read_value<char>(deadline) != kKeyIsSet || get(store, key, deadline) != value) {
    fail<SocketError>("the answer makes no sense");
  }
}

}  // namespace zerort::torch_store
