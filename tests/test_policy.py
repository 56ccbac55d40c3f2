import dataclasses
import math
import pickle
import subprocess
import sys

import pytest
import torch
from hydra import compose, initialize
from hydra.utils import instantiate
from omegaconf import OmegaConf

import precisionwrap as pw
from precisionwrap.policy import as_plain
from precisionwrap.policy.sources import load_backend, preset_names, preset_path

PRESETS = "bf16_8bit bf16_autocast bf16_lean bf16_master24 bf16_pure bf16_sr fp16_master fp32 fp32_master fp8"


def test_the_default_is_fp32_master():
    assert pw.Policy() == pw.load_policy("fp32_master")
    assert " ".join(preset_names()) == PRESETS


@pytest.mark.parametrize("name", preset_names())
def test_every_source_gives_the_same_policy(name):
    policy, config = pw.load_policy(name), OmegaConf.load(preset_path(name))
    for source in (preset_path(name), str(preset_path(name)), config, as_plain(policy), policy):
        assert pw.load_policy(source) == policy
    assert instantiate(config) == pickle.loads(pickle.dumps(policy)) == dataclasses.replace(policy) == policy
    assert hash(instantiate(config)) == hash(policy)
    assert set(config) == {"_target_", *as_plain(policy)}  # so that no override needs a plus


@pytest.mark.parametrize("spelling", ["bf16", "BFloat16", "torch.bfloat16", torch.bfloat16])
def test_dtype_spellings(spelling):
    assert pw.Policy(reduce_dtype=spelling).reduce_dtype is torch.bfloat16


def test_overrides_merge():
    policy = pw.load_policy(pw.Policy(clip={"norm_type": "inf"}), clip={"max_norm": 0.5})
    assert (policy.clip.max_norm, policy.clip.norm_type) == (0.5, math.inf)
    assert pw.load_policy("fp16_master", loss_scale={"init": 8}).loss_scale.growth_interval == 2000
    assert pw.load_policy("fp16_master", loss_scale=128).loss_scale == 128
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.seed = 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"compute_dtype": "bfloat"}, "compute_dtype is 'bfloat'.*Closest: \"bfloat16\""),
        ({"param_dtype": None}, "param_dtype is None"),
        ({"param_dtype": "int8"}, "param_dtype is 'int8'"),
        ({"autocast": "fp32"}, "autocast is 'fp32'"),
        ({"compute_type": "bf16"}, "no field 'compute_type'.*compute_dtype"),
        ({"clip": {"maxnorm": 1}}, "clip has no field 'maxnorm'.*max_norm"),
        ({"clip": {"max_norm": 0}}, "clip.max_norm is 0.*null turns"),
        ({"clip": {"max_norm": math.nan}}, "clip.max_norm is nan"),
        ({"clip": 1.0}, "clip is 1.0.*max_norm"),
        ({"keep_fp32": {"names": [3]}}, "keep_fp32.names"),
        ({"keep_fp32": {"norms": "no"}}, "keep_fp32.norms is 'no'"),
        ({"loss_scale": True}, "loss_scale is True"),
        ({"loss_scale": math.inf}, "finite"),
        ({"loss_scale": {"growth_interval": 0}}, "growth_interval is 0"),
        ({"update": "stochastic"}, "param_dtype: bfloat16"),
        ({"update": "kahan"}, "update is 'kahan'"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"frozen_dtype": "fp4"}, "frozen_dtype is 'fp4'. Use nf4 for 4 bits"),
        ({"float8": {"recipe": "row"}}, "float8.recipe is 'row'.*rowwise"),
    ],
)
def test_bad_fields_are_named(values, message):
    for build in (lambda: pw.Policy(**values), lambda: pw.load_policy("fp32_master", **values)):
        with pytest.raises(pw.PolicyError, match=message):
            build()


def test_bad_sources_are_named():
    with pytest.raises(pw.PolicyError, match='Closest: "fp32_master"'):
        pw.load_policy("fp32master")
    with pytest.raises(pw.PolicyError, match="_target_ is 'this.s'"):
        pw.load_policy({"_target_": "this.s"})
    assert "this" not in sys.modules
    with pytest.raises(pw.PolicyError, match="seed has no value"):
        pw.load_policy(OmegaConf.create({"seed": "???"}))
    with pytest.raises(pw.PolicyError, match="backend.name is 'fsdp'"):
        load_backend("fsdp", 2)
    with pytest.raises(pw.PolicyError, match="2 ranks"):
        load_backend("single", 2)
    assert [load_backend("auto", size).name for size in (1, 2)] == ["single", "fsdp2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("space", [" ", "\N{NO-BREAK SPACE}"])
def test_files_as_editors_save_them(tmp_path, encoding, space):
    text = "# é\r\n\r\nclip:\r\n  max_norm: 5e-1\r\n".replace(" ", space)
    (file := tmp_path / "p.yaml").write_text(text, encoding, newline="")
    assert pw.load_policy(file) == pw.Policy(clip={"max_norm": 0.5})


def test_a_file_may_interpolate(tmp_path):
    (file := tmp_path / "p.yaml").write_text(
        "compute_dtype: float16\nreduce_dtype: ${compute_dtype}\nloss_scale: 8"
    )
    assert pw.load_policy(file).reduce_dtype is torch.float16


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
CHAIN = "a0: x\n" + "".join(f"a{i + 1}: " + f"${{a{i}}}" * 10 + "\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no fields"),
        (b"- seed", "no fields"),
        (b"seed: 1\n  dither: true", "line 2"),
        (b"seed: 1\nseed: 2", "duplicate key"),
        (b"seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        (b"seed: \xe9", "UTF-8"),
        (b"seed: " + b"[" * 100_000, "nests over"),
        (b"seed: &a [*a]", "nests over"),
        (BOMB.encode(), "20,000 values"),
        (CHAIN.encode(), "16 interpolations"),
        (b"a: &a ${b}${b}\nc: [" + b"*a, " * 9 + b"]", "16 interpolations"),
        (b"#" * 300_000, "over 256 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files_are_refused(tmp_path, content, message):
    (file := tmp_path / "p.yaml").write_bytes(content)
    with pytest.raises(pw.PolicyError, match=f"p.yaml: .*{message}"):
        pw.load_policy(file)


def test_one_import_gives_a_hydra_app_the_presets():
    import precisionwrap.hydra_presets  # noqa: F401

    with initialize(version_base=None):
        config = compose(overrides=["+policy=bf16_sr", "policy.clip.max_norm=0.5"])
    assert pw.load_policy(config.policy) == pw.load_policy("bf16_sr", clip={"max_norm": 0.5})


def test_importing_loads_no_heavy_neighbour():
    heavy = "{'transformers', 'wandb', 'torchao', 'recipes'}"
    subprocess.run(
        [sys.executable, "-c", f"import sys, precisionwrap; assert not {heavy} & set(sys.modules)"],
        check=True,
    )
