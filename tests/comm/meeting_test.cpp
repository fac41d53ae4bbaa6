#include "comm/world/meeting/meeting.hpp"

#include <poll.h>

#include <future>

#include "tests/comm/jobs.hpp"

namespace zerort::test {
namespace {

MeetingTerms terms_at(const ReservedPort& port) {
  return {{"127.0.0.1", port.number}, false, "ours", "secret", Seconds(60), "1.0"};
}

/// Every rank's digit, as this one has gathered them, or its error.
std::future<std::string> attend(const MeetingTerms& terms, int rank, int size) {
  return std::async(std::launch::async, [=]() -> std::string {
    try {
      const std::string mine = std::to_string(rank);
      std::string all(size, '?');
      Meeting(terms, rank, size)
          .all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
      return all;
    } catch (const CommunicationError& error) {
      return error.what();
    }
  });
}

Socket next_connection(const Socket& listener) {
  pollfd watch{listener.descriptor(), POLLIN};
  poll(&watch, 1, 60'000);
  return listener.accept().value();
}

/// A client of a stand-in for PyTorch's store, after TCPStoreBackend.hpp.
struct StoreClient {
  explicit StoreClient(const Socket& listener) : socket(next_connection(listener)) {
    expect_command(0);
    CHECK(socket.read_value<std::uint32_t>(deadline) == 0x3C85F7CE);
  }
  void expect_command(char command) { REQUIRE(socket.read_value<char>(deadline) == command); }
  std::string text() {
    std::string value(socket.read_value<std::uint64_t>(deadline), '\0');
    socket.read(std::as_writable_bytes(std::span(value)), deadline);
    return value;
  }
  void answer_wait_and_get(const std::string& key, const std::string& value) {
    expect_command(6);
    REQUIRE(socket.read_value<std::uint64_t>(deadline) == 1);
    CHECK(text() == key);
    socket.write_value('\0', deadline);
    expect_command(3);
    CHECK(text() == key);
    socket.write_value<std::uint64_t>(value.size(), deadline);
    socket.write(std::as_bytes(std::span(value)), deadline);
  }

  Deadline deadline{Seconds(60)};
  Socket socket;
};

}  // namespace

TEST_CASE("a meeting turns strangers away by name, and goes on") {
  const ReservedPort port;
  const MeetingTerms terms = terms_at(port);
  auto first = attend(terms, 0, 3);

  MeetingTerms other = terms;
  other.token = "";
  CHECK_HAS(attend(other, 1, 3).get(), "turned rank 1 away: its ZERORT_TOKEN is not the job's");
  other = terms;
  other.version = "2.0";
  CHECK_HAS(attend(other, 1, 3).get(), "it has zerort 2.0, and rank 0 has 1.0");
  other = terms;
  other.job = "theirs";
  CHECK_HAS(attend(other, 1, 3).get(), "it belongs to the job 'theirs', and this is 'ours'");
  CHECK_HAS(attend(terms, 3, 4).get(), "it is rank 3 of 4, and this job has 3 ranks");
  CHECK_HAS(attend(terms, 0, 3).get(), "name a free port in ZERORT_MEETING");

  Deadline deadline(terms.timeout);
  const Socket browser = Socket::connect(terms.place, deadline);
  browser.write(std::as_bytes(std::span("GET / HTTP/1.1\r\n\r\n")), deadline);
  CHECK_HAS(error_of<SocketError>([&] { browser.read_value<char>(deadline); }), "the connection");
  std::vector<Socket> silent;
  while (silent.size() < 100) silent.push_back(Socket::connect(terms.place, deadline));
  CHECK(eventually([&] { return silent.front().closed_by_peer(); }));

  std::future<std::string> twins[] = {attend(terms, 1, 3), attend(terms, 1, 3)};
  int refused = 0;
  while (twins[refused].wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    refused = 1 - refused;
  }
  CHECK_HAS(twins[refused].get(), "rank 1 has already come, from 127.0.0.1");

  CHECK(attend(terms, 2, 3).get() == "012");
  CHECK(twins[1 - refused].get() == "012");
  CHECK(first.get() == "012");
}

TEST_CASE("a meeting's deadline names the ranks that did not come") {
  const ReservedPort port;
  MeetingTerms terms = terms_at(port);
  auto patient = attend(terms, 2, 4);
  terms.timeout = Seconds(1);
  CHECK_HAS(attend(terms, 0, 4).get(), "rank 1, rank 3 did not come to the meeting at 127.0.0.1:");
  CHECK_HAS(patient.get(), "rank 1, rank 3 did not come");
  terms.timeout = Seconds(0.05);
  CHECK_HAS(attend(terms, 1, 4).get(), "rank 1 found no meeting at 127.0.0.1:");
}

TEST_CASE("a rank that leaves a meeting is named to the others") {
  const ReservedPort port;
  auto first = attend(terms_at(port), 0, 3);
  auto second = attend(terms_at(port), 1, 3);
  {
    const Meeting brief(terms_at(port), 2, 3);
  }
  CHECK_HAS(first.get(), "rank 2 was lost while the job was meeting");
  CHECK_HAS(second.get(), "rank 2 was lost while the job was meeting");
}

TEST_CASE("ranks meet through a store that has the port, even if it holds an old address") {
  const ReservedPort port;
  const ReservedPort before_restart;
  MeetingTerms terms = terms_at(port);
  terms.at_store = GENERATE(true, false);
  Deadline lookup(terms.timeout);
  const Socket store = Socket::listen(terms.place, lookup).value();

  auto first = attend(terms, 0, 2);
  StoreClient publisher(store);
  publisher.expect_command(1);
  const std::string key = publisher.text();
  const std::string address = publisher.text();
  publisher.answer_wait_and_get(key, address);

  auto second = attend(terms, 1, 2);
  StoreClient(store).answer_wait_and_get(key, "127.0.0.1:" + std::to_string(before_restart.number));
  StoreClient(store).answer_wait_and_get(key, address);
  CHECK(first.get() == "01");
  CHECK(second.get() == "01");
}

TEST_CASE("a meeting place is a host and a port") {
  CHECK(HostPort::parse("[::1]:80")->host == "::1");
  CHECK(HostPort::parse("[::1]:80")->text() == "[::1]:80");
  CHECK(HostPort::parse("node:65535")->port == 65535);
  for (const char* bad : {"node", ":80", "node:", "node:0", "node:65536", "node:80x"}) {
    CHECK_FALSE(HostPort::parse(bad));
  }
}

}  // namespace zerort::test
