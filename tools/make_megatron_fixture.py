"""Write tests/fixtures/megatron with megatron-core itself. Run it where that package is installed."""

import json
from pathlib import Path

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

folder = Path(__file__).parent.parent / "tests" / "fixtures" / "megatron"
random = np.random.default_rng(0)
# Documents of one to three sentences, as `--split-sentences` makes them.
documents = [[random.integers(0, 256, random.integers(1, 9)).tolist() for _ in range(1 + n % 3)] for n in range(12)]
for dtype in (np.uint16, np.int32):
    builder = IndexedDatasetBuilder(str(folder / f"{dtype.__name__}.bin"), dtype=dtype)
    for sentences in documents:
        for sentence in sentences:
            builder.add_item(torch.tensor(sentence))
        builder.end_document()
    builder.finalize(str(folder / f"{dtype.__name__}.idx"))
joined = [[token for sentence in sentences for token in sentence] for sentences in documents]
(folder / "documents.json").write_text(json.dumps(joined) + "\n")
