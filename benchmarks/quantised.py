"""What each rank holds when QLoRA trains SmolLM2 over Gloo, against the quantised model in one process."""

import argparse
import gc

import peft
import torch
import transformers

import shardmesh as sm
from benchmarks.harness import PeakMemory, print_table, pss
from shardmesh.tensor import local_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MB = 1e6


def options() -> dict[str, object]:
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    return {"quantization_config": settings, "dtype": torch.bfloat16}


def live_bytes() -> int:
    """The memory of every tensor in this process, whoever refers to it."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and type(x) is not sm.DTensor]
    with torch._C.DisableTorchFunctionSubclass():
        storages = [x.untyped_storage() for x in tensors if not x.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def train(world: sm.Group) -> tuple[int, int, int]:
    """The bytes that this rank holds between steps: for the adapters, for all else, and its peak while it loads."""
    import bitsandbytes  # noqa: F401  Its import is no part of loading.

    def add_lora(model: torch.nn.Module) -> torch.nn.Module:
        return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))

    cls, before = transformers.LlamaForCausalLM, pss()
    with PeakMemory(interval=0.1) as loading:
        model = sm.from_pretrained(cls, MODEL, prepare=add_lora, **options()).train()
    adapters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(adapters)
    tokens = torch.randint(1000, (1, 32), generator=torch.Generator().manual_seed(world.rank))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    trained = sum(local_of(x).nbytes for p in adapters for x in (p, *optimizer.state[p].values()))
    return trained, live_bytes() - trained, loading.peak - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    ranks = parser.parse_args().ranks
    results = sm.spawn(train, ranks, backend="gloo")
    model = transformers.LlamaForCausalLM.from_pretrained(MODEL, device_map="cpu", **options())
    base = sum({x.data_ptr(): x.nbytes for x in model.state_dict().values()}.values())
    print_table(
        f"QLoRA on SmolLM2, {ranks} ranks over Gloo. In one process the quantised base takes {base / MB:.1f} MB.",
        ["rank", "base, MB", "share of the base", "adapters and their state, MB", "growth while loading, MB"],
        [
            [rank, rest / MB, f"{rest / base:.3f}", trained / MB, peak / MB]
            for rank, (trained, rest, peak) in enumerate(results)
        ],
        "bitsandbytes",
    )


if __name__ == "__main__":
    main()
