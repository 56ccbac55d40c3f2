"""`backend.context` in a loop of one's own, against plain transformers on one process."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as tf
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import precisionwrap as pw
from tests.context.cases import KINDS, SIZES, batch, errors, plain_result, result, saved_bytes, split, tiny
from tests.helpers import DEVICE, DISTRIBUTED, assert_identical, distance, on_ranks, rank, world_size

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}


def checkpointed(reentrant):
    model = tiny()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def with_lora():
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(tiny(), config)


MODELS = {
    "tied": lambda: tiny(tie_word_embeddings=True),
    "one key head": lambda: tiny(num_key_value_heads=1),
    "9 heads on 3": lambda: tiny(tf.Qwen3Config, num_attention_heads=9, num_key_value_heads=3),
    "window and router": lambda: tiny(
        tf.MixtralConfig, sliding_window=9, router_aux_loss_coef=1.0, **EXPERTS
    ),
    "sinks": lambda: tiny(tf.GptOssConfig, sliding_window=9, **EXPERTS),
    "checkpointed": lambda: checkpointed(False),
    "reentrant": lambda: checkpointed(True),
    "lora": with_lora,
}


def assert_as_one_process(wrapped, model, kinds):
    for kind in kinds:
        assert max(errors(wrapped, model, kind)) < 1e-5, kind


@pytest.mark.sweep
@on_ranks(*DISTRIBUTED, name=list(MODELS))
def test_two_ranks_give_one_processs_loss_and_gradient(backend, name):
    model = MODELS[name]()
    assert_as_one_process(split(model, backend, 2), model, (*KINDS, "with gaps"))


@pytest.mark.sweep
@on_ranks(
    *((name, 4) for name in DISTRIBUTED), context=[4, 2], name=["9 heads on 3", "window and router", "lora"]
)
def test_so_do_four_and_two_groups_of_two(backend, context, name):
    model = MODELS[name]()
    wrapped = split(model, backend, context)
    assert pw.data_split(wrapped) == (rank() // context, 4 // context)
    assert_as_one_process(wrapped, model, ("packed", "left-padded"))


@pytest.mark.slow
@on_ranks(("fsdp2", 4), shape=["hybrid", "half of the ranks"])
def test_a_mesh_is_split_in_the_order_of_its_ranks(backend, shape):
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    model = tiny()
    wrapped = split(model, backend, 2, mesh=mesh if shape == "hybrid" else mesh["replicate"])
    assert pw.data_split(wrapped) == ((rank() // 2, 2) if shape == "hybrid" else (0, 1))
    assert_as_one_process(wrapped, model, ["packed"])


@on_ranks("ddp", policy=["fp32_master", "bf16_autocast", "bf16_sr"])
def test_in_bf16_the_backends_agree_and_lose_no_more_than_one_process(policy):
    model, inputs = tiny().bfloat16().float(), batch("packed")
    (loss, grads), *others = [result(split(model, backend, 2, policy), inputs) for backend in DISTRIBUTED]
    for other_loss, other_grads in others:
        assert other_loss == loss
        assert_identical(other_grads, grads)
    _, exact = plain_result(model, [inputs])
    _, unsplit = result(split(model, "ddp", 1, policy), inputs)
    assert distance(grads, exact) < 1.3 * distance(unsplit, exact)


@on_ranks("fsdp2", ("ddp", 4))
def test_a_summed_loss_and_micro_batches_count_each_group_once(backend):
    model = tiny()
    wrapped = split(model, backend, 2)
    optimizer = pw.wrap_optimizer(torch.optim.SGD(wrapped.parameters(), lr=1), wrapped)
    index, count = pw.data_split(wrapped)
    batches = [batch(seed=seed) for seed in range(2 * count)]
    targets = sum(int((inputs["labels"][:, 1:] != -100).sum()) for inputs in batches)
    for inputs in batches[index::count]:
        with pw.no_sync(wrapped, inputs is batches[index]):
            optimizer.backward(wrapped(**inputs, num_items_in_batch=targets).loss, average=False)
    assert (
        distance(pw.full_grads(wrapped), {k: v.cpu() for k, v in plain_result(model, batches)[1].items()})
        < 1e-5
    )


@on_ranks()
def test_without_context_each_rank_reads_its_own_share(backend):
    assert pw.data_split(pw.wrap_model(torch.nn.Linear(2, 2), "fp32", backend)) == (rank(), world_size())


@on_ranks(*DISTRIBUTED)
def test_only_logits_with_labels_in_training_are_a_slice(backend):
    model = tiny()
    wrapped, inputs = split(model, backend, 2), batch()
    expected = model.to(DEVICE)(**inputs, output_hidden_states=True)
    output = wrapped(**inputs, output_hidden_states=True)
    torch.testing.assert_close(output.logits, expected.logits.tensor_split(2, 1)[rank()])
    torch.testing.assert_close(output.hidden_states, expected.hidden_states)
    torch.testing.assert_close(wrapped(**inputs, return_dict=False)[0], expected.loss)

    # A loss of the script's own, on whole logits.
    wrapped(inputs["input_ids"]).logits.square().mean().backward()
    expected.logits.square().mean().backward()
    assert distance(pw.full_grads(wrapped), {k: v.grad.cpu() for k, v in model.named_parameters()}) < 1e-5

    with torch.no_grad():
        output = wrapped.eval()(**inputs)
    torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits))


@on_ranks(("ddp", 4))
def test_a_row_shorter_than_the_group_is_computed_whole(backend):
    model, inputs = tiny(), batch(length=3)
    (expected_loss,), expected = plain_result(model, [inputs])
    loss, grads = result(split(model, backend, 4), inputs)
    assert loss == pytest.approx(expected_loss) and distance(grads, expected) < 1e-5


@on_ranks("ddp", "fsdp2")
def test_generate_and_decoding_by_hand_run_unsplit(backend):
    model = tiny().eval()
    wrapped, prompt = split(model, backend, 2), batch(length=7, seed=rank())["input_ids"]
    model.to(DEVICE)
    for use_cache in (True, False):
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "use_cache": use_cache}
        assert torch.equal(wrapped.generate(prompt, **options), model.generate(prompt, **options))
    with torch.no_grad():
        cache = wrapped(prompt[:, :-1], use_cache=True).past_key_values
        torch.testing.assert_close(
            wrapped(prompt[:, -1:], past_key_values=cache).logits, model(prompt).logits[:, -1:]
        )
        same = batch(length=7)["input_ids"]
        with pytest.raises(pw.PolicyError, match="use_cache=True"):
            wrapped(same[:, -1:], past_key_values=wrapped(same).past_key_values)


@on_ranks("ddp")
def test_a_copy_is_a_plain_model_that_needs_no_other_rank(backend):
    model, inputs = tiny(), batch(seed=rank())
    inner = copy.deepcopy(model)
    wrapped = pw.wrap_model(inner, "fp32", pw.BackendConfig(backend, context=2))
    expected = model.to(DEVICE)(**inputs).logits
    for duplicate in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(inner))):
        torch.testing.assert_close(duplicate(**inputs).logits, expected)
    assert inner.config._attn_implementation == "sdpa"


@on_ranks("ddp")
def test_a_head_of_ones_own_gets_the_whole_sequence(backend):
    torch.manual_seed(0)
    model = tf.AutoModelForSequenceClassification.from_config(tiny().config)
    inputs = batch("right-padded") | {"labels": torch.tensor([0, 1], device=DEVICE)}
    assert distance(result(split(model, backend, 2), inputs)[1], plain_result(model, [inputs])[1]) < 1e-5


@on_ranks("ddp")
def test_an_input_gets_one_processs_gradient_on_every_rank(backend):
    def gradient(model):
        embeddings = torch.randn(2, 37, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        model(inputs_embeds=embeddings.requires_grad_(), labels=batch()["labels"]).loss.backward()
        return embeddings.grad

    torch.testing.assert_close(gradient(split(tiny(), backend, 2)), gradient(tiny().to(DEVICE)))


class WithAnExtraLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.language_model = tiny()

    def forward(self, **inputs):
        output = self.language_model(**inputs)
        output.loss = output.loss + output.logits[:, -1].square().mean()
        return output


@on_ranks("ddp")
def test_a_module_around_the_model_reads_whole_logits_but_peft_gives_a_slice(backend):
    model = WithAnExtraLoss()
    assert_as_one_process(split(model, backend, 2), model, ["plain"])
    assert split(with_lora(), backend, 2)(**batch(length=36)).logits.shape[1] == 18


@on_ranks("ddp")
def test_images_that_enter_between_the_blocks_are_an_error(backend):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    qwen = tf.Qwen3VLTextModel(tf.Qwen3VLTextConfig(**SIZES, rope_parameters=rope))
    ids, features = batch()["input_ids"], torch.ones(2, 3, 32, device=DEVICE)
    is_image = (torch.arange(37, device=DEVICE) < 3).expand(2, -1)
    with pytest.raises(pw.PolicyError, match="visual_pos_masks.*text alone"):
        split(qwen, backend, 2)(
            ids, visual_pos_masks=is_image, deepstack_visual_embeds=[features.view(6, 32)]
        )

    mllama = tf.MllamaTextModel(tf.MllamaTextConfig(**SIZES, cross_attention_layers=[1]))
    mask = torch.zeros(2, 1, 37, 3, device=DEVICE)
    with pytest.raises(pw.PolicyError, match="CrossAttentionDecoderLayer.*text alone"):
        split(mllama, backend, 2)(ids, cross_attention_states=features, cross_attention_mask=mask)


@on_ranks("fsdp1", ("fsdp2", 4), ("ddp", 4))
def test_different_batches_in_a_group_are_an_error_on_every_rank(backend):
    wrapped, is_last = split(tiny(), backend, 2), rank() == world_size() - 1
    last_two = f"Ranks {world_size() - 2} and {world_size() - 1} were given different batches.*data_split"
    for other in (batch(seed=1), batch(length=30), batch() | {"labels": batch()["labels"].flip(0)}):
        wrapped = split(tiny(), backend, 2)
        with pytest.raises(pw.PolicyError, match=last_two):
            wrapped(**other if is_last else batch())
    result(wrapped, batch())
    with pytest.raises(pw.PolicyError, match="different batches"):  # also later
        wrapped(**batch(seed=rank()))


@on_ranks("ddp")
def test_what_a_split_forward_cannot_give_is_an_error(backend):
    wrapped = split(tiny(attention="eager"), backend, 2)
    with pytest.raises(pw.PolicyError, match="finished attention mask"):
        wrapped(**batch(), attention_mask=torch.zeros(2, 1, 37, 37, device=DEVICE))
    with pytest.raises(pw.PolicyError, match="output_attentions"):
        wrapped(**batch(), output_attentions=True)
    with pytest.raises(pw.PolicyError, match="key-value cache"):
        wrapped(**batch(), past_key_values=tf.DynamicCache())


@on_ranks("ddp", ("ddp", 4), kind=["plain", "packed"])
def test_a_rank_saves_its_share_of_the_activations(backend, kind):
    model, inputs = tiny(num_key_value_heads=4), batch(kind, length=512, rows=1)
    whole = saved_bytes(split(model, backend, 1), inputs)
    assert saved_bytes(split(model, backend, world_size()), inputs) < 1.2 * whole / world_size()


@on_ranks("ddp")
def test_a_block_reads_nothing_from_the_device(backend):
    def reads(layers):
        wrapped, seen = (
            split(tiny(tf.MistralConfig, num_hidden_layers=layers, sliding_window=9), backend, 2),
            [],
        )

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.append(func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "is_nonzero"))
                return func(*args, **kwargs or {})

        with Watch():
            wrapped(**batch("packed")).loss.backward()
        return sum(seen)

    assert reads(1) == reads(3) > 0


@on_ranks("fsdp2")
def test_a_checkpoint_resumes_with_another_context(backend, tmp_path):
    def start(context):
        wrapped = split(tiny(), backend, context)
        return wrapped, pw.wrap_optimizer(torch.optim.AdamW(wrapped.parameters(), lr=1e-3), wrapped)

    def step(wrapped, optimizer, seed):
        optimizer.backward(wrapped(**batch(seed=seed)).loss)
        optimizer.step()
        optimizer.zero_grad()

    first, second = start(2), start(1)
    step(*first, seed=0)
    pw.save_checkpoint(tmp_path / "saved", *first)
    pw.load_checkpoint(tmp_path / "saved", *second)
    assert_identical(second[0].state_dict(), first[0].state_dict())
    step(*first, seed=1)
    step(*second, seed=1)
    assert distance(second[0].state_dict(), first[0].state_dict()) < 1e-5
    assert "2 ranks share each sequence" in pw.describe(first[0])


@pytest.mark.slow
@pytest.mark.sweep
@on_ranks("fsdp2", "ddp", part=["blocks", "model"])
def test_compiled_code_is_split_too(backend, part):
    torch.compiler.reset()
    model = tiny()
    inner = copy.deepcopy(model)
    for block in inner.model.layers if part == "blocks" else ():
        block.compile(backend="aot_eager")
    wrapped = pw.wrap_model(inner, "fp32", pw.BackendConfig(backend, context=2))
    wrapped = wrapped if part == "blocks" else torch.compile(wrapped, backend="aot_eager")
    assert_as_one_process(wrapped, model, ("packed", "right-padded"))
