"""Made-up batches, and scripts that drive a trainer rank through them."""

import contextlib
import dataclasses
import functools
import gc
import random
from pathlib import Path
from unittest import mock

import torch

from miles.algorithms.catalog import algorithm_of, roles_of
from miles.algorithms.datums import Batcher
from miles.algorithms.plugins import load_step
from miles.config.schema import Config
from miles.config.training import AlgorithmConfig, LoraConfig, OptimConfig, TrainerConfig
from miles.devices.attention import VarlenKernel
from miles.devices.kernels.plain import Kernels
from miles.devices.runtime import Cpu
from miles.draws import Draws
from miles.job.packer import Packer
from miles.models import read_model_spec
from miles.models.vision.reading import with_tower
from miles.plan.lora import resolved_lora, with_adapter
from miles.sample import Group, Sample, Status
from miles.trainer import TrainerSpec, pack
from miles.trainer.worker import TrainerWorker

# A large epsilon keeps Adam from magnifying the rounding in gradients that are nearly 0.
OPTIM = {"lr": 1e-3, "eps": 1e-5, "weight_decay": 0.1, "clip_grad": 0.5}
TEMPERATURE = 0.7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec(TrainerSpec):
    """With the driver's half of the algorithm, so that one argument describes a whole run."""

    batcher: Batcher
    early: tuple = ()  # The groups of each early part, by their place in a step.


def make_spec(
    folder,
    *,
    dtype="float32",
    temperature=TEMPERATURE,
    optim=None,
    algorithm=None,
    lora=None,
    vision="frozen",
    **trainer,
):
    model = with_adapter(read_model_spec(folder), Config(lora=resolved_lora(LoraConfig(**lora or {}))))
    model = with_tower(model, vision, 2**20)
    optim = OptimConfig(**OPTIM | (optim or {}))
    config = AlgorithmConfig(**algorithm or {})
    return Spec(
        model=model,
        dtype=dtype,
        device="cpu",
        trainer=TrainerConfig(**{"max_tokens_per_microbatch": 48} | trainer),
        optim=optim,
        roles=roles_of(config, config.teacher and read_model_spec(Path(config.teacher)), optim.critic_lr),
        load_step=functools.partial(load_step, config),
        temperature=temperature,
        seed=0,
        total_steps=10,
        scratch=folder.parent / "scratch",
        batcher=Batcher(algorithm_of(config), model, temperature, max_new_tokens=32),
    )


def prepare_batch(groups, spec, world_size, version):
    return pack(spec.batcher(groups, version), spec, world_size)


def make_sample(prompt, response, reward, index=0, version=0):
    sample = Sample("", index=index, prompt_ids=list(prompt), reward=reward, status=Status.COMPLETED)
    sample.append_sampled(response, [-4.0] * len(response), [version] * len(response))
    return sample


def make_groups(version, vocab_size=61):
    """Uneven groups, with stale and masked tokens, a split trajectory, a failure and a group with no gradient."""
    rng = random.Random(version)

    def ids(count):
        return [rng.randrange(vocab_size) for _ in range(count)]

    def group(prompt, lengths):
        return [make_sample(prompt, ids(n), rng.random(), index, version) for index, n in enumerate(lengths)]

    system = ids(3)
    first, second, third = (
        group(system + ids(6), [1, 2, 7, 30, 4]),
        group(system + ids(2), [5, 9, 3]),
        group([1], [6, 6]),
    )
    first[4].loss_mask = [0] * 4
    first[3].weight_versions[:10] = [version - 1] * 10
    first[2].response_ids[:2] = first[1].response_ids
    first[2].response_ids[-1] = vocab_size - 1
    second[0].append_context(ids(4))
    second[0].append_sampled(ids(3), [-4.0] * 3, [version] * 3)
    second.append(make_sample(ids(7), ids(5), second[1].reward, 1, version))
    second.append(make_sample(system, ids(2), 1.0, 3, version))
    second[-1].fail("The grader was down.")
    flat = group(ids(4), [3, 3])
    flat[0].reward = flat[1].reward
    return [Group(number, samples) for number, samples in enumerate([first, second, third, flat, group(ids(2), [4])])]


def with_draws(groups, vocab_size=61):
    """Replies that share their first tokens get different temperatures, and stale and fresh tokens get supports."""
    rng, first = random.Random(0), groups[0].samples
    for sample, span, temperature, most in [(first[2], slice(0, 5), 1.3, 0), (first[3], slice(6, 20), TEMPERATURE, 9)]:
        ids, logprobs = sample.response_ids[span], sample.logprobs[span]
        supports = [{token, *rng.sample(range(vocab_size), rng.randrange(most))} for token in ids] if most else []
        cut = map(len, supports), [token for each in supports for token in each], [-1.5] * len(supports)
        sample.draws = [Draws.of(len(sample.prompt_ids) + span.start, temperature, ids, logprobs, *cut)]
    return groups


