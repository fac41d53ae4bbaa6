#include "device/disk.hpp"

#include <liburing.h>

#include <algorithm>
#include <utility>

#include "base/fail.hpp"

namespace zerort {
namespace {

constexpr std::size_t kRingEntries = 64;

std::shared_ptr<io_uring> open_ring() {
  auto ring = std::make_unique<io_uring>();
  if (io_uring_queue_init(kRingEntries, ring.get(), 0) != 0) return nullptr;
  return {ring.release(), [](io_uring* opened) {
            io_uring_queue_exit(opened);
            delete opened;
          }};
}

}  // namespace

SharedFile Disk::create(const std::filesystem::path& directory, std::int64_t bytes) {
  if (!worker_) {
    ring_ = open_ring();
    worker_ = std::make_unique<Worker>("zerort disk");
  }
  return std::make_shared<ScratchFile>(directory, bytes);
}

Disk::Ticket Disk::submit(std::vector<Transfer> batch, std::function<void()> wait_for_memory) {
  for (const auto& [file, pages] : batch)
    (pages.to_file ? traffic_.written : traffic_.read) += std::ssize(pages.memory);
  if (!worker_ || batch.empty()) return 0;
  worker_->push([this, batch = std::move(batch), first = std::move(wait_for_memory)]() mutable {
    try {
      if (first) first();
    } catch (const Error&) {
      return;  // The device has failed for good, and says so itself.
    }
    attempt([&] { run(batch); });
  });
  return worker_->ticket();
}

void Disk::wait(Ticket ticket) const {
  if (ticket > 0) worker_->wait_for(ticket);
}

void Disk::drain() const {
  if (worker_) wait(worker_->ticket());
}

void Disk::in_turn(const std::function<void()>& work) {
  drain();
  attempt(work);
}

void Disk::shut_down() noexcept { worker_.reset(); }

std::exception_ptr Disk::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Disk::check() const {
  if (const std::exception_ptr error = failure()) std::rethrow_exception(error);
}

void Disk::attempt(const std::function<void()>& work) {
  if (failure()) return;
  try {
    work();
  } catch (const std::exception& error) {
    const std::lock_guard lock(mutex_);
    failure_ = std::make_exception_ptr(
        Error(fmt::format("{}. The state on disk can no longer be trusted, so this engine neither "
                          "trains nor saves; start a new one from the last checkpoint",
                          error.what())));
  }
}

// Plain calls do what the ring has left: all of it where there is none, and otherwise the rest of a
// short transfer, or one that failed, whose cause they then report.
void Disk::run(std::span<Transfer> batch) {
  for (std::size_t done = 0; ring_ && done < batch.size(); done += kRingEntries)
    run_on_ring(batch.subspan(done, std::min(kRingEntries, batch.size() - done)));
  for (const auto& [file, pages] : batch) file->transfer(pages);
}

void Disk::run_on_ring(std::span<Transfer> transfers) {
  for (auto& [file, pages] : transfers) {
    io_uring_sqe* request = io_uring_get_sqe(ring_.get());
    io_uring_prep_rw(pages.to_file ? IORING_OP_WRITE : IORING_OP_READ, request, file->descriptor(),
                     pages.memory.data(), pages.memory.size(), pages.offset);
    io_uring_sqe_set_data(request, &pages);
  }
  const int submitted = io_uring_submit(ring_.get());
  for (int completed = 0; completed < submitted;) {
    io_uring_cqe* result = nullptr;
    const int code = -io_uring_wait_cqe(ring_.get(), &result);
    if (code == EINTR) continue;
    if (code != 0) fail<Error>("io_uring failed: {}", std::generic_category().message(code));
    Pages& pages = *static_cast<Pages*>(io_uring_cqe_get_data(result));
    const int bytes = std::max(result->res, 0);
    pages = {pages.offset + bytes, pages.memory.subspan(bytes), pages.to_file};
    io_uring_cqe_seen(ring_.get(), result);
    ++completed;
  }
  // It would start the others with the next batch.
  if (submitted != std::ssize(transfers)) ring_.reset();
}

}  // namespace zerort
