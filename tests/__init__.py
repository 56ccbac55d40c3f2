"""Settings for every process of the suite, made before torch is imported."""

import gc
import os

# Models this small only wait for a second thread, and it spins on a core that another rank needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# torch and transformers bring a million objects, which each full collection would walk.
gc.set_threshold(100_000)


def set_survivors_aside():
    """Called between tests, so that later collections, the doctor's and accelerate's too, see only new objects."""
    gc.collect()
    gc.freeze()
