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
from bonsaiq.worker.split.kit import Kit
from tests.support.paths import ROOT

COMMAND = [sys.executable, "-m", "tests.fleet.faulty_worker"]
# A job with this seed kills its worker in its first step.
POISON_SEED = 666


def under_serve(folder):
    """The variables that give the workers of a `serve` these faults, by a module that Python imports as it starts."""
    (folder / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'worker' in sys.orig_argv:\n"
        "    from tests.fleet.faulty_worker import install_faults\n"
        "    install_faults()\n"
        "if 'serve' in sys.orig_argv and 'REWRITE_EVERY_S' in os.environ:\n"
        "    from bonsaiq.queue import embedded\n"
        "    embedded.REWRITE_EVERY_S = float(os.environ['REWRITE_EVERY_S'])\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]), "BONSAIQ_DRAFT": "0"}


def install_faults():
    step_s = float(os.environ.get("STEP_S", "0.01"))
    start, step = Runner.start, Runner.step
    poisoned, stuck = [], []
    # SIGUSR1 hangs the next step, and the process's other threads go on.
    signal.signal(signal.SIGUSR1, lambda *_: stuck.append(True))

    def faulty_start(self, job_id, tenant, job, history):
        if job.kind == "generate" and job.sampling.seed == POISON_SEED:
            poisoned.append(job_id)
        start(self, job_id, tenant, job, history)

    def faulty_step(self):
        if poisoned:
            os.kill(os.getpid(), signal.SIGKILL)
        if stuck:
            threading.Event().wait()
        time.sleep(step_s)
        return step(self)

    Runner.start, Runner.step = faulty_start, faulty_step
    # It believes that a row takes this long through a layer, so that splitting a prompt pays.
    if layer_s := float(os.environ.get("LAYER_S", "0")):
        Kit._time_a_few_layers, Kit.note = lambda _: layer_s, lambda *_: None


if __name__ == "__main__":
    install_faults()
    main()
