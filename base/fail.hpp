#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "zerort/error.hpp"

namespace zerort {

template <class Exception = InputError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Exception(fmt::format(format, std::forward<Args>(args)...));
}

/// Throws for the system call that has just failed, with errno's text after `action`.
template <class Exception = Error>
[[noreturn]] void fail_errno(std::string_view action) {
  const int code = errno;
  fail<Exception>("{}: {}", action, std::generic_category().message(code));
}

}  // namespace zerort
