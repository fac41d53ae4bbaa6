#include "cli/commands.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/config/resolution.hpp"
#include "base/config/sharding.hpp"
#include "base/config/text.hpp"
#include "base/fail.hpp"
#include "base/json.hpp"
#include "base/log.hpp"
#include "cli/link_speeds.hpp"
#include "cli/saved_model.hpp"
#include "cli/stand_in.hpp"
#include "runtime/planning/fitting.hpp"

namespace zerort::cli {
namespace {

std::int64_t read_parameters(const std::string& text) {
  const std::int64_t count = cfg::parse_count(text).value_or(0);
  if (count < StandIn::kFewestParameters || count > StandIn::kMostParameters) {
    fail("--parameters is '{}'; it must be a count from 1M to 10T, such as 7.5B or 7.5e9", text);
  }
  return count;
}

DescribedModel model_to_plan(const PlanArguments& arguments, int tensor_ranks) {
  if (!arguments.model.empty()) {
    if (tensor_ranks == 1) return read_saved_model(arguments.model, arguments.trainable);
    fail("a file does not say how tensor_parallel.autotp_size splits it; use --parameters");
  }
  const StandIn shape(read_parameters(arguments.parameters));
  return {shape.declare(tensor_ranks),
          fmt::format("{} layers of width {} and feed-forward width {}", shape.layers, shape.width,
                      shape.feed_forward)};
}

std::optional<std::int64_t> read_memory(const std::string& text) {
  if (text.empty()) return std::nullopt;
  const std::optional<std::int64_t> bytes = cfg::parse_bytes(text);
  if (!bytes)
    fail("--memory is '{}'; it must be a size with its unit, such as 80GiB or 40GB", text);
  return bytes;
}

std::int64_t disk_space(const Estimate& stage) {
  std::int64_t bytes = 0;
  for (const MemoryEstimate& file : stage.disk) bytes += file.bytes;
  return bytes;
}

/// Every stage's estimate, side by side.
struct Comparison {
  std::array<Estimate, 4> stages;
  int chosen;
  std::optional<std::int64_t> memory;
  std::optional<LinkSpeeds> speeds;
  /// If the config's stage does not fit.
  std::string advice;

  template <class Cell>
  void print_row(std::string_view label, const Cell& cell) const {
    fmt::print("{:30}", label);
    for (const Estimate& stage : stages) fmt::print("{:>12}", cell(stage));
    fmt::print("\n");
  }

  template <class Bytes>
  void print_bytes(std::string_view label, const Bytes& bytes) const {
    print_row(fmt::format("  {}", label), [&](const Estimate& stage) {
      return bytes(stage) == 0 ? "-" : format_bytes(bytes(stage));
    });
  }

  void print_labels(bool offloaded) const {
    for (std::size_t i = 0; i < stages[0].memory.size(); ++i) {
      const auto bytes = [&](const Estimate& stage) {
        return stage.memory[i].offloaded == offloaded ? stage.memory[i].bytes : 0;
      };
      if (std::ranges::any_of(stages, bytes)) print_bytes(stages[0].memory[i].label, bytes);
    }
  }

  void print_disk() const {
    fmt::print("Disk of a rank\n");
    for (std::size_t i = 0; i < stages[0].disk.size(); ++i) {
      const auto bytes = [&](const Estimate& stage) { return stage.disk[i].bytes; };
      if (std::ranges::any_of(stages, bytes)) print_bytes(stages[0].disk[i].label, bytes);
    }
    print_bytes("space", disk_space);
    print_bytes("read in a step", [](auto& stage) { return stage.disk_traffic.read; });
    print_bytes("written in a step", [](auto& stage) { return stage.disk_traffic.written; });
  }

