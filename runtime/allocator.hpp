#pragma once

#include "comm/connections.hpp"
#include "memory/ledger.hpp"
#include "runtime/job.hpp"
#include "zerort/engine.hpp"

namespace zerort {

/// Collective. Where each kind of an engine's memory comes from. The arguments outlive the
/// allocator.
Allocator make_allocator(const Job& job, const EngineOptions& options, Ledger& ledger,
                         Device& device, Connections& connections);

}  // namespace zerort
