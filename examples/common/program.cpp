#include "common/program.hpp"

#include <CLI/CLI.hpp>
#include <cstdio>
#include <optional>
#include <vector>

namespace example {
namespace {

template <class Number>
void add_number(CLI::App& app, const std::string& name, Number& value, const std::string& help,
                Number least) {
  const auto check = [least](const std::string& text) -> std::string {
    Number number{};
    if (CLI::detail::lexical_cast(text, number) && number >= least) return "";
    const char* kind = std::is_integral_v<Number> ? "a whole number" : "a number";
    return text + " must be " + kind + ", at least " + CLI::detail::to_string(least);
  };
  CLI::Option* option = app.add_option(name, value, help)->check(check);
  // A default that could not be typed stands for "not given", which the help text explains.
  if (value >= least) option->capture_default_str();
}

}  // namespace

struct Program::State {
  CLI::App app;
  std::string config_file;
  std::vector<std::string> settings;

  zerort::Config load_config() const {
    auto config = zerort::Config::load(config_file);
    for (const std::string& setting : settings) {
      const std::size_t equals = setting.find('=');
      if (equals == std::string::npos) {
        throw zerort::InputError("--set takes KEY=VALUE, not \"" + setting + "\"");
      }
      config.set(setting.substr(0, equals), setting.substr(equals + 1));
    }
    return config;
  }
};

Program::Program(const std::string& name, const std::string& description)
    : state_(std::make_unique<State>()) {
  state_->app.name(name)->description(description);
  required("--config", state_->config_file, "A DeepSpeed ds_config.json");
  state_->app.add_option("--set", state_->settings, "Sets a config key, whatever the file says")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

Program::~Program() = default;

void Program::required(const std::string& name, std::string& value, const std::string& help) {
  state_->app.add_option(name, value, help)->required();
}

void Program::option(const std::string& name, std::string& value, const std::string& help) {
  state_->app.add_option(name, value, help)->capture_default_str();
}

void Program::option(const std::string& name, std::int64_t& value, const std::string& help,
                     std::int64_t least) {
  add_number(state_->app, name, value, help, least);
}

void Program::option(const std::string& name, int& value, const std::string& help, int least) {
  add_number(state_->app, name, value, help, least);
}

void Program::option(const std::string& name, double& value, const std::string& help,
                     double least) {
  add_number(state_->app, name, value, help, least);
}

void Program::flag(const std::string& name, bool& value, const std::string& help) {
  state_->app.add_flag(name, value, help);
}

int Program::run(int argc, char** argv, const Body& body) {
  constexpr int kFailure = 1;
  constexpr int kBadInput = 2;
  std::optional<zerort::World> world;
  try {
    state_->app.parse(argc, argv);
    world = zerort::World::from_environment();
    zerort::Config config = state_->load_config();
    body(*world, config);
    return 0;
  } catch (const CLI::ParseError& error) {
    return state_->app.exit(error) == 0 ? 0 : kBadInput;
  } catch (const std::exception& error) {
    std::string speaker = state_->app.get_name();
    if (world && world->size() > 1) speaker += ": rank " + std::to_string(world->rank());
    std::fprintf(stderr, "%s: error: %s\n", speaker.c_str(), error.what());
    if (world) world->report_error(error.what());
    return dynamic_cast<const zerort::InputError*>(&error) ? kBadInput : kFailure;
  }
}

}  // namespace example
