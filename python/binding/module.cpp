// zerort._core: the C++ API under its own names. _core.pyi has the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <zerort/zerort.hpp>

#include "arrays.hpp"
#include "calls.hpp"
#include "internals.hpp"

namespace zerort::python {
namespace {

namespace nb = nanobind;
namespace fs = std::filesystem;
using namespace nb::literals;

/// Takes an array on the engine's memory, which lasts for the call.
using Filler = std::function<void(nb::object)>;
constexpr nb::call_guard<EngineCall> kUnlocked;

Stream stream_of(std::uintptr_t handle) { return {std::bit_cast<void*>(handle)}; }

nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void fill(const Filler& filler, const View& values) {
  const nb::gil_scoped_acquire locked;
  filler(nb::cast(array_of(values), nb::rv_policy::reference));
}

/// Its destructor takes the engine's lock, or joins threads that may be waiting for the GIL.
template <class Base>
struct DroppedUnlocked : Base {
  explicit DroppedUnlocked(Base base) : Base(std::move(base)) {}
  DroppedUnlocked(DroppedUnlocked&&) noexcept = default;
  ~DroppedUnlocked() {
    std::optional<EngineCall> call;
    if (PyGILState_Check() != 0) call.emplace();
    const Base dropped(std::move(static_cast<Base&>(*this)));
  }
};
using PyEngine = DroppedUnlocked<Engine>;
using PyScope = DroppedUnlocked<Scope>;

void bind_values(nb::module_& core) {
  const nb::exception<Error> error(core, "Error", PyExc_RuntimeError);
  const nb::exception<InputError> input(core, "InputError", error);
  const nb::exception<CommunicationError> communication(core, "CommunicationError", error);
  const nb::exception<MemoryError> memory(core, "OutOfMemoryError", error);

  nb::enum_<DType>(core, "DType")
      .value("float32", DType::f32)
      .value("bfloat16", DType::bf16)
      .value("float16", DType::f16)
      .value("int32", DType::i32)
      .value("int64", DType::i64)
      .value("uint8", DType::u8)
      .value("int8", DType::i8);
  nb::enum_<Field>(core, "Field")
      .value("master", Field::master)
      .value("gradient", Field::gradient)
      .value("first_moment", Field::first_moment)
      .value("second_moment", Field::second_moment);
  nb::class_<StepResult>(core, "StepResult")
      .def_ro("skipped", &StepResult::skipped)
      .def_ro("step", &StepResult::step)
      .def_ro("lr", &StepResult::lr)
      .def_ro("grad_norm", &StepResult::grad_norm);
  nb::class_<Progress>(core, "Progress")
      .def(nb::init<std::int64_t, std::int64_t, std::int64_t>())
      .def_ro("steps", &Progress::steps)
      .def_ro("skipped_steps", &Progress::skipped_steps)
      .def_ro("micro_batches", &Progress::micro_batches);
  nb::class_<Config>(core, "Config")
      .def_static("load", &Config::load)
      .def_static("parse", [](std::string_view text) { return Config::parse(text); })
      .def("set", [](Config& config, std::string_view key,
                     std::string_view value) { config.set(key, value); })
      .def("get", &Config::get)
      .def("stage", &Config::stage)
      .def("dtype", &Config::dtype)
      .def("on_gpu", [](const Config& config) { return config.device() == DeviceKind::cuda; })
      .def("tensor_parallel_size", &Config::tensor_parallel_size)
      .def("batch_sizes", &batch_sizes);
  nb::class_<CheckpointSummary>(core, "CheckpointSummary")
      .def_static("read", &summarize_checkpoint)
      .def_ro("path", &CheckpointSummary::path)
      .def_ro("progress", &CheckpointSummary::progress)
      .def_ro("samples", &CheckpointSummary::samples)
      .def_prop_ro("shared",
                   [](const CheckpointSummary& self) { return bytes_of(self.shared_bytes); });
}

World join_by_callback(int rank, int size, const std::function<nb::bytes(nb::bytes)>& all_gather) {
  return World::from_callback(
      rank, size, [&](std::span<const std::byte> mine, std::span<std::byte> all) {
        const nb::gil_scoped_acquire locked;
        const nb::bytes gathered = all_gather(nb::bytes(mine.data(), mine.size()));
        if (gathered.size() != all.size()) {
          throw CommunicationError("the ranks have different versions of zerort");
        }
        std::copy_n(static_cast<const std::byte*>(gathered.data()), all.size(), all.begin());
      });
}

void bind_world(nb::module_& core) {
  nb::class_<World>(core, "World")
      .def_static("from_environment", &World::from_environment, kUnlocked)
      .def_static("from_callback", &join_by_callback, kUnlocked)
      .def("rank", &World::rank)
      .def("size", &World::size)
      .def("local_rank", &World::local_rank)
      .def("threads", &World::threads)
      .def("barrier", &World::barrier, kUnlocked)
      .def(
          "all_reduce",
          [](const World& world, const Array& values) { world.all_reduce(view_of(values)); },
          kUnlocked)
      .def(
          "broadcast",
          [](const World& world, const Array& values, int root) {
            world.broadcast(view_of(values), root);
          },
          kUnlocked);
}

Parameter add_parameter(Unit& unit, std::string name, const std::vector<std::int64_t>& extents,
                        DType type, bool frozen, const std::optional<Filler>& init) {
  const Shape shape(extents);
  ParameterOptions options{.type = type, .frozen = frozen};
  if (type != DType::f32 && type != DType::bf16 && type != DType::f16) {
    std::function<void(const View&)> integers;
    if (init) integers = [init](const View& values) { fill(*init, values); };
    return unit.add_integers(std::move(name), shape, options, integers);
  }
  if (init) {
    options.init = [init, shape](std::span<float> values) {
      fill(*init, {values.data(), DType::f32, shape});
    };
  }
  return unit.add(std::move(name), shape, options);
}

void bind_model(nb::module_& core) {
  const nb::class_<Parameter> parameter(core, "Parameter");
  nb::class_<Unit>(core, "Unit")
      .def("add", &add_parameter, "name"_a, "shape"_a, "dtype"_a, "frozen"_a, "init"_a.none())
      .def("tie", &Unit::tie);
  nb::class_<Model>(core, "Model")
      .def(nb::init<>())
      .def("add_unit", &Model::add_unit)
      .def("add_buffer", [](Model& model, std::string name, const std::function<Array()>& locate) {
        model.add_buffer(std::move(name), [locate] { return view_of(locate()); });
      });
}

void bind_weights(nb::class_<PyEngine>& engine) {
  engine
      .def(
          "open",
          [](PyEngine& self, const std::optional<Unit>& unit, bool backward, std::uintptr_t on) {
            const Stream stream = stream_of(on);
            if (!unit) return PyScope(self.gather_all(stream));
            return PyScope(backward ? self.backward(*unit, stream) : self.forward(*unit, stream));
          },
          "unit"_a.none(), "backward"_a, "stream"_a, kUnlocked)
      .def(
          "address",
          [](const PyEngine& self, Parameter parameter) {
            return std::bit_cast<std::uintptr_t>(self.weights(parameter).address());
          },
          kUnlocked)
      .def("weights",
           [](const PyEngine& self, Parameter parameter, int gpu) {
             const ConstView weights = (EngineCall(), self.weights(parameter));
             return array_of(weights, gpu, nb::find(self));
           })
      .def(
          "read",
          [](PyEngine& self, Parameter parameter, Field field, const Array& values) {
            self.read(parameter, field, view_of(values).as<float>());
          },
          kUnlocked)
      .def(
          "write",
          [](PyEngine& self, Parameter parameter, Field field, const Array& values) {
            self.write(parameter, field, view_of(values).as<float>());
          },
          kUnlocked);
}

void bind_training(nb::class_<PyEngine>& engine) {
  engine.def("micro_batch", &Engine::micro_batch, kUnlocked)
      .def("skip_micro_batch", &Engine::skip_micro_batch, kUnlocked)
      .def("samples", &Engine::samples, kUnlocked)
      .def("micro_batch_size", &Engine::micro_batch_size)
      .def("loss_scale", &Engine::loss_scale, kUnlocked)
      .def(
          "gradient_ready",
          [](PyEngine& self, Parameter parameter, const Array& gradient, std::uintptr_t stream) {
            self.gradient_ready(
                parameter, view_of(gradient), [held = gradient]() mutable { held = {}; },
                stream_of(stream));
          },
          kUnlocked)
      .def("gradient_unused", &Engine::gradient_unused, kUnlocked)
      .def("expect_gradient", &Engine::expect_gradient, kUnlocked)
      .def("begin_backward", &Engine::begin_backward, kUnlocked)
      .def("end_backward", &Engine::end_backward, kUnlocked)
      .def(
          "finish_gradients",
          [](PyEngine& self, bool force, std::optional<std::int64_t> tokens,
             std::uintptr_t stream) {
            return self.finish_gradients({force, tokens, stream_of(stream)});
          },
          "force_boundary"_a, "tokens"_a.none(), "stream"_a, kUnlocked)
      .def(
          "apply",
          [](PyEngine& self, std::uintptr_t stream) { return self.apply(stream_of(stream)); },
          kUnlocked)
      .def("fail_step", &Engine::fail_step, kUnlocked)
      .def("monitoring", &Engine::monitoring)
      .def("record_loss", &Engine::record_loss, kUnlocked)
      .def("record", &Engine::record, kUnlocked);
}

void bind_state(nb::class_<PyEngine>& engine) {
  using Value = std::optional<double>;
  engine.def("learning_rate", &Engine::learning_rate, kUnlocked)
      .def("set_learning_rate", &Engine::set_learning_rate, kUnlocked)
      .def(
          "set_group",
          [](PyEngine& self, const std::vector<Parameter>& parameters, Value lr, Value decay,
             Value beta1, Value beta2,
             Value epsilon) { self.set_group(parameters, {lr, decay, beta1, beta2, epsilon}); },
          "parameters"_a, "lr"_a.none(), "weight_decay"_a.none(), "beta1"_a.none(),
          "beta2"_a.none(), "epsilon"_a.none(), kUnlocked)
      .def("freeze", &Engine::freeze, kUnlocked)
      .def("unfreeze", &Engine::unfreeze, kUnlocked)
      .def("progress", &Engine::progress, kUnlocked)
      .def("set_progress", &Engine::set_progress, kUnlocked)
      .def("set_updates", &Engine::set_updates, kUnlocked)
      .def(
          "restore_loss_scale",
          [](PyEngine& self, double scale, std::int64_t clean_steps, std::int64_t hysteresis) {
            restore_loss_scale(self, scale, clean_steps, hysteresis);
          },
          kUnlocked);
}

Contents contents_of(bool only_trained) {
  return only_trained ? Contents::trained : Contents::everything;
}

void bind_checkpoints(nb::class_<PyEngine>& engine) {
  engine
      .def("save",
           [](PyEngine& self, const fs::path& directory, const nb::bytes& shared, int keep_last,
              bool only_trained) {
             const ProgramState state{.shared_bytes = text_of(shared)};
             const EngineCall call;
             Checkpoints(self, directory, keep_last, contents_of(only_trained)).save(state);
           })
      .def("resume",
           [](PyEngine& self, const fs::path& directory) -> std::optional<nb::bytes> {
             const auto loaded = (EngineCall(), Checkpoints(self, directory).resume());
             return loaded ? std::optional(bytes_of(loaded->shared_bytes)) : std::nullopt;
           })
      .def(
          "load_checkpoint",
          [](PyEngine& self, const fs::path& path) { load_checkpoint(self, path); }, kUnlocked)
      .def(
          "load_weights",
          [](PyEngine& self, const fs::path& path, bool strict) {
            load_weights(self, path, strict ? Missing::refuse : Missing::keep);
          },
          kUnlocked)
      .def(
          "export_weights",
          [](PyEngine& self, const fs::path& file, DType type, bool only_trained) {
            export_weights(self, file, type, {.contents = contents_of(only_trained)});
          },
          kUnlocked);
}

void bind_engine(nb::module_& core) {
  nb::class_<PyScope>(core, "Scope").def("close", &Scope::close, kUnlocked);
  nb::class_<PyEngine> engine(core, "Engine");
  engine.def(
      "__init__",
      [](PyEngine* self, const World& world, const Config& config, const Model& model, bool gpu) {
        new (self) PyEngine(
            Engine(world, config, model, {.device = gpu ? DeviceKind::cuda : DeviceKind::cpu}));
      },
      kUnlocked);
  bind_weights(engine);
  bind_training(engine);
  bind_state(engine);
  bind_checkpoints(engine);
}

}  // namespace
}  // namespace zerort::python

NB_MODULE(_core, core) {  // NOLINT(performance-unnecessary-value-param)
  using namespace zerort::python;
  // A model that is alive at exit still holds its engine.
  nanobind::set_leak_warnings(false);
  core.attr("__version__") = ZERORT_VERSION;
  core.def("end_waits_on_interrupt", &end_waits_on_interrupt);
  bind_values(core);
  bind_world(core);
  bind_model(core);
  bind_engine(core);
}
