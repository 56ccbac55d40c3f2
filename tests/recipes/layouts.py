"""One reproducible run on several layouts, for the tests and the sweep."""

import hashlib

from tests.recipes.runs import run_all

MICRO_BATCHES = 6
COMPARED = ("step", "loss", "grad_norm", "fingerprint", "skipped", "loss_scale", "held_out_loss")
REPRODUCIBLE = "policy.reproducible=true sample_tokens=0 save_every=2 keep_checkpoints=null"


def run_on(group, size, root, name, arguments):
    """`group` is `ranks(size)`. A name that starts with "lora" picks that recipe."""
    arguments = f"{REPRODUCIBLE} grad_accum={MICRO_BATCHES // size} {arguments}"
    return group(run_all, root, {name: arguments})[0][name]


def resuming(done):
    return f"resume={done.folder / 'checkpoints' / 'step-000002'}"


def record(done):
    """All that must not depend on the layout."""
    summary = done.summary
    files = sorted((done.folder / "model").glob("*.safetensors"))
    exported = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    assert exported and None not in done.column("fingerprint")
    return {key: done.column(key) for key in COMPARED} | {"summary": summary, "exported": exported}
