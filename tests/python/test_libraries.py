"""The manual's recipes for other libraries, on lossd and on plain PyTorch."""

import re
import types

import pytest
import torch

from harness import ROOT, memory_used

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore")]

SETUP, *RECIPES = re.findall(
    r"^```python\n(.*?)^```", (ROOT / "docs/libraries.md").read_text(), re.MULTILINE | re.DOTALL
)
LIGHTNING, ACCELERATE, PEFT, CHECKPOINT = RECIPES


def with_equal_starts(nn, **keywords):
    """Modules whose values, and whose use of PyTorch's generator, do not depend on `nn`."""

    def maker(name):
        def make(*sizes):
            with torch.random.fork_rng():
                module = getattr(nn, name)(*sizes, **keywords)
            for parameter in module.parameters():
                parameter.data.copy_(torch.randn(parameter.shape) / 2)
            return module

        return make

    names = ("Embedding", "Linear", "LinearCrossEntropyLoss")
    return types.SimpleNamespace(**{name: maker(name) for name in names})


def run_recipe(recipe, nn, optim):
    names = {"lt": types.SimpleNamespace(nn=nn, optim=optim), "__name__": "recipe"}
    exec(re.sub(r"^(import lossd.*|lt\.set_client.*)$", "", SETUP, flags=re.MULTILINE), names)
    exec(recipe, names)
    return names["model"]


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize(
    ("recipe", "tolerance"),
    [
        pytest.param(LIGHTNING.replace("bf16-true", "32-true"), 2e-5, id="lightning"),
        # A few roundings to bfloat16, of weights near 1. Training moves them by 0.4.
        pytest.param(LIGHTNING, 0.04, id="lightning-bfloat16"),
        pytest.param(ACCELERATE, 2e-5, id="accelerate"),
        pytest.param(PEFT, 2e-5, id="peft"),
        pytest.param(CHECKPOINT, 2e-5, id="checkpoint"),
    ],
)
def test_a_recipe_gives_pytorchs_weights(lt, recipe, tolerance, sharded, tmp_path, monkeypatch):
    models = []
    for nn, optim in [
        (with_equal_starts(torch.nn), torch.optim),
        (with_equal_starts(lt.nn, sharded=sharded), lt.optim),
    ]:
        (folder := tmp_path / optim.__name__).mkdir()
        monkeypatch.chdir(folder)
        models.append(run_recipe(recipe, nn, optim))
    theirs, ours = models
    assert all(bool(parameter.resident.shards) == sharded for parameter in ours.parameters())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


def test_transformers_adds_tokens_to_a_tied_table_and_trains_on(lt):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=11, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    ids, losses = torch.tensor([[1, 12, 2, 11]]), []
    for optim in (lt.optim, torch.optim):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config.__class__(**config.to_dict())).eval()
        if optim is lt.optim:
            table = lt.nn.Embedding.from_pretrained(model.transformer.wte.weight, False, name="wte")
            model.set_input_embeddings(table)
            model.tie_weights()
        model.resize_token_embeddings(13)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert lt.get_client().get("wte.weight").shape == (13, 8)


def test_a_module_under_init_empty_weights_takes_no_memory_until_it_is_loaded(client, lt):
    from accelerate import init_empty_weights

    with init_empty_weights():
        table = lt.nn.Embedding(6, 4)
    assert (table.weight.is_meta, memory_used(client)) == (True, 0)
    table.load_state_dict({"weight": torch.ones(6, 4)}, assign=True)
    assert table.weight.resident.numpy().all()


def test_safetensors_saves_tied_weights_once(lt, tmp_path):
    from safetensors.torch import load_file, load_model, save_model

    def build():
        table = lt.nn.Embedding(6, 4)
        return torch.nn.ModuleList([table, lt.nn.Linear.from_pretrained(table.weight)])

    save_model(saved := build(), tmp_path / "model.safetensors")
    assert len(load_file(tmp_path / "model.safetensors")) == 1
    load_model(loaded := build(), tmp_path / "model.safetensors")
    assert loaded[1].weight.equal(saved[0].weight)
