#include "runtime/planning/disk_space.hpp"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <filesystem>
#include <utility>

#include "base/fail.hpp"
#include "comm/consensus.hpp"

namespace zerort {
namespace {

struct OffloadFolder {
  std::string_view key;
  std::string path;
  bool has_weights;
};

std::vector<OffloadFolder> folders_of(const ZeroSettings& zero) {
  std::vector<OffloadFolder> folders;
  if (zero.offload_optimizer == Medium::disk)
    folders.push_back(
        {"zero_optimization.offload_optimizer.nvme_path", zero.optimizer_path, false});
  if (zero.offload_param == Medium::disk)
    folders.push_back({"zero_optimization.offload_param.nvme_path", zero.param_path, true});
  return folders;
}

bool is_in_memory(const std::string& path) {
  struct statfs system{};
  return ::statfs(path.c_str(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

dev_t file_system_of(const std::string& path) {
  struct stat status{};
  ::stat(path.c_str(), &status);
  return status.st_dev;
}

}  // namespace

void check_offload_paths(Settings& settings, Transport& everyone, const Log& log) {
  const Consensus consensus(everyone);
  std::string warned_of;
  for (const OffloadFolder& folder : folders_of(settings.zero)) {
    const std::string given = fmt::format("{} is '{}'", folder.key, folder.path);
    // It is not made: on a host whose disk is not mounted, the files would fill the system's.
    consensus.together("the check of a folder for offload", [&] {
      std::error_code error;
      const auto type = std::filesystem::status(folder.path, error).type();
      if (type == std::filesystem::file_type::not_found)
        fail("{}, which does not exist; make that folder, or name one on a local disk", given);
      if (error) fail("{}, which cannot be used: {}", given, error.message());
      if (type != std::filesystem::file_type::directory) fail("{}, which is not a folder", given);
      if (::access(folder.path.c_str(), W_OK) != 0)
        fail_errno<InputError>(given + ", which cannot be written");
    });
    const auto in_memory =
        consensus.gather("the check of a folder for offload", is_in_memory(folder.path) ? 1 : 0);
    if (std::ranges::find(in_memory, 1) - in_memory.begin() != everyone.rank()) continue;
    if (std::exchange(warned_of, folder.path) == folder.path) continue;
    log.warn(given +
             ", which is in memory (tmpfs) and not on a disk. Its files take the host's memory, "
             "and the engine's plan does not count them");
  }
  for (std::string* path : {&settings.zero.optimizer_path, &settings.zero.param_path}) {
    std::error_code unused;
    *path = std::filesystem::absolute(*path, unused);
  }
}

void check_disk_space(const Settings& settings, const Estimate& planned, Transport& everyone) {
  struct Claim {
    int host;
    dev_t file_system;
    std::int64_t bytes;
  };
  const std::vector<OffloadFolder> folders = folders_of(settings.zero);
  if (folders.empty()) return;
  const Consensus consensus(everyone);
  const int host = everyone.host_of(everyone.rank());
  std::vector<Claim> claims;
  for (const OffloadFolder& folder : folders) {
    Claim mine{host, file_system_of(folder.path), 0};
    for (const MemoryEstimate& file : planned.disk) {
      if ((file.label == "weights") == folder.has_weights) mine.bytes += file.bytes;
    }
    std::ranges::copy(consensus.gather("the plans for disks", mine), std::back_inserter(claims));
  }
  consensus.together("the plans for disks", [&] {
    for (const auto& [key, path, has_weights] : folders) {
      const dev_t file_system = file_system_of(path);
      std::int64_t need = 0;
      for (const Claim& claim : claims) {
        if (claim.host == host && claim.file_system == file_system) need += claim.bytes;
      }
      const std::filesystem::space_info space = std::filesystem::space(path);
      const auto room = static_cast<std::int64_t>(space.available);
      if (need <= room || space.capacity == 0) continue;  // Some file systems give no size.
      fail<MemoryError>("{} is '{}', whose disk has {} free, and the host's ranks need {} there",
                        key, path, format_bytes(room), format_bytes(need));
    }
  });
}

}  // namespace zerort
