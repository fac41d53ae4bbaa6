#include <cmath>
#include <cstring>

#include "tests/runtime/rig.hpp"
#include "tests/support/scratch.hpp"
#include "zerort/checkpoint.hpp"

namespace zerort::test {
namespace {

using Names = std::vector<std::string>;

Keys::value_type monitor(const std::string& block, const std::filesystem::path& folder) {
  return {block,
          R"({"enabled": true, "job_name": "job", "output_path": ")" + folder.string() + "\"}"};
}

/// One parameter of four elements, so a gradient of g in each has the norm 2g.
struct Monitored : Rig {
  Monitored(const World& world, const Config& config, std::string* log = nullptr)
      : Rig(world, config, {{"w", {4}}}, {.log = [log](LogLevel level, std::string_view text) {
              if (log != nullptr && level == LogLevel::warning) log->append(text).append("\n");
            }}) {}

  StepResult step(float gradient, const StepOptions& options = {}) {
    Scope scope = engine.backward(units[0]);
    if (engine.micro_batch()) give(0, gradient);
    scope.close();
    return engine.step(options);
  }
};

/// With a space for each end of a line.
std::string rows_of(const Scratch& folder, const std::string& stem) {
  std::string rows = contents_of(folder / "job" / (stem + ".csv"));
  for (std::size_t at = 0; (at = rows.find("\r\n")) != std::string::npos;) rows.replace(at, 2, " ");
  return rows;
}

/// TFRecord's: CRC-32C, here with the polynomial as it is printed and the bits fed in reverse.
std::uint32_t record_checksum(std::string_view bytes) {
  std::uint32_t crc = 0xFFFFFFFF;
  for (const unsigned char byte : bytes) {
    for (int bit = 0; bit < 8; ++bit)
      crc = (crc << 1) ^ (((crc >> 31) ^ ((byte >> bit) & 1)) * 0x1EDC6F41);
  }
  std::uint32_t reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= ((~crc >> bit) & 1) << (31 - bit);
  return ((reversed >> 15) | (reversed << 17)) + 0xA282EAD8;
}

/// Checks each record's two checksums, and leaves out the wall time that it starts with.
Names events_of(const std::filesystem::path& file) {
  const std::string bytes = contents_of(file);
  const auto word = [&](std::size_t at) {
    std::uint32_t value = 0;
    REQUIRE(bytes.copy(reinterpret_cast<char*>(&value), 4, at) == 4);
    return value;
  };
  Names events;
  for (std::size_t at = 0; at < bytes.size(); at += 16 + word(at)) {
    const std::string event = bytes.substr(at + 12, word(at));
    CHECK(word(at + 8) == record_checksum(bytes.substr(at, 8)));
    CHECK(word(at + 12 + event.size()) == record_checksum(event));
    events.push_back(event.substr(9));
  }
  return events;
}

}  // namespace

TEST_CASE("tensorboard's events have the bytes of PyTorch's SummaryWriter") {
  const Scratch folder;
  std::string name = "Eval/";
  for (int letter = 0; letter < 100; ++letter) name += "é";
  World::run_threads(1, [&](World& world) {
    Monitored job(world, config_for(2, 1000,
                                    {{"train_micro_batch_size_per_gpu", "1000"},
                                     rate(0.5),
                                     monitor("tensorboard", folder.path())}));
    job.engine.record_loss(0.1);
    job.step(3);
    job.engine.record(name, -2.5);
    job.step(INFINITY);
  });
  const Names files = names_in(folder / "job");
  REQUIRE(files.size() == 1);
  CHECK(files[0].starts_with("events.out.tfevents."));
  const Names ours = events_of(folder / "job" / files[0]);
  Names theirs = events_of(ZERORT_SOURCE_DIR "/tests/data/monitors/summary_writer.tfevents");
  theirs[0].resize(theirs[0].find("Event:2") + 7);  // After the version, it names its writer.
  CHECK(ours == theirs);
}

