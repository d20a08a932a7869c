"""Leading eigenpairs of a symmetric matrix, in memory or seen only through products."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Array = np.ndarray

SMALL_MATRIX = 400  # a full decomposition this size takes less time than importing SciPy
SPARE_PAIRS = 8  # which show the gap below the last one that was asked for


def orthonormal(block: Array, against: Array, rng: np.random.Generator) -> Array:
    """Orthonormal rows, as many as `block` has, that span it and are orthogonal to `against`.

    Directions that are lost to rounding are replaced by random ones. `block` is overwritten.
    """
    for attempt in range(12):
        block -= (block @ against.T) @ against
        gram = block @ block.T
        if attempt and np.abs(gram - np.eye(len(gram))).max(initial=0) < 0.1:
            return np.linalg.inv(np.linalg.cholesky(gram)) @ block
        lengths, values, vectors = _scaled_eigh(gram)
        # Flooring keeps faint directions, which the next round then sees in full.
        block = (vectors / np.sqrt(values) / lengths[:, None]).T @ block
        if attempt >= 2:
            lost = (values < 1e-12) | (np.diag(gram).min() < 1e-20) & (attempt >= 4)
            width = block.shape[1]
            block[lost] = rng.standard_normal((lost.sum(), width)) / np.sqrt(width)
    raise AssertionError("the block has more rows than there is room for")


def _scaled_eigh(gram: Array) -> tuple[Array, Array, Array]:
    """Row lengths, and the eigenpairs of the rows' cosines, with values floored at rounding."""
    lengths = np.sqrt(np.diag(gram))
    divisors = np.where(lengths > 0, lengths, 1)
    values, vectors = np.linalg.eigh(gram / divisors / divisors[:, None])
    return divisors, np.maximum(values, 1e-15), vectors


class Ritz(NamedTuple):
    """Approximate eigenvalues, largest first, with estimates of how good the leading ones are."""

    values: Array
    coordinates: Array  # the eigenvectors in the basis, as rows
    residuals: Array  # ‖Av - λv‖ of the leading pairs
    errors: Array  # estimated distance of the leading values from true eigenvalues
    noise: float  # rounding in the products, as it shows in the projected matrix's asymmetry


@dataclass(eq=False)
class Subspace:
    """A block Krylov basis (rows), of which the first `size` have been multiplied by A.

    Only the last block's products reach outside the basis, so they alone are kept: `outside`
    is their part that is orthogonal to it.
    """

    basis: Array
    projected: Array  # basis @ A @ basis.T
    outside: Array
    size: int = 0
    noise: float = 0.0

    @classmethod
    def empty(cls, capacity: int, width: int) -> Subspace:
        basis = np.zeros((capacity, width))
        return cls(basis, np.zeros((capacity, capacity)), np.zeros((0, width)))

    def extend(self, block: Array, product: Array) -> None:
        """Take in an orthonormal block that spans `outside`, and its product with A."""
        old, self.size = self.size, self.size + len(block)
        self.basis[old : self.size] = block
        inside = product @ self.basis[: self.size].T
        corner = inside[:, old:]
        self.noise = max(self.noise, float(np.abs(corner - corner.T).max()))
        product -= inside @ self.basis[: self.size]
        self.outside = product
        corner[:] = (corner + corner.T) / 2
        self.projected[old : self.size, : self.size] = inside
        self.projected[: self.size, old : self.size] = inside.T

    def ritz(self) -> Ritz:
        values, vectors = np.linalg.eigh(self.projected[: self.size, : self.size])
        values, coordinates = values[::-1], vectors.T[::-1]
        last = coordinates[:, self.size - len(self.outside) :]
        gram = self.outside @ self.outside.T
        _, spread, directions = _scaled_eigh(gram)
        outside = (last * np.sqrt(np.diag(gram))) @ directions * np.sqrt(spread)
        residuals = np.linalg.norm(outside, axis=1)
        errors = _errors(values, residuals, last.shape[1])
        return Ritz(values, coordinates, residuals, errors, self.noise)

    def vectors(self, coordinates: Array) -> Array:
        return coordinates @ self.basis[: self.size]

    def next_block(self, rng: np.random.Generator) -> Array:
        room = self.basis.shape[1] - self.size
        block = self.outside if len(self.outside) <= room else np.zeros((room, self.basis.shape[1]))
        self.outside = self.outside[:0]
        return orthonormal(block, self.basis[: self.size], rng)

    def restart(self, ritz: Ritz, keep: int) -> None:
        """Shrink the basis to the leading Ritz vectors. Call after `next_block`."""
        for first in range(0, self.basis.shape[1], 8192):
            columns = self.basis[:, first : first + 8192]
            columns[:keep] = ritz.coordinates[:keep] @ columns[: self.size]
        self.size = keep
        self.projected[:keep, :keep] = np.diag(ritz.values[:keep])


