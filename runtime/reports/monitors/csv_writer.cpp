// DeepSpeed's files: Train/Samples/lr goes to Train_Samples_lr.csv, where each run writes the
// header "step,lr" and then its rows.
#include <algorithm>
#include <cmath>
#include <exception>
#include <map>
#include <set>

#include "base/fail.hpp"
#include "runtime/reports/monitors/writer.hpp"

namespace zerort {
namespace {

/// A spreadsheet runs "=1+1" and turns "1-2" into a date, unless an apostrophe comes first. In many
/// countries a semicolon starts a cell too.
std::string text_cell(std::string_view text) {
  std::string cell;
  bool starts = true;
  for (const char c : text) {
    // Some spreadsheets take the full-width forms of = and +, whose first byte is 0xEF, for them.
    const bool letter =
        (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || ((c & 0x80) != 0 && c != '\xEF');
    if (starts && !letter) cell += '\'';
    if (c == '"') cell += '"';
    cell += c;
    starts = c == ';';
  }
  return text.find_first_of(",\"") == std::string_view::npos ? cell : '"' + cell + '"';
}

class CsvWriter final : public PointWriter {
 public:
  void write(const JobFolder& folder, std::span<const Point> points) override {
    std::exception_ptr error;
    for (const Point& point : points) {
      try {
        add_row(folder, point);
      } catch (const Error&) {
        if (!error) error = std::current_exception();  // One bad file does not stop the others.
      }
    }
    if (error) std::rethrow_exception(error);
  }

 private:
  struct Series {
    std::string file;
    bool has_header = false;
  };

  void add_row(const JobFolder& folder, const Point& point) {
    Series& series = series_[point.name];
    if (series.file.empty()) series.file = new_file_name(point.name);
    const std::string column = point.name.substr(point.name.rfind('/') + 1);
    const std::string header = series.has_header ? "" : "step," + text_cell(column) + "\r\n";
    const std::string value = std::isnan(point.value) ? "nan" : fmt::format("{}", point.value);
    folder.append(series.file, fmt::format("{}{},{}\r\n", header, point.samples, value));
    series.has_header = true;
  }

  /// "a/b" and "a_b" have one stem, but their rows must not mix.
  std::string new_file_name(std::string stem) {
    std::ranges::replace_if(stem, [](char c) { return c == '/' || c == ' '; }, '_');
    std::string file = stem + ".csv";
    for (int copy = 2; !files_.insert(file).second; ++copy)
      file = fmt::format("{}-{}.csv", stem, copy);
    return file;
  }

  std::map<std::string, Series> series_;
  std::set<std::string> files_;
};

}  // namespace

std::unique_ptr<PointWriter> make_csv_writer() { return std::make_unique<CsvWriter>(); }

}  // namespace zerort
