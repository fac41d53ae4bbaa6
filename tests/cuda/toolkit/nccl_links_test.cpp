// NcclLinks against a stand-in that notes each call, and can be made to refuse one or to hang in
// it.
#include "comm/cuda/nccl_links.hpp"

#include <unistd.h>

#include <semaphore>
#include <set>

#include "tests/cuda/mirror.hpp"

namespace zerort::test {
namespace {

struct FakeNccl {
  static FakeNccl& get() {
    static FakeNccl fake;
    return fake;
  }

  static ncclResult_t note(const std::string& call) {
    FakeNccl& fake = get();
    std::unique_lock lock(fake.mutex);
    fake.calls += (fake.polls_left > 0 ? "TOO EARLY:" : "") + call + " ";
    if (call != "id") fake.threads.insert(gettid());
    const bool hangs = call == fake.hangs_in;
    const bool refused = call == fake.refused;
    lock.unlock();
    if (hangs) {
      fake.hanging = true;
      fake.hanging.notify_all();
      fake.hanging.wait(true);
      fake.returned.release();
    }
    return refused ? ncclInvalidArgument : ncclSuccess;
  }
  /// A call that goes on in the background under NCCL_COMM_BLOCKING=0.
  static ncclResult_t start(const std::string& call) {
    const ncclResult_t result = note(call);
    get().polls_left = get().polls_for_call.load();
    return get().polls_left > 0 ? ncclInProgress : result;
  }
  static std::string noted() {
    const std::lock_guard lock(get().mutex);
    return get().calls;
  }
  /// Whether a call was still hanging.
  static bool let_go() {
    if (!get().hanging.exchange(false)) return false;
    get().hanging.notify_all();
    return get().returned.try_acquire_for(std::chrono::seconds(20));
  }

  static NcclLibrary library(const std::string& hangs_in, const std::string& refused) {
    FakeNccl& fake = get();
    const std::lock_guard lock(fake.mutex);
    std::tie(fake.calls, fake.hangs_in, fake.refused) = std::tuple("", hangs_in, refused);
    fake.threads.clear();
    fake.polls_for_call = 0;
    fake.outcome = ncclSuccess;
    return {.get_error_string = [](ncclResult_t) { return "it went wrong"; },
            .get_last_error = [](ncclComm_t) { return "in detail"; },
            .get_unique_id = [](ncclUniqueId*) { return note("id"); },
            .init_rank_config =
                [](ncclComm_t* comm, int, ncclUniqueId, int, ncclConfig_t* config) {
                  *comm = reinterpret_cast<ncclComm_t>(&get());
                  return start(config->blocking == 1 ? "init" : "non-blocking-init");
                },
            .get_async_error =
                [](ncclComm_t, ncclResult_t* state) {
                  *state = --get().polls_left > 0 ? ncclInProgress : get().outcome.load();
                  return ncclSuccess;
                },
            .destroy = [](ncclComm_t) { return note("destroy"); },
            .abort = [](ncclComm_t) { return note("abort"); },
            .group_start = [] { return note("("); },
            .group_end = [] { return start(")"); },
            .send = [](auto, auto, auto, auto, auto, auto) { return note("send"); },
            .receive = [](auto, auto, auto, auto, auto, auto) { return note("receive"); },
            .broadcast = [](auto, auto, auto, auto, auto, auto, auto) { return note("broadcast"); },
            .all_gather =
                [](const void* mine, void* all, auto, auto, auto, auto) {
                  const auto at = static_cast<const char*>(mine) - static_cast<const char*>(all);
                  return note("gather-from:" + std::to_string(at));
                },
            .reduce_scatter =
                [](auto, auto, auto, ncclDataType_t type, ncclRedOp_t op, auto, auto) {
                  return start("reduce:" + std::to_string(type) + ":" + std::to_string(op));
                },
            .create_premultiplied_sum =
                [](ncclRedOp_t* op, void* factor, auto, auto, auto) {
                  *op = static_cast<ncclRedOp_t>(77);
                  return note("times:" + std::to_string(float(*static_cast<BFloat16*>(factor))));
                },
            .destroy_op = [](auto, auto) { return note("destroy-op"); }};
  }