TEST_CASE("the curves are the same on any number of ranks, with idle ones too") {
  const int ranks = GENERATE(1, 2, 4);
  const int stage = GENERATE(0, 3);
  const Scratch folder;
  World::run_threads(ranks, [&](World& world) {
    Monitored job(world, config_for(stage, 3, {rate(0.25), monitor("csv_monitor", folder.path())}));
    while (job.engine.progress().steps < 2) {
      const std::optional<std::int64_t> number = job.engine.micro_batch();
      job.engine.record_loss(number ? static_cast<double>(*number) : 1000);
      job.engine.record_loss(0.5);
      if (number) job.engine.record("data/number", static_cast<double>(*number));
      job.step(number < 3 ? 1.5 : 3);
    }
    if (world.rank() == 0) job.engine.record("at the end", 7);
  });
  CHECK(rows_of(folder, "Train_Samples_train_loss") == "step,train_loss 0,1.5 3,4.5 ");
  CHECK(rows_of(folder, "Train_Samples_grad_norm") == "step,grad_norm 0,3 3,6 ");
  CHECK(rows_of(folder, "Train_Samples_lr") == "step,lr 3,0.25 6,0.25 ");
  CHECK(rows_of(folder, "data_number") == "step,number 0,1 3,4 ");
  CHECK(rows_of(folder, "at_the_end") == "step,at the end 6,7 ");
  CHECK(names_in(folder / "job").size() == 5);
}

TEST_CASE("a loss that is summed over tokens is drawn as the mean of a token") {
  const Scratch folder;
  World::run_threads(2, [&](World& world) {
    Monitored job(world, config_for(2, 2,
                                    {{"zerort.reduction.average", "tokens"},
                                     monitor("csv_monitor", folder.path())}));
    job.engine.record_loss(world.rank() == 0 ? 2 : 18);
    job.step(1, {.tokens = world.rank() == 0 ? 1 : 7});
  });
  CHECK(rows_of(folder, "Train_Samples_train_loss") == "step,train_loss 0,2.5 ");
}

TEST_CASE("the monitors get the next rate, the loss scale and the times") {
  const Scratch folder;
  World::run_threads(1, [&](World& world) {
    Monitored job(
        world,
        config_for(1, 1,
                   {kFp32,
                    {"fp16", R"({"enabled": true, "initial_scale_power": 4, "hysteresis": 1})"},
                    {"wall_clock_breakdown", "true"},
                    monitor("csv_monitor", folder.path())}));
    job.step(16);
    job.engine.set_learning_rate(0.125);
    job.step(INFINITY);
  });
  CHECK(rows_of(folder, "Train_Samples_lr") == "step,lr 1,1 2,0.125 ");
  CHECK(rows_of(folder, "Train_Samples_loss_scale") == "step,loss_scale 1,16 2,8 ");
  CHECK(rows_of(folder, "Train_Samples_grad_norm") == "step,grad_norm 0,2 1,inf ");
  const std::string times = rows_of(folder, "Train_Samples_elapsed_time_ms_step");
  CHECK(std::stod(times.substr(times.find(" 2,") + 3)) > 0);
}

TEST_CASE("curves go on after a failed step, a step with no data and a resumed run") {
  const Scratch folder;
  const Config config = config_for(2, 2, {monitor("csv_monitor", folder.path())});
  World::run_threads(2, [&](World& world) {
    Monitored job(world, config);
    job.step(1);
    if (world.rank() == 1) job.engine.fail_step("bad data");
    error_of<InputError>([&] { job.step(9); });
    job.engine.skip_micro_batch();
    job.step(9);
    job.step(2);
    Checkpoints(job.engine, folder / "job").save();
  });
  World::run_threads(1, [&](World& world) {
    Monitored job(world, config);
    load_checkpoint(job.engine, folder / "job");
    job.step(3);
    job.step(3);
  });
  CHECK(rows_of(folder, "Train_Samples_grad_norm") == "step,grad_norm 0,2 4,4 step,grad_norm 6,6 ");
}

