// Exporting a running engine's weights, a batch at a time through rank 0.
#include <algorithm>
#include <cstring>
#include <map>
#include <optional>

#include "base/fail.hpp"
#include "base/file_views.hpp"
#include "base/safetensors_header.hpp"
#include "checkpoint/export.hpp"
#include "checkpoint/ownership.hpp"
#include "checkpoint/save.hpp"

namespace zerort::checkpoint {
namespace {

constexpr std::int64_t kBatchBytes = bytes_of(DType::f32, kCachedElements);
constexpr int kEveryRank = -1;

/// Elements of a whole tensor that rank 0 asks for, and their place in a batch.
struct Request {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t offset = 0;
  std::size_t name_bytes = 0;
  int rank = kEveryRank;  ///< Whose copy is meant, if the tensor is per rank.
  DType type = DType::f32;

  View values_in(std::byte* batch) const { return {batch + offset, type, {count}}; }
};

/// Calls `visit(request, name)` for each of `requests`, where each is followed by its name.
template <class Visit>
void for_each_request(std::string_view requests, Visit visit) {
  while (!requests.empty()) {
    Request request;
    std::memcpy(&request, requests.data(), sizeof request);
    visit(request, requests.substr(sizeof request, request.name_bytes));
    requests.remove_prefix(sizeof request + request.name_bytes);
  }
}

/// Rank 0's side. It alone has the plan, which grows with the ranks, and asks for a batch at a
/// time.
class Collector {
 public:
  Collector(const std::vector<std::string>& descriptions, const std::filesystem::path& file,
            DType type, const ExportOptions& options)
      : manifest_(join_manifests(descriptions)), plan_(plan_export(manifest_, type, options)) {
    prepare_export(file);
    writer_.emplace(file, infos_of(plan_));
  }

  /// Writes the batch that was last asked for, and asks for the next. Nothing once all is written.
  const std::string& write_and_ask(std::byte* batch) {
    for_each_request(requests_, [&](const Request& request, std::string_view) {
      writer_->write(request.values_in(batch));
    });
    requests_.clear();
    for (std::int64_t offset = 0; next_ < plan_.size() && offset < kBatchBytes;) {
      const SavedTensor& tensor = *plan_[next_].source.tensor;
      const std::int64_t room = (kBatchBytes - offset) / bytes_of(tensor.type, 1);
      const Request request{
          .first = done_,
          .count = std::min(room, tensor.shape.elements() - done_),
          .offset = offset,
          .name_bytes = tensor.name.size(),
          .rank = tensor.per_rank ? tensor.parts[plan_[next_].source.copy].index : kEveryRank,
          .type = tensor.type};
      requests_.append(reinterpret_cast<const char*>(&request), sizeof request).append(tensor.name);
      offset += round_up(bytes_of(tensor.type, request.count), kAlignment);
      done_ += request.count;
      if (done_ < tensor.shape.elements()) continue;
      ++next_;
      done_ = 0;
    }
    return requests_;
  }

  void finish() { writer_->finish(); }

 private:
  Manifest manifest_;
  std::vector<Exported> plan_;
  std::optional<SafetensorsWriter> writer_;
  std::string requests_;
  std::size_t next_ = 0;
  std::int64_t done_ = 0;  // Elements of the next tensor.
};

/// Copies what this rank owns of a window of the whole tensor, and leaves the rest as it is.
void add_owned(const LocalState& local, const LocalTensor& held, std::int64_t first,
               const View& window) {
  const auto end_of = [](const LocalPiece& piece) { return piece.first + piece.count; };
  reslice(held.shape, Slicing{}, {0, first, window.elements()}, held.slicing,
          [&](std::int64_t done, const Stretch& part) {
            if (part.slice != held.slice()) return;
            const std::int64_t end = part.first + part.count;
            auto piece = std::ranges::upper_bound(held.pieces, part.first, {}, end_of);
            for (; piece != held.pieces.end() && piece->first < end; ++piece) {
              if (!piece->owned) continue;
              const std::int64_t begin = std::max(piece->first, part.first);
              const std::int64_t count = std::min(end_of(*piece), end) - begin;
              local.read(held, 0, begin, part_of(window, done + begin - part.first, count));
            }
          });
}

void warn_if_others_cannot_read(const LocalState& local, const std::filesystem::path& file) {
  std::int64_t header_bytes = 0;
  File::open(file).read(0, std::as_writable_bytes(std::span(&header_bytes, 1)));
  if (header_bytes <= kMostJsonBytes) return;
  local.log().warn(fmt::format("{}: its header has {} bytes, and other programs read only {}",
                               file.string(), header_bytes, kMostJsonBytes));
}

}  // namespace

void export_state(const LocalState& local, const std::filesystem::path& file, DType type,
                  const ExportOptions& options) {
  const Consensus consensus = local.consensus();
  const Tag tag = fmt::format("the export of the weights as {}{}{}", zerort::name_of(type),
                              options.contents == Contents::trained ? ", trained ones only" : "",
                              options.tied_once ? ", tied ones once" : "");
  std::string text;
  consensus.together(tag, [&] {
    check_names(local);
    Manifest mine = local.manifest();
    mine.files.emplace_back();
    text = to_text(mine);
  });
  const std::vector<std::string> descriptions = consensus.gather_text(tag, text, local.rank() == 0);
  std::optional<Collector> collector;
  consensus.together(tag, [&] {
    if (local.rank() == 0) collector.emplace(descriptions, file, type, options);
  });

  std::map<std::string_view, const LocalTensor*> held;
  for (const LocalTensor& tensor : local.tensors()) held[tensor.name] = &tensor;
  std::vector<std::byte> batch(kBatchBytes);
  while (true) {
    std::string requests;
    consensus.together(tag, [&] {
      local.check();
      if (collector) requests = collector->write_and_ask(batch.data());
    });
    requests = consensus.gather_text(tag, requests).front();
    if (requests.empty()) break;
    // Each byte has one owner and is zero elsewhere, so a sum of integers collects the exact bits.
    std::ranges::fill(batch, std::byte{0});
    for_each_request(requests, [&](const Request& request, std::string_view name) {
      if (request.rank != kEveryRank && request.rank != local.rank()) return;
      add_owned(local, *held.at(name), request.first, request.values_in(batch.data()));
    });
    local.transport().all_reduce(tag, batch.data(), DType::i32, kBatchBytes / 4);
  }
  // Only now is it known that no rank has sent garbage.
  consensus.together(tag, [&] {
    if (!collector) return;
    collector->finish();
    warn_if_others_cannot_read(local, file);
  });
}

}  // namespace zerort::checkpoint
