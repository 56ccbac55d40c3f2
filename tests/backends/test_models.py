"""Every model on every backend: the same bits, and close to plain fp32."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import precisionwrap as pw
from tests.helpers import DEVICE, DISTRIBUTED, assert_identical, distance, on_ranks, rank
from tests.zoo import LLAMA, MODELS, reference_grads

BOTH = ("all", 2)


def gradients(case, policy, backend, seed=None):
    model = pw.wrap_model(case.build(), policy, backend)
    case.loss(model, rank() if seed is None else seed).backward()
    return pw.full_grads(model)


@pytest.mark.slow
@on_ranks(BOTH, name=MODELS, policy=["fp32_master", "bf16_sr"])
def test_backends_agree_to_the_bit_and_are_close_to_fp32(name, policy):
    case = MODELS[name]
    first, *others = (gradients(case, policy, backend) for backend in DISTRIBUTED)
    for other in others:
        assert_identical(other, first)
    assert 0 < distance(first, reference_grads(case, [0, 1])) < case.tolerance


@on_ranks("single", name=MODELS)
def test_one_process(name):
    case = MODELS[name]
    reference = reference_grads(case, [0])
    assert distance(gradients(case, "fp32", "single"), reference) < 1e-6
    assert 0 < distance(gradients(case, "fp32_master", "single"), reference) < case.tolerance


def cast_by_hand(model):
    """fp32_master in plain torch: bf16 weights, and norms and a lookup that work in fp32 and return bf16."""
    for module in model.modules():
        if type(module).__name__ == "LlamaRMSNorm":
            module.register_forward_pre_hook(lambda _, args: args[0].float())
            module.register_forward_hook(lambda _, args, output: output.bfloat16())
        else:
            for param in module.parameters(recurse=False):
                param.data = param.data.bfloat16()
        if isinstance(module, torch.nn.Embedding):
            module.forward = lambda ids, table=module: torch.embedding(table.weight.float(), ids).bfloat16()
    return model


@on_ranks(*DISTRIBUTED)
def test_fp32_master_is_the_arithmetic_written_by_hand(backend):
    # Block inputs are aliased, which regroups no sum here: the residual stream feeds one block at a time.
    assert_identical(gradients(LLAMA, "fp32_master", backend), reference_grads(LLAMA, [0, 1], cast_by_hand))


@on_ranks(BOTH, name=["llama", "llama_tied"])
def test_bf16_autocast_is_hand_written_ddp_with_autocast(name):
    case = MODELS[name]
    plain = DistributedDataParallel(case.build().to(DEVICE))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = case.loss(plain, rank())
    loss.backward()
    expected = {name: param.grad.cpu() for name, param in plain.module.named_parameters()}
    for backend in DISTRIBUTED:
        assert_identical(gradients(case, "bf16_autocast", backend), expected)


@on_ranks(BOTH, policy=["fp32", "fp16_master", "bf16_pure", "bf16_master24"], name=["llama_tied", "t5"])
def test_other_presets_agree_to_the_bit(policy, name):
    first, *others = (gradients(MODELS[name], policy, backend) for backend in DISTRIBUTED)
    for other in others:
        assert_identical(other, first)
    assert distance(first, reference_grads(MODELS[name], [0, 1])) < MODELS[name].tolerance


@on_ranks(BOTH, dtype=["bfloat16", "float16"])
def test_a_narrow_reduction_agrees_to_the_bit(dtype):
    policy = pw.load_policy("fp32_master", reduce_dtype=dtype)
    first, *others = (gradients(LLAMA, policy, backend) for backend in DISTRIBUTED)
    for other in others:
        assert_identical(other, first)
    assert all(torch.equal(grad, grad.to(policy.reduce_dtype).float()) for grad in first.values())


@on_ranks(name=["llama_tied", "t5"])
def test_evaluation_and_generation(backend, name):
    case = MODELS[name]
    model, plain = pw.wrap_model(case.build(), "fp32", backend).eval(), case.build().to(DEVICE).eval()
    prompt = torch.tensor([[5, 6, 7 + rank()]], device=DEVICE)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert model.generate(prompt, **options).tolist() == plain.generate(prompt, **options).tolist()
    with torch.no_grad():
        assert case.loss(model, 0).item() == pytest.approx(case.loss(plain, 0).item())
    case.loss(model.train(), 0).backward()
    assert distance(pw.full_grads(model), reference_grads(case, [0])) < 1e-5


@on_ranks(name=["transformer", "lstm", "resnet", "lora"])
def test_evaluation_in_bf16(backend, name):
    case = MODELS[name]
    model = pw.wrap_model(case.build(), "fp32_master", backend).eval()
    with torch.no_grad():
        expected = case.loss(case.build().float().to(DEVICE).eval(), 0).item()
        assert case.loss(model, 0).item() == pytest.approx(expected, rel=0.02)
