"""LoRA on a packed base. The reference is the same recipe on files that hold bitsandbytes' dequantised values."""

import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.recipes.conftest import save_model
from tests.recipes.reference import HELD_OUT, mean_loss
from tests.recipes.runs import assert_same_weights, run, run_all

LORA, NF4 = "lora_finetune", "policy.frozen_dtype=nf4"


@pytest.fixture(scope="module")
def quick(base):
    return f"{base} schedule=constant warmup=0 max_steps=2"


def dequantised_copy(folder, copy):
    bnb = pytest.importorskip("bitsandbytes.functional")
    file = shutil.copytree(folder, copy) / "model.safetensors"
    weights = load_file(folder / file.name)
    for name, weight in weights.items():
        if ".layers." in name and weight.ndim == 2 and ".gate." not in name:
            weights[name] = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    save_file(weights, file, {"format": "pt"})
    return copy


def flops_a_token(done):
    return done.column("tflops")[0] / done.column("tokens_per_second")[0]


@pytest.mark.parametrize("kind", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_it_trains_and_merges_as_on_the_dequantised_base(tmp_path, quick, kind):
    files = save_model(tmp_path / "files", kind, **({"num_local_experts": 2} if kind == "mixtral" else {}))
    plain = dequantised_copy(files, tmp_path / "plain")
    done = run(tmp_path / "packed", f"{quick} lora.merge=true model.name={files} {NF4}", LORA)
    expected = run(tmp_path / "expected", f"{quick} lora.merge=true model.name={plain}", LORA)
    assert_same_weights(done, expected)
    assert done.summary == expected.summary
    assert flops_a_token(done) == pytest.approx(flops_a_token(expected))
    merged = [load_file(each.folder / "merged" / "model.safetensors") for each in (done, expected)]
    torch.testing.assert_close(*merged, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "policy.frozen_dtype=int8 +lora.use_dora=true lora.targets=[q_proj,embed_tokens]",
        f"{NF4} +lora.init_lora_weights=pissa lora.rank=4",  # which changes the base before it is packed
    ],
    ids=["dora", "pissa"],
)
def test_the_merged_model_is_the_one_that_was_trained(tmp_path, quick, settings):
    done = run(tmp_path, f"{quick} policy=fp32 sample_tokens=0 lora.merge=true {settings}", LORA)
    after = done.summary["held_out_loss_after"]
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert mean_loss(merged, tokenizer, HELD_OUT).item() == pytest.approx(after, abs=2e-6)


@pytest.mark.slow
def test_two_ranks_and_a_resume_on_one_give_the_same_adapters(ranks, tmp_path, quick):
    arguments = f"{quick} {NF4} policy.reproducible=true batch_size=2 save_every=1"
    two = ranks(2)(run_all, tmp_path, {"lora": f"{arguments} lora.merge=true"})[0]["lora"]
    resume = f"{arguments} grad_accum=2 resume={two.folder}/checkpoints/step-000001"
    one = run(tmp_path / "one", resume, LORA)
    assert_same_weights(one, two)
    assert (two.folder / "merged" / "model.safetensors").exists()
    assert "nf4" in run(tmp_path / "other", f"{resume} policy.frozen_dtype=int8", LORA).error


def test_peft_loads_the_adapters_onto_bitsandbytes_base(tmp_path, data):
    pytest.importorskip("bitsandbytes")
    arguments = (
        f"model=tiny dataset.path={data} policy=fp32 max_steps=2 optimizer.lr=3e-3 sample_tokens=0 {NF4}"
    )
    after = run(tmp_path, arguments, LORA).summary["held_out_loss_after"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")

    def loss(**options):
        base = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", device_map="cpu", **options
        )
        # To evaluate, bitsandbytes would switch to bf16 on some processors.
        model = peft.PeftModel.from_pretrained(base, tmp_path / "model").train()
        return mean_loss(model, tokenizer, HELD_OUT).item()

    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert loss(quantization_config=nf4) == pytest.approx(after, abs=2e-6)
    assert loss() != pytest.approx(after, abs=1e-4)


@pytest.mark.usefixtures("offline")
def test_a_dry_run_counts_the_packed_bytes_of_llama_70b():
    done = run(None, f"model=llama3_1_70b nproc=2 {NF4} lora.rank=1 lora.targets=[q_proj] dry_run=true", LORA)
    weights = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    on_a_card = weights * (1 / 2 + 2 / 64) / 2 / 2**30
    assert re.search(rf"on each rank: packed weights {on_a_card:.1f}\d* GiB, other weights", done.output)


def test_a_full_fine_tune_refuses_to_pack(base):
    assert "a full fine-tune trains them all. Use lora_finetune" in run(None, f"{base} {NF4}").error
