// zerort for loops written with Eigen: views of weights and loans, and tensor-parallel layers.
#pragma once

#include "zerort/eigen/linear.hpp"
#include "zerort/eigen/sharded_parameter.hpp"
#include "zerort/eigen/views.hpp"
#include "zerort/zerort.hpp"
