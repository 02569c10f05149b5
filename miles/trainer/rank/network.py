"""A rank's model, seen as Hugging Face tensors."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from miles.devices.copying import copy_each
from miles.devices.delta_check import DeltaUse
from miles.devices.flash import AttentionUse
from miles.devices.runtime import Device, Use
from miles.models import ModelSpec
from miles.models.adapter import factor_weights
from miles.models.mixers import DeltaNet, Mixer
from miles.models.weights import Weight, hf_tensors
from miles.trainer.layout import Layout, stage_layers
from miles.trainer.rank.adapter_files import merged
from miles.trainer.rank.lora import add_adapter
from miles.trainer.rank.model import build_model
from miles.trainer.rank.published import weight_in
from miles.trainer.rank.shards import Box, Shard, rank_shards
from miles.trainer.spec import TrainerSpec

VALUE_HEAD = "value_head"


class Network:
    """This rank's part of one model: the Megatron module, and where each Hugging Face tensor lies in it.

    `shards` are those that are trained and saved. With an adapter, the model's own are `frozen`,
    and may lie in the memory of another network, its `base`. A tower that is not trained is `frozen` too.
    """

    def __init__(
        self, spec: TrainerSpec, device: Device, value_head: bool = False, base: "Network | None" = None
    ) -> None:
        model, layout = spec.model, spec.layout
        stage = stage_layers(model.num_layers, layout.pp)[parallel_state.get_pipeline_model_parallel_rank()]
        tp_rank = parallel_state.get_tensor_model_parallel_rank()
        place = stage, layout.ep, parallel_state.get_expert_model_parallel_rank()
        self.spec, self.device, self.tensors = spec, device, model.tensors()
        self.shapes = {weight.hf: weight.shape for weight in model.saved_weights()}
        self.kernels = device.kernels(spec.dtype, _kernel_uses(model, layout), spec.trainer.attention)
        self.module = build_model(
            spec, device.torch_device, self.kernels, value_head, base.parameters if base else None
        )
        self._has_base = base is not None
        weights = (each for each in model.weights(*place) if not (value_head and each.hf == model.names.head))
        self.shards, self.frozen = rank_shards(weights, layout.tp, tp_rank, model.tied_embeddings), list[Shard]()
        self._factors = {each.base.hf: each for each in model.factors(*place)}
        if model.adapter:
            factors = tuple(self._factors.values())
            self.frozen, self.shards = self.shards, rank_shards(factor_weights(factors), layout.tp, tp_rank)
            self.tensors |= hf_tensors(model.saved_weights())
            add_adapter(
                self.module, factors, {each.name: each for each in self.frozen + self.shards}, model.adapter.scale
            )
        else:
            self.frozen = [shard for shard in self.shards if shard.name not in self.shapes]
            self.shards = [shard for shard in self.shards if shard.name in self.shapes]
        if value_head:
            self.shapes[VALUE_HEAD] = (1, model.hidden_size)
            head = Shard(VALUE_HEAD, Box((0, 0), (1, model.hidden_size)), VALUE_HEAD, 0, False, is_copy=tp_rank > 0)
            self.shards += [head] * self.module.post_process
        self.untrained: dict[str, Tensor] = dict(self.module.named_buffers())
        self.parameters: dict[str, Tensor] = dict(self.module.named_parameters()) | self.untrained
        self._by_name = {shard.name: shard for shard in self.frozen + self.shards}
        if unmatched := set(self.parameters) ^ {shard.parameter for shard in self.frozen + self.shards}:
            raise RuntimeError(
                f"The {model.family} family's layers and Megatron's model differ in {sorted(unmatched)}."
            )
        # Each group holds one whole copy: of the dense tensors, and of the experts.
        self._groups = {
            False: parallel_state.get_model_parallel_group(),
            True: parallel_state.get_expert_tensor_model_pipeline_parallel_group(),
        }
        self._holders = self._find_holders()

    def view(self, name: str) -> Tensor:
        """This rank's part of a weight."""
        shard = self._by_name[name]
        return shard.view(self.parameters[shard.parameter])

    def of_first_replica(self, shards: list[Shard]) -> list[Shard]:
        """Those that are this rank's part of one copy of the model."""
        replica = {
            False: parallel_state.get_data_parallel_rank(with_context_parallel=True),
            True: parallel_state.get_expert_data_parallel_rank(),
        }
        return [shard for shard in shards if not shard.is_copy and replica[shard.expert] == 0]

    def set_trained(self, trained: bool) -> None:
        self.module.requires_grad_(False)
        for name in {shard.parameter for shard in self.shards} - self.untrained.keys():
            self.parameters[name].requires_grad_(trained)

    def own_tensors(self) -> list[Tensor]:
        """Those that are not its base's."""
        borrowed = {shard.parameter for shard in self.frozen if self._has_base}
        return [tensor for name, tensor in self.parameters.items() if name not in borrowed]

    def gather(self, names: Sequence[str], outs: Sequence[Tensor] | None) -> None:
        """Collective. Writes the whole tensors into `outs`, on the ranks that give them.

        The model's own come with the adapter merged in.
        """
        targets = {} if outs is None else dict(zip(names, outs, strict=True))
        parcels: dict[tuple[bool, int, str], list[tuple[Weight, Box]]] = defaultdict(list)
        for tensor in (self.tensors[name] for name in names):
            for weight in tensor.weights:
                for expert, rank, box in self._holders[weight.hf]:
                    parcels[expert, rank, tensor.dtype(self.spec.dtype)].append((weight, box))
        for (expert, rank, dtype), contents in sorted(parcels.items(), key=lambda item: item[0]):
            parts = self._receive(self._groups[expert], rank, getattr(torch, dtype), contents)
            if targets:
                places = [weight_in(targets[weight.tensor], weight)[box.slices] for weight, box in contents]
                copy_each(places, [part.view_as(place) for part, place in zip(parts, places, strict=True)])

    def _receive(
        self, group: dist.ProcessGroup, rank: int, dtype: torch.dtype, contents: list[tuple[Weight, Box]]
    ) -> Sequence[Tensor]:
        """One broadcast carries all that `rank` holds of one type."""
        sizes = [box.size for _, box in contents]
        if rank == group.rank():
            parts = [self._merged(weight.hf).view(-1) for weight, _ in contents]
            if group.size() == 1:
                return parts
            parcel = torch.cat(parts)
        else:
            parcel = torch.empty(sum(sizes), dtype=dtype, device=self.device.torch_device)
        dist.broadcast(parcel, group=group, group_src=rank)
        return parcel.split(sizes)

    def _merged(self, name: str) -> Tensor:
        if not ((factors := self._factors.get(name)) and (adapter := self.spec.model.adapter)):
            return self.view(name)
        return merged(self.view(name), self.view(factors.a.hf), self.view(factors.b.hf), adapter.scale)

    def _find_holders(self) -> dict[str, list[tuple[bool, int, Box]]]:
        holders = defaultdict(list)
        for expert, group in self._groups.items():
            boxes: list[dict[str, Box]] = [{}] * group.size()
            own = {name: x.box for name, x in self._by_name.items() if x.expert == expert and not x.is_copy}
            dist.all_gather_object(boxes, own, group=group)
            for rank, held in enumerate(boxes):
                for name, box in held.items():
                    holders[name].append((expert, rank, box))
        return dict(holders)


def _kernel_uses(model: ModelSpec, layout: Layout) -> list[Use]:
    def use(mixer: Mixer) -> Use:
        if isinstance(mixer, DeltaNet):
            key_heads, value_heads = (each // (layout.tp * layout.cp) for each in (mixer.key_heads, mixer.value_heads))
            return DeltaUse(key_heads, value_heads, mixer.key_dim, mixer.value_dim, mixer.taps)
        heads, kv_heads = mixer.heads // layout.tp, mixer.kv_heads // layout.tp
        return AttentionUse(heads, kv_heads, mixer.head_dim, mixer.scale, mixer.window, mixer.sinks)

    return list(dict.fromkeys(use(layer.mixer) for layer in model.layer_counts))
