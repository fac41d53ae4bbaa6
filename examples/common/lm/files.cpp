#include "common/lm/files.hpp"

#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>
#include <zerort/error.hpp>

namespace lm {

std::string read_file(const std::filesystem::path& file) {
  std::ifstream in(file, std::ios::binary);
  std::string contents;
  std::array<char, 1 << 16> chunk;
  while (in) {
    in.read(chunk.data(), chunk.size());
    contents.append(chunk.data(), static_cast<std::size_t>(in.gcount()));
  }
  if (in.eof()) return contents;
  const std::string cause = std::generic_category().message(errno);
  throw zerort::InputError("cannot read " + file.string() + ": " + cause);
}

void write_file(const std::filesystem::path& file, std::string_view contents) {
  std::ofstream out(file, std::ios::binary);
  if (out << contents << std::flush) return;
  const std::string cause = std::generic_category().message(errno);
  throw zerort::Error("cannot write " + file.string() + ": " + cause);
}

}  // namespace lm
