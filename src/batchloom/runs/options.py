"""A recipe's `train`."""

from batchloom.options import Options


class TrainOptions(Options):
    pass
