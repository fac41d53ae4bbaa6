import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import zerort
from networks import WIDTH, Block, Network, Reference, config, seeded
from safetensors.torch import load_file
from torch import nn

sharded_stages = pytest.mark.parametrize("stage", [2, 3])


def start(stage, style="plain", **others):
    """The ranks draw different values, and rank 0's must win."""
    module = seeded(Network, style, seed=torch.distributed.get_rank())
    return (
        module,
        zerort.Trainer(module, config(stage, **others)),
        Reference(seeded(Network, style)),
    )


def train(module, trainer, until):
    norms = []
    while trainer.steps < until:
        trainer.backward(module(trainer.micro_batch or 0))
        if result := trainer.step():
            norms.append(result.grad_norm)
    return norms


STYLES = ["plain", "twice", "experts"] + [
    f"{kind} {span}"
    for kind in ("reentrant", "non-reentrant")
    for span in ("blocks", "within", "whole")
]


@pytest.mark.parametrize(
    "stage, style",
    [(0, "experts"), (0, "reentrant blocks"), (1, "twice"), (1, "non-reentrant whole")]
    + [(stage, style) for stage in (2, 3) for style in STYLES],
)
def test_training_matches_pytorch(stage, style):
    module, trainer, reference = start(stage, style)
    assert train(module, trainer, 3) == pytest.approx(reference.train(3), rel=1e-4)
    reference.check(module, trainer.read)
    assert all(each.grad is None for each in module.parameters())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_stages_2_and_3_give_the_same_bits(precision):
    """Under FP16, stage 3 gathers by copying, so autograd's saved views must follow the weights."""
    block = {precision: {"enabled": True, "initial_scale_power": 4}}
    runs = [start(stage, "twice", **block) for stage in (2, 3)]
    for module, trainer, _ in runs:
        train(module, trainer, 3)
    (first, first_trainer, reference), (second, second_trainer, _) = runs
    for one, other in zip(first.parameters(), second.parameters()):
        assert torch.equal(first_trainer.read(one), second_trainer.read(other))
    reference.train(3)
    reference.check(second, second_trainer.read, tolerance=0.02)


def test_state_on_disk_gives_the_bits_that_it_has_in_memory(folder):
    on_disk = {"device": "nvme", "nvme_path": str(folder)}
    zero = config(3)["zero_optimization"] | {"offload_optimizer": on_disk, "offload_param": on_disk}
    runs = [start(3, "twice"), start(3, "twice", zero_optimization=zero)]
    for module, trainer, _ in runs:
        train(module, trainer, 3)
    (first, first_trainer, _), (second, second_trainer, _) = runs
    for one, other in zip(first.parameters(), second.parameters()):
        assert torch.equal(first_trainer.read(one), second_trainer.read(other))


@sharded_stages
def test_gradients_are_released_during_the_backward_pass(stage):
    module, trainer, _ = start(stage)
    gradients, alive = [], []
    # Autograd keeps this very storage as `grad`.
    module.blocks[2].norm.bias.register_hook(
        lambda gradient: gradients.append(weakref.ref(gradient.untyped_storage()))
    )
    for parameter in (module.blocks[2].norm.bias, module.embedding.weight):
        parameter.register_hook(lambda _: alive.append(gradients[0]() is not None))
    trainer.backward(module(0))
    assert alive == [True, False]


@sharded_stages
def test_an_idle_rank_and_a_skipped_micro_batch_are_left_out(stage):
    ranks = torch.distributed.get_world_size()
    batch = {"train_batch_size": ranks + 1, "gradient_accumulation_steps": None}
    module, trainer, reference = start(stage, "non-reentrant whole", **batch)
    while trainer.steps < 1:
        if trainer.micro_batch == 1:
            trainer.skip_micro_batch()
        trainer.backward(module(trainer.micro_batch or 0))
        trainer.step()
    reference.step([k for k in range(ranks + 1) if k != 1])
    reference.check(module, trainer.read)


@sharded_stages
def test_two_forward_passes_and_then_their_backward_passes(stage):
    module, trainer, reference = start(stage)
    for loss in [module(trainer.rank), module(trainer.rank + trainer.world_size)]:
        trainer.backward(loss)
        trainer.step()
    reference.train(1)
    reference.check(module, trainer.read)


def pair():
    return nn.ModuleDict({name: nn.Sequential(Block(), Block()) for name in ("first", "second")})


def loss_through(modules, k):
    x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(k))
    return modules["second"](modules["first"](x)).square().mean()


@pytest.mark.parametrize("stages", [(2, 3), (3, 2), (3, 3), (2, 2)])
@pytest.mark.parametrize("takers", [["first"], ["second"], ["first", "second"]])
def test_only_the_listed_trainers_take_gradients(stages, takers):
    ours, theirs = seeded(pair), seeded(pair)
    trainers = {name: zerort.Trainer(ours[name], config(s, 1)) for name, s in zip(ours, stages)}
    zerort.backward(loss_through(ours, trainers["first"].rank), [trainers[n] for n in takers])
    for name, trainer in trainers.items():
        reference = Reference((fresh := copy.deepcopy(theirs))[name])
        if name in takers:
            trainer.step()
            reference.step(range(trainer.world_size), lambda k: loss_through(fresh, k))
        reference.check(ours[name], trainer.read)
    assert all(each.grad is None for each in ours.parameters())


