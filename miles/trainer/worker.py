"""A trainer rank as the driver sees it. Every method is called on all ranks together.

torch and Megatron are imported in `start`, because the device's adapter has to be installed first.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from miles.errors import BracketError, MilesError
from miles.tracking.optional import sinks_hidden
from miles.trainer.micro_batch import RankBatch, fetched
from miles.trainer.spec import TrainerSpec

if TYPE_CHECKING:
    from torch import Tensor

    from miles.devices.runtime import Device
    from miles.trainer.rank.network import Network
    from miles.trainer.rank.residency import Residency
    from miles.trainer.rank.state import Rank


class TrainerWorker:
    """The process of one rank. It enforces the bracket: its models can be used only between onload and offload."""

    device: Device
    _residency: Residency
    _base: Network | None = None  # The frozen weights, if jobs share them.

    def __init__(self, spec: TrainerSpec, rank: int, world_size: int) -> None:
        self.spec, self.rank, self.world_size = spec, rank, world_size
        self._state: Rank | None = None
        self._in_bracket = self._has_optimizer = False
        self._cleanup = ExitStack()

    def start(self, store_file: Path) -> None:
        """Joins the other ranks through a file that does not exist yet. Allocates no model."""
        from miles.devices.runtime import open_device

        self.device = open_device(self.spec.device)
        with sinks_hidden():
            from miles.trainer.rank import process_groups, residency

        self._cleanup.callback(self.device.empty_cache)
        self._cleanup.callback(gc.collect)  # Megatron's modules and their hooks refer to one another.
        self._residency = residency.Residency(self.device, self.spec.scratch)
        self._cleanup.callback(self._residency.close)
        self._cleanup.callback(process_groups.leave)
        process_groups.join(self.spec, self.device.backend, self.rank, self.world_size, store_file)

    def onload(self) -> None:
        """Opens the bracket."""
        with self._explaining_out_of_memory("came back onto its device", "Lower the engines' share of the memory"):
            self._residency.restore()
        self._in_bracket = self._has_optimizer = True

    def require_bracket(self, what: str) -> None:
        if not self._in_bracket:
            raise BracketError(f"{what} was called on an offloaded trainer. Call it between onload and offload.")

    def load(self, checkpoint: Path | None, *, weights_only: bool = False) -> None:
        """Builds the model, from the checkpoint if there is one and from `model.path` otherwise."""
        from miles.trainer.rank.state import Rank

        self.require_bracket("load")
        with self._explaining_out_of_memory("loaded the model", "Set optim.cpu_offload=true"):
            self._state = Rank(self.spec, self.device, checkpoint, weights_only, self._base)

    def train(self, batch: RankBatch) -> dict[str, float]:
        state = self._loaded("train", needs_optimizer=True)
        fix = (
            f"Lower trainer.max_tokens_per_microbatch from {self.spec.trainer.max_tokens_per_microbatch}, "
            "set trainer.recompute=true or optim.cpu_offload=true"
        )
        with self._explaining_out_of_memory("trained", fix):
            return state.train(fetched(batch))

    def losses(self, batch: RankBatch) -> list[float]:
        state = self._loaded("losses")
        with self._explaining_out_of_memory("measured a loss", "Lower data.max_prompt_tokens"):
            return state.losses(batch)

    def is_untouched(self) -> bool:
        """After `train` has raised: whether all is as it was before. It needs no bracket."""
        return self._state is not None and self._state.is_untouched

    def save_model(self, folder: Path, background: bool = False) -> None:
        """In the background, it returns once the state is copied to the host. `finish_save` completes it."""
        self._loaded("save_model", needs_optimizer=True).save(folder, background)

    def finish_save(self, block: bool) -> bool:
        """Whether this rank has no save under way. Raises if one has failed. It needs no bracket."""
        return self._state is None or self._state.finish_save(block)

    def gather(self, names: Sequence[str], outs: Sequence[Tensor] | None) -> None:
        """Writes whole Hugging Face tensors into `outs`, on the ranks that give them."""
        self._loaded("gather").network.gather(names, outs)

    def master_weights(self) -> dict[str, Tensor]:
        """Of a lone rank: each Hugging Face tensor as the optimizer has it, in float32."""
        return self._loaded("master_weights", needs_optimizer=True).master_weights()

    def export_hf(self, folder: Path) -> None:
        self._loaded("export_hf").export(folder)

    def offload_optimizer(self) -> None:
        """Frees the gradients and moves the optimizer's state. The weights can still be gathered."""
        self._has_optimizer = False
        for optimizer in self._state.optimizers.values() if self._state else ():
            self._residency.release(optimizer.device_state(), discard=optimizer.gradients())

    def offload(self, move: bool) -> int:
        """Closes the bracket, and with `move` empties the device. Returns the bytes moved in this bracket."""
        self._in_bracket = False
        if move:
            self.offload_optimizer()
            networks = self._state.networks.values() if self._state else ()
            self._residency.release([each for network in networks for each in network.own_tensors()], discard=())
        return self._residency.confirm()

    def close(self) -> None:
        self._in_bracket = False
        with self._cleanup:
            try:
                self.finish_save(block=True)
            finally:
                self._state = None

    def _loaded(self, what: str, needs_optimizer: bool = False) -> Rank:
        self.require_bracket(what)
        if needs_optimizer and not self._has_optimizer:
            raise BracketError(f"{what} was called after offload_optimizer. Call it before.")
        if self._state is None:
            raise BracketError(f"{what} was called before the trainer had a model. Call load first.")
        return self._state

    @contextmanager
    def _explaining_out_of_memory(self, doing: str, fix: str) -> Iterator[None]:
        from miles.devices.runtime import is_out_of_memory

        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # The traceback's frames would keep what the failed call had allocated.
            raise MilesError(
                f"Trainer rank {self.rank} ran out of memory as it {doing}. {fix}, "
                "or spread the model over more devices with trainer.tp or trainer.pp."
            ) from error.with_traceback(None)
