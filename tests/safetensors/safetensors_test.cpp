#include "zerort/safetensors.hpp"

#include <sys/stat.h>

#include "tests/support/check.hpp"
#include "tests/support/scratch.hpp"

using namespace zerort;
using namespace zerort::test;

namespace {

std::string with_length(std::uint64_t length, const std::string& rest) {
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + rest;
}

std::string raw_file(const std::string& header, const std::string& data = "") {
  return with_length(header.size(), header + data);
}

std::string one_tensor(const std::string& fields, std::size_t data_bytes) {
  return raw_file(R"({"a":{)" + fields + "}}", std::string(data_bytes, '\0'));
}

void write_floats(const std::filesystem::path& file, const std::string& name,
                  const std::vector<float>& values) {
  SafetensorsWriter writer(file, {{name, DType::f32, {std::ssize(values)}}});
  writer.write(values);
  writer.finish();
}

}  // namespace

TEST_CASE("a file made by hand from the format's description is read") {
  const Scratch scratch;
  // 1.0 and -2.0 as BF16, then 1.5 as FP32, one BOOL and one FP8.
  set_contents(scratch / "f", raw_file(R"({"__metadata__":{"k":"v"},
      "z":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]},
      "mask":{"dtype":"BOOL","shape":[1],"data_offsets":[8,9]},
      "q":{"dtype":"F8_E5M2","shape":[1],"data_offsets":[9,10]},
      "s":{"dtype":"F32","shape":[],"data_offsets":[4,8]}}  )",
                                       std::string("\x80\x3F\x00\xC0\x00\x00\xC0\x3F\x01?", 10)));
  const SafetensorsReader reader(scratch / "f");
  CHECK(std::vector(reader.names().begin(), reader.names().end()) ==
        std::vector<std::string>{"mask", "q", "s", "z"});
  CHECK(reader.find("z")->shape == Shape{1, 2});
  CHECK(reader.find("z")->type == DType::bf16);
  CHECK(reader.find("absent") == nullptr);

  std::vector<float> two(2), one(1);
  reader.read("z", two);
  CHECK(two == std::vector<float>{1, -2});
  reader.read("s", one);
  CHECK(one[0] == 1.5F);
  std::vector<std::uint8_t> mask(1);
  reader.read("mask", mask);
  CHECK(mask[0] == 1);
  CHECK_HAS(error_of<InputError>([&] { reader.find("q"); }), "q is of type F8_E5M2");
  CHECK_HAS(error_of<InputError>([&] { reader.read("y", one); }), "has no tensor y");
  CHECK_HAS(error_of<InputError>([&] { reader.read("z", two, 1); }), "z has 2 elements");
  CHECK_HAS(error_of<InputError>([&] { reader.read("z", one, -1); }), "z has 2 elements");
  std::vector<std::int32_t> integers(2);
  CHECK_HAS(error_of<InputError>([&] { reader.read("z", integers); }), "cannot be read as int32");
}

TEST_CASE("tensors are written in parts and read in ranges, whatever their types") {
  const Scratch scratch;
  std::vector<float> values(150'000);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 251);
  const DType type = GENERATE(DType::f32, DType::bf16, DType::f16);
  const std::vector<std::int64_t> counts{-5, 1LL << 40};

  SafetensorsWriter writer(scratch / "f", {{"empty", type, {0, 4}},
                                           {"counts", DType::i64, {2}},
                                           {"quote\" \xC3\xA9\n", type, {300, 500}},
                                           {"last", type, {0}}});
  writer.write(counts);
  writer.write(std::span(values).first(7));
  writer.write(std::span(values).subspan(7));
  CHECK_FALSE(std::filesystem::exists(scratch / "f"));
  writer.finish();

  const SafetensorsReader reader(scratch / "f");
  CHECK(reader.find("empty")->shape == Shape{0, 4});
  std::vector<std::int64_t> counts_read(2);
  reader.read("counts", counts_read);
  CHECK(counts_read == counts);
  std::vector<float> range(140'000);
  reader.read("quote\" \xC3\xA9\n", range, 9'999);
  CHECK(std::equal(range.begin(), range.end(), values.begin() + 9'999));
}

TEST_CASE("a malformed file is refused with its name and the cause") {
  const auto [contents, cause] = GENERATE(table<std::string, std::string>({
      {"", "too few"},
      {with_length(~0ULL, "{}"), "over the limit of 100000000"},
      {with_length(100'000'001, "{}"), "over the limit of 100000000"},
      {with_length(99'000'000, "{}"), "header alone claims 99000000"},
      {raw_file("{\"a\":"), "malformed at byte"},
      {raw_file("[]"), "must be an object"},
      {raw_file(std::string(100, '[')), "nested too deeply"},
      {raw_file(R"({"a":[]})"), "a must be an object"},
      {raw_file(R"({"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},
                    "a":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}})",
                "ab"),
       "two tensors named a"},
      {raw_file(R"({"a":1e999})"), "out of range"},
      {one_tensor(R"("dtype":"F32","shape":[2])", 8), "a has no \"data_offsets\""},
      {one_tensor(R"("dtype":"F32","shape":[2],"data_offsets":[8,0])", 8), "must be [begin, end]"},
      {one_tensor(R"("dtype":4,"shape":[2],"data_offsets":[0,8])", 8), "a.dtype must be a string"},
      {one_tensor(R"("dtype":"F32","shape":[-2],"data_offsets":[0,8])", 8), "a.shape.0 must be"},
      {one_tensor(R"("dtype":"F32","shape":[3],"data_offsets":[0,8])", 8), "needs 12"},
      {one_tensor(R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])", 0),
       "more than 2^56 elements"},
      {one_tensor(R"("dtype":"F32","shape":[2],"data_offsets":[0,8])", 7), "is truncated"},
      {one_tensor(R"("dtype":"F32","shape":[2],"data_offsets":[0,8])", 9), "is too long"},
      {one_tensor(R"("dtype":"F32","shape":[1],"data_offsets":[4,8])", 8), "leave a gap"},
      {raw_file(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},
                    "b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})",
                "abc"),
       "overlap"},
  }));
  const Scratch scratch;
  set_contents(scratch / "bad", contents);
  const std::string error = error_of<InputError>([&] { SafetensorsReader{scratch / "bad"}; });
  CHECK_HAS(error, (scratch / "bad").string());
  CHECK_HAS(error, cause);
}

