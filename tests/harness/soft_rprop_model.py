"""SoftRprop's formula, a row at a time in float64."""

import numpy as np


class SoftRpropModel:
    def __init__(self, weight, optimizer):
        self.weight, self.optimizer = np.array(weight, np.float64), optimizer
        shape = self.weight.shape[:1] if optimizer.rowwise else self.weight.shape
        self.slots = {
            "prev": np.zeros_like(self.weight),
            "sum": np.zeros(shape),
            "step_size": np.full(shape, optimizer.lr),
            "step": np.zeros(len(self.weight), np.int64),
        }

    def push(self, ids, values):
        for row in np.unique(ids):
            self._update(row, values[ids == row].sum(axis=0, dtype=np.float64))

    def _update(self, row, grad):
        rule = self.optimizer
        prev, total, step_size, step = self.slots.values()
        grad = (-grad if rule.maximize else grad) + rule.weight_decay * self.weight[row]
        mean = np.mean if rule.rowwise else np.asarray
        step[row] += 1
        total[row] += mean(grad**2)
        # Until it has had a gradient, an element neither moves nor adapts.
        divisor = np.where(total[row] > 0, total[row], np.inf)
        agreement = np.clip(mean(grad * prev[row]) / (divisor / step[row]), -1, 1)
        step_size[row] = np.clip(step_size[row] * rule.eta**agreement, *rule.step_sizes)
        self.weight[row] -= step_size[row] * grad / np.sqrt(divisor)
        prev[row] = rule.beta * prev[row] + (1 - rule.beta) * grad