TEST_CASE("a scalar's name stays text in a spreadsheet, and its file stays in the folder") {
  const Scratch folder;
  World::run_threads(1, [&](World& world) {
    Monitored job(world, config_for(0, 1, {monitor("csv_monitor", folder.path())}));
    for (const char* name :
         {"=1+1", "x/@A1", "a,\"b\"", "a;-1", "＝2", "../up", "/root", "a/b", "a_b"}) {
      job.engine.record(name, 1);
    }
  });
  CHECK(names_in(folder.path()) == Names{"job"});
  CHECK(names_in(folder / "job").size() == 9);
  CHECK(rows_of(folder, "=1+1") == "step,'=1+1 0,1 ");
  CHECK(rows_of(folder, "x_@A1") == "step,'@A1 0,1 ");
  CHECK(rows_of(folder, "a,\"b\"") == R"(step,"a,""b""" 0,1 )");
  CHECK(rows_of(folder, "a;-1") == "step,a;'-1 0,1 ");
  CHECK(rows_of(folder, "＝2") == "step,'＝2 0,1 ");
  CHECK(rows_of(folder, ".._up") == "step,up 0,1 ");
  CHECK(rows_of(folder, "_root") == "step,root 0,1 ");
  CHECK(rows_of(folder, "a_b") == "step,b 0,1 ");
  CHECK(rows_of(folder, "a_b-2") == "step,a_b 0,1 ");
}

TEST_CASE("a bad name for a scalar is refused, with the monitors on or off") {
  const auto [name, cause] =
      GENERATE(table<std::string, std::string>({{"", "1 to 240 bytes"},
                                                {std::string(241, 'x'), "1 to 240 bytes"},
                                                {"a\nb", "control character"},
                                                {"caf\xE9", "not UTF-8"},
                                                {"Train/Samples/train_loss", "record_loss()"}}));
  const auto errors = on_ranks(1, [&, &bad = name](World& world) {
    Monitored job(world, config_for(0, 1));
    return error_of<InputError>([&] { job.engine.record(bad, 1); });
  });
  CHECK_HAS(errors[0], cause);
}

TEST_CASE("a job_name that leads out of output_path is refused") {
  const Scratch folder;
  const std::string block = GENERATE("tensorboard", "csv_monitor");
  for (const std::string& name : Names{"..", "a/../../b", folder / "elsewhere"}) {
    const Config config =
        config_for(0, 1, {monitor(block, folder / "out"), {block + ".job_name", '"' + name + '"'}});
    CHECK_HAS(error_of<InputError>([&] {
                on_ranks(2, [&](World& world) { return Monitored(world, config).size(0); });
              }),
              "it must name a folder within " + block + ".output_path");
  }
  CHECK(names_in(folder.path()).empty());
}

TEST_CASE("rank 0's config says whether the ranks are monitored") {
  const Scratch folder;
  const int asking = GENERATE(0, 1);
  const auto on = on_ranks(2, [&](World& world) {
    Monitored job(
        world,
        config_for(2, 2,
                   world.rank() == asking ? Keys{monitor("csv_monitor", folder.path())} : Keys{}));
    job.engine.record_loss(world.rank());
    job.step(1);
    return job.engine.monitoring() ? 1 : 0;
  });
  CHECK(on == std::vector<int>(2, asking == 0));
  CHECK(rows_of(folder, "Train_Samples_train_loss") ==
        (asking == 0 ? "step,train_loss 0,0.5 " : ""));
}

TEST_CASE("two live jobs with one name do not mix their curves") {
  const Scratch folder;
  const Config config = config_for(0, 1, {monitor("csv_monitor", folder.path())});
  std::string log;
  World::run_threads(1, [&](World& world) {
    Monitored first(world, config);
    Monitored second(world, config, &log);
    first.step(1);
    second.step(2);
  });
  CHECK(rows_of(folder, "Train_Samples_grad_norm") == "step,grad_norm 0,2 ");
  CHECK(rows_of(folder, "job-2/Train_Samples_grad_norm") == "step,grad_norm 0,4 ");
  CHECK_HAS(log, "job/job-2, because another engine");
}

TEST_CASE("what a monitor cannot write costs a warning, and neither the run nor other curves") {
  const Scratch folder;
  set_contents(folder / "file", "kept");
  std::filesystem::create_directory(folder / "job");
  std::filesystem::create_symlink(folder / "file", folder / "job/Train_Samples_grad_norm.csv");
  std::string log;
  World::run_threads(2, [&](World& world) {
    Monitored job(
        world,
        config_for(
            2, 2, {monitor("csv_monitor", folder.path()), monitor("tensorboard", folder / "file")}),
        &log);
    for (int step = 0; step < 3; ++step) job.step(1);
  });
  CHECK_HAS(log,
            "tensorboard is off, because of tensorboard.output_path or job_name: cannot create");
  CHECK_HAS(log, "csv_monitor has lost points of 2 step(s) so far: cannot write");
  CHECK(log.find("3 step(s)") == std::string::npos);
  CHECK(contents_of(folder / "file") == "kept");
  CHECK(rows_of(folder, "Train_Samples_lr") == "step,lr 2,1 4,1 6,1 ");
}

}  // namespace zerort::test
