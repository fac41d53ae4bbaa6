#include "cli/link_speeds.hpp"

#include <cmath>

#include <string>
#include <utility>

#include "base/config/text.hpp"
#include "base/fail.hpp"

namespace zerort::cli {
namespace {

/// In bytes a second. Networks are sold in bits, which a small b stands for.
double read_speed(std::string_view option, const std::string& text, bool needed) {
  if (text.empty() && needed) fail("the time of this job also needs {}", option);
  if (text.empty()) return 0;
  for (const auto& [unit, per_byte] :
       {std::pair<std::string_view, int>{"B/s", 1}, {"bit/s", 8}, {"b/s", 8}, {"bps", 8}}) {
    if (!text.ends_with(unit)) continue;
    const auto amount = cfg::parse_bytes(text.substr(0, text.size() - unit.size()) + "B");
    if (amount.value_or(0) > 0) return static_cast<double>(*amount) / per_byte;
  }
  fail("{} is '{}'; it must be a speed with its unit, such as 50GB/s or 400Gbit/s", option,
       cfg::excerpt(text));
}

}  // namespace

std::optional<LinkSpeeds> read_link_speeds(const PlanArguments& arguments) {
  constexpr double kMostMicroseconds = 1e6;
  const std::string text = arguments.latency.value_or("5");
  const double latency = cfg::parse_number(text).value_or(-1);
  if (std::isnan(latency) || latency < 0 || latency > kMostMicroseconds) {
    fail("--latency is '{}'; it must be from 0 to {} microseconds", cfg::excerpt(text),
         kMostMicroseconds);
  }
  if (arguments.host_link.empty() && arguments.network_link.empty()) {
    if (arguments.latency) fail("--latency needs --host-link or --network-link");
    return std::nullopt;
  }
  const bool shares_host = arguments.ranks > 1 && arguments.ranks_per_host > 1;
  const bool spans_hosts = arguments.ranks > arguments.ranks_per_host;
  return LinkSpeeds{read_speed("--host-link", arguments.host_link, shares_host),
                    read_speed("--network-link", arguments.network_link, spans_hosts),
                    latency * 1e-6};
}

}  // namespace zerort::cli
