// A program that a test runs, watches and signals.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <string>
#include <thread>
#include <vector>

#include "tests/support/scratch.hpp"

namespace zerort::test {

using Words = std::vector<std::string>;

/// Polls until `holds()`. False if that takes so long that it will never happen.
template <class Condition>
bool eventually(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(120);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

class Child {
 public:
  /// The child leads a process group of its own, as a shell's job does.
  explicit Child(Words command) {
    std::vector<char*> arguments;
    for (std::string& word : command) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, 1, (logs_ / "out").c_str(), O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_addopen(&files, 2, (logs_ / "err").c_str(), O_WRONLY | O_CREAT, 0600);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t defaults;
    sigfillset(&defaults);
    posix_spawnattr_setsigdefault(&attributes, &defaults);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
    const int error =
        posix_spawnp(&pid_, arguments[0], &files, &attributes, arguments.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    if (error != 0) throw std::runtime_error("cannot run " + command[0]);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (code_ < 0 && ::kill(-pid_, SIGKILL) == 0) wait();
  }

  pid_t pid() const { return pid_; }
  std::string out() const { return contents_of(logs_ / "out"); }
  std::string err() const { return contents_of(logs_ / "err"); }

  /// The exit code, or 128 plus the signal that ended it.
  int wait() {
    int status = 0;
    if (code_ < 0 && ::waitpid(pid_, &status, 0) == pid_) {
      code_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return code_;
  }

 private:
  Scratch logs_;
  pid_t pid_ = 0;
  int code_ = -1;
};

struct Finished {
  int code;
  std::string out;
  std::string err;
};

inline Finished run_to_end(Words command) {
  Child child(std::move(command));
  const int code = child.wait();
  return {code, child.out(), child.err()};
}

/// `command`, as `zerort launch` runs it on that many ranks.
inline Words launched(int ranks, Words command) {
  command.insert(command.begin(),
                 {ZERORT_BIN_DIR "/zerort", "launch", "-n", std::to_string(ranks)});
  return command;
}

}  // namespace zerort::test