def make_hard_groups(version, split=False, vocab_size=61):
    """Groups of 4, 3 and 1. Replies of 1, 2, 7 and 30 tokens, a fully masked one, a failure, and an episode of five
    turns, which with `split` comes as five samples."""
    rng = random.Random(version)

    def ids(count):
        return [rng.randrange(vocab_size) for _ in range(count)]

    def group(lengths):
        prompt = ids(5)
        return [make_sample(prompt, ids(n), rng.random(), index, version) for index, n in enumerate(lengths)]

    first, second, lone = group([1, 2, 7, 30]), group([4, 3, 2, 0]), group([6])
    first[3].weight_versions[:20] = [version - 1] * 20
    second[0].loss_mask = [0] * 4
    second[2].fail("The grader was down.")
    episode, pieces = second.pop(), []
    for length in (2, 1, 3, 1, 4):
        turn = ids(length)
        pieces.append(make_sample(episode.prompt_ids + episode.response_ids, turn, episode.reward, 3, version))
        episode.append_sampled(turn, [-4.0] * length, [version] * length)
        episode.append_context(ids(2))
    return [Group(0, first), Group(1, second + (pieces if split else [episode])), Group(2, lone)]


def as_rows(groups):
    return [
        dataclasses.asdict(sample) | {"group": group.number, "files": [each.data for each in sample.images]}
        for group in groups
        for sample in group.samples
    ]


@contextlib.contextmanager
def loaded_worker(spec, rank, world_size, store_file, checkpoint=None, **options):
    """A worker inside its first bracket."""
    with contextlib.closing(TrainerWorker(spec, rank, world_size)) as worker:
        worker.start(store_file)
        worker.onload()
        worker.load(checkpoint, **options)
        yield worker


def train(worker, groups, version=0):
    spec, rank = worker.spec, worker.rank
    packer = Packer(spec.batcher, spec, worker.world_size, version)
    for numbers in spec.early:
        if parts := packer.early([groups[number] for number in numbers]):
            assert worker.train(parts[rank]) == {} and worker.is_untouched()
    return worker.train(packer.last(groups)[rank]) | packer.metrics


def weights(worker, bucket=1000):
    shapes = worker.spec.model.tensors()
    tensors = {
        name: torch.full(each.shape, torch.nan, dtype=getattr(torch, each.dtype(worker.spec.dtype)))
        for name, each in shapes.items()
    }
    for start in range(0, len(shapes), bucket):
        names = list(shapes)[start : start + bucket]
        worker.gather(names, [tensors[name] for name in names])
    return tensors


def run_steps(rank, world_size, store_file, spec, steps, resume=None, save=None, export=None, fork=False):
    """Trains on `steps`, a map of versions to groups, offloading after each. `save` maps versions to folders."""
    metrics = []
    with loaded_worker(spec, rank, world_size, store_file, resume, weights_only=fork) as worker:
        for version, groups in steps.items():
            metrics.append(train(worker, groups, version))
            if version + 1 in (save or {}):
                worker.save_model(save[version + 1], background=version % 2 == 0)
            metrics[-1]["moved"] = worker.offload(move=True)
            worker.onload()
        worker.finish_save(block=True)
        if export:
            worker.export_hf(export)
        worker.offload_optimizer()
        return metrics, weights(worker, bucket=3 if world_size == 2 else 1000)


def run_steps_as_on_a_gpu(*arguments):
    """With attention in chains, and with several chunks of experts, waves of a recurrence and buckets of gradients.

    Also gives, for each reduction of a bucket, whether it began inside a backward pass.
    """
    from megatron.core.distributed import DistributedDataParallelConfig, param_and_grad_buffer

    group, early = param_and_grad_buffer._ParamAndGradBucketGroup, []
    start = group.start_grad_sync

    def noted_start(*args, **kwargs):
        early.append(torch._C._current_graph_task_id() >= 0)
        start(*args, **kwargs)

    with (
        mock.patch.object(Cpu, "kernels", lambda *_, **__: Kernels(VarlenKernel())),
        mock.patch("miles.trainer.rank.recurrence.WAVE_CHAINS", 3),
        mock.patch("miles.trainer.rank.experts.expert_chunk_tokens", lambda *_: 11),
        mock.patch(
            "miles.trainer.rank.optimizer.DistributedDataParallelConfig",
            functools.partial(DistributedDataParallelConfig, bucket_size=10_000),
        ),
        mock.patch.object(group, "start_grad_sync", noted_start),
    ):
        return *run_steps(*arguments), early


def gradients(rank, world_size, store_file, spec, groups):
    with loaded_worker(spec, rank, world_size, store_file) as worker:
        train(worker, groups)
        return torch.cat(worker._state.optimizers["policy"].gradients())


def rendezvous_seconds(rank, world_size, store_file, spec):
    with contextlib.closing(TrainerWorker(spec, rank, world_size)) as worker:
        worker.start(store_file)
        return torch.distributed.distributed_c10d._get_default_store().timeout.total_seconds()


def tensors_left_by_a_step(rank, world_size, store_file, spec, groups):
    """After an offload: the bytes that tensors have gained since before the model, and how many hold a graph."""

    def filled():
        gc.collect()
        storages = {x.untyped_storage() for x in gc.get_objects() if issubclass(type(x), torch.Tensor)}
        return sum(storage.nbytes() for storage in storages)

    before = filled()
    with loaded_worker(spec, rank, world_size, store_file) as worker:
        train(worker, groups)
        worker.offload(move=True)
        graphs = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and x.grad_fn and x._base is None]
        return filled() - before, len(graphs)
