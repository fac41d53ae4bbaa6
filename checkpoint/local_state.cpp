#include "checkpoint/local_state.hpp"

#include <sstream>

namespace zerort::checkpoint {

std::set<std::string> LocalState::gather_lines(const Tag& tag, std::string_view lines,
                                               bool wanted) const {
  std::set<std::string> distinct;
  for (const std::string& text : consensus().gather_text(tag, lines, wanted)) {
    std::istringstream in(text);
    for (std::string line; std::getline(in, line, '\0');) distinct.insert(line);
  }
  return distinct;
}

}  // namespace zerort::checkpoint
