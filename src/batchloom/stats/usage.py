"""Which blocks the latest batches held, and what each did for the loss."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean
from typing import Any, SupportsFloat, SupportsIndex

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from batchloom.batches import BaseBatch, Batch
from batchloom.blocks import BlockType, PackedBlockSequence
from batchloom.blocks.printing import Printable, styled_name
from batchloom.errors import UsageError

BlockLoss = tuple[SupportsIndex, BlockType | str, SupportsFloat]
"""A sample's place in the batch, the type of one of its predicted blocks, and that block's mean loss."""

_Outline = list[tuple[str, int]]


@dataclass
class _Tally:
    samples: int = 0
    blocks: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    pairs: Counter[tuple[str, str]] = field(default_factory=Counter)
    loss_sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    loss_counts: Counter[str] = field(default_factory=Counter)

    def add_sample(self, outline: _Outline) -> None:
        self.samples += 1
        for name, length in outline:
            self.blocks[name] += 1
            self.tokens[name] += length
        self.pairs.update(combinations(sorted({name for name, _ in outline}), 2))

    def add_losses(self, outline: _Outline, losses: Mapping[str, list[float]]) -> None:
        conditions = sorted({name for name, _ in outline[:-1]})
        groups = conditions or ["no_conditioning"]
        if len(conditions) == 1:
            groups = [*groups, f"only_{conditions[0]}"]
        means = dict.fromkeys(groups, fmean(loss for values in losses.values() for loss in values))
        for group, mean in (means | {f"predicted_{name}": fmean(values) for name, values in losses.items()}).items():
            self.loss_sums[group] += mean
            self.loss_counts[group] += 1


class BlockUsageStatistics(Printable):
    """Figures over the last `window_size` updates. It keeps a few numbers an update, and no batch or tensor."""

    def __init__(self, window_size: int = 100) -> None:
        if window_size < 1:
            raise UsageError(f"window_size={window_size} holds nothing. Use 1 or more.")
        self.window_size = window_size
        self._window: deque[_Tally] = deque(maxlen=window_size)

    def update(
        self, packed: PackedBlockSequence | BaseBatch, per_block_losses: Iterable[BlockLoss] | None = None
    ) -> None:
        """Count one batch. A sample's loss is the mean of those given for it; one with none counts for usage alone."""
        outlines, tally = _outlines(packed), _Tally()
        for outline in outlines:
            tally.add_sample(outline)
        losses: dict[int, dict[str, list[float]]] = {}
        for sample, block_type, loss in per_block_losses or ():
            if not 0 <= int(sample) < len(outlines):
                raise UsageError(f"A loss names sample {sample}, and the batch has {len(outlines)}. Count from 0.")
            name = block_type.name if isinstance(block_type, BlockType) else block_type
            value = float(loss.detach() if hasattr(loss, "detach") else loss)
            losses.setdefault(int(sample), {}).setdefault(name, []).append(value)
        for sample, by_type in losses.items():
            tally.add_losses(outlines[sample], by_type)
        self._window.append(tally)

    def _total(self, name: str) -> dict[Any, float]:
        total: Counter[Any] = Counter()
        for tally in self._window:
            total.update(getattr(tally, name))
        return dict(sorted(total.items()))

    @property
    def samples(self) -> int:
        return sum(tally.samples for tally in self._window)

    @property
    def blocks_per_sample(self) -> dict[str, float]:
        samples = self.samples
        return {name: count / samples for name, count in self._total("blocks").items()}

    @property
    def token_fraction(self) -> dict[str, float]:
        tokens = self._total("tokens")
        return {name: count / (sum(tokens.values()) or 1) for name, count in tokens.items()}

    @property
    def pairs(self) -> dict[tuple[str, str], int]:
        """For two different types, in order of name, the number of samples that have both."""
        return {pair: int(count) for pair, count in self._total("pairs").items()}

    @property
    def losses(self) -> dict[str, float]:
        """Mean losses of samples, by group.

        `<name>` has the samples with that type before their last block, `only_<name>` those with no other type there,
        and `no_conditioning` those of a single block. `predicted_<name>` is the loss on blocks of that type.
        """
        counts = self._total("loss_counts")
        return {group: total / counts[group] for group, total in self._total("loss_sums").items()}

    def get_wandb_metrics(self) -> dict[str, float]:
        """Return the figures under flat keys, for Weights & Biases or any other logger."""
        sections = {
            "block_loss": self.losses,
            "block_usage/blocks_per_sample": self.blocks_per_sample,
            "block_usage/token_fraction": self.token_fraction,
        }
        return {f"{prefix}/{name}": value for prefix, values in sections.items() for name, value in values.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the window as JSON values, so that a resumed run logs what an unbroken one would."""
        return {
            "window": [
                {name: dict(getattr(tally, name)) for name in ("blocks", "tokens", "loss_sums", "loss_counts")}
                | {"samples": tally.samples, "pairs": [[*pair, count] for pair, count in tally.pairs.items()]}
                for tally in self._window
            ]
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._window.clear()
        for saved in state["window"]:
            counters = {name: Counter(saved[name]) for name in ("blocks", "tokens", "loss_counts")}
            pairs = Counter({(one, two): count for one, two, count in saved["pairs"]})
            loss_sums = defaultdict(float, saved["loss_sums"])
            self._window.append(_Tally(saved["samples"], pairs=pairs, loss_sums=loss_sums, **counters))

    def __rich__(self) -> Group:
        fractions, counts, samples = self.token_fraction, self._total("loss_counts"), self.samples
        usage = [
            (styled_name(name), f"{blocks:.2f}", f"{fractions[name]:.1%}")
            for name, blocks in self.blocks_per_sample.items()
        ]
        pairs = [
            (Text(" + ").join(map(styled_name, pair)), f"{count:,}", f"{count / samples:.1%}")
            for pair, count in self.pairs.items()
        ]
        losses = [(styled_name(name), f"{counts[name]:,}", f"{loss:.4f}") for name, loss in self.losses.items()]
        tables = {
            ("block type", "blocks a sample", "token share"): usage,
            ("together", "samples", "share"): pairs,
            ("loss by", "samples", "mean loss"): losses,
        }
        title = Text(f"Block usage: {samples:,} samples in the last {len(self._window)} batches")
        return Group(title, *(_table(headings, rows) for headings, rows in tables.items() if rows))


def _table(headings: tuple[str, ...], rows: list[tuple[Text, str, str]]) -> Table:
    table = Table(headings[0], *(Column(heading, justify="right") for heading in headings[1:]), box=None)
    for row in rows:
        table.add_row(*row)
    return table


def _outlines(packed: PackedBlockSequence | BaseBatch) -> list[_Outline]:
    """Return each sample's block names and lengths. A batch of token rows knows them without a look at its tensors."""
    if isinstance(packed, Batch):
        outlines: list[_Outline] = [[] for _ in packed.pieces]
        for sample, _, _, length, type_id, _ in packed.spans.tolist():
            outlines[sample].append((packed.block_types[type_id].name, length))
        return outlines
    sequences = packed.as_blocks() if isinstance(packed, BaseBatch) else packed
    return [[(block.spec.name, len(block)) for block in sequence] for sequence in sequences]
