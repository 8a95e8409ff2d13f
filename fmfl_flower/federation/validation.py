"""The server's own data, by which it measures updates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.models import Layout, Model
from fmfl_flower.mechanism.evidence import Vector


@dataclass(frozen=True)
class Validation:
    """How the server scores a model: by `predict` and `labels`, or by `loss` alone.

    Each callable gets the model as its strategy holds it: an `ArrayRecord`, or a list of arrays
    under the legacy API. `predict` returns logits of shape (examples, classes). `gradient` is
    optional and returns the gradient of the loss, with the floating-point arrays flattened and
    joined in order; it values all silos in one pass, in place of one pass each.
    """

    predict: Callable[[Any], ArrayLike] | None = None
    labels: ArrayLike | None = None
    loss: Callable[[Any], float] | None = None
    gradient: Callable[[Any], ArrayLike] | None = None

    def __post_init__(self) -> None:
        given = (self.predict is not None, self.labels is not None, self.loss is not None)
        if given not in {(True, True, False), (False, False, True)}:
            raise FmflError("Validation takes either predict= and labels=, or loss=")
        if self.labels is not None:
            labels = np.asarray(self.labels)
            if labels.ndim != 1 or labels.dtype.kind not in "iu" or not labels.size:
                raise FmflError(
                    "Validation's labels must be a row of class numbers, "
                    f"not {labels.dtype} of shape {labels.shape}"
                )


class ValidationReferee:
    """A `Referee` for one model. `present` gives a model the form that the callables expect."""

    def __init__(
        self, validation: Validation, model: Model, layout: Layout, present: Callable[[Model], Any]
    ) -> None:
        self._validation = validation
        self._model = model
        self._layout = layout
        self._present = present
        self.labels: NDArray[np.integer] | None = (
            None if validation.labels is None else np.asarray(validation.labels)
        )

    def logits(self, step: Vector | None = None) -> Vector:
        return self._unmoved_logits if step is None else self._predict(step)

    def judges(self, model: Model) -> bool:
        """Whether this is its model, so that what it has worked out still holds."""
        own = self._model
        return own is model or all(np.array_equal(own[key], model[key]) for key in own)

    def loss(self, step: Vector | None = None) -> float:
        return self._unmoved_loss if step is None else self._loss(step)

    def accuracy(self, step: Vector | None = None) -> float:
        return float(np.mean(self.logits(step).argmax(axis=1) == self.labels))

    def gradient(self, step: Vector | None = None) -> Vector | None:
        if self._validation.gradient is None:
            return None
        gradient = np.asarray(self._validation.gradient(self._moved(step)), dtype=np.float32)
        if gradient.shape != (self._layout.size,):
            raise FmflError(
                f"Validation's gradient has shape {gradient.shape}, not ({self._layout.size},)"
            )
        return gradient

    def metrics(self) -> dict[str, float]:
        if self.labels is None:
            return {"loss": self.loss()}
        return {"loss": self.loss(), "accuracy": self.accuracy()}

    @cached_property
    def _unmoved_logits(self) -> Vector:
        return self._predict(None)

    @cached_property
    def _unmoved_loss(self) -> float:
        return self._loss(None)

    def _loss(self, step: Vector | None) -> float:
        if self._validation.loss is not None:
            return float(self._validation.loss(self._moved(step)))
        logits = self.logits(step)
        logits = logits - logits.max(axis=1, keepdims=True)
        true = logits[np.arange(len(logits)), self.labels]
        return float(np.mean(np.log(np.exp(logits).sum(axis=1)) - true))

    def _moved(self, step: Vector | None) -> Any:
        return self._present(self._model if step is None else self._layout.move(self._model, step))

    def _predict(self, step: Vector | None) -> Vector:
        if self._validation.predict is None or self.labels is None:
            raise FmflError("this mechanism needs Validation(predict=, labels=), not a loss alone")
        logits = np.asarray(self._validation.predict(self._moved(step)), dtype=np.float64)
        rows, low, high = len(self.labels), self.labels.min(), self.labels.max()
        if logits.ndim != 2 or len(logits) != rows or low < 0 or high >= logits.shape[1]:
            raise FmflError(
                f"Validation's predict returned shape {logits.shape}; with {rows} labels from "
                f"{low} to {high} it must return logits of shape ({rows}, classes)"
            )
        return logits
