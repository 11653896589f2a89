"""Decoding and aligning the frame log-probabilities of a CTC model. Arrays only: no files, no torch."""

from batchloom.ctc.greedy import TokenSpan, greedy_ids, greedy_spans

__all__ = ["TokenSpan", "greedy_ids", "greedy_spans"]
