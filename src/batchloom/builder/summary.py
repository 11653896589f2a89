"""What a build reports."""

from dataclasses import dataclass

from batchloom.store import SourceManifest


@dataclass(frozen=True)
class SourceSummary:
    """`read`, `kept` and `rejected` count records. `tokens` and `samples` are those of the training split."""

    kind: str
    rebuilt: bool
    read: int
    kept: int
    rejected: dict[str, int]
    samples: int
    tokens: int
    trained_tokens: int
    validation_samples: int
    validation_tokens: int
    notes: dict[str, int]

    @classmethod
    def of(cls, source: SourceManifest, *, rebuilt: bool) -> "SourceSummary":
        train, validation = source.splits["train"], source.splits["validation"]
        return cls(
            kind=source.kind,
            rebuilt=rebuilt,
            read=source.read,
            kept=source.read - sum(source.rejected.values()),
            rejected=dict(sorted(source.rejected.items())),
            samples=train.samples,
            tokens=train.tokens,
            trained_tokens=train.trained_tokens,
            validation_samples=validation.samples,
            validation_tokens=validation.tokens,
            notes=dict(sorted(source.notes.items())),
        )


@dataclass(frozen=True)
class BuildSummary:
    store: str
    seconds: float
    sources: dict[str, SourceSummary]
