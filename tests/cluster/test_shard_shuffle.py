"""`batch.shuffle_shards` keeps the promises."""

from collections import Counter

import numpy as np
import pytest
from support import built_recipe, fingerprint, take, token_source, write_recipe

import batchloom

LAYOUTS = [
    {"layout": "packed", "rows": 2, "length": 64},
    {"layout": "bucketed", "max_tokens": 256, "length": 64},
    {"layout": "padded", "rows": 4, "length": 64},
]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, lengths = tmp_path_factory.mktemp("shards"), np.random.default_rng(0).integers(1, 100, 500)
    made = {
        name: token_source(folder, name, lengths[:count], shard_bytes=5000, validation=0.1)
        for name, count in (("a", 500), ("b", 130))
    }
    sources = {name: source for name, (source, _) in made.items()}
    built_recipe(folder, sources=sources)

    def recipe(batch, only="ab"):
        return write_recipe(folder, sources={name: sources[name] for name in only}, batch=batch)

    return recipe, {name: documents for name, (_, documents) in made.items()}


@pytest.mark.parametrize("group", [1, 3, 1000])
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout["layout"])
def test_every_token_comes_once_in_one_split_or_the_other(corpus, layout, group):
    recipe, documents = corpus
    path, pieces = recipe(layout | {"shuffle_shards": group, "window": 50}), {}
    for split in ("train", "validation"):
        for batch in batchloom.Loader(path, split=split):
            for item in batch.samples:
                ids = batch.input_ids[item.row, item.column : item.column + item.length].tolist()
                pieces.setdefault((item.source, item.index), []).append((item.start, ids, split))
    joined = {key: [token for _, ids, _ in sorted(parts) for token in ids] for key, parts in pieces.items()}
    assert joined == {(name, index): ids for name in documents for index, ids in enumerate(documents[name])}
    assert all(len({split for *_, split in parts}) == 1 for parts in pieces.values())


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout["layout"])
def test_the_stream_resumes_on_another_number_of_ranks(corpus, layout):
    path = corpus[0](layout | {"shuffle_shards": 3, "window": 50})
    expected, first = list(map(fingerprint, batchloom.Loader(path))), batchloom.Loader(path, rank=1, world_size=2)
    assert list(map(fingerprint, take(first, 11))) == expected[1:22:2]
    for rank in range(3):
        resumed = batchloom.Loader(path, rank=rank, world_size=3, workers=rank)
        resumed.load_state_dict(first.state_dict())
        assert [fingerprint(batch) for batch in resumed if batch.index is not None] == expected[22 + rank :: 3]


def test_each_epoch_has_its_own_groups_and_mixes_within_them(corpus):
    loader = batchloom.Loader(corpus[0]({"layout": "padded", "rows": 1, "shuffle_shards": 3}, only="a"))
    firsts = [shard.first_record for shard in loader.sources["a"].stored.manifest.shards]
    groupings = []
    for _ in range(2):
        shards = [int(np.searchsorted(firsts, batch.samples[0].index, "right")) for batch in loader]
        left, groups = Counter(shards), [set()]
        for shard in shards:
            if len(groups[-1]) == 3 and not any(left[member] for member in groups[-1]):
                groups.append(set())
            groups[-1].add(shard)
            left[shard] -= 1
        assert len(groups) == -(-len(firsts) // 3) > 5 and max(map(len, groups)) == 3
        assert np.mean(np.diff(shards) != 0) > 0.5
        groupings.append(groups)
    assert groupings[0] != groupings[1]
