#include "runtime/checkpoint/directory.hpp"

#include "tests/support/check.hpp"
#include "tests/support/scratch.hpp"

using namespace zerort;
using namespace zerort::checkpoint;
using namespace zerort::test;

namespace {

using Names = std::vector<std::string>;

void leave_checkpoint(const std::filesystem::path& path, const std::string& manifest) {
  std::filesystem::create_directory(path);
  set_contents(path / "manifest.json", manifest);
}

std::string newest_in(const Scratch& scratch) {
  return contents_of(require_checkpoint(scratch.path()) / "manifest.json");
}

}  // namespace

TEST_CASE("the newest complete checkpoint is found by its step") {
  const Scratch scratch;
  CHECK_FALSE(find_checkpoint(scratch.path()));
  CHECK_FALSE(find_checkpoint(scratch / "absent"));
  CHECK_HAS(error_of<InputError>([&] { newest_in(scratch); }), "no complete checkpoint in");

  Draft(scratch.path(), 100'000'000).commit("newest");
  Draft(scratch.path(), 99'999'999).commit("older");
  leave_checkpoint(scratch / "step-100000001.partial", "not yet renamed");
  leave_checkpoint(scratch / "step-100000002.backup", "the user's");
  std::filesystem::create_directory(scratch / "step-100000003");
  CHECK(newest_in(scratch) == "newest");
  CHECK(find_checkpoint(scratch / "step-99999999") == scratch / "step-99999999");
}

TEST_CASE("a checkpoint without its manifest does not pass for an empty directory") {
  const Scratch scratch;
  set_contents(scratch / "rank-00000.safetensors", "");
  CHECK_HAS(error_of<InputError>([&] { find_checkpoint(scratch.path()); }), "no manifest.json");
}

TEST_CASE("a step that has lost its manifest is an error, unless a later one is complete") {
  const Scratch scratch;
  const auto search = [&] {
    return error_of<InputError>([&] { find_checkpoint(scratch.path()); });
  };
  std::filesystem::create_directory(scratch / "step-00000005");
  set_contents(scratch / "step-00000005/rank-00001.safetensors", "");
  CHECK_HAS(search(), "step-00000005 is not a complete checkpoint");
  Draft(scratch.path(), 4).commit("older");
  CHECK_HAS(search(), "step-00000005 is not a complete checkpoint");
  Draft(scratch.path(), 6).commit("newer");
  CHECK(newest_in(scratch) == "newer");
}

TEST_CASE("saving a step again leaves a complete checkpoint wherever it is cut short") {
  const Scratch scratch;
  std::string expected = "first";
  SECTION("before the first rename") {
    leave_checkpoint(scratch / "step-00000005", "first");
    leave_checkpoint(scratch / "step-00000005.partial", "second");
  }
  SECTION("between the renames") {
    leave_checkpoint(scratch / "step-00000005.replaced", "first");
    leave_checkpoint(scratch / "step-00000005.partial", "second");
  }
  SECTION("after them") {
    leave_checkpoint(scratch / "step-00000005.replaced", "first");
    leave_checkpoint(scratch / "step-00000005", expected = "second");
  }
  CHECK(newest_in(scratch) == expected);
  {
    const Draft abandoned(scratch.path(), 6);
  }
  CHECK(newest_in(scratch) == expected);
  CHECK(names_in(scratch.path()) == Names{"step-00000005"});
  Draft again(scratch.path(), 5);
  again.commit("third");
  again.tidy_up(0);
  CHECK(newest_in(scratch) == "third");
  CHECK(names_in(scratch.path()) == Names{"step-00000005"});
}

TEST_CASE("keeping the last few spares later steps and the user's own files") {
  const Scratch scratch;
  for (const int step : {1, 2, 3, 9}) Draft(scratch.path(), step).commit("");
  leave_checkpoint(scratch / "step-1", "");
  leave_checkpoint(scratch / "best", "");
  Draft draft(scratch.path(), 4);
  draft.commit("");
  draft.tidy_up(2);
  CHECK(names_in(scratch.path()) ==
        Names{"best", "step-00000003", "step-00000004", "step-00000009", "step-1"});
}

TEST_CASE("a second save does not disturb one that is in progress") {
  const Scratch scratch;
  Draft first(scratch.path(), 1);
  CHECK_HAS(error_of([&] { Draft(scratch.path(), 2); }), "another save is writing to");
  first.commit("first");
  CHECK(newest_in(scratch) == "first");
}
