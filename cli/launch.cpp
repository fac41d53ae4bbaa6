#include "cli/commands.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "base/fail.hpp"
#include "comm/transports/shm/lifeline.hpp"
#include "comm/transports/shm/segment.hpp"
#include "comm/transports/stopwatch.hpp"
#include "comm/world/environment.hpp"
#include "comm/world/launch_variables.hpp"

namespace zerort::cli {
namespace {

/// After a rank fails, the others get this long to notice and say why, and then as long again
/// between SIGTERM and SIGKILL.
constexpr std::chrono::seconds kGrace{2};

/// Among srun's tasks, if each of those stands for a host.
std::optional<Position> position_among_nodes() {
  std::optional<Position> task = position_by_slurm();
  const int nodes = task ? number_in("SLURM_STEP_NUM_NODES").value_or(task->size) : 0;
  if (!task || nodes == task->size) return task;
  if (nodes > 1) {
    fail(
        "srun has started {} tasks on {} nodes; give it --ntasks-per-node 1, or give each "
        "launcher --nnodes 1 for a job of its own",
        task->size, nodes);
  }
  // Such as the shell of `srun -n 8 --pty bash`, whose other tasks will never come.
  fmt::print(stderr, "zerort launch: this is a job of its own, apart from srun's other tasks\n");
  return std::nullopt;
}

/// This launcher's place among the job's launchers.
Position position_of_host(const LaunchArguments& arguments) {
  // `--nnodes 1` lets each of srun's tasks run a job of its own.
  const std::optional<Position> task = arguments.hosts == 1 ? std::nullopt : position_among_nodes();
  Position host = task.value_or(Position{.meeting = {"", kDefaultMeetingPort}});
  if (!arguments.host_number && arguments.hosts.value_or(host.size) != host.size) {
    fail("--nnodes is {}, so --node-rank must say which host this is", *arguments.hosts);
  }
  host.size = arguments.hosts.value_or(host.size);
  host.rank = arguments.host_number.value_or(host.rank);
  if (arguments.master_address) check_host("--master-addr", *arguments.master_address);
  host.meeting = {arguments.master_address.value_or(host.meeting.host),
                  arguments.master_port.value_or(host.meeting.port)};
  host.meeting = chosen_meeting().value_or(host.meeting);
  host.job = arguments.job_name.value_or(host.job);
  if (host.rank >= host.size) fail("--node-rank is {}, but --nnodes is {}", host.rank, host.size);
  if (host.size > 1 && host.meeting.host.empty()) {
    fail("--nnodes is {}, so --master-addr must name host 0", host.size);
  }
  return host;
}

/// A job's processes on this host, from their start to the last one's end. They are counted from 0
/// here, and named by their rank in the job.
class Processes {
 public:
  Processes(int ranks, Position host)
      : host_(std::move(host)),
        segment_(Segment::create(ranks)),
        address_(format_address(segment_->address())) {
    hold_lifeline(*segment_);
    for (int rank = 0; rank < ranks; ++rank) segment_->member(rank).job_rank = job_rank(rank);
    sigemptyset(&awaited_);
    for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
      sigaddset(&awaited_, number);
    }
    std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, there would be no statuses to wait for.
    sigprocmask(SIG_BLOCK, &awaited_, &original_mask_);
  }

  ~Processes() {
    signal_all(SIGKILL);
    for (const pid_t process : processes_) {
      if (process != 0) waitpid(process, nullptr, 0);
    }
  }

  void start(int rank, const std::vector<std::string>& command) {
    // The pipe closes when exec succeeds, and carries errno when it does not.
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) fail_errno("cannot start a rank");
    const pid_t launcher = getpid();
    const pid_t process = fork();
    if (process < 0) fail_errno("cannot start a rank");
    if (process == 0) {
      become_rank(rank, launcher, command);
      const int code = errno;
      _exit(write(ends[1], &code, sizeof code) < 0 ? 126 : 127);
    }
    processes_.push_back(process);
    close(ends[1]);
    int code = 0;
    const bool failed = read(ends[0], &code, sizeof code) == sizeof code;
    close(ends[0]);
    if (failed) fail("cannot run {}: {}", command.front(), std::strerror(code));
  }

