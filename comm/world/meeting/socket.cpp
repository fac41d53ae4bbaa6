#include "comm/world/meeting/socket.hpp"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <charconv>
#include <memory>

#include "base/fail.hpp"

namespace zerort {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
/// For one of a name's addresses, before the next has its turn.
constexpr Seconds kLongestConnect{5};

using ResolvedName = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

ResolvedName resolve_name(const HostPort& place, Deadline& deadline) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const auto start = std::chrono::steady_clock::now();
  const int code =
      getaddrinfo(place.host.c_str(), std::to_string(place.port).c_str(), &hints, &found);
  deadline.charge(std::chrono::steady_clock::now() - start);
  if (code != 0) fail<SocketError>("cannot find {}: {}", place.host, gai_strerror(code));
  return {found, freeaddrinfo};
}

HostPort end_of_socket(int descriptor, decltype(&getsockname) ask) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t bytes = sizeof storage;
  char host[NI_MAXHOST] = "?";
  char port[NI_MAXSERV] = "0";
  if (ask(descriptor, address, &bytes) == 0) {
    getnameinfo(address, bytes, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
  }
  return {host, std::stoi(port)};
}

void turn_on(int descriptor, int level, int option) {
  const int on = 1;
  setsockopt(descriptor, level, option, &on, sizeof on);
}

}  // namespace

std::optional<HostPort> HostPort::parse(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  std::uint16_t port = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(&text[colon] + 1, end, port);
  if (host.empty() || error != std::errc{} || stop != end || port == 0) return std::nullopt;
  return HostPort{std::string(host), port};
}

std::string HostPort::text() const {
  if (host.find(':') == std::string::npos) return fmt::format("{}:{}", host, port);
  return fmt::format("[{}]:{}", host, port);
}

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  turn_on(descriptor_, IPPROTO_TCP, TCP_NODELAY);
}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Socket Socket::connect(const HostPort& to, Deadline& deadline) {
  const ResolvedName addresses = resolve_name(to, deadline);
  int problem = 0;
  for (const addrinfo* each = addresses.get(); each != nullptr; each = each->ai_next) {
    Socket socket(::socket(each->ai_family, SOCK_STREAM | kSocketFlags, 0));
    problem = ::connect(socket.descriptor_, each->ai_addr, each->ai_addrlen) == 0 ? 0 : errno;
    for (Stopwatch stopwatch; problem == EINPROGRESS;) {
      socklen_t bytes = sizeof problem;
      if (socket.is_ready(POLLOUT, deadline)) {
        getsockopt(socket.descriptor_, SOL_SOCKET, SO_ERROR, &problem, &bytes);
      } else if (stopwatch.elapsed() > kLongestConnect) {
        problem = ETIMEDOUT;
      }
    }
    if (problem == 0) return socket;
  }
  errno = problem;
  fail_errno<SocketError>("cannot connect to " + to.text());
}

std::optional<Socket> Socket::listen(const HostPort& at, Deadline& deadline) {
  const ResolvedName addresses = resolve_name(at, deadline);
  int problem = 0;
  for (const addrinfo* each = addresses.get(); each != nullptr; each = each->ai_next) {
    Socket socket(::socket(each->ai_family, SOCK_STREAM | kSocketFlags, 0));
    turn_on(socket.descriptor_, SOL_SOCKET, SO_REUSEADDR);  // For a job that restarts at once.
    if (bind(socket.descriptor_, each->ai_addr, each->ai_addrlen) == 0 &&
        ::listen(socket.descriptor_, SOMAXCONN) == 0) {
      return socket;
    }
    problem = errno;
    if (problem == EADDRINUSE) return std::nullopt;
  }
  if (problem == EADDRNOTAVAIL) {
    fail<CommunicationError>(
        "rank 0 cannot listen at {}, which is not an address of its host; start rank 0 on that "
        "host, or if that address is forwarded here, give it ZERORT_MEETING=0.0.0.0:{}",
        at.text(), at.port);
  }
  errno = problem;
  fail_errno<CommunicationError>("rank 0 cannot listen at " + at.text());
}

HostPort Socket::local() const { return end_of_socket(descriptor_, getsockname); }
HostPort Socket::remote() const { return end_of_socket(descriptor_, getpeername); }

std::optional<Socket> Socket::accept() const {
  const int accepted = accept4(descriptor_, nullptr, nullptr, kSocketFlags);
  if (accepted >= 0) return Socket(accepted);
  if (errno != EMFILE && errno != ENFILE) return std::nullopt;
  fail_errno<CommunicationError>("rank 0 needs a descriptor for every rank (`ulimit -n`)");
}

bool Socket::closed_by_peer() const {
  pollfd watch{descriptor_, POLLRDHUP};
  return poll(&watch, 1, 0) > 0;
}

void Socket::write(std::span<const std::byte> bytes, Deadline& deadline) const {
  while (!bytes.empty()) {
    const ssize_t count = send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      bytes = bytes.subspan(count);
    } else if (errno == EAGAIN) {
      is_ready(POLLOUT, deadline);
    } else {
      fail_errno<SocketError>("the connection broke");
    }
  }
}

void Socket::read(std::span<std::byte> bytes, Deadline& deadline) const {
  while (!bytes.empty()) {
    bytes = bytes.subspan(read_some(bytes));
    if (!bytes.empty()) is_ready(POLLIN, deadline);
  }
}

std::size_t Socket::read_some(std::span<std::byte> bytes) const {
  const ssize_t count = recv(descriptor_, bytes.data(), bytes.size(), 0);
  if (count > 0) return count;
  if (count == 0) fail<SocketError>("the connection was closed");
  if (errno != EAGAIN) fail_errno<SocketError>("the connection broke");
  return 0;
}

bool Socket::is_ready(short event, Deadline& deadline) const {
  pollfd watch{descriptor_, event};
  const bool ready = poll(&watch, 1, static_cast<int>(1000 * Stopwatch::kLongestNap.count())) > 0;
  if (deadline.passed() && !ready) fail<SocketError>("there was no answer");
  return ready;
}

}  // namespace zerort
