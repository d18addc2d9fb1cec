"""An offloaded model against the same model in plain transformers."""

import copy
import re
import sys
import textwrap

import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lossd
from harness import FIRST, ROOT, SECOND, memory_used, run_python
from lossd.transformers import Trainer, _saving, offload, to_local

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore")]

CLASSES = 4200  # Enough for two shards.
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
SIZES |= {"vocab_size": CLASSES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
KINDS = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 12.0},
    "phi": {},  # Its head has a bias.
}
IDS = torch.randint(CLASSES, (2, 7), generator=torch.Generator().manual_seed(0))


def build(kind="gemma2", **changes):
    torch.manual_seed(0)
    if kind == "distilgpt2":
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.fixture
def ops(client, monkeypatch):
    """Each forward call's op and precision."""
    seen, compute_all = [], client.compute_all

    def noted(calls, **keywords):
        seen.extend((c.op, c.options.get("precision")) for c in calls if not c.gradients_only)
        return compute_all(calls, **keywords)

    monkeypatch.setattr(client, "compute_all", noted)
    return seen


def examples(count):
    """With prompts of different lengths, so that micro-batches differ in their number of labels."""
    ids = torch.randint(CLASSES, (count, 9), generator=torch.Generator().manual_seed(count))
    labels = ids.masked_fill(torch.arange(9) < torch.arange(count)[:, None] % 7, -100)
    return [{"input_ids": row, "labels": own} for row, own in zip(ids, labels, strict=True)]


def trainer_of(trainer, model, folder, **keywords):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-4 if model.config.model_type == "gpt2" else 1e-2,
        weight_decay=0.1,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    return trainer(
        model, arguments, train_dataset=examples(16), eval_dataset=examples(5), **keywords
    )


def losses_of(trainer):
    history = trainer.state.log_history
    return [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]


@pytest.mark.parametrize("kind", [*KINDS, "distilgpt2"])
def test_trainer_gives_plain_transformers_losses_across_a_resume(lt, ops, kind, tmp_path):
    plain = trainer_of(transformers.Trainer, build(kind), tmp_path / "plain")
    plain.train()
    expected = losses_of(plain)
    assert len(expected) == 6
    for start in (None, tmp_path / "ours/checkpoint-2"):
        model = offload(build(kind), sharded=start is not None)
        ops.clear()
        ours = trainer_of(Trainer, model, tmp_path / "ours")
        ours.train(resume_from_checkpoint=start and str(start))
        assert losses_of(ours) == pytest.approx(expected, rel=0, abs=1e-4)
        assert set(ops) == {("embedding", None), ("linear_cross_entropy", "highest")}
        del ours, model
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours/checkpoint-4")
    assert_close(
        saved(IDS, labels=IDS).loss, plain.model.eval()(IDS, labels=IDS).loss, rtol=0, atol=1e-4
    )


def test_an_evaluation_that_wants_logits_gets_them(lt, tmp_path):
    theirs, ours = (
        trainer_of(kind, model, tmp_path).predict(examples(9)).predictions
        for kind, model in [(transformers.Trainer, build()), (Trainer, offload(build()))]
    )
    assert_close(ours, theirs)


def test_an_optimizer_that_cannot_step_the_head_is_named(lt, tmp_path):
    choice = {"optimizer_cls_and_kwargs": (torch.optim.RMSprop, {})}
    model = offload(build())
    with pytest.raises(ValueError, match="RMSprop cannot step"):
        trainer_of(Trainer, model, tmp_path, **choice).train()
    model.lm_head.requires_grad_(False)
    trainer_of(Trainer, model, tmp_path, **choice).train()


@pytest.mark.parametrize("kind", ["gemma2", "phi"])
def test_generate_and_a_forward_pass_without_labels_give_plain_tensors(lt, kind):
    theirs, ours = build(kind).eval(), offload(build(kind)).eval()
    assert type(ours) is type(theirs)
    assert type(ours(IDS).logits) is type(ours(IDS, return_dict=False)[0]) is torch.Tensor
    assert ours.generate(IDS, max_new_tokens=5).equal(theirs.generate(IDS, max_new_tokens=5))


USES = [
    "x.softmax(-1)", "x[:, :-1].contiguous().view(-1, CLASSES) * 2", "x[..., :16]", "x[0, 1, 2]",
    "x.view(2, -1)", "x.transpose(0, 1)", "x * -1", "x.tanh()", "x.half().float()", "x.double()",
    "torch.cat([x, x])", "torch.tensor(x.detach().numpy())", "torch.tensor(x.tolist())",
    "(y := x[1], x.mul_(2), y)[2]", "(y := x * 2, x.mul_(3), y)[2]", "(x[0].zero_(), x)[1]",
    "F.cross_entropy(x[:, 2], IDS[:, 0], label_smoothing=0.1, reduction='none')",
    "F.cross_entropy(x.flatten(0, 1) / 3, IDS.flatten(), torch.arange(CLASSES).float())",
    "F.cross_entropy(x.transpose(1, 2), IDS)", "F.cross_entropy(x[0], x[1].softmax(-1))",
    "F.cross_entropy(torch.no_grad()(torch.mul)(x[0], 2), IDS[0]) + x.mean()",
]  # fmt: skip


