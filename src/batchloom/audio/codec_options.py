"""A recipe's `codec`."""

from batchloom.options import Options


class CodecOptions(Options):
    pass
