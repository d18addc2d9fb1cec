"""Offloads a tiny random model of each causal kind that transformers has, and trains it.

Each is held to its plain twin, by its losses, logits, gradients and saved weights. It prints a line
for each kind and then the counts, and fails if one was changed in silence.

Usage: scripts/with-server -- python scripts/sweep_models.py [KIND...]
"""

import collections
import contextlib
import copy
import logging
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lossd
import lossd.torch as lt
from lossd.transformers import offload

SECONDS = 60
MOST_PARAMETERS = 60_000_000
SMALL = {
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim "
    "input_embedding_size output_embedding_size lru_width attention_hidden_size",
    32: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size d_ff d_inner dff ffn_hidden_size expert_ffn_hidden_size "
    "qk_head_dim",
    16: "head_dim d_head kv_channels rotary_dim qk_rope_head_dim qk_nope_head_dim v_head_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts",
    2: "num_experts_per_tok moe_topk",
    1: "n_group topk_group",
    0: "num_kv_shared_layers",
    300: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
LAYERS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"]


def shrink(config: Any, layers: int | None) -> None:
    sizes = {name: size for size, names in SMALL.items() for name in names.split()}
    sizes |= dict.fromkeys(LAYERS if layers else [], layers or 0)
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, layers)
        elif name in sizes and (type(value) is int or name in ("head_dim", "num_key_value_heads")):
            setattr(config, name, sizes[name])
        elif type(value) is int and name.endswith("token_id"):
            setattr(config, name, min(value, sizes["vocab_size"] - 1))
        elif layers and isinstance(value, list) and len(value) == depth:
            setattr(config, name, value[:layers])
    config.is_decoder, config.use_cache = True, False


def batch(seed: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(3, 100, (3, 12), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.masked_fill(ids < 20, -100)}


def tiny(kind: str) -> Any:
    """None if no small configuration of these has a forward and a backward pass."""
    for layers in (2, 6, None):
        with contextlib.suppress(Exception):
            config = transformers.AutoConfig.for_model(kind)
            shrink(config, layers)
            build: Any = transformers.AutoModelForCausalLM.from_config
            with torch.device("meta"):
                if build(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = build(config).float()
            model(**batch(0)).loss.backward()
            if all(p.grad is None or p.grad.isfinite().all() for p in model.parameters()):
                torch.manual_seed(0)
                return build(config).float()
    return None


def train(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for step in range(2):
        torch.manual_seed(step)
        optimizer.zero_grad()
        output = model(**batch(step))
        output.loss.backward()
        found |= {f"loss {step}": output.loss, f"logits {step}": output.logits + 0}
        grads = {name: p.grad + 0 for name, p in model.named_parameters() if p.grad is not None}
        found[f"gradient {step}"] = torch.cat([grad.flatten() for grad in grads.values()])
        found[f"head's gradient {step}"] = model.get_output_embeddings().weight.grad + 0
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
    return found | {"saved weights": torch.cat([saved[k].float().flatten() for k in sorted(saved)])}


class Warnings(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1


def verdict(kind: str) -> tuple[str, str]:
    try:
        plain, ours = tiny(kind), tiny(kind)
        expected = train(plain, torch.optim.SGD(plain.parameters(), lr=0.1))
    except Exception:
        return "not built", ""
    logging.getLogger("lossd").handlers = [unfused := Warnings()]
    try:
        offload(ours)
    except ValueError as error:
        return "refused", str(error)
    try:
        found = train(ours, lt.optim.SGD(ours.parameters(), lr=0.1))
    except Exception as error:
        return "raises", repr(error)
    for name, value in expected.items():
        bound = 1e-3 * value.nan_to_num(0, 0, 0).abs().max().item()
        if value.shape != found[name].shape or not found[name].allclose(value, 0, bound):
            return "CHANGED", name
    return "works, not fused" if unfused.count else "works", ""


def give_up(*_: object) -> None:
    raise TimeoutError


def main(kinds: list[str], address: str) -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("transformers").setLevel(logging.CRITICAL)
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    signal.signal(signal.SIGALRM, give_up)
    counts: collections.Counter[str] = collections.Counter()
    with lossd.connect(address) as client:
        lt.set_client(client)
        for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            signal.alarm(SECONDS)
            outcome, detail = verdict(kind)
            signal.alarm(0)
            counts[outcome] += 1
            print(f"{kind}: {outcome} {detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    sys.exit(counts["CHANGED"] > 0)


if __name__ == "__main__":
    main(sys.argv[1:-1], sys.argv[-1])
