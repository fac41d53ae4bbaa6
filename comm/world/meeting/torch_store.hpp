// The four commands of PyTorch's TCPStore by which rank 0 says where it listens, when the store has
// taken the job's port. The protocol is private to PyTorch, and has had these numbers since 2023.
#pragma once

#include <string>
#include <string_view>

#include "comm/world/meeting/socket.hpp"

namespace zerort::torch_store {

/// The byte with which the store ends a wait.
inline constexpr char kKeyIsSet = 0;

/// What opens a connection, and asks for kKeyIsSet once the key has a value.
std::string opening_wait(std::string_view key);
/// After that answer. Throws SocketError for a value that is longer than any address.
std::string get(const Socket& store, std::string_view key, Deadline& deadline);
/// On a new connection. Throws SocketError unless the store confirms it.
void set(const Socket& store, std::string_view key, std::string_view value, Deadline& deadline);

}  // namespace zerort::torch_store
