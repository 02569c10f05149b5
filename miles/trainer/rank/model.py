"""Builds this rank's part of a Megatron GPTModel that reads tries."""

import types
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor

from miles.devices.kernels.plain import Kernels
from miles.models import ModelSpec
from miles.models.families import FAMILIES, QKV_BIAS
from miles.trainer.layout import stage_layers
from miles.trainer.memory import HEAD_TILE
from miles.trainer.rank.experts import Experts
from miles.trainer.rank.head import Head
from miles.trainer.rank.inputs import Inputs
from miles.trainer.rank.layers import Attention, DenseMLP, Layer, Packed, RMSNorm
from miles.trainer.rank.operators import Embed, Float32Linear
from miles.trainer.spec import TrainerSpec


class TrieModel(GPTModel):
    head: Head
    gives_values = False

    def forward(self, inputs: Inputs, with_entropy: bool) -> Tensor | tuple[Tensor, Tensor | None]:
        """On the last pipeline stage, each scored token's log-probability or value, and the entropy if asked for.

        The other stages give hidden states.
        """
        group, hidden = self.pg_collection.tp, None
        if self.pre_process:
            hidden = Embed.apply(self.embedding.word_embeddings.weight, inputs.tokens - self.head.vocabulary.start)
            hidden = tensor_parallel.reduce_scatter_to_sequence_parallel_region(hidden.unsqueeze(1), group=group)
        hidden = self.decoder(hidden, attention_mask=None, packed_seq_params=Packed(inputs))
        if not self.post_process:
            return hidden
        if self.gives_values:
            values = Float32Linear.apply(self.config.kernels, hidden.squeeze(1), self.value_head)
            values = tensor_parallel.gather_from_sequence_parallel_region(values, False, group=group)
            return values.flatten()[inputs.head_rows[inputs.rows]], None
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group).squeeze(1)
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        hidden = hidden.index_select(0, inputs.head_rows)
        if inputs.row_scales is not None:
            hidden = (hidden * inputs.row_scales[:, None]).to(hidden.dtype)
        if inputs.supports:
            return self.head.score_within(weight, hidden, inputs.rows, inputs.targets, inputs.supports, with_entropy)
        return self.head.score(weight, hidden, inputs.rows, inputs.targets, with_entropy)


def build_model(spec: TrainerSpec, device: torch.device, kernels: Kernels, value_head: bool = False) -> TrieModel:
    """Its weights are zeros. A value head takes the place of the LM head."""
    model, tp = spec.model, spec.layout.tp
    config = _transformer_config(spec, device, kernels)
    _add_weight_gradients_with(kernels)
    rows = -(-model.vocab_size // tp)
    first = rows * parallel_state.get_tensor_model_parallel_rank()
    module = TrieModel(
        config,
        _block_spec(config),
        vocab_size=rows * tp,
        max_sequence_length=model.context_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.tied_embeddings,
        position_embedding_type="none",
    )
    group = parallel_state.get_tensor_model_parallel_group() if tp > 1 else None
    vocabulary = range(first, min(first + rows, model.vocab_size))
    module.head = Head(kernels, vocabulary, spec.temperature, HEAD_TILE[spec.device], group)
    module.gives_values = value_head
    if value_head and module.post_process:
        del module.output_layer
        module.value_head = torch.nn.Parameter(torch.zeros(1, model.hidden_size, dtype=config.params_dtype))
        module.value_head.sequence_parallel = config.sequence_parallel
    return module.to(device)


def _add_weight_gradients_with(kernels: Kernels) -> None:
    """megatron-core 0.16.1 adds them in place only through this extension of Apex."""

    def add(inputs: Tensor, output_grad: Tensor, main_grad: Tensor) -> None:
        kernels.add_product(main_grad, output_grad.T, inputs)

    extension = types.SimpleNamespace(wgrad_gemm_accum_fp32=add)
    vars(tensor_parallel.layers).update(_grad_accum_fusion_available=True, fused_weight_gradient_mlp_cuda=extension)


def _block_spec(config: TransformerConfig) -> TransformerBlockSubmodules:
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    layer, attention = spec.submodules, spec.submodules.self_attention
    spec.module, layer.input_layernorm, layer.pre_mlp_layernorm = Layer, RMSNorm, RMSNorm
    attention.module, attention.submodules.core_attention = Attention, IdentityOp
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = RMSNorm
    layer.mlp = Experts if config.num_moe_experts else DenseMLP
    return TransformerBlockSubmodules([spec] * get_num_layers_to_build(config), RMSNorm)


def _transformer_config(spec: TrainerSpec, device: torch.device, kernels: Kernels) -> TransformerConfig:
    model, layout, dtype = spec.model, spec.layout, getattr(torch, spec.dtype)
    rows = FAMILIES[model.family].layer
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    config = TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.mlp_size,
        num_attention_heads=model.num_heads,
        num_query_groups=model.num_kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        add_qkv_bias=QKV_BIAS[0] in rows,
        qk_layernorm=model.has_qk_norm,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        # With `perform_initialization=False`, megatron-core 0.16.1 also skips the tags that the gradient norm needs.
        init_method=torch.nn.init.zeros_,
        output_layer_init_method=torch.nn.init.zeros_,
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
        **_expert_settings(model),
        **(recompute if layout.recompute else {}),
    )
    config.kernels, config.device = kernels, device  # Megatron hands its config to every module.
    return config


def _pipeline_settings(model: ModelSpec, pp: int) -> dict[str, Any]:
    if pp == 1:
        return {}
    layout = [["decoder"] * len(layers) for layers in stage_layers(model.num_layers, pp)]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    return {"pipeline_model_parallel_size": pp, "pipeline_model_parallel_layout": layout}


def _expert_settings(model: ModelSpec) -> dict[str, Any]:
    if not model.num_experts:
        return {}
    return {
        "num_moe_experts": model.num_experts,
        "moe_ffn_hidden_size": model.mlp_size,
        "moe_router_topk": model.experts_per_token,
        "moe_router_pre_softmax": not model.normalize_routing,
        "moe_router_load_balancing_type": "none",
    }
