"""The kinds of feed-forward: their weights, their costs, and how they divide.

FLOPs are those of a forward pass's matrix products. Names are relative to their layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from miles.devices.activation import SILU, Activation
from miles.models.weights import ALL, Place, Weight, plain


@dataclass(frozen=True)
class Dense:
    """A gate, an up and a down projection that every token goes through. Tensor parallelism divides their units."""

    hidden_size: int
    units: int
    name: str = "mlp"
    activation: Activation = SILU
    bias: bool = False

    @property
    def flops_per_token(self) -> int:
        return 6 * self.hidden_size * self.units

    def split_sizes(self) -> list[tuple[int, str]]:
        return [(self.units, "MLP units")]

    def engine_can_split(self, tp: int) -> bool:
        return self.units % tp == 0

    def weights(self, ep: int = 1, ep_rank: int = 0, own: str = "mlp") -> Iterator[Weight]:
        """`own` is its module in Megatron."""
        name, hidden = self.name, self.hidden_size
        for kind, columns in [("weight", (hidden,)), *[("bias", ())] * self.bias]:
            fused = f"{own}.linear_fc1.{kind}", f"{name}.gate_up_proj.{kind}"
            for projection in "gate_proj", "up_proj":
                yield Weight(f"{name}.{projection}.{kind}", *fused, (self.units, *columns), split=0)
        yield plain(f"{name}.down_proj.weight", f"{own}.linear_fc2.weight", hidden, self.units, split=1)
        if self.bias:
            yield plain(f"{name}.down_proj.bias", f"{own}.linear_fc2.bias", hidden)


@dataclass(frozen=True)
class SigmoidRouter:
    """A router that chooses by a sigmoid plus a bias that is not trained, and weighs by the sigmoid alone.

    It chooses within the `chosen_groups` of `groups` whose best two experts are best.
    """

    groups: int
    chosen_groups: int
    scale: float  # Of the shares.


@dataclass(frozen=True)
class Experts:
    """A router sends each token to `per_token` of `count` experts, of `units` each. By default it is a softmax.

    A folder has a tensor for each projection of each expert, or one for all experts' gates and ups and one for their
    downs. Those are `stacked` as [experts, outputs, inputs], or `interleaved`: transposed, with gate and up in turn.
    """

    hidden_size: int
    units: int
    count: int
    per_token: int
    normalize: bool  # Whether the chosen experts' shares add up to 1.
    sigmoid: SigmoidRouter | None = None
    shared: Dense | None = None  # An expert that every token also goes through.
    gates_shared: bool = False
    activation: Activation = SILU
    bias: bool = False  # On the router and the experts' projections.
    name: str = "mlp"
    router_name: str = "gate"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stored: Literal["apart", "stacked", "interleaved"] = "apart"

    @property
    def flops_per_token(self) -> int:
        shared = self.shared.flops_per_token if self.shared else 0
        return shared + 2 * self.hidden_size * (self.count + self.gates_shared + 3 * self.units * self.per_token)

    def split_sizes(self) -> list[tuple[int, str]]:
        shared = self.shared.split_sizes() if self.shared else []
        return [(self.units, "MLP units"), *shared]

    def engine_can_split(self, tp: int) -> bool:
        return self.units % tp == 0 and (not self.shared or self.shared.engine_can_split(tp))

    def own(self, ep: int, ep_rank: int) -> range:
        """The experts of one of `ep` expert-parallel ranks."""
        each = self.count // ep
        return range(each * ep_rank, each * (ep_rank + 1))

    def weights(self, ep: int, ep_rank: int) -> Iterator[Weight]:
        router = f"{self.name}.{self.router_name}"
        yield plain(f"{router}.weight", "mlp.router", self.count, self.hidden_size)
        if self.bias:
            yield plain(f"{router}.bias", "mlp.router_bias", self.count)
            # Every trainer rank has all of these, and adds them to its own tokens. SGLang adds each on one rank.
            experts, shape = f"{self.name}.experts", (self.count, self.hidden_size)
            yield Weight(
                f"{experts}.down_proj_bias", "mlp.down_bias", f"{experts}.w2_weight_bias", shape, most_parts=ALL
            )
        if self.sigmoid:  # Rounding it would change the choices.
            yield plain(f"{router}.e_score_correction_bias", "mlp.choice_bias", self.count)._replace(float32=True)
        for expert in self.own(ep, ep_rank):
            yield from self._of_expert(expert)
        if self.shared:
            yield from self.shared.weights(own="mlp.shared")
        if self.gates_shared:
            yield plain(f"{self.name}.shared_expert_gate.weight", "mlp.shared_gate", 1, self.hidden_size)

    def _of_expert(self, expert: int) -> Iterator[Weight]:
        """Megatron and SGLang both stack a rank's experts in two parameters."""
        hidden, units, experts = self.hidden_size, self.units, f"{self.name}.experts"
        is_interleaved = self.stored == "interleaved"
        gates = range(0, 2 * units, 2) if is_interleaved else range(units)
        ups = range(1, 2 * units, 2) if is_interleaved else range(units, 2 * units)
        first = "gate_up_proj", "mlp.gate_and_up.weight", "w13_weight", 2 * units, hidden, 0
        second = "down_proj", "mlp.down.weight", "w2_weight", hidden, units, 1
        for projection, rows, (stack, megatron, sglang, outputs, inputs, split) in zip(
            self.projections, (gates, ups, range(hidden)), (first, first, second), strict=True
        ):
            hf, stack, sglang = f"{experts}.{expert}.{projection}", f"{experts}.{stack}", f"{experts}.{sglang}"
            shape = (self.count, inputs, outputs) if is_interleaved else (self.count, outputs, inputs)
            place = None if self.stored == "apart" else Place(stack, shape, rows, expert, is_interleaved)
            yield Weight(f"{hf}.weight", megatron, sglang, (len(rows), inputs), split, expert=True, place=place)
            if self.bias and split == 0:
                place = Place(f"{stack}_bias", (self.count, outputs), rows, expert)
                names = f"{hf}.bias", "mlp.gate_and_up.bias", f"{sglang}_bias"
                yield Weight(*names, (len(rows),), split=0, expert=True, place=place)


FeedForward = Dense | Experts