def test_no_loss_is_refused_after_a_pass_through_another_sharded_module():
    ours, theirs = seeded(pair), seeded(pair)
    trainer, _other = (zerort.Trainer(ours[name], config(3, 1)) for name in ours)
    loss = loss_through(ours, trainer.rank)
    if trainer.rank == 1:
        with pytest.raises(zerort.InputError, match="give the loss times 0"):
            trainer.backward(None)
    trainer.backward(loss * (trainer.rank != 1))
    trainer.step()
    reference = Reference(theirs["first"])
    reference.step(range(trainer.world_size), lambda k: loss_through(theirs, k) * (k != 1))
    reference.check(ours["first"], trainer.read)


def test_a_gradient_penalty_needs_gathered_weights():
    def penalty(module, k):
        x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(k), requires_grad=True)
        return torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().mean()

    module, reference = seeded(pair)["first"], Reference(seeded(pair)["first"])
    trainer = zerort.Trainer(module, config(3, 1))
    with pytest.raises(zerort.InputError, match="'1', which is not gathered"):
        penalty(module, 0)
    with trainer.gathered():
        trainer.backward(penalty(module, trainer.rank))
    trainer.step()
    reference.step(range(trainer.world_size), lambda k: penalty(reference.module, k))
    reference.check(module, trainer.read)


def test_stage_3_shows_weights_only_in_their_unit():
    module, trainer, reference = start(3)
    with pytest.raises(RuntimeError, match="'blocks.0.up.weight' is sharded"):
        module.blocks[0].up.weight.sum()
    with trainer.gathered(), torch.no_grad():
        for k in range(trainer.rank + 1):
            assert module(k) == pytest.approx(reference.module(k))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, WIDTH))
        self.bias = nn.Parameter(torch.randn(WIDTH))

    def forward(self):
        return self.weight[:2], {"bias": self.bias}


def test_views_of_weights_outlast_the_gather():
    """Under FP16 a gather copies, into memory that the next gather reuses."""

    def loss_of(tables):
        outputs = [table() for table in tables]
        return sum((rows * more["bias"]).float().square().mean() for rows, more in outputs)

    module, plain = (seeded(lambda: nn.ModuleList(Table() for _ in range(6))) for _ in range(2))
    initial = {name: each.half() for name, each in plain.state_dict().items()}
    trainer = zerort.Trainer(module, config(3, 1, fp16={"enabled": True, "initial_scale_power": 4}))
    with trainer.gathered():
        state = module.state_dict()
    trainer.backward(loss_of(module))
    norm = Reference(plain).step([0], lambda _: loss_of(plain))
    assert trainer.step().grad_norm == pytest.approx(norm, rel=0.01)
    loss_of(module)
    torch.testing.assert_close(dict(state), initial, rtol=0, atol=0)


def test_units_can_be_chosen_and_may_nest():
    module, reference = seeded(Network), Reference(seeded(Network))
    units = [module.embedding, module.blocks[0], module.blocks[0].up, module.head]
    trainer = zerort.Trainer(module, config(3), units=units)
    assert module.blocks[1].up.weight.sum().isfinite()
    with pytest.raises(RuntimeError, match="'embedding.weight' is sharded"):
        module.embedding.weight.sum()
    train(module, trainer, 2)
    reference.train(2)
    reference.check(module, trainer.read)


@sharded_stages
def test_groups_freezing_and_unfreezing(stage):
    module, trainer, _ = start(stage)
    plain = seeded(Network)
    own = {"lr": 0.03, "betas": (0.8, 0.9), "weight_decay": 0.0}
    others = [each for name, each in plain.named_parameters() if not name.startswith("last")]
    groups = [{"params": others}, {"params": plain.last.parameters(), **own}]
    reference = Reference(plain, torch.optim.AdamW(groups, **config(0)["optimizer"]["params"]))
    trainer.set_group(module.last.parameters(), **own)
    train(module, trainer, 1)
    reference.train(1)
    trainer.freeze(module.blocks[2].parameters())
    trainer.unfreeze(module.blocks[1].up.parameters())
    plain.blocks[2].requires_grad_(False)
    plain.blocks[1].up.requires_grad_(True)
    train(module, trainer, 3)
    reference.train(2, first=1)
    reference.check(module, trainer.read)


