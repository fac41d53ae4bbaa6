// A libFuzzer target: whatever the bytes, a config ends as settings or as an InputError.
// scripts/fuzz-config.sh builds and runs it.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "base/settings.hpp"
#include "optimizer/schedule.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  try {
    // What follows a \x01 is KEY=VALUE, as on a command line.
    const std::size_t end = input.find('\x01');
    auto config = zerort::Config::parse(input.substr(0, end));
    if (end != std::string_view::npos) {
      const std::string_view key = input.substr(end + 1, input.find('=', end) - end - 1);
      const std::string_view value = input.substr(input.find('=', end) + 1);
      size % 2 == 0 ? config.set(key, value) : config.supply(key, value);
    }
    const zerort::Settings settings = zerort::settings_of(config);
    for (const std::int64_t update : {1, 2, 1000, 1000000}) {
      if (zerort::rates_at(settings.schedule, settings.optimizer, update).lr < 0) std::abort();
    }
    for (const int ranks : {zerort::implied_world_size(settings), 6}) {
      const zerort::BatchSizes batch = zerort::resolve_batch(settings, ranks);
      if (batch.micro_batch_size < 1 || batch.micro_batches < 1) std::abort();
    }
  } catch (const zerort::InputError& error) {
    if (*error.what() == '\0') std::abort();
  }
  return 0;
}
