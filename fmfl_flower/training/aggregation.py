"""Many silos' adapters into one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.training.jobs import Vector
from fmfl_flower.training.layout import LORA_A, LORA_B, Layout

Matrix = NDArray[np.float64]

SWEEPS = 4
ANCHOR = 1e-6


def weighted_mean(adapters: Sequence[Vector], shares: Matrix) -> Vector:
    """Σ pᵢ wᵢ for A, B and the head alike. It is exact for BA only if all silos share one A."""
    total = np.zeros(len(adapters[0]))
    for adapter, share in zip(adapters, shares, strict=True):
        total += share * adapter
    return total.astype(np.float32)


def refactored_mean(adapters: Sequence[Vector], shares: Matrix, layout: Layout) -> Vector:
    """Factors of rank r whose product comes closest to Σ pᵢ BᵢAᵢ; the head is the plain mean."""
    merged = weighted_mean(adapters, shares)
    mean = layout.unpack(merged)
    silos = [layout.unpack(adapter) for adapter in adapters]
    for name_a in (name for name in mean if name.endswith(LORA_A)):
        name_b = name_a.removesuffix(LORA_A) + LORA_B
        rank = len(mean[name_a])
        a, b = mean[name_a].reshape(rank, -1), mean[name_b].reshape(-1, rank)
        every_a = np.vstack([silo[name_a].reshape(a.shape) for silo in silos], dtype=np.float64)
        every_b = np.hstack([silo[name_b].reshape(b.shape) for silo in silos], dtype=np.float64)
        b[:], a[:] = _fit(every_b * np.repeat(shares, rank), every_a, near_b=b, near_a=a)
    return merged


def _fit(left: Matrix, right: Matrix, *, near_b: Vector, near_a: Vector) -> tuple[Matrix, Matrix]:
    """Minimise ‖BA − left · right‖² by alternating least squares, starting from the mean factors.

    A truncated SVD has the same product in the limit, but rotates and rescales the factors at
    will. Screening reads the difference of two adapters as a step, so they must stay aligned.
    """
    b, a = near_b.astype(np.float64), near_a.astype(np.float64)
    for _ in range(SWEEPS):
        b = _refit(left @ (right @ a.T), gram=a @ a.T, near=b)
        a = _refit(right.T @ (left.T @ b), gram=b.T @ b, near=a.T).T
    return b, a


def _refit(wanted: Matrix, *, gram: Matrix, near: Matrix) -> Matrix:
    """Solve X · gram = wanted, staying at `near` in directions that the product does not fix."""
    anchor = ANCHOR * np.trace(gram) + np.finfo(np.float32).tiny
    step = np.linalg.solve(gram + anchor * np.eye(len(gram)), (wanted - near @ gram).T)
    return near + step.T
