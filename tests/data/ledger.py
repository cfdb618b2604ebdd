"""An account of every token of a dataset, kept with plain lists and none of the sampler's code."""

from itertools import groupby


class Ledger:
    """Fails on a token that comes twice in an epoch, or on an epoch that leaves one out."""

    def __init__(self, lengths):
        self.lengths = [int(length) for length in lengths]
        self.used = [[False] * length for length in self.lengths]
        self.epochs = [0] * len(self.lengths)  # that have ended, for each row
        self.from_half_used_rows = 0

    def begin_stage(self, limit=None, policy="error", long_above=None):
        self.limit, self.policy = limit or max(self.lengths), policy
        self.is_long = [length > (long_above or length) for length in self.lengths]
        self.due = {}  # for the short and for the long rows: the samples left in their epoch

    def take(self, row, start, length):
        kind = self.is_long[row]
        if kind not in self.due:
            self.due[kind] = self._samples(kind)
        if not self.due[kind]:  # the policy drops all that earlier stages left
            self._end_epoch(kind)
        assert (row, start, length) in self.due[kind], f"{row, start, length} is not due"
        stop, whole = self.due[kind].pop((row, start, length))
        self.used[row][start:stop] = [True] * (stop - start)
        self.from_half_used_rows += not whole
        if not self.due[kind]:
            self._end_epoch(kind)

    def _end_epoch(self, kind):
        for row, length in enumerate(self.lengths):
            if self.is_long[row] == kind:
                self.used[row] = [False] * length
                self.epochs[row] += 1
        self.due[kind] = self._samples(kind)

    def _samples(self, kind):
        """Each sample that the unused tokens make, and the token up to which it uses its row."""
        found = {}
        for row, flags in enumerate(self.used):
            stop = 0
            for is_used, run in groupby(flags) if self.is_long[row] == kind else ():
                start, stop = stop, stop + len(list(run))
                whole = stop - start == len(flags)
                if is_used or (self.policy == "drop" and stop - start > self.limit):
                    continue
                if self.policy == "split":
                    for first in range(start, stop, self.limit):
                        last = min(first + self.limit, stop)
                        found[row, first, last - first] = last, whole
                else:
                    found[row, start, min(stop - start, self.limit)] = stop, whole
        return found
