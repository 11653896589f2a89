import gc
import json
import weakref

import pytest
import torch
from blocks_support import CODES, LYRICS, STYLE, block_recipe, random_samples, token_block

from batchloom import BatchloomError, BlockSequence, BlockType, BlockUsageStatistics, Loader, PackedBlockSequence


def packed(*samples):
    return PackedBlockSequence(BlockSequence(token_block(spec, range(n)) for spec, n in sample) for sample in samples)


def test_the_figures_match_a_count_on_paper():
    statistics = BlockUsageStatistics()
    batch = packed([(STYLE, 1), (LYRICS, 2), (LYRICS, 3), (CODES, 4)], [(LYRICS, 2), (CODES, 2)], [(CODES, 5)])
    statistics.update(batch, [(0, LYRICS, 1.0), (0, "codes", 3.0), (1, CODES, torch.tensor(4.0)), (2, CODES, 8.0)])
    statistics.update(packed([(STYLE, 1)]))

    assert statistics.get_wandb_metrics() == pytest.approx(
        {
            "block_loss/style": 2,
            "block_loss/lyrics": 3,
            "block_loss/only_lyrics": 4,
            "block_loss/no_conditioning": 8,
            "block_loss/predicted_codes": 5,
            "block_loss/predicted_lyrics": 1,
            "block_usage/blocks_per_sample/style": 2 / 4,
            "block_usage/blocks_per_sample/lyrics": 3 / 4,
            "block_usage/blocks_per_sample/codes": 3 / 4,
            "block_usage/token_fraction/style": 2 / 20,
            "block_usage/token_fraction/lyrics": 7 / 20,
            "block_usage/token_fraction/codes": 11 / 20,
        }
    )
    assert statistics.pairs == {("codes", "lyrics"): 2, ("codes", "style"): 1, ("lyrics", "style"): 1}
    rows = [line.split() for line in str(statistics).splitlines()]
    assert ["lyrics", "0.75", "35.0%"] in rows
    assert ["only_lyrics", "1", "4.0000"] in rows


def test_the_window_forgets_and_survives_a_checkpoint():
    statistics, latest, resumed = (BlockUsageStatistics(window_size=2) for _ in range(3))
    statistics.update(packed([(BlockType("old", True), 2), (CODES, 1)]), [(0, CODES, 9.0)])
    for seed in range(2):
        for each in (statistics, latest):
            each.update(PackedBlockSequence(random_samples(4, seed=seed)), [(seed, CODES, 0.0)])
    resumed.load_state_dict(json.loads(json.dumps(statistics.state_dict())))
    assert statistics.get_wandb_metrics() == latest.get_wandb_metrics() == resumed.get_wandb_metrics()
    assert str(statistics) == str(latest) == str(resumed)


def test_no_batch_or_tensor_is_kept():
    statistics, batch, loss = BlockUsageStatistics(), packed([(CODES, 3)]), torch.ones((), requires_grad=True) * 2
    statistics.update(batch, [(0, CODES, loss)])
    references = [weakref.ref(item) for item in (batch, batch[0][0].inputs["tokens"], loss)]
    del batch, loss
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_batch_counts_as_its_blocks_do(tmp_path):
    direct, viewed = BlockUsageStatistics(), BlockUsageStatistics()
    for batch in Loader(block_recipe(tmp_path, random_samples(10))):
        direct.update(batch)
        viewed.update(batch.as_blocks())
    assert direct.samples == 10
    assert direct.state_dict() == viewed.state_dict()


def test_empty_input_gives_no_figures_and_a_stray_loss_is_refused():
    statistics = BlockUsageStatistics()
    statistics.update(packed())
    with pytest.raises(BatchloomError, match="sample 1"):
        statistics.update(packed([(CODES, 1)]), [(1, CODES, 1.0)])
    assert statistics.get_wandb_metrics() == {}
    assert "0 samples" in str(statistics)
