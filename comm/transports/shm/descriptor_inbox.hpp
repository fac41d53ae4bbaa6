#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <optional>

namespace zerort {

/// A socket at which a process is handed open files by others of its network namespace, whatever
/// their users and process namespaces. It has no path to leave behind, and nothing here waits.
class DescriptorInbox {
 public:
  struct Name {
    sockaddr_un address;
    socklen_t bytes;
  };

  DescriptorInbox();
  ~DescriptorInbox();
  DescriptorInbox(const DescriptorInbox&) = delete;
  DescriptorInbox& operator=(const DescriptorInbox&) = delete;

  Name name() const;
  static void send(int descriptor, const Name& to);
  /// The next that has come, from anyone. The caller must close it.
  std::optional<int> receive() const;

 private:
  int socket_;
};

}  // namespace zerort
