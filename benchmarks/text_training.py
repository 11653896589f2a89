"""Train examples/text.yaml, score it beside bigram models, and time its model on the three layouts.

    python benchmarks/text_training.py WORK [--data FOLDER] [--only bigrams|example|layouts]

FOLDER holds the example's three files; by default it is text under BATCHLOOM_TEST_DATA. The bigram models count the
whole training split, and are scored on the same validation documents as the transformer.
"""

import argparse
import json
import math
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import yaml

import batchloom
from batchloom.training.token_losses import token_bytes

EXAMPLE = Path(__file__).parents[1] / "examples" / "text.yaml"
DISCOUNT = 0.75
WARM_STEPS = 3


def example_recipe(data, work):
    recipe = yaml.safe_load(EXAMPLE.read_text()) | {"store": work / "store"}
    for source in recipe["sources"].values():
        source["path"] = data / Path(source["path"]).name
    return recipe


def pairs(loader):
    """Yield each piece's source, and its tokens beside the ones that follow them."""
    for batch in loader:
        for sample in batch.samples:
            ids = batch.input_ids[sample.row, sample.column : sample.column + sample.length].numpy()
            yield sample.source, ids[:-1], ids[1:]


def bigram_bits(recipe):
    """Return the bits a byte of an interpolated Kneser-Ney bigram model over the recipe's tokens."""
    batchloom.build(recipe)
    loader = batchloom.Loader(recipe)
    size, sizes = loader.tokenizer.vocab_size, token_bytes(loader.tokenizer)
    seen = np.concatenate([before * size + after for _, before, after in pairs(loader)])
    counts = np.bincount(seen, minlength=size * size).reshape(size, size)
    contexts = (counts > 0).sum(axis=0) + 1
    kept = np.maximum(counts - DISCOUNT, 0) / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    shares = kept + (1 - kept.sum(axis=1, keepdims=True)) * contexts / contexts.sum()
    bits, lengths = Counter(), Counter()
    for source, before, after in pairs(batchloom.Loader(recipe, split="validation")):
        for name in (source, "all"):
            bits[name] -= float(np.log2(shares[before, after]).sum())
            lengths[name] += int(sizes[after].sum())
    return {name: bits[name] / lengths[name] for name in sorted(bits)}


def bigrams(recipe, work):
    return {"bytes": bigram_bits(recipe | {"tokenizer": "bytes"}), "tokens": bigram_bits(recipe)}


def example(recipe, work):
    started, cpu_started = time.perf_counter(), time.process_time()
    run = Path(tempfile.mkdtemp(prefix="example-", dir=work))
    result = batchloom.train(recipe, run)
    scores = result.validation["sources"] | {"all": result.validation["overall"]}
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "tokens": sum(count for name, count in result.totals.items() if name.startswith("tokens/")),
        "bits_per_byte": {name: metrics["bits_per_byte"] for name, metrics in scores.items()},
        "sample": batchloom.generate(run, "Up, and to the office, where", temperature=0.8, seed=0).text,
    }


def layouts(recipe, work, steps=50):
    """Every layout gets the same longest row and the same greatest number of slots. Useful tokens are not padding."""
    rows, length = recipe["batch"]["rows"], recipe["batch"]["length"]
    shapes = {"packed": {"rows": rows}, "bucketed": {"max_tokens": rows * length}, "padded": {"rows": rows}}
    results = {}
    for layout, shape in shapes.items():
        variant = recipe | {"batch": {"layout": layout, "length": length, **shape}}
        with tempfile.TemporaryDirectory(dir=work) as run:
            batchloom.train(variant, run, stop_at=WARM_STEPS + steps)
            lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
        loader = batchloom.Loader(variant)
        batches = [loader.batch_at(index) for index in range(WARM_STEPS, WARM_STEPS + steps)]
        useful = sum(sample.length for batch in batches for sample in batch.samples)
        results[layout] = {
            "useful_tokens_a_second": useful / math.fsum(line["seconds"] for line in lines[WARM_STEPS:]),
            "fill": useful / sum(batch.input_ids.numel() for batch in batches),
        }
    return results


def main():
    parts = {"bigrams": bigrams, "example": example, "layouts": layouts}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("BATCHLOOM_TEST_DATA", "."), "text"))
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    recipe = example_recipe(options.data.resolve(), options.work.resolve())
    for name in options.only or parts:
        print(json.dumps({name: parts[name](recipe, options.work), "threads": torch.get_num_threads()}), flush=True)


if __name__ == "__main__":
    main()
