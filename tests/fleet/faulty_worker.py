"""`bonsaiq`, with a model step that is slowed and can be made to crash or hang. Run it with `python -m`.

Sapling is so fast that a reply would be over before a test could interrupt it.
"""

import os
import signal
import sys
import threading
import time

from bonsaiq.cli.main import main
from bonsaiq.worker.generate.runner import Runner

COMMAND = [sys.executable, "-m", "tests.fleet.faulty_worker"]
# A job with this seed kills its worker in its first step.
POISON_SEED = 666


def install_faults():
    step_s = float(os.environ.get("STEP_S", "0.01"))
    start, step = Runner.start, Runner.step
    poisoned, stuck = [], []
    # SIGUSR1 hangs the next step, and the process's other threads go on.
    signal.signal(signal.SIGUSR1, lambda *_: stuck.append(True))

    def faulty_start(self, job_id, tenant, generation, history):
        if generation.sampling.seed == POISON_SEED:
            poisoned.append(job_id)
        start(self, job_id, tenant, generation, history)

    def faulty_step(self):
        if poisoned:
            os.kill(os.getpid(), signal.SIGKILL)
        if stuck:
            threading.Event().wait()
        time.sleep(step_s)
        return step(self)

    Runner.start, Runner.step = faulty_start, faulty_step


if __name__ == "__main__":
    install_faults()
    main()
