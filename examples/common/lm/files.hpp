// Whole files, with errors that name the file and the cause.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

namespace lm {

/// Contents by name.
using Files = std::map<std::string, std::string>;

std::string read_file(const std::filesystem::path& file);
void write_file(const std::filesystem::path& file, std::string_view contents);

}  // namespace lm
