"""A plain PyTorch loop that saves the loader with torch.distributed.checkpoint, and resumes on any number of ranks.

torchrun --nproc-per-node 2 examples/plain_loop.py --checkpoint out/loop --steps 4
torchrun --nproc-per-node 3 examples/plain_loop.py --checkpoint out/loop --steps 4
"""

import argparse
import gc
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tuning import DataConfig, DataProcessor


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--checkpoint", type=Path, required=True, help="Resumed from if it exists, and saved at the end."
    )
    parser.add_argument("--data-config", default=Path(__file__).parent.parent / "configs" / "demo.yaml")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=2, help="For each rank.")
    parser.add_argument("--steps", type=int, default=4, help="How many more to take.")
    return parser.parse_args()


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: dict) -> float:
    """The loss is summed, and divided by the trained tokens of all ranks, so that it doesn't depend on their number."""
    tokens = batch["labels"][:, 1:].ne(-100).sum()
    dist.all_reduce(tokens)
    loss = model(**batch, num_items_in_batch=tokens).loss
    (loss * dist.get_world_size()).backward()  # The ranks' gradients are averaged.
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(total := loss.detach())
    return total.item()


def train(flags: argparse.Namespace) -> None:
    data = DataProcessor(DataConfig.from_file(flags.data_config), AutoTokenizer.from_pretrained(flags.model))
    loader = data.dataloader(flags.batch_size, epochs=None)
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def state() -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    if (flags.checkpoint / ".metadata").exists():
        dcp.load(saved := state(), checkpoint_id=flags.checkpoint)  # It calls the loader's load_state_dict.
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for batch in itertools.islice(loader, flags.steps):
        loss = train_step(model, optimizer, batch)
        if dist.get_rank() == 0:
            print(f"loss {loss:.6f}")
    dcp.save(state(), checkpoint_id=flags.checkpoint)


def main() -> None:
    flags = parse_flags()
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("gloo", **alone)
    train(flags)
    # A DDP model that outlives the group ends it while holding Python's lock, for which a gloo thread may be waiting.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
