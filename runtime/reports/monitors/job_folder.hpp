#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace zerort {

/// The folder that a monitor writes in, which no other live job's monitor of that kind shares.
class JobFolder {
 public:
  /// Makes and takes `wanted`, or if that is taken, the first of `wanted`/job-2, job-3 and so on
  /// that is free. Throws Error if it cannot be written.
  JobFolder(const std::filesystem::path& wanted, std::string_view kind);
  JobFolder(const JobFolder&) = delete;
  JobFolder& operator=(const JobFolder&) = delete;
  ~JobFolder();

  const std::filesystem::path& path() const { return path_; }
  bool displaced() const { return displaced_; }

  /// Adds all of `bytes` to the file `name`, or none and throws Error, so that a full disk leaves
  /// no half record. The file is not kept open, since there may be more series than descriptors.
  void append(const std::string& name, std::string_view bytes) const;

 private:
  bool try_take();

  std::filesystem::path path_;
  std::string lock_name_;
  int lock_ = -1;
  bool displaced_ = false;
};

}  // namespace zerort