  int wait() {
    while (std::any_of(processes_.begin(), processes_.end(), [](pid_t id) { return id != 0; })) {
      const timespec tick{0, 100'000'000};
      siginfo_t cause{};
      const int number = sigtimedwait(&awaited_, &cause, &tick);
      // A terminal sends its Ctrl-C to the ranks too, but its hang-up only to the session's leader.
      const bool ranks_have_it = cause.si_code == SI_KERNEL && number != SIGHUP;
      if (number > 0 && number != SIGCHLD && !ranks_have_it) signal_all(number);
      reap();
      end_stragglers();
    }
    return own_failure_.value_or(first_failure_.value_or(0));
  }

 private:
  int job_rank(int rank) const { return host_.rank * segment_->members() + rank; }

  /// Returns only if it fails.
  void become_rank(int rank, pid_t launcher, const std::vector<std::string>& command) const {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != launcher) return;
    sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
    fcntl(segment_->descriptor(), F_SETFD, 0);
    setenv(kRankVariable, std::to_string(job_rank(rank)).c_str(), 1);
    setenv(kSizeVariable, std::to_string(host_.size * segment_->members()).c_str(), 1);
    if (host_.size > 1) {
      setenv(kMeetingVariable, host_.meeting.text().c_str(), 1);
      setenv(kJobVariable, host_.job.c_str(), 1);
    }
    setenv(kSegmentVariable, address_.c_str(), 1);
    std::vector<char*> arguments(command.size() + 1);
    std::transform(command.begin(), command.end(), arguments.begin(),
                   [](const std::string& word) { return const_cast<char*>(word.c_str()); });
    execvp(arguments.front(), arguments.data());
  }

  void reap() {
    for (int rank = 0; rank < std::ssize(processes_); ++rank) {
      int status = 0;
      if (processes_[rank] == 0 || waitpid(processes_[rank], &status, WNOHANG) <= 0) continue;
      processes_[rank] = 0;
      Member& member = segment_->member(rank);
      // Its peers could not tell by themselves that a rank ended before it ever joined.
      if (member.state != Member::State::left) member.state = Member::State::died;
      if (status != 0) record_failure(rank, status, member.failed_by_peer);
    }
  }

  void record_failure(int rank, int status, bool by_peer) {
    const int code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    if (!first_failure_) {
      first_failure_ = code;
      since_failure_ = {};
    }
    if (by_peer || own_failure_ || next_signal_ != SIGTERM) return;
    own_failure_ = code;
    const std::string how =
        WIFSIGNALED(status) ? fmt::format("was ended by a signal ({})", strsignal(WTERMSIG(status)))
                            : fmt::format("exited with status {}", code);
    fmt::print(stderr, "zerort launch: rank {} {}\n", job_rank(rank), how);
  }

  void end_stragglers() {
    if (!first_failure_ || since_failure_.elapsed() < deadline_) return;
    signal_all(next_signal_);
    next_signal_ = SIGKILL;
    deadline_ += kGrace;
  }

  /// The process that has joined the job as this rank, or 0. A wrapper's child is not our own.
  pid_t joined_as(int rank) const { return std::max(segment_->claimant(rank).value_or(0), 0); }

  /// A wrapper is left to wait for its rank, which may have a checkpoint to save.
  void signal_all(int number) const {
    for (int rank = 0; rank < std::ssize(processes_); ++rank) {
      const pid_t joined = joined_as(rank);
      if (joined != 0) kill(joined, number);
      if (processes_[rank] != 0 && (joined == 0 || number == SIGKILL))
        kill(processes_[rank], number);
    }
  }

  Position host_;
  std::shared_ptr<Segment> segment_;
  std::string address_;
  sigset_t awaited_{};
  sigset_t original_mask_{};
  std::vector<pid_t> processes_;  // By rank; 0 once it has ended.
  std::optional<int> first_failure_;
  std::optional<int> own_failure_;  // The first that no other rank caused.
  Stopwatch since_failure_;
  Seconds deadline_ = kGrace;
  int next_signal_ = SIGTERM;
};

}  // namespace

int launch(const LaunchArguments& arguments, const std::vector<std::string>& command) {
  if (command.empty()) fail("launch needs a program to run");
  Processes job(arguments.ranks, position_of_host(arguments));
  for (int rank = 0; rank < arguments.ranks; ++rank) job.start(rank, command);
  return job.wait();
}

}  // namespace zerort::cli
