import argparse
import importlib.metadata
import json
import pickle
import re
import shutil
import sys
from collections import deque
from pathlib import Path

import deepspeed
import numpy as np
import pytest
import torch
import torch.distributed as dist
import zerort
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_set_full_grad,
)
from deepspeed.zero import GatheredParameters, Init
from make_checkpoints import CASES, FUTURES, Model, go_on, scales_after, start
from networks import ADAMW, Network, Reference, config, seeded
from safetensors.torch import load_file
from zerort.convert import convert

SAVED = Path(__file__).parents[2] / "data" / "deepspeed-python"
RANK, RANKS = dist.get_rank(), dist.get_world_size()
sharded_stages = pytest.mark.parametrize("stage", [2, 3])


def values(parameter):
    with GatheredParameters(parameter):
        return parameter.detach().clone()


def train(engine, steps):
    first = engine.global_steps * 2
    for k in range(first, first + 2 * steps):
        engine.backward(engine(k * RANKS + RANK))
        engine.step()


def two_groups(module):
    parameters = [each for each in module.parameters() if each.requires_grad]
    return [
        {"params": [each for each in parameters if each.dim() > 1]},
        {"params": [each for each in parameters if each.dim() == 1], "lr": 0.03, "weight_decay": 0},
    ]


@pytest.mark.parametrize(
    "ours, theirs, options",
    [
        (torch.optim.AdamW, None, {"eps": 1e-3, "betas": (0.8, 0.9)}),
        (torch.optim.Adam, None, {"eps": 1e-3}),
        (torch.optim.SGD, None, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.Adagrad, None, {"eps": 1e-3}),
        (FusedAdam, torch.optim.AdamW, {"eps": 1e-3}),
        (DeepSpeedCPUAdam, torch.optim.AdamW, {"eps": 1e-3}),
    ],
)
def test_a_programs_optimizer_and_scheduler_are_followed_through_a_resume(
    ours, theirs, options, folder
):
    def make(kind, seed):
        module = seeded(Network, seed=seed)
        optimizer = kind(two_groups(module), lr=0.01, weight_decay=0.1, **options)
        return module, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    for seed in (0, 1):
        module, optimizer, scheduler = make(ours, seed)
        engine, *_ = deepspeed.initialize(
            model=module, optimizer=optimizer, lr_scheduler=scheduler, config=config(3)
        )
        if seed:
            assert engine.load_checkpoint(folder)[1] == {"rank": RANK}
        train(engine, 2)
        engine.save_checkpoint(folder, client_state={"rank": RANK})

    plain, optimizer, scheduler = make(theirs or ours, 0)
    reference = Reference(plain, optimizer)
    for step in range(4):
        reference.train(1, first=step)
        scheduler.step()
    reference.check(module, values)
    assert engine.get_lr() == scheduler.get_last_lr()
    assert (engine.global_steps, engine.global_samples) == (4, 8 * RANKS)
    assert (folder / "latest").read_text() == "global_step4"
    dist.barrier()


def warm_up(**params):
    linear = {"warmup_num_steps": 4, "warmup_type": "linear"}
    return {"type": "WarmupLR", "params": linear | params}


@pytest.mark.parametrize(
    "params, peaks", [({}, [0.01, 0.03]), ({"warmup_max_lr": 0.02}, [0.02, 0.02])]
)
def test_a_warm_up_with_no_peak_ends_at_each_groups_own_rate(params, peaks):
    module, plain = seeded(Network), seeded(Network)
    settings = config(2, scheduler=warm_up(warmup_min_lr=0.002, **params))
    engine, *_ = deepspeed.initialize(None, module, None, two_groups(module), config=settings)
    reference = Reference(plain, torch.optim.AdamW(two_groups(plain), **ADAMW))
    for step, warmth in enumerate([0, 0, 0.25, 0.5, 0.75, 1]):
        for group, peak in zip(reference.optimizer.param_groups, peaks):
            group["lr"] = 0.002 + warmth * (peak - 0.002)
        train(engine, 1)
        reference.train(1, first=step)
    assert engine.get_lr() == pytest.approx(peaks)
    reference.check(module, values)