  std::mutex mutex;
  std::string calls;
  std::string hangs_in;
  std::string refused;
  std::set<pid_t> threads;
  std::atomic<bool> hanging = false;
  std::binary_semaphore returned{0};
  std::atomic<int> polls_for_call = 0;
  std::atomic<int> polls_left = 0;
  std::atomic<ncclResult_t> outcome = ncclSuccess;
};

constexpr Transfer kTransfers[] = {{Transfer::Kind::send, 0, nullptr, 1},
                                   {Transfer::Kind::receive, 0, nullptr, 1},
                                   {Transfer::Kind::broadcast, 0, nullptr, 1}};

std::unique_ptr<NcclLinks> fake_links(const World& world, const std::string& hangs_in = "",
                                      const std::string& refused = "") {
  return std::make_unique<NcclLinks>(FakeNccl::library(hangs_in, refused), 0,
                                     WorldState::of(world).transport,
                                     Seconds(hangs_in.empty() ? 20 : 0.5));
}

}  // namespace

TEST_CASE("every call into NCCL is over before the next, and one thread makes them all") {
  auto links = fake_links(World::from_environment());
  FakeNccl::get().polls_for_call = GENERATE(0, 3);
  links->transfer(kTransfers, {});
  CHECK(FakeNccl::get().polls_left == 0);
  links->reduce({.type = DType::f16, .op = NativeReduce::Op::average}, {});
  CHECK(FakeNccl::get().polls_left == 0);
  links->reduce({.type = DType::bf16, .op = NativeReduce::Op::premultiplied_sum, .factor = 0.25},
                {});
  CHECK(FakeNccl::get().threads.size() == 1);
  links.reset();
  CHECK(FakeNccl::noted() ==
        "id init ( send receive broadcast ) reduce:6:4 times:0.250000 reduce:9:77 destroy-op "
        "destroy ");
}

TEST_CASE("an all-gather is in place, from the rank's own shard") {
  const NcclLibrary nccl = FakeNccl::library("", "");
  World::run_threads(3, [&](World& world) {
    NcclLinks links(nccl, 0, WorldState::of(world).transport);
    char whole[300];
    if (world.rank() == 2) links.transfer({{{Transfer::Kind::all_gather, 0, whole, 100}}}, {});
  });
  CHECK_HAS(FakeNccl::noted(), "gather-from:200 ");
}

TEST_CASE("a refused transfer closes its group") {
  const auto links = fake_links(World::from_environment(), "", "send");
  CHECK_HAS(error_of<CommunicationError>([&] { links->transfer(kTransfers, {}); }),
            "failed: it went wrong: in detail");
  CHECK(FakeNccl::noted() == "id init ( send ) ");
}

TEST_CASE("a start that NCCL never finishes ends at the deadline") {
  World world = World::from_environment();
  world.set_timeout(std::chrono::milliseconds(200));
  CHECK_HAS(error_of<CommunicationError>([&] { fake_links(world, "init"); }),
            "the start of NCCL did not finish within 0.2 s");
  FakeNccl::get().hanging.wait(false);
  CHECK(FakeNccl::let_go());
}

TEST_CASE("an abort lets go of a call that waits for peers, and refuses more") {
  auto links = fake_links(World::from_environment(), ")");
  std::jthread watchdog([&] {
    FakeNccl::get().hanging.wait(false);
    links->abort();
  });
  CHECK_HAS(error_of<CommunicationError>([&] { links->transfer(kTransfers, {}); }), "aborted");
  CHECK_HAS(error_of<CommunicationError>([&] { links->transfer(kTransfers, {}); }), "aborted");
  watchdog.join();
  links.reset();
  CHECK(FakeNccl::let_go());
  CHECK(FakeNccl::noted() == "id init ( send receive broadcast ) abort ");
}

TEST_CASE("a destroy or an abort that hangs is left behind") {
  const std::string end = GENERATE("destroy", "abort");
  auto links = fake_links(World::from_environment(), end);
  if (end == "abort") links->abort();
  links.reset();
  FakeNccl::get().hanging.wait(false);
  CHECK(FakeNccl::noted() == "id init " + end + " ");
  CHECK(FakeNccl::let_go());
}

TEST_CASE("an error in NCCL's background is reported") {
  const auto links = fake_links(World::from_environment());
  CHECK(!links->failure());
  FakeNccl::get().outcome = ncclRemoteError;
  CHECK(links->failure() == "it went wrong: in detail");
}

TEST_CASE("the installed NCCL has every function that zerort calls") {
  const NcclLibrary nccl = NcclLibrary::load();
  CHECK(std::string(nccl.get_error_string(ncclSuccess)) == "no error");
}

}  // namespace zerort::test
