// ZeRO sharded training for C++ training loops.
//
// Every call is marked "Local" (it involves this rank alone) or "Collective" (every rank makes it,
// in the same order).
#pragma once

#include "zerort/checkpoint.hpp"
#include "zerort/config.hpp"
#include "zerort/engine.hpp"
#include "zerort/error.hpp"
#include "zerort/model.hpp"
#include "zerort/numbers.hpp"
#include "zerort/report.hpp"
#include "zerort/safetensors.hpp"
#include "zerort/view.hpp"
#include "zerort/world.hpp"
