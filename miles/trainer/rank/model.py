"""Builds this rank's part of a Megatron GPTModel that reads tries."""

import itertools
import types
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from miles.devices.kernels.plain import Kernels
from miles.models import ModelSpec
from miles.models.vision.forward import TowerModule
from miles.models.vision.tower import MODULE as TOWER
from miles.trainer.layout import stage_layers
from miles.trainer.memory import HEAD_TILE
from miles.trainer.rank.head import Head
from miles.trainer.rank.images import with_images
from miles.trainer.rank.inputs import Inputs
from miles.trainer.rank.layers import DecoderLayer, Packed
from miles.trainer.rank.modules import RMSNorm
from miles.trainer.rank.operators import Embed, Float32Linear
from miles.trainer.spec import TrainerSpec


class TrieModel(GPTModel):
    """One pipeline stage of a model with an LM head or a value head, whose input is a trie."""

    head: Head
    gives_values = False

    def forward(self, inputs: Inputs, with_entropy: bool) -> Tensor | tuple[Tensor, Tensor | None]:
        """On the last pipeline stage, each scored token's log-probability or value, and the entropy if asked for.

        The other stages give hidden states.
        """
        group, hidden, additions = self.pg_collection.tp, None, None
        if self.pre_process:
            hidden = Embed.apply(self.embedding.word_embeddings.weight, inputs.tokens - self.head.vocabulary.start)
            hidden = tensor_parallel.reduce_scatter_to_sequence_parallel_region(hidden.unsqueeze(1), group=group)
            hidden = hidden if self.config.embedding_scale == 1 else hidden * self.config.embedding_scale
            if inputs.images:
                recompute = bool(self.config.recompute_granularity)
                hidden, additions = with_images(hidden, inputs.images, self.tower, group.rank(), recompute)
            if torch.is_grad_enabled():  # After a frozen embedding, recomputation would skip the backward pass.
                hidden.requires_grad_()
        hidden = self.decoder(hidden, attention_mask=None, packed_seq_params=Packed(inputs, additions))
        if not self.post_process:
            return hidden
        is_selected = self.decoder.layers[-1].gives_head_rows
        if self.gives_values:
            values = Float32Linear.apply(self.config.kernels, hidden.squeeze(1), self.value_head)
            values = tensor_parallel.gather_from_sequence_parallel_region(values, False, group=group)
            return values.flatten()[inputs.rows if is_selected else inputs.head_rows[inputs.rows]], None
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group).squeeze(1)
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        hidden = hidden if is_selected else hidden.index_select(0, inputs.head_rows)
        if inputs.row_scales is not None:
            hidden = (hidden * inputs.row_scales[:, None]).to(hidden.dtype)
        if inputs.supports:
            return self.head.score_within(weight, hidden, inputs.rows, inputs.targets, inputs.supports, with_entropy)
        return self.head.score(weight, hidden, inputs.rows, inputs.targets, with_entropy)


