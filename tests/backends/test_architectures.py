"""Other people's models, and the odd ones among them. `scripts/sweeps/models.py` runs all of transformers'."""

import copy

import pytest
import torch
from torch.nn import functional as F

import precisionwrap as pw
from tests import architectures
from tests.gradients import check_gradients, on_device
from tests.helpers import DEVICE, DISTRIBUTED, assert_identical, distance, on_ranks, rank
from tests.zoo import MODELS, ids, randn

BOTH = ("all", 2)
# Each with the setting that its error asks for, if the default preset cannot run it.
ODD = {
    "gemma4_text": None,  # layers share keys and values through one mapping
    "gemma3n_text": None,
    "deepseek_v4": None,  # asks for fp32 modules that return their input's dtype
    "inkling_text": None,
    "minimax": "autocast: bfloat16",  # an fp32 buffer meets an activation in a matmul
    "openai-gpt": "autocast: bfloat16",
    "gpt_oss": None,  # experts in one tensor
    "jamba": None,
    "zamba2": None,  # blocks share weights
    "rwkv": None,
    "recurrent_gemma": None,
    "bloom": None,
}


@pytest.mark.slow
@on_ranks(BOTH, model_type=ODD)
def test_odd_language_models(model_type):
    assert check_gradients(architectures.tiny_causal_lm(model_type), DISTRIBUTED) == ODD[model_type]


@on_ranks("single", model_type=["gemma4_text", "gemma3n_text"])
def test_shared_keys_and_values_on_one_process(model_type):
    assert check_gradients(architectures.tiny_causal_lm(model_type), ["single"]) is None


@pytest.mark.slow
@on_ranks(BOTH, name=["unet", "dit"])
def test_diffusion_models(name):
    def loss(model, seed):
        sample, timesteps = (tensor.to(DEVICE) for tensor in architectures.noise_batch(seed))
        labels = {"class_labels": torch.tensor([1, 2], device=DEVICE)} if name == "dit" else {}
        return (model(sample, timesteps, **labels).sample.float() - sample).square().mean()

    assert check_gradients(getattr(architectures, f"tiny_{name}")(), DISTRIBUTED, loss) is None


@on_ranks(*DISTRIBUTED)
def test_a_vision_language_model_where_one_ranks_batch_has_no_image(backend):
    def loss(model, step, on_rank):
        batch = architectures.text_batch if (step + on_rank) % 3 == 1 else architectures.image_batch
        return model(**on_device(batch(2 * step + on_rank))).loss

    plain = architectures.tiny_llava().to(DEVICE)
    model = pw.wrap_model(copy.deepcopy(plain), "fp32", pw.BackendConfig(backend, unused_params=True))
    for step in range(3):
        plain.zero_grad(), model.zero_grad()
        sum(loss(plain, step, other) / 2 for other in range(2)).backward()
        loss(model, step, rank()).backward()
        expected = {
            n: (p * 0 if p.grad is None else p.grad).detach().cpu() for n, p in plain.named_parameters()
        }
        assert distance(pw.full_grads(model), expected) < 1e-5


@on_ranks(BOTH)
def test_clip_trained_through_its_feature_methods():
    def loss(model, seed):
        torch.manual_seed(seed)
        text = model.get_text_features(input_ids=ids()).pooler_output
        image = model.get_image_features(pixel_values=randn(4, 3, 16, 16)).pooler_output
        return F.cross_entropy(text @ image.T, torch.arange(4, device=DEVICE))

    results = []
    for backend in DISTRIBUTED:
        methods = ["get_text_features", "get_image_features"]
        model = pw.wrap_model(MODELS["clip"].build(), "fp32_master", backend, methods=methods)
        optimizer = pw.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=0.1), model)
        optimizer.backward(loss(model, rank()))
        grads = pw.full_grads(model)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.backward(loss(model, 2 + rank()))
        results.append((grads, pw.full_grads(model)))
    for first, second in results[1:]:
        assert_identical(first, results[0][0])
        assert_identical(second, results[0][1])
    plain = MODELS["clip"].build().to(DEVICE)
    ((loss(plain, 0) + loss(plain, 1)) / 2).backward()
    expected = {n: (p * 0 if p.grad is None else p.grad).detach().cpu() for n, p in plain.named_parameters()}
    assert 0 < distance(results[0][0], expected) < 0.05


@on_ranks(BOTH)
def test_a_frozen_vaes_encode():
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=4, **blocks).requires_grad_(False).eval()
    images = randn(2, 3, 8, 8) + rank()
    first, *others = (
        pw.wrap_model(copy.deepcopy(vae), "fp32_master", backend, methods=["encode"])
        .encode(images)
        .latent_dist.mean
        for backend in DISTRIBUTED
    )
    assert all(torch.equal(other, first) for other in others)
    assert 0 < distance({"": first}, {"": vae.to(DEVICE).encode(images).latent_dist.mean}) < 0.05
