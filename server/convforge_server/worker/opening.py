"""Opens a worker's device first of all: CUDA starts while the rest is still being imported."""

from concurrent.futures import ThreadPoolExecutor

from convforge_engine.devices import DeviceType, open_device
from convforge_server.worker.orders import Orders


class Opening:
    def __init__(self, device_type: DeviceType, orders: Orders) -> None:
        self.type = device_type
        self.places = orders.settings.gpu_jobs_at_once if device_type == "gpu" else 1
        # CUDA's current context belongs to a thread, so the device's work stays on these few.
        self.threads = ThreadPoolExecutor(self.places)
        kernels = orders.settings.data_dir / "kernels"
        self.device = self.threads.submit(open_device, device_type, orders.gpu_index, kernels)
