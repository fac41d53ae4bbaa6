#include "runtime/reports/monitors/job_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include <utility>

#include "base/fail.hpp"
#include "base/file.hpp"

namespace zerort {
namespace {

/// A link could lead out of the folder, and without O_NONBLOCK a pipe would wait for a reader.
int open_to_append(const std::filesystem::path& file) {
  const int descriptor = ::open(
      file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_errno("cannot write " + file.string());
  return descriptor;
}

/// Returns errno's code, or 0.
int append_or_undo(int descriptor, std::string_view bytes) {
  const off_t size = ::lseek(descriptor, 0, SEEK_END);
  if (size < 0) return errno;
  // Past `ulimit -f`, the system would end the process.
  if (size > soft_limit(RLIMIT_FSIZE) - std::ssize(bytes)) return EFBIG;
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(count));
    } else if (const int code = errno; code != EINTR) {
      [[maybe_unused]] const int undone = ::ftruncate(descriptor, size);
      return code;
    }
  }
  return 0;
}

}  // namespace

JobFolder::JobFolder(const std::filesystem::path& wanted, std::string_view kind)
    : lock_name_(fmt::format(".{}.lock", kind)) {
  std::error_code error;
  // The program may change its working directory later.
  const std::filesystem::path first =
      std::filesystem::absolute(wanted.empty() ? "." : wanted, error);
  for (int job = 1; !error; ++job) {
    displaced_ = job > 1;
    path_ = displaced_ ? first / fmt::format("job-{}", job) : first;
    std::filesystem::create_directories(path_, error);
    if (!error && try_take()) return;
  }
  fail<Error>("cannot create {}: {}", (displaced_ ? path_ : wanted).string(), error.message());
}

JobFolder::~JobFolder() {
  ::unlink((path_ / lock_name_).c_str());
  ::close(lock_);
}

// The lock is on a file, because checkpoints lock their directory, and it may be this one.
bool JobFolder::try_take() {
  lock_ = open_to_append(path_ / lock_name_);
  // Where the file system has no locks, every job takes the folder.
  if (::flock(lock_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
  ::close(std::exchange(lock_, -1));
  return false;
}

void JobFolder::append(const std::string& name, std::string_view bytes) const {
  const std::filesystem::path file = path_ / name;
  const int descriptor = open_to_append(file);
  int code = append_or_undo(descriptor, bytes);
  if (::close(descriptor) != 0 && code == 0) code = errno;  // NFS reports a full disk only here.
  if (code != 0) {
    fail<Error>("cannot write {}: {}", file.string(), std::generic_category().message(code));
  }
}

}  // namespace zerort
