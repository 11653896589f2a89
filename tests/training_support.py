"""Small recipes and models for the training tests, and torchrun on loopback."""

import json
import os
import random
import subprocess
import sys

import torch
from support import write_jsonl, write_recipe

from batchloom import Block, BlockSequence, BlockType, PackedBlockSequence

TINY = {"layers": 2, "width": 32, "heads": 2}
WORDS = ["the", "loom", "weaves", "a", "thread", "of", "wool", "über", "and", "silk"]
TAG = BlockType("tag", is_causal=True)
CLIP = BlockType("clip", is_causal=False)
CHUNKS = BlockType("chunks", is_causal=False, chunk_size=3)
CODES = BlockType("codes", is_causal=True)

# torchrun's own store would listen on every interface. It shares one that is already open on its port, as this one is.
_LAUNCHER = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True,
                 master_listen_fd=listener.detach())
run.main(["--nnodes=1", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


def torchrun(*arguments, processes=2):
    """Run a script, or `-m` and a module, with gloo on loopback. Return what it printed."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-c", _LAUNCHER, f"--nproc-per-node={processes}", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def sentences(count, seed):
    chooser = random.Random(seed)
    return [" ".join(chooser.choices(WORDS, k=chooser.randint(1, 14))) + f" {number}" for number in range(count)]


def text_recipe(folder, name="recipe.yaml", *, batch=None, weights=False, count=40, **train):
    """Write a recipe with a text source and a chat source, whose batches differ widely in their number of targets."""
    write_jsonl(folder / "notes.jsonl", [{"text": text} for text in sentences(count, 1)])
    turns = [{"prompt": text[:20], "response": text[-4:]} for text in sentences(count // 2, 2)]
    chats = [
        {"messages": [{"role": "user", "content": turn["prompt"]}, {"role": "assistant", "content": turn["response"]}]}
        for turn in turns
    ]
    write_jsonl(folder / "chats.jsonl", chats)
    extra = {"validation": 0.25} | ({"weight": 1} if weights else {})
    sources = {
        "notes": {"kind": "text", "path": "notes.jsonl", **extra},
        "chats": {"kind": "chat", "path": "chats.jsonl", **extra},
    }
    train = {"model": TINY, "report_to": [], "device": "cpu"} | train
    return write_recipe(folder, name, sources=sources, batch=batch or {"rows": 2, "length": 96}, train=train)


def block_samples(count, seed=0):
    """Samples with every type of mask and field. The codes count up from the tag, so they can be learnt."""
    generator, samples = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        start, *lengths = torch.randint(1, 8, (4,), generator=generator).tolist()
        codes = (start + torch.arange(lengths[2] + 3)[:, None] + torch.tensor([0, 4])) % 10
        features = torch.randn(lengths[0], 5, generator=generator)
        ids = torch.randint(50, (lengths[1],), generator=generator)
        blocks = [
            Block(TAG, {"tokens": torch.tensor([60, start])}, {"tokens": torch.tensor([start, -100])}),
            Block(CLIP, {"clip.features": features}, {"values": features[:, :2] * 2, "loud": features[:, 0] > 0}),
            Block(CHUNKS, {"tokens": ids}, {}),
            Block(CODES, {"codes": codes[:-1]}, {"codes": codes[1:]}),
        ]
        samples.append(BlockSequence(blocks))
    return samples


def blocks_recipe(folder, *, batch=None, count=60, **train):
    folder.mkdir(parents=True, exist_ok=True)
    PackedBlockSequence(block_samples(count)).save(folder / "samples.safetensors")
    sources = {"songs": {"kind": "blocks", "path": "samples.safetensors", "validation": 0.2}}
    train = {"model": TINY, "report_to": [], "device": "cpu"} | train
    return write_recipe(folder, sources=sources, batch=batch or {"rows": 3, "length": 50}, train=train)


def tiny_llama(vocab_size=259, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **shape, **options))


def logged(run, key="loss"):
    """Return a metric from a run's JSONL, in order of step."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line[key] for line in lines if key in line]
