"""stock.py, which also prints when each step ends, and whether a save is running then.

A thread waits for the steps, so the loop runs as it does in stock.py.
"""

import json
import queue
import sys
import threading
import time
from pathlib import Path

import stock


def print_steps(dispatched: queue.Queue) -> None:
    while True:
        step, loss, manager = dispatched.get()
        loss.block_until_ready()
        print(json.dumps([step, time.time(), manager.is_saving_in_progress()]), flush=True)
        dispatched.task_done()


if __name__ == "__main__":
    steps: queue.Queue = queue.Queue()
    threading.Thread(target=print_steps, args=(steps,), daemon=True).start()
    stock.main(json.loads(Path(sys.argv[1]).read_text()), lambda *each: steps.put(each))
    steps.join()
