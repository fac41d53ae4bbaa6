"""Small networks, and plain PyTorch on the combined batch to say what training must give."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, TOKENS = 24, 13
ADAMW = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, reentrant=None):
        x = x + self.down.bias
        if reentrant is not None:
            return checkpoint(self.branch, x, use_reentrant=reentrant) + x
        return self.branch(x) + x

    def branch(self, x):
        return self.down(self.up(self.norm(x)).tanh())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, k):
        return self.experts[k % 2](x)


class Network(nn.Module):
    """With a tied weight, a frozen layer, an unused layer and a buffer."""

    def __init__(self, style="plain"):
        super().__init__()
        self.style = style
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.mixture = Experts() if style == "experts" else None
        self.unused = nn.Linear(2, 2)
        self.last = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, TOKENS)
        self.head.weight = self.embedding.weight
        self.blocks[1].up.requires_grad_(False)
        self.register_buffer("gain", torch.rand(WIDTH) / 4)

    def all_blocks(self, x):
        for block in self.blocks:
            x = block(x)
        return self.last(x)

    def forward(self, k):
        tokens = torch.randint(TOKENS, (5,), generator=torch.Generator().manual_seed(k))
        x = self.embedding(tokens)
        reentrant = "non-reentrant" not in self.style
        if self.style.endswith("blocks"):
            for block in [*self.blocks, self.blocks[0]]:
                x = checkpoint(block, x, use_reentrant=reentrant)
        elif self.style.endswith("within"):
            for block in self.blocks:
                x = block(x, reentrant)
        elif self.style.endswith("whole"):
            x = checkpoint(self.all_blocks, x, use_reentrant=reentrant)
        else:
            x = self.all_blocks(x)
        if self.style == "twice":
            x = self.all_blocks(x)
        if self.mixture:
            x = self.mixture(x, k)
        logits = self.head(x * self.gain.to(x.dtype))
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))


def seeded(make, *arguments, seed=0):
    torch.manual_seed(seed)
    return make(*arguments)


def config(stage, accumulation=2, **others):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "zerort": {"timeout_seconds": 180},
    } | others


class Reference:
    def __init__(self, module, optimizer=None):
        self.module = module
        self.optimizer = optimizer or torch.optim.AdamW(module.parameters(), **ADAMW)

    def step(self, micro_batches, loss_of=None, divisor=None):
        trained = [each for each in self.module.parameters() if each.requires_grad]
        self.module.zero_grad()
        for each in trained:
            each.grad = torch.zeros_like(each)  # An unused parameter is updated with zeros.
        for k in micro_batches:
            ((loss_of or self.module)(k) / (divisor or len(micro_batches))).backward()
        norm = nn.utils.clip_grad_norm_(trained, 0.5)
        self.optimizer.step()
        return float(norm)

    def train(self, steps, first=0):
        size = 2 * dist.get_world_size()
        return [self.step(range(i * size, (i + 1) * size)) for i in range(first, first + steps)]

    def check(self, module, read, tolerance=1e-5):
        found = {name: read(each) for name, each in module.named_parameters()}
        expected = {name: each.detach() for name, each in self.module.named_parameters()}
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
