#include "calls.hpp"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <string_view>
#include <system_error>

namespace zerort::python {
namespace {

// Signals belong to the process, so this state does too.
std::atomic<std::uint64_t> calls_begun;
std::atomic<std::uint64_t> calls_ended;
std::atomic<std::uint64_t> ended_at_interrupt;
timer_t grace_timer;
void (*python_handler)(int);

void on_interrupt(int number, siginfo_t* cause, void* /*context*/) {
  if (cause->si_code != SI_TIMER) {
    constexpr itimerspec kGrace{.it_value = {.tv_sec = 2}};
    ended_at_interrupt = calls_ended.load();
    if (calls_begun != ended_at_interrupt) timer_settime(grace_timer, 0, &kGrace, nullptr);
    return python_handler(number);
  }
  if (calls_ended != ended_at_interrupt) return;
  constexpr std::string_view kMessage = "zerort: interrupted while waiting in the engine\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
}

}  // namespace

EngineCall::EngineCall() { ++calls_begun; }

EngineCall::~EngineCall() { ++calls_ended; }

void end_waits_on_interrupt() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) != 0) return;  // It is ours already, or another library's.
  sigevent expiry{.sigev_signo = SIGINT, .sigev_notify = SIGEV_SIGNAL};
  if (timer_create(CLOCK_MONOTONIC, &expiry, &grace_timer) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make a timer for Ctrl-C");
  }
  python_handler = action.sa_handler;
  action.sa_sigaction = on_interrupt;
  action.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace zerort::python
