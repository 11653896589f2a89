"""Decoding and aligning the frame log-probabilities of a CTC model. Arrays only: no files, no torch."""

from batchloom.ctc.aligning import align_words
from batchloom.ctc.decoding import decode
from batchloom.ctc.emissions import Emissions
from batchloom.ctc.greedy import TokenSpan, greedy_ids, greedy_spans
from batchloom.ctc.viterbi import forced_path
from batchloom.ctc.vocabulary import Vocabulary
from batchloom.ctc.words import Alignment, Recording, Token, Transcript, Word

__all__ = [
    "Alignment",
    "Emissions",
    "Recording",
    "Token",
    "TokenSpan",
    "Transcript",
    "Vocabulary",
    "Word",
    "align_words",
    "decode",
    "forced_path",
    "greedy_ids",
    "greedy_spans",
]
