#include "runtime/checkpoint/live_export.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>

#include "base/fail.hpp"
#include "base/file_views.hpp"
#include "runtime/checkpoint/export.hpp"
#include "runtime/checkpoint/save.hpp"

namespace zerort::checkpoint {
namespace {

/// Copies what this rank owns of a window of the whole tensor, and leaves the rest as it is.
void add_owned(const Holdings& holdings, const HeldTensor& held, std::int64_t first,
               const View& window) {
  const auto end_of = [](const HeldPiece& piece) { return piece.first + piece.count; };
  reslice(held.shape, Slicing{}, {0, first, window.elements()}, held.slicing,
          [&](std::int64_t done, const Stretch& part) {
            if (part.slice != held.slice()) return;
            const std::int64_t end = part.first + part.count;
            auto piece = std::ranges::upper_bound(held.pieces, part.first, {}, end_of);
            for (; piece != held.pieces.end() && piece->first < end; ++piece) {
              if (!piece->owned) continue;
              const std::int64_t begin = std::max(piece->first, part.first);
              const std::int64_t count = std::min(end_of(*piece), end) - begin;
              holdings.copy(part_of(held.values(*piece, 0), begin - piece->first, count),
                            part_of(window, done + begin - part.first, count));
            }
          });
}

}  // namespace

void export_holdings(const Holdings& holdings, const std::filesystem::path& file, DType type) {
  const Consensus consensus = holdings.consensus();
  const Tag tag = fmt::format("the export of the weights as {}", zerort::name_of(type));
  std::string text;
  consensus.together(tag, [&] {
    Manifest mine = holdings.manifest();
    mine.files.emplace_back();
    text = to_text(mine);
  });
  const Manifest manifest = join_manifests(consensus.gather_text(tag, text));
  const std::vector<Exported> plan = plan_export(manifest, type);
  std::map<std::string_view, const HeldTensor*> held;
  for (const HeldTensor& tensor : holdings.tensors()) held[tensor.name] = &tensor;

  std::optional<SafetensorsWriter> writer;
  consensus.together(tag, [&] {
    if (holdings.rank() == 0) writer.emplace(file, infos_of(plan));
  });
  for_each_window(plan, [&](const Exported& exported, std::int64_t first, const View& window) {
    // Each byte has one owner and is zero elsewhere, so a sum of integers collects the exact bits.
    const std::int64_t words = (bytes_of(window.type(), window.elements()) + 3) / 4;
    std::memset(window.address(), 0, static_cast<std::size_t>(words) * 4);
    const SavedTensor& tensor = *exported.source.tensor;
    const bool mine =
        !tensor.per_rank || tensor.parts[exported.source.copy].index == holdings.rank();
    if (mine) add_owned(holdings, *held.at(tensor.name), first, window);
    holdings.transport().all_reduce(tag, window.address(), DType::i32, words);
    consensus.together(tag, [&] {
      if (writer) writer->write(window);
    });
  });
  consensus.together(tag, [&] {
    if (writer) writer->finish();
  });
}

}  // namespace zerort::checkpoint
