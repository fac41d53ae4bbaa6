#include "comm/transports/shm/descriptor_inbox.hpp"

#include <unistd.h>

#include <cstring>

#include "base/fail.hpp"

namespace zerort {
namespace {

/// A datagram with no data, and room for one descriptor.
struct DescriptorMessage {
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{.msg_control = control, .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

DescriptorInbox::DescriptorInbox()
    : socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  // Given only the family, the kernel picks a free abstract name.
  const sockaddr unnamed{.sa_family = AF_UNIX};
  if (socket_ >= 0 && bind(socket_, &unnamed, sizeof unnamed.sa_family) == 0) return;
  if (socket_ >= 0) close(socket_);
  fail_errno<CommunicationError>("cannot open a socket for shared memory");
}

DescriptorInbox::~DescriptorInbox() { close(socket_); }

DescriptorInbox::Name DescriptorInbox::name() const {
  Name name{.bytes = sizeof name.address};
  getsockname(socket_, reinterpret_cast<sockaddr*>(&name.address), &name.bytes);
  return name;
}

void DescriptorInbox::send(int descriptor, const Name& to) {
  const DescriptorInbox sender;  // One socket has too little room for the messages to a full host.
  DescriptorMessage message;
  message.header.msg_name = const_cast<sockaddr_un*>(&to.address);
  message.header.msg_namelen = to.bytes;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof descriptor);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  if (sendmsg(sender.socket_, &message.header, 0) < 0) {
    fail_errno<CommunicationError>("cannot pass on the host's shared memory");
  }
}

std::optional<int> DescriptorInbox::receive() const {
  while (true) {
    DescriptorMessage message;
    if (recvmsg(socket_, &message.header, MSG_CMSG_CLOEXEC) < 0) return std::nullopt;
    const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    return descriptor;
  }
}

}  // namespace zerort
