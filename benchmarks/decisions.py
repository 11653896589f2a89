"""Decision models: the slots that each layout computes, and examples/banking77.yaml on the test file.

    python benchmarks/decisions.py WORK [--data FOLDER] [--only slots|train|score]

FOLDER holds banking77/train.jsonl and test.jsonl, as examples/banking77_records.py writes them, and any further sets
of records beside it; by default it is $BATCHLOOM_TEST_DATA/decisions, which has a subset of BANKING77. Only `train` is
timed. It stops one step short of the end, so that `score` has the last step, the calibration on held-out training
records, and the test.
"""

import argparse
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

import torch
import yaml

import batchloom

EXAMPLE = Path(__file__).parents[1] / "examples" / "banking77.yaml"
LAYOUTS = {
    "8 rows padded to a multiple of 128": {"layout": "padded", "rows": 8, "pad_multiple": 128},
    "8 rows padded to the longest": {"layout": "padded", "rows": 8},
    "bucketed, 1,024 tokens": {"layout": "bucketed", "max_tokens": 1024},
    "packed, 1,024 tokens": {"layout": "packed", "rows": 1, "length": 1024},
}


def example_recipe(work: Path, **source: Any) -> dict[str, Any]:
    recipe = yaml.safe_load(EXAMPLE.read_bytes())
    recipe["sources"]["banking77"] |= source
    recipe["train"] |= {"device": "cpu", "report_to": []}
    return recipe | {"store": str(work / "store")}


def count_slots(work: Path, data: Path) -> None:
    recipe = example_recipe(work, path=str(data / "*" / "train.jsonl"), validation=0, shuffle_options=False)
    batchloom.build(recipe)
    baseline = 0
    for name, layout in LAYOUTS.items():
        slots = tokens = questions = 0
        for batch in batchloom.Loader(recipe | {"batch": layout}):
            slots += batch.input_ids.numel()
            tokens += int(batch.segment_ids.count_nonzero())
            questions += len(batch.examples)
        baseline = baseline or slots
        print(
            f"{name}: {questions:,} questions in {slots:,} slots, {tokens / slots:.1%} full, "
            f"{1 - slots / baseline:.1%} saved"
        )


def train(work: Path, recipe: dict[str, Any]) -> None:
    if (work / "run").exists():
        raise SystemExit(f"{work / 'run'} exists, and continuing it would time a part only. Delete it.")
    started = time.perf_counter()
    result = batchloom.train(recipe, work / "run", stop_at=recipe["train"]["steps"] - 1)
    seconds = time.perf_counter() - started
    print(f"{result.step} steps in {seconds:.0f} s on {torch.get_num_threads()} threads: {result.totals}")


def score(work: Path, recipe: dict[str, Any], test_file: Path) -> None:
    result = batchloom.train(recipe, work / "run")
    print("calibration:", json.dumps(result.finish), flush=True)
    print("held out:", json.dumps(result.validation["overall"]), flush=True)
    test = example_recipe(work, path=recipe["sources"]["banking77"]["path"], validation=str(test_file))
    print("test:", json.dumps(batchloom.evaluate(work / "run", recipe=test, device="cpu")["overall"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the store and the run")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("BATCHLOOM_TEST_DATA", "."), "decisions"))
    parser.add_argument("--only", choices=["slots", "train", "score"])
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("batchloom").setLevel(logging.INFO)
    work, data = arguments.work.resolve(), arguments.data.resolve()
    recipe = example_recipe(work, path=str(data / "banking77" / "train.jsonl"))
    if arguments.only in (None, "slots"):
        count_slots(work, data)
    if arguments.only in (None, "train"):
        train(work, recipe)
    if arguments.only in (None, "score"):
        score(work, recipe, data / "banking77" / "test.jsonl")


if __name__ == "__main__":
    main()
