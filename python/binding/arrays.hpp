// Views to and from DLPack, which is all that this extension knows of PyTorch.
#pragma once

#include <nanobind/ndarray.h>

#include <zerort/view.hpp>

namespace zerort::python {

using Array = nanobind::ndarray<nanobind::c_contig>;

/// Throws InputError for a type or a device that the engine lacks.
View view_of(const Array& array);
/// An array on the view's memory, which keeps `owner` alive. `gpu` is the number of the device.
nanobind::ndarray<> array_of(const ConstView& view, int gpu = 0, nanobind::handle owner = {});

}  // namespace zerort::python