@pytest.mark.parametrize("writer", ["deepspeed", "zerort"])
def test_the_counts_and_the_schedule_load_without_the_optimizer(writer, folder):
    saved = SAVED / "stage2-fp32"
    model, whole = start("stage2-fp32")
    whole.load_checkpoint(saved)
    if writer == "zerort":
        whole.save_checkpoint(saved := folder, client_state={"epoch": 11})

    def loaded(**options):
        fresh, engine = start("stage2-fp32", seed=1)
        assert engine.load_checkpoint(saved, **options)[1]["epoch"] == 11
        assert torch.equal(fresh.up.weight, model.up.weight)
        assert not safe_get_full_optimizer_state(fresh.up.weight, "exp_avg").any()
        return engine.global_steps, engine.global_samples, engine.get_lr()

    rate = 0.01 * np.log(3) / np.log(8)
    assert loaded(load_optimizer_states=False) == (3, 48, pytest.approx([rate, rate]))
    assert loaded(load_module_only=True) == (0, 0, [0, 0])
    with pytest.warns(UserWarning, match="the step count is not loaded"):
        assert loaded(load_optimizer_states=False, load_lr_scheduler_states=False) == (0, 0, [0, 0])


class OwnState:
    def __getstate__(self):
        return [1, 2, 3]


@sharded_stages
def test_client_state_comes_back_or_is_refused_by_the_save(stage, folder):
    engine, *_ = deepspeed.initialize(model=Network(), config=config(stage))
    state = {"best": np.float64(0.5), "random": np.random.RandomState(1).get_state()}
    with pytest.warns(UserWarning, match="OwnState, which are loaded as plain records"):
        engine.save_checkpoint(folder, "tag", state | {"own": OwnState()})
    with pytest.raises(zerort.InputError, match="cannot read the program's state|failed on rank 1"):
        engine.save_checkpoint(folder, "tag", {"recent": deque([1, 2]) if RANK == 1 else None})
    with pytest.warns(UserWarning, match="plain records"):
        found = engine.load_checkpoint(folder)[1]
    assert found.pop("own").state == [1, 2, 3]
    assert type(found["best"]) is np.float64
    np.testing.assert_equal(found, state)


def test_a_tag_that_is_saved_again_keeps_its_state_and_its_weights_together(folder):
    engine, *_ = deepspeed.initialize(model=seeded(Network), config=config(2))
    for step in (1, 2):
        train(engine, 1)
        engine.save_checkpoint(folder, "last", {"step": step})
        if step == 1 and RANK == 0:
            shutil.copytree(folder / "last", folder / "earlier")
    # As if a save had been killed before it deleted the last, and another before it was complete.
    if RANK == 0:
        shutil.copytree(folder / "earlier", folder / "last", dirs_exist_ok=True)
        shutil.copytree(folder / "earlier/step-00000001", folder / "last/step-00000003.partial")
        (folder / "empty").mkdir()
    dist.barrier()
    for tag, step in (("earlier", 1), ("last", 2)):
        assert engine.load_checkpoint(folder, tag)[1] == {"step": step}
        assert engine.global_steps == step
    with pytest.raises(zerort.InputError, match="no complete checkpoint"):
        engine.load_checkpoint(folder, "empty")


@sharded_stages
@pytest.mark.parametrize("scale_wrt_gas", [True, False])
def test_windows_of_any_length_are_scaled_as_in_deepspeed(stage, scale_wrt_gas):
    module, reference = seeded(Network), Reference(seeded(Network))
    engine, *_ = deepspeed.initialize(model=module, config=config(stage))
    for length in (1, 3, 2):
        for k in range(length):
            engine.set_gradient_accumulation_boundary(k == length - 1)
            engine.backward(engine(k * RANKS + RANK), scale_wrt_gas=scale_wrt_gas)
        engine.step()
        norm = reference.step(range(length * RANKS), divisor=RANKS * (2 if scale_wrt_gas else 1))
        assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-4)
    reference.check(module, values)


