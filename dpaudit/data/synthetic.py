"""The feature-and-noise patch data of Xu and Chen (arXiv 2603.04881)."""

import numpy as np

from dpaudit.data.column import Column
from dpaudit.data.dataset import Part, Source
from dpaudit.data.spec import DataSpec, SyntheticSpec
from dpaudit.errors import InputError


def directions(spec: SyntheticSpec, seed: int) -> np.ndarray:
    """Four orthonormal feature directions, one for each cell."""
    gaussian = np.random.default_rng([seed, 0]).standard_normal((spec.dimension, 4))
    return np.linalg.qr(gaussian)[0].T


def draw(spec: SyntheticSpec, records: int, seed: int, stream: int) -> Part:
    """Records of two patches in random order: the cell's feature, and noise orthogonal to all features."""
    if records * spec.dimension > 2 * 10**8:
        raise InputError("The synthetic data would hold over 400 million numbers. Lower its records or dimension.")
    rng = np.random.default_rng([seed, stream])
    basis = directions(spec, seed)
    ends = np.round(np.cumsum(spec.shares) / sum(spec.shares) * records)
    cells = rng.permutation(np.searchsorted(ends, np.arange(records), side="right"))
    noise = spec.patch_noise * rng.standard_normal((records, spec.dimension))
    x = np.empty((records, 2, spec.dimension), np.float32)
    place = rng.integers(2, size=records)
    x[np.arange(records), place] = (basis * np.array(spec.norms)[:, None])[cells]
    x[np.arange(records), 1 - place] = noise - noise @ basis.T @ basis
    return Part(x, Column(cells // 2, ("0", "1")), {"group": Column(cells % 2, ("majority", "minority"))})


def read_synthetic(spec: DataSpec) -> Source:
    """Fresh training and test records, which the split seed fixes."""
    train = draw(spec.synthetic, spec.synthetic.records, spec.split_seed, stream=1)
    test = draw(spec.synthetic, spec.synthetic.test_records, spec.split_seed, stream=2)
    return Source("patches", train, test, is_standard=True)


def rotate_features(x: np.ndarray, spec: DataSpec, degrees: float) -> np.ndarray:
    """Turn each group's two opposing features by an angle, within the plane that they span."""
    basis = directions(spec.synthetic, spec.split_seed)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turn = np.kron([[cos, sin], [-sin, cos]], np.eye(2))
    return (x + x @ basis.T @ (turn - np.eye(4)) @ basis).astype(np.float32)
