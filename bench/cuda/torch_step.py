"""Times PyTorch's clip_grad_norm_, fused AdamW and cast to BF16 on bench_cuda's tensors."""

import argparse
import statistics
import time

import torch

TRIALS = 9


def gpt2_sizes(width: int) -> list[int]:
    layer = [times * width * width for times in (3, 1, 4, 4)]
    layer += [times * width for times in (3, 1, 4, 1, 1, 1, 1, 1)]
    return [50257 * width, 1024 * width, width, width, *layer * 12]


def step_seconds(device: str, width: int) -> float:
    masters = [torch.zeros(size, device=device, requires_grad=True) for size in gpt2_sizes(width)]
    weights = [torch.empty_like(master, dtype=torch.bfloat16) for master in masters]
    optimizer = torch.optim.AdamW(masters, weight_decay=0.01, fused=True)
    synchronize = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize

    def trial() -> float:
        for master in masters:
            master.grad = (torch.rand_like(master) + 0.5) / 64
        synchronize()
        start = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        synchronize()
        return time.perf_counter() - start

    trial()
    return statistics.median(trial() for _ in range(TRIALS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", choices=["cuda", "cpu"])
    device = parser.parse_args().device
    seconds = step_seconds(device, 768 if device == "cuda" else 16)
    print(f"PyTorch's step\t{seconds * 1e3:.4g}\tms")


if __name__ == "__main__":
    main()