def test_a_resumed_run_goes_on_at_another_stage_and_exports(folder):
    module, trainer, reference = start(2)
    assert trainer.resume(folder / "run") is None
    train(module, trainer, 2)
    trainer.save(folder / "run", {"epoch": np.int64(7)})
    with pytest.raises(Exception, match="Weights only load failed"):
        trainer.save(folder / "run", {"folder": folder})

    module = seeded(Network, seed=5)
    trainer = zerort.Trainer(module, config(3))
    assert trainer.resume(folder / "run") == {"epoch": 7}
    train(module, trainer, 4)
    reference.train(4)
    trainer.export(folder / "model.safetensors")
    exported = load_file(folder / "model.safetensors")
    torch.testing.assert_close(exported, dict(reference.module.state_dict()), rtol=0, atol=1e-5)
    torch.distributed.barrier()


def test_a_module_on_the_meta_device_is_loaded_or_initialised(folder):
    _, trainer, reference = start(2)
    trainer.export(folder / "model.safetensors")

    def empty():
        with torch.device("meta"):
            module = Network()
        module.gain = torch.zeros(WIDTH)
        return module

    with pytest.raises(zerort.InputError, match="'embedding.weight' is on the meta device"):
        zerort.Trainer(empty(), config(3))
    module = empty()
    trainer = zerort.Trainer(module, config(3), init=lambda name, values: values.fill_(len(name)))
    assert trainer.read(module.last.bias).tolist() == [len("last.bias")] * WIDTH
    module = empty()
    trainer = zerort.Trainer(module, config(3), weights=folder / "model.safetensors")
    train(module, trainer, 1)
    reference.train(1)
    reference.check(module, trainer.read)


def test_integer_weights_and_batch_norm(folder):
    class Quantized(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Parameter(torch.arange(16, dtype=torch.int8).view(4, 4), False)
            self.register_buffer("mask", torch.tensor([[True, False, True, True]]))

        def forward(self, x):
            return x @ self.codes.to(x.dtype) * self.mask

    module = nn.Sequential(nn.BatchNorm1d(4), Quantized())
    trainer = zerort.Trainer(module, config(3, 1, bf16={"enabled": True}))
    trainer.backward(module(torch.randn(8, 4).bfloat16()).square().mean())
    assert trainer.step().grad_norm > 0
    trainer.export(folder / "model.safetensors")
    exported = load_file(folder / "model.safetensors")
    assert exported["1.codes"].flatten().tolist() == list(range(16))
    assert exported["1.mask"].tolist() == [[True, False, True, True]]
    assert exported["0.num_batches_tracked"] == 1
    fresh = [nn.Sequential(nn.BatchNorm1d(4), Quantized()) for _ in range(2)]
    for each in fresh:
        each[1].mask.logical_not_()
    fresh[0].load_state_dict(exported)
    zerort.Trainer(fresh[1], config(2), weights=folder / "model.safetensors")
    for each in fresh:
        torch.testing.assert_close(each[1].mask, module[1].mask)
    torch.distributed.barrier()


@sharded_stages
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_on_one_rank_discards_the_step_on_all(stage, where):
    module, trainer, reference = start(stage, accumulation=1)

    def fail(*_):
        if trainer.rank == 1:
            raise ValueError("a bad sample")

    layer = module.blocks[1].down
    hook = (
        layer.register_forward_hook(fail) if where == "forward" else layer.bias.register_hook(fail)
    )
    try:
        trainer.backward(module(0))
    except ValueError:
        assert trainer.rank == 1
    with pytest.raises(zerort.InputError, match="a bad sample|did the forward raise"):
        trainer.step()
    hook.remove()
    trainer.backward(module(trainer.rank))
    trainer.step()
    reference.step(range(trainer.world_size))
    reference.check(module, trainer.read)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda module: module.last.bias.detach().add_(0), "'last.bias' was modified in place"),
        (lambda module: module.last.requires_grad_(False), "requires_grad of 'last.weight'"),
        (lambda module: setattr(module.unused.bias, "data", torch.zeros(2)), "no longer holds"),
        (lambda module: setattr(module, "last", nn.Linear(WIDTH, WIDTH)), "added or replaced"),
    ],
)
def test_a_change_behind_the_engines_back_is_named(mistake, message):
    module, trainer, _ = start(2)
    mistake(module)
    with pytest.raises(zerort.InputError, match=message):
        trainer.backward(module(0))


def test_misuse_is_refused():
    module, trainer, _ = start(2, accumulation=1)
    with pytest.raises(zerort.InputError, match=r"from loss.backward\(\)"):
        module(0).backward()
    with pytest.raises(zerort.InputError, match="must be one number"):
        trainer.backward(module(0).expand(2))
    stale = module(0)
    train(module, trainer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trainer.backward(stale)
    with pytest.raises(zerort.InputError, match="stage is 4"):
        zerort.Trainer(Network(), config(4))


def test_a_dropped_module_takes_its_engine_with_it():
    module, trainer, _ = start(3)
    train(module, trainer, 1)
    watched = [weakref.ref(module), weakref.ref(trainer._attached)]
    del module, trainer
    gc.collect()
    assert [each() for each in watched] == [None, None]