@pytest.mark.parametrize("use", USES)
def test_logits_beside_a_loss_act_as_plain_ones_with_their_gradients(lt, use):
    found = []
    for model in (offload(build()), build()):
        output = model(IDS, labels=IDS)
        value = eval(use, globals() | {"x": output.logits, "F": torch.nn.functional})
        (output.loss + value.square().mean()).backward()
        found.append([value + 0, *(p.grad + 0 for p in model.parameters())])
    assert_close(*found, rtol=1e-3 if "half" in use else 1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_loss_is_fused_in_any_mode(lt, ops, mode):
    ours, theirs = offload(build()), build()
    ops.clear()
    with mode():
        found, expected = (model(IDS, labels=IDS) for model in (ours, theirs))
    assert [op for op, _ in ops] == ["embedding", "linear_cross_entropy"]
    assert_close(found.loss, expected.loss, rtol=2e-3, atol=0)
    assert_close(found.logits + 0, expected.logits.float(), rtol=0, atol=0.05)


def test_logits_that_can_no_longer_be_right_say_so(lt):
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: -grad)

    model = offload(build())
    optimizer = lt.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match=r"logits \+ 0"):
        Reversal.apply(model(IDS, labels=IDS).logits).sum().backward()
    output = model(IDS, labels=IDS)
    output.loss.backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"before optimizer\.step"):
        output.logits.argmax()


@pytest.mark.parametrize(("told", "used"), [(None, "medium"), ("highest", "highest")])
def test_a_16_bit_model_uses_medium_unless_told(lt, ops, told, used):
    ours, theirs = offload(build().bfloat16(), precision=told), build().bfloat16()
    assert_close(ours(IDS, labels=IDS).loss, theirs(IDS, labels=IDS).loss, rtol=2e-3, atol=0)
    assert ops[-1] == ("linear_cross_entropy", used)


@pytest.mark.parametrize("kind", ["gemma2", "phi"])
def test_to_local_gives_back_a_plain_model_with_its_ties(lt, kind):
    model, plain = offload(offload(build(kind))), build(kind)
    for each in (model, plain):
        each.lm_head.weight.data.mul_(2)
    clone = copy.deepcopy(model)
    to_local(model)
    assert [type(m) for m in model.modules()] == [type(m) for m in plain.modules()]
    assert [type(p) for p in model.parameters()] == [type(p) for p in plain.parameters()]
    assert vars(model).keys() <= vars(plain).keys() | vars(build(kind)).keys()
    for each in (model, clone):
        assert_close(each(IDS).logits, plain(IDS).logits)


def with_a_head_of_its_own(model):
    class Cosine(torch.nn.Linear):
        def forward(self, input):
            return super().forward(input / input.norm())

    model.lm_head = Cosine(16, CLASSES)


def reading_the_weight(model):
    model.lm_head.register_forward_hook(lambda head, _, logits: logits / head.weight.norm())


def looking_at_a_type(model):
    model.lm_head.register_forward_hook(lambda _, __, x: x * (1 if type(x) is torch.Tensor else 2))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (with_a_head_of_its_own, "a forward pass of its own"),
        (reading_the_weight, "needs more of those weights"),
        (looking_at_a_type, "logits would differ"),
        (lambda model: model.double(), "float64"),
        (lambda model: model.lm_head.weight.register_hook(torch.zeros_like), "a hook"),
    ],
)
def test_a_model_that_would_change_is_refused_and_left_as_it_was(client, lt, change, says):
    model = build()
    change(model)
    before = [type(m) for m in model.modules()], [id(p) for p in model.parameters()]
    with pytest.raises(ValueError, match=says):
        offload(model, name="refused")
    assert ([type(m) for m in model.modules()], [id(p) for p in model.parameters()]) == before
    assert (model.training, memory_used(client)) == (True, 0)


