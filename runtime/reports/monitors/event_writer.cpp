// An event file is a run of TFRecords, each of which holds one protocol buffer of the type Event.
// A scalar takes so little of either format that they are written out here.
#include <fmt/core.h>
#include <unistd.h>

#include <bit>
#include <chrono>

#include "runtime/reports/monitors/writer.hpp"

namespace zerort {
namespace {

template <class Number>
std::string little_endian(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

/// CRC-32C, with TFRecord's mask. A step has a few hundred bytes, so a bit at a time will do.
std::string masked_crc(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1) * 0x82F63B78U;
  }
  return little_endian(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::string tf_record(const std::string& data) {
  const std::string length = little_endian<std::uint64_t>(data.size());
  return length + masked_crc(length) + data + masked_crc(data);
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

// A field of a protocol buffer: its number and wire type, and then its value.
std::string proto_field(int number, std::int64_t value) {
  return value == 0 ? "" : varint(number << 3) + varint(value);  // A default is left out.
}
std::string proto_field(int number, double value) {
  return varint(number << 3 | 1) + little_endian(value);
}
std::string proto_field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}
std::string proto_field(int number, float value) {
  return varint(number << 3 | 5) + little_endian(value);
}

class EventWriter final : public PointWriter {
 public:
  void write(const JobFolder& folder, std::span<const Point> points) override {
    const std::string time = proto_field(kWallTime, seconds_since_1970());
    std::string records =
        started_ ? "" : tf_record(time + proto_field(kFileVersion, "brain.Event:2"));
    for (const Point& point : points) {
      const std::string value = proto_field(kTag, point.name) +
                                proto_field(kSimpleValue, static_cast<float>(point.value));
      records += tf_record(time + proto_field(kStep, point.samples) +
                           proto_field(kSummary, proto_field(kValue, value)));
    }
    folder.append(name_, records);
    started_ = true;
  }

 private:
  // The fields of Event, of its Summary, and of that one's Value.
  static constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5;
  static constexpr int kValue = 1;
  static constexpr int kTag = 1, kSimpleValue = 2;

  static double seconds_since_1970() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch())
        .count();
  }

  /// TensorBoard reads a folder's files in the order of their names.
  std::string name_ =
      fmt::format("events.out.tfevents.{:.6f}.{}", seconds_since_1970(), ::getpid());
  bool started_ = false;
};

}  // namespace

std::unique_ptr<PointWriter> make_event_writer() { return std::make_unique<EventWriter>(); }

}  // namespace zerort
