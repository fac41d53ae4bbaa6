#pragma once

#include <algorithm>

#include "comm/transport.hpp"
#include "memory/timeline.hpp"

namespace zerort {

/// Runs a collective of `transport`, and puts it on the timeline, which may be null. A transport
/// knows only how long it has waited in all, so the collective's waits appear as one, at its start.
template <class Collective>
void traced(Timeline* timeline, const Transport& transport, const Tag& tag,
            const Collective& collective) {
  if (timeline == nullptr || !timeline->on()) return collective();
  const Timeline::Span span(*timeline, Timeline::Kind::collective, tag);
  const Seconds before = transport.time_waiting();
  collective();
  const auto waited =
      std::chrono::duration_cast<std::chrono::nanoseconds>(transport.time_waiting() - before);
  if (waited.count() <= 0) return;
  timeline->add(Timeline::Kind::wait, "waiting for peers", span.start(),
                std::min<std::int64_t>(waited.count(), timeline->now() - span.start()));
}

}  // namespace zerort
