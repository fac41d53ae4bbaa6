// The simulated GPU's kernels.
#include "comm/cuda/gpu_communicator.hpp"
#include "optimizer/cpu/cpu_update_kernels.hpp"
#include "optimizer/cuda/update_kernel.hpp"
#include "tests/support/host_warp.hpp"
#include "tests/support/simulated_links.hpp"

namespace zerort::test {
namespace {

template <class Kernel>
void launch_simulated(SimulatedGpu& device, const Kernel& kernel, Stream stream) {
  ++device.counts.launches;
  device.launch(stream, [kernel] { run_on_host(kernel); });
}

class SimulatedKernels final : public GpuKernels {
 public:
  explicit SimulatedKernels(SimulatedGpu& device) : device_(device) {}

  void launch(const gpu::SumKernel<1>& kernel, Stream stream) override {
    launch_simulated(device_, kernel, stream);
  }
  void launch(const gpu::SumKernel<gpu::kTermsInFlight>& kernel, Stream stream) override {
    launch_simulated(device_, kernel, stream);
  }
  void launch(const gpu::ConvertKernel& kernel, Stream stream) override {
    launch_simulated(device_, kernel, stream);
  }
  void launch(const gpu::ExactSumKernel& kernel, Stream stream) override {
    launch_simulated(device_, kernel, stream);
  }
  /// Each half of each team is a piece of work, so that other ranks' can come between.
  void launch(const gpu::Shot& arguments, Stream stream) override {
    const auto shot = std::make_shared<gpu::Shot>(arguments);
    ++device_.counts.launches;
    device_.launch(stream, [&gpu = device_, earlier = device_.nccl.issued.load()] {
      if (gpu.nccl.finished < earlier) ++gpu.overlaps;
    });
    for (int team = 0; team < shot->teams(); ++team) {
      device_.launch(stream, [=] { shot->send(HostTeam{team}); });
    }
    for (int team = 0; team < shot->teams(); ++team) {
      const auto would_not_spin = [=] {
        const gpu::Peers& peers = shot->peers;
        int peer = 0;
        while (peer < peers.ranks && peers.arrived(team, peer)) ++peer;
        return peer == peers.ranks || gpu::is_set(peers.alarm);
      };
      device_.launch(stream, [=] { shot->receive(HostTeam{team}); }, would_not_spin);
    }
  }

 private:
  SimulatedGpu& device_;
};

class SimulatedMatrices final : public MatrixKernels {
 public:
  explicit SimulatedMatrices(SimulatedGpu& device) : device_(device) {}

  void multiply(const Product& product, Stream stream) override {
    device_.launch(stream, [product] {
      CpuDevice host(false);
      CpuMatrixKernels(host, 1).multiply(product, {});
    });
  }

 private:
  SimulatedGpu& device_;
};

class SimulatedUpdates final : public UpdateKernels {
 public:
  explicit SimulatedUpdates(SimulatedGpu& device) : device_(device) {}

  void update(const Rule& rule, float gradient_factor, std::vector<UpdateTask> tasks,
              Stream stream) override {
    gpu::launch_updates(rule, gradient_factor, tasks,
                        [&](const auto& kernel) { launch_simulated(device_, kernel, stream); });
  }
  std::unique_ptr<MatrixKernels> open_matrices() override {
    return std::make_unique<SimulatedMatrices>(device_);
  }

 private:
  SimulatedGpu& device_;
};

}  // namespace

OpenGpu open_simulated_gpu(const SimulatedOptions& options) {
  auto device = std::make_unique<SimulatedGpu>(options);
  auto kernels = std::make_unique<SimulatedKernels>(*device);
  Connect connect = connect_gpus(*device, *kernels, simulated_fabric(*device, options));
  return {std::move(device), std::move(kernels), std::move(connect)};
}

MakeBackend simulated_backend(const SimulatedOptions& options) {
  return [options](const BackendOptions& /*unused*/) {
    OpenGpu gpu = open_simulated_gpu(options);
    auto updates = std::make_unique<SimulatedUpdates>(static_cast<SimulatedGpu&>(*gpu.device));
    return Backend{std::move(gpu.device), std::move(gpu.kernels), std::move(updates),
                   std::move(gpu.connect)};
  };
}

}  // namespace zerort::test
