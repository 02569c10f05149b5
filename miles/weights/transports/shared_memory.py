"""An engine maps the buffers of the trainer ranks on its devices: host memory on a CPU, and CUDA IPC on a GPU."""

from miles.cluster.placement import Placement
from miles.weights.buckets import Bucket
from miles.weights.delivery import Delivery
from miles.weights.host_copy import HostCopy
from miles.weights.transports.base import Staged, Transport

_ROUTE = "/update_weights_from_tensor"


class SharedMemory(Transport):
    """Gives each of the engine's ranks a handle to the bucket that the trainer rank on its device has gathered."""

    name, needs_handles = "shared memory", True

    @staticmethod
    def choose_senders(placement: Placement, engine: int) -> tuple[int, ...]:
        return tuple(placement.trainer.index(device) for device in placement.engines[engine])

    async def receive(self, delivery: Delivery, bucket: Bucket, staged: Staged) -> None:
        handles = [staged.handles[rank] for rank in self.senders]
        await delivery.load_bucket(_ROUTE, bucket, serialized_named_tensors=handles)

    @staticmethod
    async def load_host_copy(delivery: Delivery, host_copy: HostCopy) -> None:
        readers = len(delivery.engine.devices)
        handles = await host_copy.handles(readers)
        for index, bucket in enumerate(host_copy.buckets):
            await delivery.load_bucket(_ROUTE, bucket, serialized_named_tensors=[handles[index]] * readers)
