import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from training_support import TINY, logged, text_recipe, torchrun

import batchloom
from batchloom.runs import Run

ON_RANKS = """
import os, sys
import torch.distributed as dist
from batchloom.cli import main

for name in ("even", "odd", "single", "continued"):
    folder = f"{sys.argv[1]}/{name}"
    assert main(["train", f"{folder}/recipe.yaml", "--out", f"{folder}/two", "--stop-at", "7"]) == 0
    if not dist.is_initialized():  # The first command makes its own process group, and the others find this one.
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/group", rank=int(os.environ["RANK"]), world_size=2)
assert main(["train", f"{folder}/recipe.yaml", "--out", f"{folder}/recipe.yaml"]) == 1  # Only the first rank looks.
assert main(["evaluate", f"{sys.argv[1]}/even/two", "--json"]) == 0
dist.destroy_process_group()
"""
SIZES = {"even": 4, "odd": 3, "single": 1, "continued": 2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each recipe trained by one process, and by two as far as step 7. Passes are short, so many steps are too."""
    folder = tmp_path_factory.mktemp("ranks")
    for name, size in SIZES.items():
        options = {"model": TINY | {"dropout": 0.1}, "steps": 9, "batches_per_step": size, "evaluate_every": 3}
        recipe = text_recipe(folder / name, count=24, batch={"layout": "padded", "rows": 6}, **options)
        batchloom.train(recipe, folder / name / "one")
    assert len(batchloom.Loader(recipe)) % 2, "a pass must end in a filler"
    batchloom.train(recipe, folder / "continued" / "two", stop_at=2)
    shutil.rmtree(folder / "even" / ".batchloom")
    (folder / "on_ranks.py").write_text(ON_RANKS)
    return folder, torchrun(folder / "on_ranks.py", folder)


def test_two_ranks_score_each_sample_once(runs):
    folder, printed = runs
    (scores,) = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    alone = batchloom.evaluate(folder / "even" / "two", device="cpu")
    for source, metrics in alone["sources"].items():
        assert scores["sources"][source] == pytest.approx(metrics, rel=1e-5)


@pytest.mark.parametrize("name", SIZES)
def test_two_ranks_give_the_losses_of_one_and_either_continues_the_other(runs, name, tmp_path):
    folder = runs[0] / name
    two = shutil.copytree(folder / "two", tmp_path / "two")
    assert len(logged(two)) == 7
    batchloom.train(folder / "recipe.yaml", two)
    for key in ("loss", "grad_norm", "count/targets", "tokens/notes", "validation/notes/loss", "validation/chats/loss"):
        assert logged(two, key) == pytest.approx(logged(folder / "one", key), rel=1e-4)


def test_after_sigkill_the_same_command_continues_with_identical_losses(tmp_path, cli):
    recipe = text_recipe(tmp_path, weights=True, model=TINY | {"dropout": 0.1}, steps=100_000, checkpoint_every=3)
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    arguments = ["train", str(recipe), "--out", str(killed)]
    with subprocess.Popen([sys.executable, "-m", "batchloom", *arguments]) as process:
        try:
            while process.poll() is None and not any(killed.glob("checkpoints/step-*9*")):
                time.sleep(0.002)
        finally:
            process.kill()
    assert process.returncode == -9
    end = Run(killed).latest().step + 6
    assert cli(*arguments, "--stop-at", end)[0] == 0
    batchloom.train(recipe, whole, stop_at=end)
    assert logged(killed) == logged(whole) and len(logged(whole)) == end
    torch.testing.assert_close(Run(killed).weights(), Run(whole).weights(), atol=0, rtol=0)
    assert not list(killed.rglob("*.partial"))