  void print_communication(DeviceKind device) const {
    fmt::print("Sent by a rank in a step\n");
    print_bytes("within its host",
                [](auto& stage) { return stage.communication.sent().within_hosts; });
    print_bytes("to other hosts",
                [](auto& stage) { return stage.communication.sent().between_hosts; });
    if (device != DeviceKind::cpu) {
      print_row("  NCCL calls to gather",
                [](auto& stage) { return stage.communication.counts.gather_calls; });
      print_row("  NCCL calls to reduce",
                [](auto& stage) { return stage.communication.counts.reduce_calls; });
    }
    if (!speeds) return;
    print_row("  modelled time, if not hidden", [&](const Estimate& stage) {
      return fmt::format("{:.1f} ms", 1e3 * stage.communication.seconds(*speeds));
    });
  }

  void print_table(const Settings& settings) const {
    const DeviceKind device = settings.device;
    print_row("", [&](const Estimate& stage) {
      const auto number = &stage - stages.data();
      return fmt::format("{}stage {}", number == chosen ? "*" : "", number);
    });
    fmt::print("{} of a rank\n", device == DeviceKind::cpu ? "Memory" : "GPU memory");
    print_labels(false);
    if (device == DeviceKind::cpu) print_labels(true);
    print_bytes("peak", [](const Estimate& stage) { return stage.peak_bytes; });
    if (memory) {
      print_row(fmt::format("  fits in {}", format_bytes(*memory)),
                [&](const Estimate& stage) { return stage.peak_bytes <= *memory ? "yes" : "no"; });
      print_bytes("left for the model's own use", [&](const Estimate& stage) {
        return std::max<std::int64_t>(*memory - stage.peak_bytes, 0);
      });
    }
    if (device != DeviceKind::cpu) {
      fmt::print("Host memory of a rank\n");
      print_labels(true);
      print_bytes("initial values, at start-up",
                  [](const Estimate& stage) { return stage.start_up_buffer; });
    }
    if (const std::optional<std::int64_t> limit = settings.host_memory) {
      fmt::print("Memory of a host\n");
      print_bytes("all its ranks", [](const Estimate& stage) { return stage.host_bytes; });
      print_row("  fits zerort.host_memory",
                [&](const Estimate& stage) { return stage.host_bytes <= *limit ? "yes" : "no"; });
    }
    if (std::ranges::any_of(stages, disk_space)) print_disk();
    print_communication(device);
    fmt::print("\n* is the config's stage. Activations are the model's own, and are left out.\n");
    if (speeds) {
      fmt::print("The time is a model, for {:g} GB/s within a host and {:g} GB/s between hosts.\n",
                 speeds->within_hosts / 1e9, speeds->between_hosts / 1e9);
    }
    if (settings.tensor_parallel_size > 1) {
      fmt::print("What the layers send for tensor parallelism is left out too.\n");
    }
    if (!advice.empty()) fmt::print("{}.\n", advice);
    if (settings.zero.offload_optimizer != Medium::device && !memory && !settings.host_memory &&
        (device != DeviceKind::cpu || settings.zero.uses_disk())) {
      fmt::print("Gradient sums are offloaded too if they do not fit: give --memory to see.\n");
    }
    if (device == DeviceKind::cpu) {
      fmt::print(
          "These are CPU figures: from stage 1 up a host holds one copy of the weights, and\n"
          "offload is only to disk. A GPU may need much more: add --set zerort.device=cuda.\n");
    }
  }

