#include "comm/transports/mpi/mpi_network.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "comm/cpu/loops.hpp"
#include "device/cpu/parallel.hpp"

namespace zerort {
namespace {

/// MPI has no 16-bit floats, so it is lent an addition for them.
template <DType Type>
void add_for_mpi(void* terms, void* totals, int* count, MPI_Datatype* /*datatype*/) {
  const StrictFloats strict;
  const void* source = terms;
  cpu::accumulate({&source, 1}, Type, {.values = totals, .type = Type, .replace = false}, 0,
                  *count);
}

struct MpiGroup {
  ~MpiGroup() {
    if (mpi_has_ended()) return;
    if (communicator != MPI_COMM_NULL) MPI_Comm_free(&communicator);
    for (MPI_Op& addition : std::span(additions).subspan(1)) MPI_Op_free(&addition);
  }

  MPI_Comm communicator = MPI_COMM_NULL;
  MPI_Op additions[3] = {MPI_SUM};  // By DType.
};

/// Keeps a thread that polls in the background out of MPI once the program starts to finalise it,
/// which MPI_Finalized() tells only when that is over.
struct FinalizeGuard {
  static std::shared_ptr<FinalizeGuard> attach() {
    using Shared = std::shared_ptr<FinalizeGuard>;
    // The first thing that MPI_Finalize() does is to delete MPI_COMM_SELF's attributes.
    const auto on_finalize = [](MPI_Comm, int /*key*/, void* attribute, void* /*extra*/) {
      const std::unique_ptr<Shared> guard(static_cast<Shared*>(attribute));
      const std::lock_guard lock((*guard)->mutex);
      (*guard)->finalizing = true;
      return MPI_SUCCESS;
    };
    auto guard = std::make_shared<FinalizeGuard>();
    int key = 0;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, nullptr),
              "MPI_Comm_create_keyval");
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, new Shared(guard)), "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&key);
    return guard;
  }

  std::mutex mutex;
  bool finalizing = false;
};

class MpiNetwork final : public Network {
 public:
  explicit MpiNetwork(MPI_Comm communicator) : communicator_(communicator) {}

  std::unique_ptr<Transfers> open(std::vector<std::shared_ptr<void>> memory) override {
    return std::make_unique<MpiTransfers>(communicator_, std::move(memory));
  }

  std::optional<int> poll(std::span<std::byte> message, int tag) override {
    const std::lock_guard lock(guard_->mutex);
    if (guard_->finalizing) return std::nullopt;
    int arrived = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag, communicator_, &arrived, &status), "MPI_Iprobe");
    if (arrived == 0) return std::nullopt;
    check_mpi(MPI_Recv(message.data(), static_cast<int>(message.size()), MPI_BYTE,
                       status.MPI_SOURCE, tag, communicator_, MPI_STATUS_IGNORE),
              "MPI_Recv");
    return status.MPI_SOURCE;
  }

  int tags() const override {
    int* largest = nullptr;
    int found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest), &found);
    return found != 0 ? *largest : 32767;
  }

  bool closed() const override { return mpi_has_ended(); }

  NativeSum native_sum(std::span<const int> ranks) override {
    const auto group = std::make_shared<MpiGroup>();
    MPI_Op_create(add_for_mpi<DType::bf16>, /*commute=*/1, &group->additions[1]);
    MPI_Op_create(add_for_mpi<DType::f16>, /*commute=*/1, &group->additions[2]);
    MPI_Group job = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    MPI_Comm_group(communicator_, &job);
    MPI_Group_incl(job, static_cast<int>(ranks.size()), ranks.data(), &members);
    // Some MPIs send under this tag on the parent, so it is one that no group has.
    const int code = MPI_Comm_create_group(communicator_, members, tags(), &group->communicator);
    MPI_Group_free(&members);
    MPI_Group_free(&job);
    check_mpi(code, "MPI_Comm_create_group");
    return [group](const void* terms, void* result, DType type, std::int64_t count,
                   Transfers& transfers) {
      check_mpi(
          MPI_Ireduce_scatter_block(terms, result, static_cast<int>(count),
                                    type == DType::f32 ? MPI_FLOAT : MPI_UINT16_T,
                                    group->additions[static_cast<int>(type)], group->communicator,
                                    static_cast<MpiTransfers&>(transfers).add()),
          "MPI_Ireduce_scatter_block");
    };
  }

 private:
  MPI_Comm communicator_;
  std::shared_ptr<FinalizeGuard> guard_ = FinalizeGuard::attach();
};

}  // namespace

void check_mpi(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(code, text, &length);
  fail<CommunicationError>("{} failed: {}", call, std::string_view(text, length));
}

bool mpi_has_ended() {
  int ended = 0;
  MPI_Finalized(&ended);
  return ended != 0;
}

std::shared_ptr<Network> mpi_network(MPI_Comm communicator) {
  return std::make_shared<MpiNetwork>(communicator);
}

MpiTransfers::~MpiTransfers() {
  if (requests_.empty() || mpi_has_ended()) return;
  bool in_use = false;
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i] == MPI_REQUEST_NULL) continue;
    const auto [peer, incoming] = peers_[i];
    if (incoming) MPI_Cancel(&requests_[i]);
    int done = 0;
    MPI_Test(&requests_[i], &done, MPI_STATUS_IGNORE);
    if (done == 0 && peer != MPI_PROC_NULL) MPI_Request_free(&requests_[i]);
    in_use = in_use || done == 0;
  }
  if (in_use) new (std::nothrow) std::vector(std::move(memory_));
}

void MpiTransfers::send(const void* data, std::int64_t bytes, Address to) {
  check_mpi(MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, to.rank, to.tag, communicator_,
                      add(to.rank)),
            "MPI_Isend");
}

void MpiTransfers::receive(void* data, std::int64_t bytes, int from, int tag) {
  check_mpi(
      MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, from, tag, communicator_, add(from, true)),
      "MPI_Irecv");
}

// Not MPI_Testall(), which would leave the finished requests among those that are awaited.
bool MpiTransfers::test() {
  if (requests_.empty()) return true;
  finished_.resize(requests_.size());
  int count = 0;
  check_mpi(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                         finished_.data(), MPI_STATUSES_IGNORE),
            "MPI_Testsome");
  if (std::ranges::count(requests_, MPI_REQUEST_NULL) < std::ssize(requests_)) return false;
  requests_.clear();
  peers_.clear();
  return true;
}

std::set<int> MpiTransfers::awaited() const {
  std::set<int> ranks;
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i] != MPI_REQUEST_NULL && peers_[i].first != MPI_PROC_NULL)
      ranks.insert(peers_[i].first);
  }
  return ranks;
}

MPI_Request* MpiTransfers::add(int peer, bool incoming) {
  peers_.emplace_back(peer, incoming);
  return &requests_.emplace_back(MPI_REQUEST_NULL);
}

}  // namespace zerort
