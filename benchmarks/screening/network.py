"""A small network in NumPy, as a list of arrays: linear, or with one hidden layer."""

import numpy as np

from benchmarks.screening.bed import softmax


def initial(inputs, hidden, outputs, rng, *, batch_norm=False, zeros=False):
    """The head comes last. Batch norm puts its running mean and variance before the head."""

    def layer(rows, columns):
        scale = 0 if zeros else rows**-0.5
        return [rng.uniform(-scale, scale, shape) for shape in ((rows, columns), columns)]

    buffers = [np.zeros(hidden), np.ones(hidden)] if batch_norm else []
    body = layer(inputs, hidden) + buffers if hidden else []
    return [array.astype(np.float32) for array in body + layer(hidden or inputs, outputs)]


def predict(model, x):
    if len(model) > 2:
        x = x @ model[0] + model[1]
        if len(model) > 4:
            x = (x - model[2]) / np.sqrt(np.abs(model[3]) + 1e-5)
        x = np.maximum(x, 0)
    return x @ model[-2] + model[-1]


def gradients(model, x, y):
    """Of cross-entropy, or of squared error if `y` holds reals. Moves batch norm's buffers."""
    features = x
    if len(model) > 2:
        hidden = x @ model[0] + model[1]
        if len(model) > 4:
            mean, variance = hidden.mean(axis=0), hidden.var(axis=0)
            model[2] += 0.1 * (mean - model[2])
            model[3] += 0.1 * (variance - model[3])
            hidden = (hidden - mean) / np.sqrt(variance + 1e-2)
        features = np.maximum(hidden, 0)
    errors = features @ model[-2] + model[-1]
    if y.dtype.kind == "f":
        errors = np.clip(errors - y[:, None], -1, 1)
    else:
        errors = softmax(errors)
        errors[np.arange(len(y)), y] -= 1
    errors /= len(y)
    head = [features.T @ errors, errors.sum(axis=0)]
    if len(model) == 2:
        return head
    back = errors @ model[-2].T * (features > 0)
    if len(model) > 4:
        back = back - back.mean(axis=0) - hidden * (back * hidden).mean(axis=0)
        back /= np.sqrt(variance + 1e-2)
    return [x.T @ back, back.sum(axis=0), *(0 * buffer for buffer in model[2:-2]), *head]


def train(model, x, y, batches, *, optimiser, rate, moments):
    """Train in place. `moments` is the optimiser's state, which the caller may keep."""
    for rows in batches:
        step = moments["step"] = moments.get("step", 0) + 1
        for index, change in enumerate(gradients(model, x[rows], y[rows])):
            first, second = moments.get(index, (0, 0))
            if optimiser == "momentum":
                change = first = 0.9 * first + change
            elif optimiser == "adam":
                first, second = 0.9 * first + 0.1 * change, 0.999 * second + 0.001 * change**2
                change = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
            moments[index] = first, second
            model[index] -= rate * change
