"""Starts a worker. If it fails, even at an import, its standard output tells the supervisor why."""

import os
import sys
import traceback

try:
    from convforge_server.worker.opening import Opening
    from convforge_server.worker.orders import Orders

    orders = Orders.model_validate_json(sys.stdin.readline())
    opening = None if orders.type == "dataset" else Opening(orders.type, orders)
    from convforge_server.worker.process import work

    work(orders, opening)
except Exception as error:
    traceback.print_exc()
    print(f"{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
    os._exit(1)  # without waiting for its threads
