// The files themselves, without an engine.
#include <random>

#include "base/file_views.hpp"
#include "checkpoint/checksum.hpp"
#include "checkpoint/reader.hpp"
#include "tests/support/check.hpp"
#include "tests/support/scratch.hpp"

using namespace zerort;
using namespace zerort::checkpoint;
using namespace zerort::test;

namespace {

/// The places in the whole tensor of a slice's elements, found from each element's coordinate.
std::vector<float> places_in_slice(const Shape& shape, const Slicing& slicing, int slice) {
  const auto extents = shape.extents().subspan(static_cast<std::size_t>(slicing.dimension));
  const std::int64_t stride = Shape(extents.subspan(1)).elements();
  std::vector<float> places;
  for (std::int64_t place = 0; place < shape.elements(); ++place) {
    const std::int64_t coordinate = place / stride % extents[0];
    if (coordinate / (extents[0] / slicing.slices) == slice) {
      places.push_back(static_cast<float>(place));
    }
  }
  return places;
}

/// Saves one tensor "w" whose values are their own places, in pieces dealt out to `files` in turn.
void write_counting_checkpoint(const std::filesystem::path& directory, const Shape& shape,
                               const Slicing& slicing, int files, std::int64_t piece_elements) {
  SavedTensor tensor{{.name = "w", .shape = shape, .slicing = slicing}};
  const int files_per_slice = files / slicing.slices;
  std::vector<std::vector<float>> values;
  std::vector<std::vector<ShardEntry>> entries(static_cast<std::size_t>(files));
  for (int slice = 0; slice < slicing.slices; ++slice) {
    const ConstView all = values.emplace_back(places_in_slice(shape, slicing, slice));
    SavedPart& part = tensor.parts.emplace_back(SavedPart{.index = slice});
    for (std::int64_t first = 0; first < all.elements(); first += piece_elements) {
      const int turn = static_cast<int>(first / piece_elements % files_per_slice);
      const SavedPiece piece{slice * files_per_slice + turn, first,
                             std::min(piece_elements, all.elements() - first)};
      part.pieces.push_back(piece);
      entries[static_cast<std::size_t>(piece.file)].push_back(
          {tensor.entry(0, first, piece.count).name, part_of(all, first, piece.count)});
    }
  }
  Manifest manifest{.optimizer = "sgd", .tensors = {tensor}};
  const std::vector<std::uint8_t> bytes{1, 2, 3};
  entries[0].push_back({std::string(kSharedBytesName), bytes});
  for (int file = 0; file < files; ++file) {
    auto& mine = entries[static_cast<std::size_t>(file)];
    mine.push_back({std::string(kRankBytesName), bytes});
    manifest.files.push_back(write_shard(directory / file_name(file), mine));
  }
  set_contents(directory / kManifestName, to_text(manifest));
}

std::string verdict_on(const std::filesystem::path& directory) {
  return error_of<InputError>([&] { Reader(directory).verify(); });
}

}  // namespace

TEST_CASE("the checksum is XXH3, for short and long inputs") {
  // From Python's xxhash.xxh3_64_intdigest.
  CHECK(checksum_of(std::string_view()) == 0x2D06800538D394C2);
  CHECK(checksum_of(std::string(5000, 'z')) == 0xB5C9AAC0C64F5A2F);
}

