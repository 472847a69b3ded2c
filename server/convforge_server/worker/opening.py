"""Opens a worker's device first of all: CUDA starts while the rest is still being imported."""

from concurrent.futures import ThreadPoolExecutor

from convforge_engine.devices import DeviceType, open_device
from convforge_server.worker.orders import Orders


class Opening:
    def __init__(self, device_type: DeviceType, orders: Orders) -> None:
        self.type = device_type
        # CUDA's current context belongs to a thread, so one thread does all the device's work.
        self.thread = ThreadPoolExecutor(max_workers=1)
        kernels = orders.settings.data_dir / "kernels"
        self.device = self.thread.submit(open_device, device_type, orders.gpu_index, kernels)
