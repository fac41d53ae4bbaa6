// NcclLinks against a stand-in that keeps the rules of a non-blocking communicator.
#include "comm/cuda/nccl_links.hpp"

#include <semaphore>

#include "tests/cuda/mirror.hpp"

namespace zerort::test {
namespace {

struct FakeNccl {
  static FakeNccl& get() {
    static FakeNccl fake;
    return fake;
  }

  static ncclResult_t note(const std::string& call) {
    get().calls += (get().polls_left > 0 && call != "abort" ? "TOO EARLY:" : "") + call + " ";
    return call == get().refused ? ncclInvalidArgument : ncclSuccess;
  }
  static ncclResult_t start(const std::string& call) {
    note(call);
    get().polls_left = get().polls_for_call;
    return ncclInProgress;
  }

  static NcclLibrary library() {
    get() = {};
    return {.get_error_string = [](ncclResult_t) { return "it went wrong"; },
            .get_last_error = [](ncclComm_t) { return "in detail"; },
            .get_unique_id = [](ncclUniqueId*) { return note("id"); },
            .init_rank_config =
                [](ncclComm_t* comm, int, ncclUniqueId, int, ncclConfig_t* config) {
                  *comm = reinterpret_cast<ncclComm_t>(&get());
                  return start(config->blocking == 0 ? "init" : "blocking-init");
                },
            .get_async_error =
                [](ncclComm_t, ncclResult_t* state) {
                  *state = --get().polls_left > 0 ? ncclInProgress : get().outcome;
                  return ncclSuccess;
                },
            .finalize = [](ncclComm_t) { return start("finalize"); },
            .destroy = [](ncclComm_t) { return note("destroy"); },
            .abort = [](ncclComm_t) { return note("abort"); },
            .group_start = [] { return note("("); },
            .group_end = [] { return get().refused.empty() ? start(")") : note(")"); },
            .send = [](auto, auto, auto, auto, auto, auto) { return note("send"); },
            .receive = [](auto, auto, auto, auto, auto, auto) { return note("receive"); },
            .broadcast = [](auto, auto, auto, auto, auto, auto, auto) { return note("broadcast"); },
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

  std::string calls;
  std::string refused;
  int polls_for_call = 3;
  int polls_left = 0;
  ncclResult_t outcome = ncclSuccess;
};

constexpr Transfer kTransfers[] = {{Transfer::Kind::send, 0, nullptr, 1},
                                   {Transfer::Kind::receive, 0, nullptr, 1},
                                   {Transfer::Kind::broadcast, 0, nullptr, 1}};

std::unique_ptr<NcclLinks> fake_links(const World& world) {
  return std::make_unique<NcclLinks>(FakeNccl::library(), 0, WorldState::of(world).transport);
}

}  // namespace

TEST_CASE("every call into NCCL is over before the next and before returning") {
  auto links = fake_links(World::from_environment());
  links->transfer(kTransfers, {});
  CHECK(FakeNccl::get().polls_left == 0);
  links->reduce({.type = DType::f16, .op = NativeReduce::Op::average}, {});
  CHECK(FakeNccl::get().polls_left == 0);
  links->reduce({.type = DType::bf16, .op = NativeReduce::Op::premultiplied_sum, .factor = 0.25},
                {});
  links.reset();
  CHECK(FakeNccl::get().calls ==
        "id init ( send receive broadcast ) reduce:6:4 times:0.250000 reduce:9:77 destroy-op "
        "finalize destroy ");
}

TEST_CASE("a refused transfer closes its group") {
  const auto links = fake_links(World::from_environment());
  FakeNccl::get().refused = "send";
  CHECK_HAS(error_of<CommunicationError>([&] { links->transfer(kTransfers, {}); }),
            "failed: it went wrong: in detail");
  CHECK(FakeNccl::get().calls == "id init ( send ) ");
}

TEST_CASE("a call that NCCL never finishes ends at the deadline and is aborted once") {
  World world = World::from_environment();
  auto links = fake_links(world);
  world.set_timeout(std::chrono::milliseconds(20));
  FakeNccl::get().polls_for_call = INT_MAX;
  CHECK_HAS(error_of<CommunicationError>([&] { links->transfer(kTransfers, {}); }),
            "did not finish within 0.02 s");
  links->abort();
  CHECK_HAS(error_of<CommunicationError>([&] { links->transfer(kTransfers, {}); }), "aborted");
  links.reset();
  CHECK(FakeNccl::get().calls == "id init ( send receive broadcast ) abort ");
}

TEST_CASE("a communicator that does not finalize is aborted and not destroyed") {
  const World world = World::from_environment();
  auto links = std::make_unique<NcclLinks>(FakeNccl::library(), 0, WorldState::of(world).transport,
                                           Seconds(0.5));
  FakeNccl::get().polls_for_call = INT_MAX;
  links.reset();
  CHECK(FakeNccl::get().calls == "id init finalize abort ");
}

TEST_CASE("a destroy or an abort that hangs is left behind") {
  static std::binary_semaphore unstuck(0);
  static std::binary_semaphore returned(0);
  const bool aborts = GENERATE(false, true);
  NcclLibrary nccl = FakeNccl::library();
  (aborts ? nccl.abort : nccl.destroy) = [](ncclComm_t) {
    std::ignore = unstuck.try_acquire_for(std::chrono::seconds(20));
    returned.release();
    return ncclSuccess;
  };
  const World world = World::from_environment();
  {
    NcclLinks links(nccl, 0, WorldState::of(world).transport, Seconds(0.5));
    if (aborts) links.abort();
  }
  REQUIRE(!returned.try_acquire());
  CHECK(FakeNccl::get().calls == (aborts ? "id init " : "id init finalize "));
  unstuck.release();
  CHECK(returned.try_acquire_for(std::chrono::seconds(20)));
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