TEST_CASE("a header of ours may be longer than other programs', as 300,000 tensors need") {
  const Scratch scratch;
  std::string header =
      R"({"__metadata__":{"format":"pt"},"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})";
  header.resize(100'000'008, ' ');
  set_contents(scratch / "f", raw_file(header, "x"));
  CHECK(SafetensorsReader(scratch / "f").find("a")->shape == Shape{1});
}

TEST_CASE("what is not a regular file is neither read nor replaced") {
  const Scratch scratch;
  REQUIRE(::mkfifo((scratch / "pipe").c_str(), 0600) == 0);
  for (const auto& path : {scratch / "pipe", scratch.path()}) {
    CHECK_HAS(error_of<InputError>([&] { SafetensorsReader{path}; }), "not a regular file");
    CHECK_HAS(error_of<InputError>([&] { SafetensorsWriter(path, {}); }), "not a regular file");
  }
  CHECK_HAS(error_of<InputError>([&] { SafetensorsReader{scratch / "no"}; }), "No such file");
  CHECK_HAS(error_of<InputError>([&] { SafetensorsWriter(scratch / "no/f", {}); }), "No such file");
}

TEST_CASE("an index joins its shards, and must be true to them") {
  const Scratch scratch;
  write_floats(scratch / "1.safetensors", "a", {1, 2});
  write_floats(scratch / "2.safetensors", "b", {3});
  const auto open = [&](const std::string& map) {
    set_contents(scratch / "index.json", R"({"metadata":{},"weight_map":{)" + map + "}}");
    return SafetensorsReader(scratch / "index.json");
  };
  std::vector<float> value(1);
  open(R"("a":"1.safetensors","b":"2.safetensors")").read("b", value);
  CHECK(value[0] == 3);
  CHECK_HAS(error_of<InputError>([&] { open(R"("a":"2.safetensors")"); }), "is not in 2.safe");
  CHECK_HAS(error_of<InputError>([&] { open(R"("a":"3.safetensors")"); }),
            "3.safetensors: No such");
  CHECK_HAS(error_of<InputError>([&] { open(R"("a":"../1.safetensors")"); }), "beside the index");
}

TEST_CASE("a writer that is misused or dropped leaves the old file as it was") {
  const Scratch scratch;
  write_floats(scratch / "f", "old", {1});
  const std::string before = contents_of(scratch / "f");
  {
    SafetensorsWriter writer(scratch / "f", {{"a", DType::f32, {2}}});
    CHECK_HAS(error_of<InputError>([&] { writer.write(std::vector<float>(3)); }), "room for 2");
    CHECK_HAS(error_of<InputError>([&] { writer.write(std::vector<double>(2)); }), "from fp64");
    writer.write(std::vector<float>(1));
    CHECK_HAS(error_of<InputError>([&] { writer.finish(); }), "a has 1 of its 2 elements");
  }
  CHECK_HAS(error_of<InputError>([&] { SafetensorsWriter(scratch / "f", {{"a"}, {"a"}}); }),
            "\"a\" is taken");
  CHECK_HAS(error_of<InputError>([&] { SafetensorsWriter(scratch / "f", {{"\xFF"}}); }), "UTF-8");
  CHECK(contents_of(scratch / "f") == before);
  CHECK(names_in(scratch.path()) == std::vector<std::string>{"f"});
}

TEST_CASE("two writers of one path do not mix, and spare the user's files beside it") {
  const Scratch scratch;
  set_contents(scratch / "f.partial", "the user's");
  set_contents(scratch / "f.zerort-0123abcd.partial", "left by a writer that was killed");
  SafetensorsWriter slow(scratch / "f", {{"slow", DType::f32, {2}}});
  slow.write(std::vector<float>{1});
  write_floats(scratch / "f", "quick", {7, 8, 9});
  CHECK(SafetensorsReader(scratch / "f").find("quick")->shape == Shape{3});
  slow.write(std::vector<float>{2});
  slow.finish();

  std::vector<float> values(2);
  SafetensorsReader(scratch / "f").read("slow", values);
  CHECK(values == std::vector<float>{1, 2});
  CHECK(names_in(scratch.path()) == std::vector<std::string>{"f", "f.partial"});
  CHECK(contents_of(scratch / "f.partial") == "the user's");
}

TEST_CASE("a writer follows a link, even a dangling one, and leaves it in place") {
  const Scratch scratch;
  std::filesystem::create_symlink("target", scratch / "link");
  for (const char* name : {"first", "second"}) {
    write_floats(scratch / "link", name, {1});
    CHECK(std::filesystem::is_symlink(scratch / "link"));
    CHECK(SafetensorsReader(scratch / "target").names()[0] == name);
  }
}