@sharded_stages
def test_gradients_can_be_read_and_written_before_the_step(stage):
    module, plain = seeded(Network), seeded(Network)
    engine, *_ = deepspeed.initialize(model=module, config=config(stage, 1, gradient_clipping=0))
    engine.backward(engine(RANK))
    sum(plain(k) / RANKS for k in range(RANKS)).backward()
    bias = module.blocks[0].up.bias
    torch.testing.assert_close(safe_get_full_grad(bias), plain.blocks[0].up.bias.grad)
    safe_set_full_grad(bias, torch.full((48,), 2.0))
    engine.step()
    assert safe_get_full_optimizer_state(bias, "exp_avg").tolist() == pytest.approx([0.2] * 48)


def test_zero_init_spreads_rank_0s_values_over_the_ranks():
    def fill(module):
        if isinstance(module, torch.nn.LayerNorm):
            torch.nn.init.constant_(module.weight, 0.5)

    with Init(config_dict_or_path=config(3), remote_device="nvme"):
        module = seeded(Network, seed=RANK).apply(fill)
    reference = Reference(seeded(Network).apply(fill))
    assert (module.last.weight.numel(), module.last.weight.ds_numel) == (0, 24 * 24)
    kept = [each._zerort._values for each in module.parameters()]
    whole = sum(each.numel() for each in reference.module.parameters())
    assert 0 < sum(each.numel() for each in kept if each is not None) < 1.3 * whole / RANKS
    engine, *_ = deepspeed.initialize(model=module, config=config(3))
    train(engine, 2)
    reference.train(2)
    reference.check(module, values)


def test_only_the_modifier_ranks_changes_last_and_other_masters_keep_their_bits():
    module, plain = seeded(Network), seeded(Network)
    deepspeed.initialize(model=module, config=config(3, bf16={"enabled": True}))
    for ours, theirs in [(module.last.bias, plain.last.bias)] + [
        (module.blocks[0].up.bias, plain.blocks[0].up.bias)
    ]:
        with GatheredParameters([ours], modifier_rank=1), torch.no_grad():
            ours[0] = 3 + RANK
        with GatheredParameters([ours]), torch.no_grad():
            ours[1] = 9
        assert safe_get_full_fp32_param(ours).tolist() == [4, *theirs[1:].tolist()]


@sharded_stages
def test_a_second_engine_takes_a_module_over(stage):
    module, reference = seeded(Network), Reference(seeded(Network))
    evaluator, optimizer, *_ = deepspeed.initialize(model=module, config=config(3, optimizer=None))
    assert optimizer is None
    assert evaluator(0).item() == pytest.approx(reference.module(0).item())
    engine, *_ = deepspeed.initialize(model=module, config=config(stage))
    train(engine, 2)
    reference.train(2)
    reference.check(module, values)


