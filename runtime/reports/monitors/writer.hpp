#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "runtime/reports/monitors/job_folder.hpp"

namespace zerort {

/// One value of a series, against the samples seen.
struct Point {
  std::string name;
  std::int64_t samples = 0;
  double value = 0;
};

/// A monitor's format.
class PointWriter {
 public:
  virtual ~PointWriter() = default;
  /// Throws Error if some could not be written. The files stay fit for the next call.
  virtual void write(const JobFolder& folder, std::span<const Point> points) = 0;
};

/// A new file of TensorBoard's events.
std::unique_ptr<PointWriter> make_event_writer();
/// A CSV file for each series, which later runs add to.
std::unique_ptr<PointWriter> make_csv_writer();

}  // namespace zerort
