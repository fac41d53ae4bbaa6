#pragma once

namespace zerort::test {

/// Runs PeerRounds on one GPU, and says whether the sums are right.
bool peer_rounds_are_right_on_one_gpu();

}  // namespace zerort::test
