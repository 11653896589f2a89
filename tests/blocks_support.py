"""Random samples of typed blocks, and recipes made of them."""

import numpy as np
import torch

import batchloom
from batchloom import Block, BlockSequence, BlockType

STYLE = BlockType("style", is_causal=False)
LYRICS = BlockType("lyrics", is_causal=True, description="Words to sing")
CLIP = BlockType("clip", is_causal=False, chunk_size=4)
CODES = BlockType("codes", is_causal=True)


def token_block(spec, ids, *, trained=True):
    ids = torch.as_tensor(ids)
    return Block(spec, {"tokens": ids}, {"tokens": Block.shift_left(ids, -100)} if trained else {})


def random_block(spec, length, random):
    if spec == CLIP:
        frames = torch.from_numpy(random.normal(size=(2, length, 3)).astype(np.float32))
        return Block(spec, {"frames": frames[0], "voiced": frames[0, :, 0] > 0}, {"frames": frames[1]})
    if spec == CODES:
        codes = torch.from_numpy(random.integers(0, 1000, (length, 2)))
        return Block(spec, {"codes": codes}, {"codes": Block.shift_left(codes, -100)})
    return token_block(spec, random.integers(0, 256, length), trained=spec.is_causal)


def random_samples(count, *, seed=0, longest=9):
    """Return samples of up to four conditioning blocks followed by codes."""
    random = np.random.default_rng(seed)

    def sample():
        specs = [(STYLE, LYRICS, CLIP)[pick] for pick in random.integers(0, 3, random.integers(0, 5))]
        return BlockSequence(random_block(spec, random.integers(1, longest + 1), random) for spec in [*specs, CODES])

    return [sample() for _ in range(count)]


def block_recipe(folder, samples, *, batch=None, others=None, seed=0, **options):
    """Build a recipe whose source `songs` has these samples, and return it."""
    recipe = {
        "store": str(folder / "store"),
        "seed": seed,
        "sources": {"songs": {"kind": "blocks", "path": samples, **options}, **(others or {})},
        "batch": batch or {"rows": 2, "length": 48},
    }
    batchloom.build(recipe, workers=1)
    return recipe


def positions(sample):
    """Return, for each position of a sample, its block's number, type, and its offset in that block."""
    return [(number, block.spec, step) for number, block in enumerate(sample) for step in range(len(block))]
