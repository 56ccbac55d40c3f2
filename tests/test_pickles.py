"""What the first release pickled still loads. The fixture was written by that release, on one process."""

import pickle
from pathlib import Path

import torch

import precisionwrap as pw
from precisionwrap.describe import Table
from precisionwrap.optim.optimizer import StepReport

FIXTURE = Path(__file__).parent / "pickles" / "release-0.1.pickle"


def test_values_load():
    old = pickle.loads(FIXTURE.read_bytes())
    options = {"keep_fp32": {"names": ["head"]}, "clip": {"max_norm": 0.5}, "float8": {"emulate": True}}
    assert old["policy"] == pw.load_policy("fp16_master", **options)
    assert old["backend"] == pw.BackendConfig("fsdp2", "zero2", units=["*.mlp"])
    assert old["report"] == StepReport(5.0, False, 1.0)
    assert isinstance(old["table"], Table) and "16.0 bytes" in old["table"]
    assert [type(error) for error in old["errors"]] == [
        pw.PolicyError,
        pw.CheckpointError,
        pw.PrecisionWarning,
    ]


def test_a_model_that_had_been_wrapped_loads_outside_the_policy():
    model = pickle.loads(FIXTURE.read_bytes())["model"]
    output = model(torch.tensor([1.0, 2.0**-10]))
    output.backward()
    assert output.item() == 1 + 2.0**-10 and model[0].weight.grad.tolist() == [[1.0, 2.0**-10]]


def test_a_policy_from_before_a_field_existed_takes_its_default():
    policy = pw.Policy(seed=3)
    for name in ("dither", "clip"):
        object.__delattr__(policy, name)
    assert pickle.loads(pickle.dumps(policy)) == pw.Policy(seed=3)
