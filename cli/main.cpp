// The `zerort` command. This is the only file that includes the argument parser.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <climits>
#include <cstdio>
#include <exception>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "cli/commands.hpp"

namespace zerort::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

void add_config_options(CLI::App& command, ConfigArguments& arguments) {
  command.add_option("CONFIG", arguments.file, "A DeepSpeed config file")->required();
  command.add_option("--set", arguments.assignments, "Set a key, whatever the file says")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

/// Takes `launch`'s PROGRAM and all that follows off the end of `words`, out of the parser's sight.
std::vector<std::string> take_program(std::vector<std::string>& words) {
  if (words.empty() || words[0] != "launch") return {};
  auto word = words.begin() + 1;
  while (word != words.end() && word->starts_with('-') && *word != "--") {
    const bool takes_value = *word == "-n" || (word->starts_with("--") && *word != "--help" &&
                                               word->find('=') == std::string::npos);
    // An unknown flag may have no value, and must not hide the next one.
    if (++word != words.end() && takes_value && !word->starts_with('-')) ++word;
  }
  std::vector<std::string> program(word + (word != words.end() && *word == "--"), words.end());
  words.erase(word, words.end());
  return program;
}

void add_launch(CLI::App& app, const std::vector<std::string>& program, int& status) {
  const auto arguments = std::make_shared<LaunchArguments>();
  CLI::App& command = *app.add_subcommand("launch", "Run a program as N ranks on this host");
  command.footer(
      "The options are followed by PROGRAM [ARG...], which is passed on untouched.\n"
      "For several hosts, run this on each. Under srun, Slurm gives all the options but -n.");
  // torchrun takes both spellings, and scripts have both.
  command
      .add_option("-n,--ranks,--nproc-per-node,--nproc_per_node", arguments->ranks,
                  "The number of ranks on each host")
      ->required()
      ->check(CLI::Range(1, INT_MAX));
  command.add_option("--nnodes", arguments->hosts, "The number of hosts")
      ->check(CLI::Range(1, 1 << 16));
  command.add_option("--node-rank,--node_rank", arguments->host_number, "This host's, from 0")
      ->check(CLI::Range(0, INT_MAX));
  command.add_option("--master-addr,--master_addr", arguments->master_address,
                     "The name or address of host 0");
  command
      .add_option("--master-port,--master_port", arguments->master_port,
                  "A free port there; by default 29500")
      ->check(CLI::Range(1, 65535));
  command.add_option("--rdzv-id,--rdzv_id", arguments->job_name,
                     "The job's name, which keeps out other jobs' ranks");
  command.callback([arguments, &program, &status] {
    if (program.empty()) fail("no program to launch: zerort launch -n N PROGRAM [ARG...]");
    status = launch(*arguments, program);
  });
}

void add_check(CLI::App& app) {
  const auto arguments = std::make_shared<CheckArguments>();
  CLI::App& command = *app.add_subcommand("check", "Show the settings that a config resolves to");
  add_config_options(command, arguments->config);
  command
      .add_option("--ranks", arguments->ranks,
                  "The number of ranks; by default, what the batch sizes imply")
      ->check(CLI::Range(1, INT_MAX));
  command.add_flag("--json", arguments->json, "Print the settings as a config");
  command.callback([arguments] { check(*arguments); });
}

void add_plan(CLI::App& app) {
  const auto arguments = std::make_shared<PlanArguments>();
  CLI::App& command =
      *app.add_subcommand("plan", "Show a rank's memory, traffic and time at each stage");
  add_config_options(command, arguments->config);
  CLI::App& model = *command.add_option_group("Model")->require_option(1);
  model.add_option("--parameters", arguments->parameters, "The model's size: 7.5B, or 7.5e9")
      ->type_name("COUNT");
  CLI::Option* saved =
      model.add_option("--model", arguments->model, "A Hugging Face folder, or a safetensors file")
          ->type_name("PATH")
          ->allow_extra_args(false);
  command.add_option("--trainable", arguments->trainable, "Freeze all but these: '*.lora_*'")
      ->type_name("PATTERN")
      ->allow_extra_args(false)
      ->needs(saved);
  command.add_option("--ranks", arguments->ranks, "The number of ranks")
      ->required()
      ->check(CLI::Range(1, 1 << 20));
  command.add_option("--ranks-per-host", arguments->ranks_per_host, "The most ranks on one host")
      ->capture_default_str()
      ->check(CLI::Range(1, 1 << 20));
  command.add_option("--memory", arguments->memory, "Say whether a rank fits in this: 80GiB")
      ->type_name("SIZE");
  command
      .add_option("--host-link", arguments->host_link, "A rank's speed within its host: 450GB/s")
      ->type_name("SPEED");
  command
      .add_option("--network-link", arguments->network_link, "Its speed to other hosts: 400Gbit/s")
      ->type_name("SPEED");
  command.add_option("--latency", arguments->latency, "The network's; by default 5")
      ->type_name("MICROSECONDS");
  command.add_flag("--no-nvlink", arguments->no_nvlink, "The GPUs cannot map each other's memory");
  command.add_flag("--json", arguments->json, "Print the figures in bytes, as JSON");
  command.callback([arguments] { print_plan(*arguments); });
}

void add_checkpoint(CLI::App& app) {
  const auto arguments = std::make_shared<CheckpointArguments>();
  CLI::App& group = *app.add_subcommand("checkpoint", "Describe, verify or export a checkpoint");
  group.require_subcommand(1);
  const auto add = [&](const char* name, const char* help, auto run) {
    CLI::App* command = group.add_subcommand(name, help);
    command
        ->add_option("PATH", arguments->path, "A checkpoint, or a directory to take the newest of")
        ->required();
    return command->callback([arguments, run] { run(*arguments); });
  };
  add("info", "Show what it holds", print_checkpoint)
      ->add_flag("--tensors", arguments->each_tensor, "List every tensor");
  add("verify", "Check every byte against its checksum", verify_checkpoint);
  CLI::App* command = add("export", "Write its weights as one safetensors file", export_checkpoint);
  command->add_option("FILE", arguments->file, "The file to write")->required();
  command->add_option("--dtype", arguments->type, "fp32, bf16 or fp16")->capture_default_str();
  command->add_flag("--only-trained", arguments->only_trained,
                    "Leave out frozen tensors and buffers");
  command->add_flag("--tied-once", arguments->tied_once,
                    "Write a tied tensor under its first name only");
}

void add_reference(CLI::App& app) {
  app.add_subcommand("keys", "Describe every config key, in Markdown")->callback(print_keys);
  app.add_subcommand("schema", "Print a JSON Schema of the config, for editors")
      ->callback(print_schema);
}

int run(int argc, char** argv) {
  CLI::App app("ZeRO sharded training for C++ training loops", "zerort");
  app.set_version_flag("--version", "zerort " ZERORT_VERSION);
  app.require_subcommand(0, 1);
  std::vector<std::string> words(argv + 1, argv + argc);
  const std::vector<std::string> program = take_program(words);
  int status = 0;
  add_launch(app, program, status);
  add_check(app);
  add_plan(app);
  add_checkpoint(app);
  add_reference(app);
  try {
    std::ranges::reverse(words);  // As the parser wants them.
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadInput;
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kBadInput;
  }
  if (std::fflush(stdout) != 0) fail_errno("cannot write the output");
  return status;
}

}  // namespace
}  // namespace zerort::cli

int main(int argc, char** argv) {
  try {
    return zerort::cli::run(argc, argv);
  } catch (const std::exception& error) {
    std::istringstream lines(error.what());
    for (std::string line; std::getline(lines, line);) {
      std::fprintf(stderr, "zerort: error: %s\n", zerort::printable(line).c_str());
    }
    const bool bad_input = dynamic_cast<const zerort::InputError*>(&error) != nullptr;
    return bad_input ? zerort::cli::kBadInput : zerort::cli::kFailed;
  }
}