def _errors(values: Array, residuals: Array, block: int) -> Array:
    """residual² / gap, where the gap reaches down to where the unresolved spectrum may begin."""
    beyond = np.minimum(np.arange(len(values)) + max(1, block // 4), len(values) - 1)
    gaps = values - (values + residuals)[beyond]
    return np.where(gaps > residuals, residuals**2 / np.where(gaps > 0, gaps, 1), residuals)


class Eigenpairs(NamedTuple):
    """Eigenvalues, largest first, their vectors as rows, and about the largest of the others."""

    values: Array
    vectors: Array
    beyond: float


def _iterate(matrix: Array, count: int) -> Eigenpairs | None:
    """Block Krylov on a matrix, or None once it is clear that LAPACK would be faster."""
    size, rng = len(matrix), np.random.default_rng(0)
    width = min(max(count // 4, 16), 64)
    subspace = Subspace.empty(size // 3, size)
    block = orthonormal(rng.standard_normal((width, size)), subspace.basis[:0], rng)
    check_at, previous = max(count, width) + 3 * width, None
    while subspace.size + width <= len(subspace.basis):
        subspace.extend(block, block @ matrix)
        if subspace.size >= check_at:
            ritz = subspace.ritz()
            wanted = np.maximum(1e-8 * ritz.values[:count], 1e-15 * ritz.values[0])
            excess = float((ritz.residuals[:count] / wanted).max())
            # A block cannot find more copies of a repeated eigenvalue than it has rows.
            copies = ritz.values[: max(0, count - width + 1)] * (1 - 1e-6)
            if excess <= 1 and (ritz.values[width - 1 : count] < copies).all():
                vectors = subspace.vectors(ritz.coordinates[:count])
                beyond = ritz.values[count] + ritz.residuals[count]
                return Eigenpairs(ritz.values[:count], vectors, beyond)
            ahead = 2.0 * width
            if previous is not None:
                rate = np.log(previous[1] / max(excess, 1)) / (subspace.size - previous[0])
                ahead = np.log(max(excess, 1)) / max(rate, 1e-9)
            # Convergence speeds up as it goes, so the first steps say little.
            hopeless = subspace.size + ahead / 2 > len(subspace.basis)
            if excess <= 1 or (hopeless and subspace.size > 0.45 * len(subspace.basis)):
                return None
            previous = subspace.size, excess
            check_at = subspace.size + int(min(ahead, subspace.size / 2))
        block = subspace.next_block(rng)
    return None


def _lapack_subset(matrix: Array, count: int) -> tuple[Array, Array]:
    from scipy.linalg import eigh

    size, diagonal = len(matrix), np.diag(matrix).copy()
    options = {"overwrite_a": True, "check_finite": False}
    values, vectors = eigh(matrix.T, subset_by_index=(size - count, size - 1), **options)
    if len(values) < count:
        # LAPACK may return fewer, with no error, if the range ends among equal eigenvalues.
        # It has overwritten only the diagonal and one triangle.
        del vectors
        np.fill_diagonal(matrix, diagonal)
        values, vectors = eigh(matrix.T, lower=False, **options)
    return values[-count:], vectors[:, -count:]


def uses_full_decomposition(size: int, count: int) -> bool:
    return size <= SMALL_MATRIX or count > size // 6


def leading_eigenpairs(matrix: Array, count: int) -> Eigenpairs:
    """At least `count` of those of a semidefinite matrix, which is overwritten."""
    size = len(matrix)
    if uses_full_decomposition(size, count):
        values, vectors = np.linalg.eigh(matrix)
    elif count <= size // 12 and (found := _iterate(matrix, count)):
        return found
    else:
        values, vectors = _lapack_subset(matrix, count + SPARE_PAIRS)
    return Eigenpairs(values[::-1], vectors.T[::-1], values[0] if len(values) < size else 0.0)


def singular_rows(rows: Array) -> tuple[Array, Array]:
    """Singular values and right singular vectors (as rows) of a matrix.

    LAPACK is slow on very wide ones. There, a Gram matrix makes the rows nearly orthogonal, and
    if that worked, a Cholesky factor of their cosines is accurate and leaves a small SVD.
    """
    if len(rows) and rows.shape[1] > 8 * len(rows):
        turned = np.linalg.eigh(rows @ rows.T)[1].T @ rows
        gram = turned @ turned.T
        lengths = np.sqrt(np.diag(gram))
        if lengths.all():
            cosines = gram / lengths / lengths[:, None]
            if np.linalg.norm(cosines - np.eye(len(rows))) < 0.5:
                factor = np.linalg.cholesky(cosines)
                _, values, vectors = np.linalg.svd(lengths[:, None] * factor)
                return values, (vectors @ np.linalg.inv(factor) / lengths) @ turned
        del turned
    vectors, values, _ = np.linalg.svd(rows.T, full_matrices=False)
    return values, vectors.T