TEST_CASE("any range of any slicing is read from any other") {
  const Shape shape{4, 6, 2100};
  const std::vector<Slicing> slicings{{1, 0}, {2, 0}, {2, 1}, {3, 1}, {3, 2}};
  std::mt19937_64 random(1);
  for (const Slicing& saved : slicings) {
    const Scratch scratch;
    write_counting_checkpoint(scratch.path(), shape, saved, 2 * saved.slices, 20'000);
    Reader reader(scratch.path());
    for (const Slicing& wanted : slicings) {
      for (int slice = 0; slice < wanted.slices; ++slice) {
        const std::vector<float> expected = places_in_slice(shape, wanted, slice);
        const std::size_t first = random() % expected.size();
        std::vector<float> values(random() % (expected.size() - first + 1));
        reader.read({reader.find("w"), 0, wanted, slice}, 0, static_cast<std::int64_t>(first),
                    values);
        CHECK(std::ranges::equal(values, std::span(expected).subspan(first, values.size())));
      }
    }
  }
}

TEST_CASE("one reader takes in more files than it keeps open") {
  const Scratch scratch;
  write_counting_checkpoint(scratch.path(), {1000}, {}, 40, 10);
  const std::size_t descriptors = names_in("/proc/self/fd").size();
  Reader reader(scratch.path());
  std::vector<float> values(1000);
  reader.read({reader.find("w")}, 0, 0, values);
  CHECK(values == places_in_slice({1000}, {}, 0));
  CHECK(names_in("/proc/self/fd").size() <= descriptors + 32);
}

TEST_CASE("a range is read without the files and chunks that it does not lie in") {
  const Scratch scratch;
  write_counting_checkpoint(scratch.path(), {200'000}, {}, 2, 100'000);
  std::filesystem::remove(scratch / file_name(1));
  std::string contents = contents_of(scratch / file_name(0));
  contents[3 * kChunkBytes + kChunkBytes / 2] ^= 1;
  set_contents(scratch / file_name(0), contents);

  Reader reader(scratch.path());
  const auto read_at = [&](std::int64_t first) {
    std::vector<float> value(1);
    reader.read({reader.find("w")}, 0, first, value);
    return value[0];
  };
  CHECK(read_at(49'151) == 49'151);
  CHECK_HAS(error_of<InputError>([&] { read_at(49'152); }), "master/w/0 does not match");
  CHECK(read_at(65'536) == 65'536);
  CHECK_HAS(error_of<InputError>([&] { read_at(100'000); }), file_name(1));
}

TEST_CASE("every flipped byte and every truncation is noticed, and its file named") {
  const Scratch scratch;
  write_counting_checkpoint(scratch.path(), {6}, {}, 2, 4);
  REQUIRE(verdict_on(scratch.path()) == "(no error)");
  for (const std::string& name : names_in(scratch.path())) {
    const std::string whole = contents_of(scratch / name);
    std::vector<std::size_t> missed;
    for (std::size_t i = 0; i < whole.size(); ++i) {
      std::string flipped = whole;
      flipped[i] = static_cast<char>(flipped[i] ^ (1 << i % 8));
      for (const std::string& damaged : {flipped, whole.substr(0, i)}) {
        set_contents(scratch / name, damaged);
        if (verdict_on(scratch.path()).find(name) == std::string::npos) missed.push_back(i);
      }
    }
    CHECK(missed == std::vector<std::size_t>{});
    set_contents(scratch / name, whole);
  }
}

TEST_CASE("a sound file from another save is refused") {
  const Scratch ours, theirs;
  write_counting_checkpoint(ours.path(), {2, 2}, {2, 0}, 2, 2);
  write_counting_checkpoint(theirs.path(), {2, 2}, {2, 1}, 2, 2);
  set_contents(ours / file_name(1), contents_of(theirs / file_name(1)));
  CHECK_HAS(verdict_on(ours.path()), file_name(1) + ": it does not match its checksum");
}

TEST_CASE("a sealed manifest that makes no sense is refused") {
  const auto [from, to, cause] = GENERATE(table<std::string, std::string, std::string>({
      {R"("version": 1)", R"("version": 4)", "version 4, and this release of zerort reads"},
      {"zerort checkpoint", "other", "format must be"},
      {R"("skipped_steps": 0)", R"("skipped_steps": 1)", "more than steps"},
      {"[1,4,2]", "[1,3,3]", "do not join up"},
      {"[1,4,2]", "[1,4,1]", "do not cover it"},
      {"[1,4,2]", "[2,4,2]", "file that is not listed"},
      {"[1,4,2]", "[0,4,2]", "has no tensor master/w/4"},
      {"[0,0,4],[1,4,2]", "[0,0,6]", "not what the checkpoint calls for"},
      {R"("moments": 0)", R"("moments": 3)", "must be from 0 to 2"},
      {R"("moments": 0)", R"("moments": 0, "aliases": ["w"])", "used twice"},
      {R"("moments": 0)", R"("moments": 0, "slices": 4, "split_dimension": 0)", "not divide"},
      {R"("moments": 0)", R"("moments": 0, "slices": 2, "split_dimension": 0)", "number of parts"},
      {R"("moments": 0)", R"("moments": 0, "encodings": [])", "one name for the master"},
      {R"("moments": 0)", R"("moments": 0, "encodings": ["squares"])", "not an encoding that"},
      {R"("moments": 0)", R"("moments": 1, "encodings": ["plain", "relative_moment"])",
       "not an encoding that"},
      {R"("moments": 0)", R"("moments": 0, "encodings": ["compact_master"])", "version is too low"},
      {R"("index": 0)", R"("index": 1)", "wrong index"},
      {"F32", "I32", "role does not allow"},
  }));
  const Scratch scratch;
  write_counting_checkpoint(scratch.path(), {6}, {}, 2, 4);
  std::string body = contents_of(scratch / kManifestName);
  body.resize(body.size() - seal("").size());
  set_contents(scratch / kManifestName, seal(body.replace(body.find(from), from.size(), to)));
  CHECK_HAS(verdict_on(scratch.path()), cause);
}

TEST_CASE("a manifest keeps sizes beyond 32 bits, and every bit of its numbers") {
  constexpr std::int64_t kElements = (std::int64_t{1} << 32) + 6;
  Manifest manifest{.learning_rate = 0.1 + 0.2, .loss_scale = {{0x1p32, 7, 2}}, .files = {{}}};
  manifest.tensors.push_back({{.name = "w", .shape = {kElements}},
                              {{.pieces = {{0, 0, kElements - 6}, {0, kElements - 6, 6}}}}});
  const Manifest read = parse_manifest(to_text(manifest), "manifest");
  check_complete(read, "manifest");
  CHECK(read.learning_rate == 0.1 + 0.2);
  CHECK(read.loss_scale->scale == 0x1p32);
  CHECK(read.tensors[0].parts[0].pieces[1].first == kElements - 6);
}