  void print_json(const Settings& settings) const {
    Json plan{{"device", name_of(settings.device)},
              {"stage", chosen},
              {"state", name_of(settings.state)}};
    for (const Estimate& stage : stages) {
      Json& entry = plan["stages"].emplace_back();
      for (const MemoryEstimate& use : stage.memory) {
        entry[use.offloaded ? "offloaded" : "memory"][use.label] = use.bytes;
      }
      if (disk_space(stage) > 0) {
        for (const MemoryEstimate& file : stage.disk) entry["disk"][file.label] = file.bytes;
        entry["disk_traffic"] = {{"read", stage.disk_traffic.read},
                                 {"written", stage.disk_traffic.written}};
      }
      entry["peak"] = stage.peak_bytes;
      if (memory) entry["fits"] = stage.peak_bytes <= *memory;
      if (settings.host_memory)
        entry["fits_host_memory"] = stage.host_bytes <= *settings.host_memory;
      const Communication& communication = stage.communication;
      entry["sent"] = {{"within_hosts", communication.sent().within_hosts},
                       {"between_hosts", communication.sent().between_hosts}};
      entry["collectives"] = {{"gather", communication.counts.gather_calls},
                              {"reduce", communication.counts.reduce_calls}};
      if (speeds) entry["communication_seconds"] = communication.seconds(*speeds);
    }
    fmt::print("{}\n", json_text(plan, 2));
  }
};

/// Some keys count only at some stages. One that another stage refuses is left out there.
Settings settings_at_stage(const Config& config, int stage, int ranks) {
  try {
    Settings settings =
        resolve(Config(config).set("zero_optimization.stage", std::to_string(stage))).settings;
    resolve_sharding(settings, ranks);
    return settings;
  } catch (const InputError&) {
    Settings settings = without_groups(resolve(config).settings);
    settings.zero.stage = stage;
    if (stage < 3) settings.zero.offload_param = Medium::device;
    if (stage < 1) settings.zero.offload_optimizer = Medium::device;
    return settings;
  }
}

void print_job(const Settings& settings, Cluster cluster, std::string_view model) {
  const int tensor_ranks = settings.tensor_parallel_size;
  fmt::print("Model: {}, in {}, with {} state\n", model, name_of(settings.dtype),
             name_of(settings.state));
  fmt::print("Job:   {}{} {} rank(s) on {} host(s), {} micro-batch(es) a step\n\n",
             cluster.ranks / tensor_ranks,
             tensor_ranks > 1 ? fmt::format(" data x {} tensor", tensor_ranks) : "",
             name_of(settings.device), divide_up(cluster.ranks, cluster.ranks_per_host),
             resolve_batch(settings, cluster.ranks).micro_batches);
}

}  // namespace

void print_plan(const PlanArguments& arguments) {
  const Config config = arguments.config.load();
  Settings settings = resolve(config).settings;
  const Cluster cluster{arguments.ranks, arguments.ranks_per_host, !arguments.no_nvlink};
  const Sharding sharding = resolve_sharding(settings, cluster.ranks);
  if (!sharding.warning.empty()) settings.warnings.push_back(sharding.warning);
  const auto [declared, description] = model_to_plan(arguments, settings.tensor_parallel_size);
  const ModelSpec model = ModelSpec::snapshot(declared, settings.dtype);

  Comparison comparison{
      {}, settings.zero.stage, read_memory(arguments.memory), read_link_speeds(arguments)};
  Room room{.device_bytes = comparison.memory.value_or(INT64_MAX)};
  const int neighbours = std::min(cluster.ranks, cluster.ranks_per_host);
  if (settings.device == DeviceKind::cpu)
    room.host_bytes = std::min(room.device_bytes, INT64_MAX / neighbours) * neighbours;
  for (int stage = 0; stage < std::ssize(comparison.stages); ++stage) {
    comparison.stages[stage] =
        estimate_within(room, settings_at_stage(config, stage, cluster.ranks), model, cluster);
  }
  for (const std::string& warning : settings.warnings) fmt::print(stderr, "warning: {}\n", warning);
  if (arguments.json) return comparison.print_json(settings);
  const Estimate& chosen = comparison.stages[comparison.chosen];
  if (chosen.peak_bytes > room.device_bytes) {
    comparison.advice = "For a rank, " + what_would_fit(settings, model, cluster, room);
  } else if (chosen.host_bytes > settings.host_memory.value_or(INT64_MAX)) {
    comparison.advice =
        "For a host, " + what_would_fit_host(settings, model, cluster, room, chosen.host_bytes);
  }
  print_job(settings, cluster, description);
  comparison.print_table(settings);
}

}  // namespace zerort::cli