def build_model(
    spec: TrainerSpec,
    device: torch.device,
    kernels: Kernels,
    value_head: bool = False,
    base: Mapping[str, Tensor] | None = None,
) -> TrieModel:
    """Its weights are zeros, or share the memory of those in `base`. A value head takes the place of the LM head."""
    model, tp = spec.model, spec.layout.tp
    config = _transformer_config(spec, device, kernels)
    _add_weight_gradients_with(kernels)
    rows = -(-model.vocab_size // tp)
    first = rows * parallel_state.get_tensor_model_parallel_rank()
    with register_module_parameter_registration_hook(_empty) if base else nullcontext():
        module = TrieModel(
            config,
            _block_spec(model, spec.layout.pp),
            vocab_size=rows * tp,
            max_sequence_length=model.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tied_embeddings,
            position_embedding_type="none",
        )
        if model.tower and module.pre_process:
            _add_tower(module, TowerModule(model.tower, config.params_dtype))
    group = parallel_state.get_tensor_model_parallel_group() if tp > 1 else None
    vocabulary = range(first, min(first + rows, model.vocab_size))
    module.head = Head(kernels, vocabulary, spec.temperature, HEAD_TILE[spec.device], group)
    module.gives_values = value_head
    if value_head and module.post_process:
        del module.output_layer
    if base:
        for name, tensor in itertools.chain(module.to(device).named_parameters(), module.named_buffers()):
            tensor.data = base[name].data
    if value_head and module.post_process:
        module.value_head = torch.nn.Parameter(torch.zeros(1, model.hidden_size, dtype=config.params_dtype))
        module.value_head.sequence_parallel = config.sequence_parallel
    return module.to(device)


def _add_tower(module: TrieModel, tower: TowerModule) -> None:
    """It comes first among the parameters, since Megatron reduces gradients in the reverse of their order."""
    for parameter in tower.parameters():  # Each tensor-parallel rank has the gradient of its own tokens.
        parameter.sequence_parallel = module.config.sequence_parallel  # type: ignore[attr-defined]
    module._modules = {TOWER: tower, **module._modules}


def _empty(_: torch.nn.Module, __: str, parameter: torch.nn.Parameter) -> None:
    """As soon as it is made, so that a second copy of the weights never takes room."""
    parameter.data = parameter.new_empty(0)


def _add_weight_gradients_with(kernels: Kernels) -> None:
    """megatron-core 0.16.1 adds them in place only through this extension of Apex."""

    def add(inputs: Tensor, output_grad: Tensor, main_grad: Tensor) -> None:
        kernels.add_product(main_grad, output_grad.T, inputs)

    extension = types.SimpleNamespace(wgrad_gemm_accum_fp32=add)
    vars(tensor_parallel.layers).update(_grad_accum_fusion_available=True, fused_weight_gradient_mlp_cuda=extension)


def _block_spec(model: ModelSpec, pp: int) -> TransformerBlockSubmodules:
    stage = stage_layers(model.num_layers, pp)[parallel_state.get_pipeline_model_parallel_rank()]
    layers = [ModuleSpec(DecoderLayer, params={"spec": model.layers[index], "index": index}) for index in stage]
    return TransformerBlockSubmodules(layers, RMSNorm)


def _transformer_config(spec: TrainerSpec, device: torch.device, kernels: Kernels) -> TransformerConfig:
    model, layout, dtype = spec.model, spec.layout, getattr(torch, spec.dtype)
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    config = TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        layernorm_epsilon=model.norm_eps,
        # Each layer takes its sizes from its own spec. These only pass megatron-core 0.16.1's checks of a layout.
        num_attention_heads=layout.tp,
        **({"num_moe_experts": layout.ep, "moe_ffn_hidden_size": layout.tp} if layout.ep > 1 else {}),
        add_bias_linear=False,
        # With `perform_initialization=False`, megatron-core 0.16.1 also skips the tags that the gradient norm needs.
        init_method=torch.nn.init.zeros_,
        embedding_init_method=torch.nn.init.zeros_,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype is torch.bfloat16,
        gradient_accumulation_fusion=True,
        calculate_per_token_loss=True,  # Gradients are then summed over micro-batches and ranks, not averaged.
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # Not used, but the default is refused with `variable_seq_lengths`.
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.tp > 1,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        **_pipeline_settings(model, layout.pp),
        **(recompute if layout.recompute else {}),
    )
    config.kernels, config.device = kernels, device  # Megatron hands its config to every module.
    config.norms_add_one, config.embedding_scale = model.norms_add_one, model.embedding_scale
    return config


def _pipeline_settings(model: ModelSpec, pp: int) -> dict[str, Any]:
    if pp == 1:
        return {}
    layout = [["decoder"] * len(layers) for layers in stage_layers(model.num_layers, pp)]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    return {"pipeline_model_parallel_size": pp, "pipeline_model_parallel_layout": layout}
