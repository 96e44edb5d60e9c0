"""Each query's best rows so far, in a binary heap whose root is the worst of them.

One entry is better than another if its merit is higher, or equal with a lower key. That is a total
order, so what is kept does not depend on the order in which rows are offered.
"""

import math

import numpy as np

from embank_kernels.dtypes import BOOL, INT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.values import Number, Value, select

_LANES = 8


class Leaders:
    """The best `size` keys for each query.

    Query `q` never takes a key of `barred[offsets[q]:offsets[q + 1]]`, which is sorted.
    """

    def __init__(self, size: int, real: DType, barred: Array, offsets: Array) -> None:
        queries = len(offsets) - 1
        self.keys = np.full((queries, size), -1, INT64)
        self.merits = np.full((queries, size), -np.inf, real)
        self.counts = np.zeros(queries, INT64)
        self._heaps = (self.keys, self.merits, self.counts, size)
        self._barred = (barred, offsets)

    def floors(self, keys_rise: bool) -> Array:
        """The least merit that could still enter. If `keys_rise`, a later row loses every tie."""
        with np.errstate(over="ignore"):
            worst = np.nextafter(self.merits[:, 0], np.inf) if keys_rise else self.merits[:, 0]
        return np.where(self.counts == self.keys.shape[1], worst, -np.inf)

    def offer(self, queries: Array, keys: Array, merits: Array, may_repeat: Array) -> None:
        """Offer each key to its query. Where `may_repeat`, a key that it holds is left out."""
        offered = (queries, keys, merits, may_repeat, len(keys))
        _offer(self.merits.dtype)(*self._heaps, *self._barred, *offered)

    def sort(self) -> None:
        """Put each query's best first. Nothing may be offered afterwards."""
        _sort(self.merits.dtype)(*self._heaps, len(self.counts))


def _beats(key: Value, merit: Value, other_key: Value, other_merit: Value) -> Value:
    return (merit > other_merit) | (merit.equals(other_merit) & (key < other_key))


class _Heaps:
    """The arguments that hold all the heaps."""

    def __init__(self, k: Builder, real: DType) -> None:
        self.keys = k.array(INT64)
        self.merits = k.array(real)
        self.counts = k.array(INT64)
        self.size = k.integer()


class _Heap:
    def __init__(self, k: Builder, heaps: _Heaps, query: Value) -> None:
        self._k = k
        self._keys = heaps.keys + query * heaps.size
        self._merits = heaps.merits + query * heaps.size

    def __getitem__(self, place: Number) -> tuple[Value, Value]:
        return self._keys[place], self._merits[place]

    def __setitem__(self, place: Number, entry: tuple[Value, Value]) -> None:
        self._keys[place], self._merits[place] = entry

    def holds(self, key: Value, count: Value) -> Value:
        found = self._k.variable(0, BOOL, _LANES)
        for place, lanes in self._k.blocks(count, _LANES):
            found.value |= self._keys.load(place, lanes).equals(key)
        return found.value.any()

    def append(self, entry: tuple[Value, Value], count: Value) -> None:
        k = self._k
        place = k.variable(count)
        for _ in k.repeat_while(
            lambda: (place.value > 0) & _beats(*self[(place.value - 1) // 2], *entry)
        ):
            parent = (place.value - 1) // 2
            self[place.value] = self[parent]
            place.value = parent
        self[place.value] = entry

    def replace_root(self, entry: tuple[Value, Value], count: Value) -> None:
        k = self._k
        place = k.variable(0)
        left = k.variable(1)
        for _ in k.repeat_while(lambda: left.value < count):
            right = select(left.value + 1 < count, left.value + 1, left.value)
            worse = select(_beats(*self[left.value], *self[right]), right, left.value)
            left.value = count
            with k.when(_beats(*entry, *self[worse])):
                self[place.value] = self[worse]
                place.value = worse
                left.value = 2 * worse + 1
        self[place.value] = entry


@kernel
def _offer(k: Builder, real: DType) -> None:
    heaps = _Heaps(k, real)
    barred = k.array(INT64)
    offsets = k.array(INT64)
    queries = k.array(INT64)
    keys = k.array(INT64)
    merits = k.array(real)
    may_repeat = k.array(INT64)
    offered = k.integer()

    def is_barred(query: Value, key: Value) -> Value:
        low = k.variable(offsets[query])
        high = k.variable(offsets[query + 1])
        found = k.variable(0)
        for _ in k.repeat_while(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            found.value |= barred[middle].equals(key).to(INT64)
            low.value = select(barred[middle] < key, middle + 1, low.value)
            high.value = select(barred[middle] < key, high.value, middle)
        return found.value > 0

    for number in k.range(offered):
        query = queries[number]
        key = keys[number]
        merit = merits[number]
        entry = key, select(merit.equals(merit), merit, -math.inf)  # NaN is the worst.
        heap = _Heap(k, heaps, query)
        count = heaps.counts[query]
        with k.when((count < heaps.size) | _beats(*entry, *heap[0])):
            searched = select(may_repeat[number] > 0, count, 0)
            with k.when(~is_barred(query, key) & ~heap.holds(key, searched)):
                with k.when(count < heaps.size):
                    heap.append(entry, count)
                    heaps.counts[query] = count + 1
                with k.when(count.equals(heaps.size)):
                    heap.replace_root(entry, count)


@kernel
def _sort(k: Builder, real: DType) -> None:
    heaps = _Heaps(k, real)
    for query in k.range(k.integer()):
        heap = _Heap(k, heaps, query)
        count = heaps.counts[query]
        for done in k.range(1, count):
            last = count - done
            entry = heap[last]
            heap[last] = heap[0]
            heap.replace_root(entry, last)