def test_a_config_file_a_data_loader_and_a_saved_model(folder):
    settings = config(3)
    settings["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    file = folder / f"{RANK}.json"
    file.write_text(json.dumps(settings))
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    arguments = parser.parse_args(["--deepspeed_config", str(file)])
    engine, _, loader, _ = deepspeed.initialize(arguments, seeded(Network), None, None, range(12))
    seen = torch.tensor([sum(int(batch) for batch in loader)])
    deepspeed.comm.all_reduce(seen)
    assert seen == sum(range(12))
    assert engine.save_16bit_model(folder)
    torch.testing.assert_close(
        torch.load(folder / "pytorch_model.bin"), dict(seeded(Network).state_dict())
    )
    dist.barrier()


@pytest.mark.parametrize("micro, steps", [(3, None), (None, 2), (3, 2)])
def test_any_two_batch_keys_give_the_third(micro, steps):
    settings = config(2, steps, train_batch_size=6 * RANKS, train_micro_batch_size_per_gpu=micro)
    engine, *_ = deepspeed.initialize(model=Network(), config=settings)
    assert (engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()) == (3, 2)


def test_patching_too_late_is_refused(monkeypatch):
    monkeypatch.delitem(sys.modules, "deepspeed")
    monkeypatch.setitem(sys.modules, "accelerate", object())
    with pytest.raises(zerort.InputError, match="accelerate was imported before"):
        zerort.patch_deepspeed()


def test_training_may_follow_a_first_evaluation_in_inference_mode():
    module, reference = seeded(Network), Reference(seeded(Network))
    engine, *_ = deepspeed.initialize(model=module, config=config(3))
    with torch.inference_mode():
        engine(0)
    train(engine, 2)
    reference.train(2)
    reference.check(module, values)


def test_common_mistakes_are_named(folder):
    with pytest.raises(zerort.InputError, match="'weight' is on the meta device"):
        deepspeed.initialize(model=torch.nn.Linear(2, 2, device="meta"), config=config(2))
    stale = torch.optim.AdamW(Network().parameters())
    with pytest.raises(zerort.InputError, match="parameters from outside the model"):
        deepspeed.initialize(model=Network(), optimizer=stale, config=config(2))
    engine, *_ = deepspeed.initialize(model=Network(), config=config(3))
    with pytest.raises(zerort.InputError, match="'last.bias' belongs to an engine"):
        pickle.dumps(engine.module.last.bias)
    with pytest.warns(UserWarning, match="nothing was saved"):
        assert not engine.save_16bit_model(folder)
    engine.backward(engine(0))
    engine.step()
    with pytest.raises(zerort.InputError, match="ends a window of gradient accumulation"):
        engine.save_checkpoint(folder)
    engine.backward(engine(1))
    engine.step()
    engine.destroy()
    with pytest.raises(zerort.InputError, match="after the engine's destroy"):
        engine.step()


def test_what_is_not_supported_is_named():
    assert importlib.metadata.version("deepspeed") == "0.20.3+zerort"
    assert not hasattr(deepspeed, "init_inference")
    with pytest.raises(NotImplementedError, match="deepspeed.init_inference"):
        deepspeed.init_inference()
    with pytest.raises(ImportError, match="does not support deepspeed.pipe"):
        importlib.import_module("deepspeed.pipe")

    def start_with(kind, **options):
        module = Network()
        optimizer = kind(module.parameters(), **options)
        return optimizer, deepspeed.initialize(model=module, optimizer=optimizer, config=config(2))

    with pytest.raises(NotImplementedError, match="RMSprop"):
        start_with(torch.optim.RMSprop)
    with pytest.raises(zerort.InputError, match="amsgrad"):
        start_with(torch.optim.AdamW, amsgrad=True)
    for steps in (2, None):
        with pytest.raises(zerort.InputError, match="train_batch_size is 7"):
            deepspeed.initialize(model=Network(), config=config(2, steps, train_batch_size=7))
    client, (engine, optimizer, *_) = start_with(torch.optim.AdamW, **ADAMW)
    for each in (client, optimizer):
        with pytest.raises(zerort.InputError, match="the engine makes the updates"):
            each.step()
        with pytest.raises(NotImplementedError, match="use the engine's save_checkpoint"):
            each.state_dict()
        with pytest.raises(NotImplementedError, match="use the engine's load_checkpoint"):
            each.load_state_dict({})
    for each in (client, optimizer, engine):
        for k in range(2):
            engine.backward(engine(k))
            with pytest.raises(NotImplementedError, match=r"zero_grad\(\) between a backward"):
                each.zero_grad()
            engine.step()
        each.zero_grad()
    with pytest.raises(NotImplementedError, match="'train_batch'"):
        engine.train_batch()


@pytest.mark.parametrize("case", CASES)
def test_deepspeeds_checkpoints_load_and_go_on_as_in_deepspeed(case):
    expected = load_file(SAVED / case / "expected.safetensors")
    model, engine = start(case, seed=1)
    assert engine.load_checkpoint(SAVED / case)[1]["epoch"] == 11
    assert (engine.global_steps, model.gain.tolist()) == (3, [1.5] * 5)
    checked = 0
    for name, each in model.named_parameters():
        found = {"weight": values(each)}
        if f"master/{name}" in expected:
            found["master"] = safe_get_full_fp32_param(each)
            found |= {m: safe_get_full_optimizer_state(each, m) for m in ("exp_avg", "exp_avg_sq")}
        for field, tensor in found.items():
            assert torch.equal(tensor, expected[f"{field}/{name}"]), (field, name)
            checked += 1
    assert checked == sum(not key.startswith("later") for key in expected)
    if RANKS == 2:
        go_on(engine)
        assert engine.get_lr() == pytest.approx(expected["later_lr"].tolist())
        for name, each in model.named_parameters():
            tolerance = 1e-6 if each.dtype == torch.float32 else 0.01
            torch.testing.assert_close(
                values(each), expected[f"later/{name}"], atol=tolerance, rtol=0
            )


@pytest.mark.parametrize("future", FUTURES)
def test_the_loss_scale_goes_on_as_in_deepspeed(future):
    saved = SAVED / "loss-scale"
    _, engine = start("loss-scale")
    engine.load_checkpoint(saved)
    assert scales_after(engine, future) == json.loads((saved / "expected.json").read_text())[future]


class Trap:
    """Would leave a file behind if its pickle were run."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return shutil.copyfile, (__file__, str(self.file))


def altered(folder, change):
    from zerort._pickles import load_without_code

    tag = folder / "copy" / "global_step3"
    if RANK == 0:
        shutil.copytree(SAVED / "stage2-fp32", folder / "copy")
        file = "mp_rank_00_model_states.pt"
        state = load_without_code(SAVED / "stage2-fp32" / "global_step3" / file)
        change(tag, state)
        torch.save(state, tag / file)
    dist.barrier()
    return folder / "copy"


def test_pickled_code_is_not_run(folder):
    saved = altered(folder, lambda _, state: state.update(trap=Trap(folder / "sprung")))
    with pytest.warns(UserWarning, match="loaded as plain records"):
        start("stage2-fp32")[1].load_checkpoint(saved)
    assert not (folder / "sprung").exists()
    dist.barrier()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda _, state: state.update(mp_world_size=2), "model parallelism"),
        (lambda tag, _: (tag / "offloaded_tensors").mkdir(), "NVMe"),
        (lambda tag, _: (tag / "layer_0_expert_0_mp_rank_00_model_states.pt").touch(), "expert"),
        (lambda tag, _: next(tag.glob("*rank_1*")).unlink(), "lacks some of their files"),
        (lambda tag, _: next(tag.glob("*rank_1*")).write_text("cut"), "cannot read"),
        (lambda _, state: state["module"].pop("gain"), "has no 'gain'"),
    ],
)
def test_a_refused_checkpoint_changes_nothing(folder, change, message):
    model, engine = start("stage2-fp32", seed=1)
    with pytest.raises(zerort.InputError, match=message):
        engine.load_checkpoint(altered(folder, change))
    assert torch.equal(model.up.weight, seeded(Model, seed=1).up.weight)


def test_a_converted_checkpoint_is_zerorts_own(folder):
    convert(SAVED / "stage3", folder)
    expected = load_file(SAVED / "stage3" / "expected.safetensors")
    model = Model()
    trainer = zerort.Trainer(model, config(2, train_micro_batch_size_per_gpu=4))
    assert trainer.resume(folder) == {}
    assert (trainer.steps, trainer.micro_batch) == (3, 12 + RANK)
    for field, key in (("master", "master"), ("second_moment", "exp_avg_sq")):
        assert torch.equal(
            trainer.read(model.head.weight, field), expected[f"{key}/embedding.weight"]
        )


def test_a_converted_checkpoint_has_the_loss_scale(folder):
    convert(SAVED / "loss-scale", folder)
    manifest = json.loads((folder / "step-00000004" / "manifest.json").read_text())
    # From 64: one overflow spent the hysteresis, and the next halved it.
    assert manifest["loss_scale"] == {"scale": 32, "clean_steps": 1, "hysteresis": 1}
    dist.barrier()


def test_the_pages_of_a_mapped_tensor_are_given_back(folder):
    from zerort._pickles import drop_pages, load_without_code

    def resident_mebibytes():
        status = Path("/proc/self/status").read_text()
        return sum(int(kb) for kb in re.findall(r"Rss(?:File|Shmem):\s+(\d+)", status)) / 1024

    file = folder / f"{RANK}.pt"
    torch.save(torch.ones(8 << 20), file)
    mapped = load_without_code(file)
    assert mapped.sum() == 8 << 20
    before = resident_mebibytes()
    drop_pages(mapped)
    assert before - resident_mebibytes() > 24
    assert mapped.sum() == 8 << 20
    dist.barrier()
