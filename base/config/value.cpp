#include "base/config/value.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <utility>

#include "base/config/text.hpp"
#include "base/json.hpp"

namespace zerort::cfg {
namespace {

std::optional<std::int64_t> position_in(std::string_view list, std::string_view word) {
  std::int64_t position = 0;
  for (const std::string_view candidate : words_of(list)) {
    if (equal_ignoring_case(candidate, word)) return position;
    ++position;
  }
  return std::nullopt;
}

std::optional<double> number_within(std::string_view text, const Type& type) {
  const std::optional<double> number = parse_number(text);
  if (!number) return std::nullopt;
  const bool above = type.excludes_low ? *number > type.low : *number >= type.low;
  const bool below = type.excludes_high ? *number < type.high : *number <= type.high;
  if (!above || !below) return std::nullopt;
  return *number + 0.0;  // Turns -0 into 0.
}

std::optional<Value> flag_value(std::string_view text, const Type& type) {
  const auto position = position_in("false true no yes off on 0 1", text);
  if (!position && !type.truthy) return std::nullopt;
  const bool set = position ? *position % 2 == 1 : !text.empty() && parse_number(text) != 0.0;
  Value value{.json = set ? "true" : "false", .integer = set ? 1 : 0};
  if (!position) value.caveat = fmt::format("it counts as {}, as in DeepSpeed", value.json);
  return value;
}

std::optional<Value> bytes_value(std::string_view text) {
  const std::optional<std::int64_t> bytes = parse_bytes(text);
  if (!bytes) return std::nullopt;
  return Value{.json = json_text(text), .text = std::string(text), .integer = *bytes};
}

std::optional<Value> integer_value(std::string_view text, const Type& type) {
  const std::optional<double> number = number_within(text, type);
  if (!number) return std::nullopt;
  Value value;
  const bool rounded = std::floor(*number) != *number;
  if (rounded && type.kind != Type::Kind::size) return std::nullopt;
  // A double drops digits past 2^53, so plain digits are read as they stand. Files write 1e30 or
  // Infinity for "no limit".
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value.integer);
  if (error != std::errc() || stop != text.data() + text.size()) {
    value.integer = *number >= 0x1p63 ? INT64_MAX : static_cast<std::int64_t>(*number);
  }
  value.json = std::to_string(value.integer);
  if (rounded) value.caveat = "it is rounded down to " + value.json;
  return value;
}

std::optional<Value> real_value(std::string_view text, const Type& type) {
  const std::optional<double> number = number_within(text, type);
  if (!number || std::isinf(*number)) return std::nullopt;
  std::string json = fmt::format("{}", *number);
  if (json.find_first_of(".e") == std::string::npos) json += ".0";
  return Value{.json = std::move(json), .real = *number};
}

std::optional<Value> betas_value(const Node& node, const Type& type) {
  if (node.kind != Node::Kind::array || node.children.size() != 2) return std::nullopt;
  const auto first = real_value(trimmed(node.children[0].text), type);
  const auto second = real_value(trimmed(node.children[1].text), type);
  if (!first || !second) return std::nullopt;
  return Value{.json = fmt::format("[{}, {}]", first->json, second->json),
               .real = first->real,
               .second_real = second->real};
}

/// "torch.bfloat16" and the like, as DeepSpeed's short names.
std::string_view short_type_name(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(6);
  if (position_in("float32 float", name)) return "fp32";
  if (position_in("float16 half", name)) return "fp16";
  if (position_in("bfloat16 bfp16", name)) return "bf16";
  return name;
}

std::optional<Value> choice_value(std::string_view text, const Type& type) {
  const auto position = position_in(type.choices, short_type_name(text));
  if (!position) return std::nullopt;
  const std::string_view word = words_of(type.choices)[static_cast<std::size_t>(*position)];
  return Value{.json = json_text(word), .text = std::string(word), .integer = *position};
}

std::optional<Value> convert(const Node& node, const Type& type) {
  if (type.kind == Type::Kind::anything) return Value{.text = node.to_string()};
  if (type.kind == Type::Kind::betas) return betas_value(node, type);
  if (!node.is_scalar()) return std::nullopt;
  const std::string_view text = trimmed(node.text);
  switch (type.kind) {
    case Type::Kind::flag:
      return flag_value(text, type);
    case Type::Kind::bytes:
      return bytes_value(text);
    case Type::Kind::integer:
      if (std::optional<Value> word = choice_value(text, type)) {
        word->integer = -word->integer;
        return word;
      }
      [[fallthrough]];
    case Type::Kind::size:
      return integer_value(text, type);
    case Type::Kind::real:
      return real_value(text, type);
    case Type::Kind::choice:
      return choice_value(text, type);
    default:
      return Value{.json = json_text(node.text), .text = node.text};
  }
}

std::string describe_range(const Type& type) {
  std::string low = fmt::format("{} {}", type.excludes_low ? "above" : "at least", type.low);
  if (type.high == Type::kUnbounded) return low;
  return fmt::format("{} and {} {}", low, type.excludes_high ? "below" : "at most", type.high);
}

}  // namespace

std::string Type::describe() const {
  switch (kind) {
    case Kind::flag:
      return "true or false";
    case Kind::integer:
    case Kind::size:
      if (high - low == 3) return fmt::format("{}, {}, {} or {}", low, low + 1, low + 2, high);
      if (choices.empty()) return "a whole number, " + describe_range(*this);
      return fmt::format("{}, or a whole number, {}", fmt::join(words_of(choices), ", "),
                         describe_range(*this));
    case Kind::bytes:
      return "a size with its unit, such as 80GiB or 40GB";
    case Kind::real:
      return "a finite number, " + describe_range(*this);
    case Kind::betas:
      return "a list of two numbers, each " + describe_range(*this);
    case Kind::choice:
      return either_of(words_of(choices));
    case Kind::text:
      return "a string";
    case Kind::anything:
      break;
  }
  return "anything";
}

std::optional<Value> value_of(const Node& node, const Type& type) {
  std::optional<Value> value = convert(node, type);
  if (value && value->text.empty() && type.kind != Type::Kind::text) value->text = value->json;
  return value;
}

}  // namespace zerort::cfg
