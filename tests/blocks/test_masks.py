from itertools import pairwise

import pytest
import torch
from blocks_support import CODES, LYRICS, STYLE, block_recipe, positions, random_samples, token_block
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from batchloom import BatchloomError, Block, BlockSequence, Loader
from batchloom.batches.masks import flex_mask


def slow_mask(batch, samples):
    rows, length = batch.input_ids.shape
    allowed = [[[query == key for key in range(length)] for query in range(length)] for _ in range(rows)]
    for ref in batch.samples:
        places = positions(samples[ref.index])[ref.start : ref.start + ref.length]
        for query, (block, spec, step) in enumerate(places):
            for key, (other_block, _, other_step) in enumerate(places):
                if other_block != block:
                    sees = other_block < block
                elif spec.is_causal:
                    sees = other_step <= step
                else:
                    sees = spec.chunk_size is None or other_step // spec.chunk_size <= step // spec.chunk_size
                allowed[ref.row][ref.column + query][ref.column + key] = sees
    return torch.tensor(allowed)[:, None]


def listed_tiles(counts, indices):
    return [set(row[:count].tolist()) for count, row in zip(counts.flatten(), indices.flatten(0, 2), strict=True)]


@pytest.mark.parametrize(
    ("layout", "longest"),
    [({"rows": 2, "length": 21}, 15), ({"rows": 2, "length": 300}, 200), ({"layout": "padded", "rows": 4}, 20)],
)
def test_the_dense_mask_the_flex_mask_and_a_slow_reference_agree(tmp_path, layout, longest):
    samples = random_samples(8, seed=longest, longest=longest)
    batches = list(Loader(block_recipe(tmp_path, samples, batch=layout, overflow="split")))
    assert len(batches) > 1
    for batch in batches:
        (rows, length), expected = batch.input_ids.shape, slow_mask(batch, samples)
        assert torch.equal(batch.dense_mask(), expected)
        assert torch.equal(create_mask(batch.flex_mask().mask_mod, rows, 1, length, length, "cpu"), expected)
        for tile, ours in {128: batch.flex_mask(), 8: flex_mask(*batch.visible_ranges(), tile=8)}.items():
            # A kernel skips the tiles that are not listed, and does not ask `mask_mod` about the full ones.
            theirs = create_block_mask(ours.mask_mod, rows, 1, length, length, "cpu", BLOCK_SIZE=tile)
            for names in (("kv_num_blocks", "kv_indices"), ("full_kv_num_blocks", "full_kv_indices")):
                found, wanted = (listed_tiles(*(getattr(mask, name) for name in names)) for mask in (ours, theirs))
                assert found == wanted


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_compiled_flex_kernel_computes_what_sdpa_does(tmp_path):
    recipe = block_recipe(tmp_path, random_samples(8, longest=200), batch={"rows": 2, "length": 700}, overflow="split")
    batch = Loader(recipe).batch_at(0).to("cuda")
    heads = torch.randn(3, 2, 2, 700, 32, generator=torch.Generator().manual_seed(0)).cuda()
    expected = scaled_dot_product_attention(*heads, attn_mask=batch.dense_mask())
    found = torch.compile(flex_attention)(*heads, block_mask=batch.flex_mask())
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_cu_seqlens_describe_a_causal_batch_and_refuse_any_other(tmp_path):
    causal = [BlockSequence([token_block(LYRICS, range(n)), token_block(CODES, range(3))]) for n in (1, 4, 2)]
    samples = [*causal, BlockSequence([token_block(STYLE, range(11))])]
    loader = Loader(block_recipe(tmp_path, samples, batch={"rows": 2, "length": 12, "shuffle": False}))
    fine, refused = loader

    lengths = [stop - start for start, stop in pairwise(fine.cu_seqlens.tolist())]
    whole, real = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool(), fine.segment_ids.flatten() > 0
    assert torch.equal(whole[real], torch.block_diag(*fine.dense_mask()[:, 0])[real])
    assert fine.max_seqlen == max(lengths)
    for use in (lambda: refused.cu_seqlens, lambda: refused.for_model(None)):
        with pytest.raises(BatchloomError, match="non-causal block 'style'"):
            use()


def test_for_model_refuses_blocks_that_have_no_tokens(tmp_path):
    batch = Loader(block_recipe(tmp_path, [BlockSequence([Block(CODES, {"codes": [[1, 2]]}, {})])])).batch_at(0)
    with pytest.raises(BatchloomError, match="'codes' has no `tokens`"):
        batch.for_model(None)