def test_under_ddp_that_looks_for_unused_parameters_the_loss_is_fused(
    lt, ops, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        weights = []
        for model, optim in [(offload(build()), lt.optim), (build(), torch.optim)]:
            wrapped = DistributedDataParallel(model, find_unused_parameters=True)
            optimizer = optim.SGD(model.parameters(), lr=0.1)
            for uses_logits in (False, True):
                ops.clear()
                optimizer.zero_grad()
                output = wrapped(IDS, labels=IDS)
                (output.loss + (output.logits.square().mean() if uses_logits else 0)).backward()
                optimizer.step()
                assert (("linear", "highest") in ops) == (uses_logits and optim is lt.optim)
            weights.append(model.lm_head.weight.detach() + 0)
        assert_close(*weights)
    finally:
        torch.distributed.destroy_process_group()


def test_an_optimizer_from_before_the_swap_says_so(lt):
    model = build()
    for swap in (offload, to_local):
        optimizer = lt.optim.SGD(model.parameters())
        swap(model)(IDS, labels=IDS).loss.backward()
        with pytest.raises(RuntimeError, match="was made before"):
            optimizer.step()


def test_offloading_again_takes_a_new_head_and_moves_the_weights(lt):
    model = offload(build("llama"), device=FIRST)
    model.resize_token_embeddings(CLASSES + 8)
    with pytest.warns(UserWarning, match="new, local head"):
        model(IDS)
    offload(model, device=SECOND)
    layers = model.get_input_embeddings(), model.lm_head
    assert [layer.weight.resident.device for layer in layers] == [SECOND, SECOND]
    with pytest.raises(ValueError, match="to_local"):
        offload(model, name="late")


def test_offloading_draws_no_random_number(lt):
    model = build()
    before = torch.get_rng_state()
    offload(model)
    assert torch.get_rng_state().equal(before)


def test_the_trial_of_a_few_tokens_leaves_no_trace(lt):
    config = transformers.BigBirdConfig(**SIZES, is_decoder=True)
    model = offload(transformers.BigBirdForCausalLM(config))
    assert model.bert.attention_type == "block_sparse"


def test_a_named_model_resumes_from_the_server(lt):
    offload(build(), name="model").lm_head.weight.data.zero_()
    assert not offload(build(), name="model", if_exists="resume")(IDS).logits.any()
    assert offload(build(), name="model", if_exists="replace")(IDS).logits.any()


def test_adapters_train_over_an_offloaded_model(lt, ops, tmp_path):
    from peft import LoraConfig, get_peft_model

    losses = []
    for trainer, prepare in [(transformers.Trainer, lambda model: model), (Trainer, offload)]:
        model = prepare(get_peft_model(build("llama"), LoraConfig(task_type="CAUSAL_LM")))
        ops.clear()
        (run := trainer_of(trainer, model, tmp_path)).train()
        losses.append(losses_of(run))
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
    assert {op for op, _ in ops} == {"embedding", "linear_cross_entropy"}


@pytest.mark.parametrize(
    "keywords", [{}, {"max_shard_size": "100KB"}, {"variant": "half"}], ids=str
)
@pytest.mark.parametrize("kind", ["gemma2", "phi"])
def test_save_pretrained_writes_plain_transformers_files(lt, kind, keywords, tmp_path, monkeypatch):
    monkeypatch.setattr(_saving, "_PIECE_BYTES", 5000)
    for name, model in [
        ("ours", offload(build(kind).bfloat16(), sharded=True)),
        ("plain", build(kind).bfloat16()),
    ]:
        model.save_pretrained(tmp_path / name, max_shard_size="5KB")
        model.save_pretrained(tmp_path / name, **keywords)
    ours, plain = (
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("ours", "plain")
    )
    assert ours.keys() == plain.keys()
    assert [name for name in plain if ours[name] != plain[name]] == []


def test_a_save_that_fails_leaves_the_last_one(client, lt, tmp_path, monkeypatch):
    monkeypatch.setattr(_saving, "_PIECE_BYTES", 5000)
    model = offload(build())
    model.save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    client.get(model.lm_head.weight.resident.name).delete()
    with pytest.raises(lossd.Error):
        model.save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_large_sharded_head_is_saved_without_being_held_whole(server, client, tmp_path):
    script = f"""
        import pathlib, sys, lossd, lossd.transformers, transformers
        def kib(name):
            return int(pathlib.Path("/proc/self/status").read_text().split(name)[1].split()[1])
        config = transformers.Gemma2Config(**{SIZES | {"vocab_size": 1 << 20, "hidden_size": 128}})
        model = transformers.Gemma2ForCausalLM(config)
        lossd.transformers.offload(model, lossd.connect(sys.argv[1]), sharded=True)
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = kib("VmRSS")
        model.save_pretrained(sys.argv[2])
        print(kib("VmHWM") - before)
    """
    printed = run_python("-c", textwrap.dedent(script), server.address, tmp_path)
    assert int(printed) << 10 < (tmp_path / "model.safetensors").stat().st_size / 4


def test_the_manuals_script_trains(server, client, tmp_path, monkeypatch):
    page = (ROOT / "docs/transformers.md").read_text()
    code, names = re.search(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1], {}
    assert code.count("# New") <= 3
    monkeypatch.chdir(tmp_path)
    exec(code.replace("127.0.0.1:50051", server.address), names)
    saved = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    assert saved.lm_head.weight.equal(names["model"].lm_head.weight.pull())
