"""GRPO in plain transformers and torch, one unshared sequence at a time. It uses nothing from miles."""

import io
import json
import statistics
from collections import defaultdict
from pathlib import Path

import PIL.Image
import torch
from transformers import AutoConfig, AutoImageProcessor, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.image_utils import load_image

PREPROCESSOR = "preprocessor_config.json"
_TOWERS = ("visual", "vision_tower", "multi_modal_projector", "vision_model", "connector")


def load_model(folder, trains_tower=False):
    given = json.loads(Path(folder, "config.json").read_text())
    config = AutoConfig.for_model(**given | {"model_type": "deepseek_v3"}) if given["model_type"] == "kimi_k2" else None
    sees = given["model_type"] in ("qwen3_vl", "qwen2_5_vl", "idefics3") or Path(folder, PREPROCESSOR).exists()
    model, report = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    assert not report["missing_keys"]
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):  # transformers fixes it at 1e-6, and SGLang does not.
            module.variance_epsilon = model.config.rms_norm_eps
        if name.endswith(_TOWERS) and not trains_tower:
            module.requires_grad_(False)
    return model


def logprobs(model, prompt_ids, response_ids, temperature=1.0):
    """Of each response token."""
    logits = model(torch.tensor([prompt_ids + response_ids]), use_cache=False).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, torch.tensor(response_ids)[:, None])[:, 0]


def processed(folder, files):
    """What the model's own image processor makes of these files' bytes."""
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    pictures = [load_image(PIL.Image.open(io.BytesIO(each))) for each in files]
    return processor(images=pictures, return_tensors="pt")


def row_logits(model, row):
    """`row["files"]` has the bytes of its images, if any."""
    ids = torch.tensor([row["prompt_ids"] + row["response_ids"]])
    if not row.get("files"):
        return model(ids, use_cache=False).logits[0]
    # transformers takes every pad for an image's. So it is told of those that were sampled only as it embeds them.
    is_sampled = torch.tensor([[False] * len(row["prompt_ids"]) + [bool(each) for each in row["loss_mask"]]])
    is_pad, inputs = ids == model.config.image_token_id, dict(processed(model.name_or_path, row["files"]))
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (is_pad & ~is_sampled).int()
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: ids):
        return model(input_ids=ids.masked_fill(is_pad & is_sampled, 0), **inputs, use_cache=False).logits[0]


def drawn_logprobs(model, row, temperature):
    """The model's and the engine's, of each response token under the distribution that it was drawn from."""
    start, ids, engine = len(row["prompt_ids"]), row["response_ids"], list(row["logprobs"])
    logits = row_logits(model, row)[start - 1 : -1]
    temperatures, barred = torch.full((len(ids), 1), temperature), torch.zeros_like(logits, dtype=torch.bool)
    for draws in row.get("draws", ()):
        for i in range(len(draws["ids"])):
            place, before = draws["start"] - start + i, sum(draws["sizes"][:i])
            temperatures[place] = draws["temperature"]
            if draws["sizes"]:
                barred[place], engine[place] = True, draws["support_logprobs"][i]
                barred[place, list(draws["supports"][before : before + draws["sizes"][i]])] = False
    current = (logits / temperatures).masked_fill(barred, -torch.inf).log_softmax(-1)
    return current.gather(1, torch.tensor(ids)[:, None])[:, 0], torch.tensor(engine)


def replay(
    model_folder,
    steps,
    lr,
    *,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0.0,
    clip_grad=1.0,
    temperature=1.0,
    off_policy_correction=True,
    model=None,
):
    """Trains on each step's rows, as in samples/step_N.jsonl, from step 1. Returns the model and the gradient norms."""
    model = model or load_model(model_folder)
    trained = {p: p.ndim > 1 and "bias" not in name for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for p, decays in trained.items() if decays], "weight_decay": weight_decay},
        {"params": [p for p, decays in trained.items() if not decays], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=tuple(betas), eps=eps)
    norms = []
    for version, rows in enumerate(steps):
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        trajectories = _trajectories(rows)
        for advantage, pieces in trajectories:
            tokens = sum(sum(piece["loss_mask"]) for piece in pieces)
            for piece in (piece for piece in pieces if any(piece["loss_mask"])):
                current, engine = drawn_logprobs(model, piece, temperature)
                weights = torch.tensor(piece["loss_mask"], dtype=torch.float32)
                if off_policy_correction:
                    ratio = (current.detach() - engine).exp().clamp(max=2)
                    weights *= torch.where(torch.tensor(piece["weight_versions"]) < version, ratio, 1)
                (-advantage * (weights * current).sum() / tokens / len(trajectories)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip_grad or float("inf")).item())
        optimizer.step()
    return model, norms


def _trajectories(rows):
    """Each trajectory's advantage and rows."""
    groups = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["status"] != "failed":
            groups[row["group"]][row["index"]].append(row)
    found = []
    for group in groups.values():
        rewards = [statistics.mean(piece["reward"] for piece in pieces) for pieces in group.values()]
        mean, std = statistics.mean(rewards), statistics.stdev(rewards) if len(rewards) > 1 else 0.0
        found += [
            ((reward - mean) / (std + 1e-6), pieces) for reward, pieces in zip(rewards, group.values(), strict=True)
        ]
    return found
