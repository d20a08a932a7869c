"""How summaries and solvers' states are stored, in model files and checkpoints alike.

The names on the left are the file format, and never change. A class or attribute that is renamed
changes only the right. A new field needs an `absent` value, which is what older files mean by it.
"""

import math

from ..kernels.effects import Effects
from ..kernels.eigen import Subspace
from ..passes.medians import Totals
from ..passes.runner import Partial
from ..storage.hdf5.records import Record, Schema
from ..summaries.accumulator import Accumulator
from ..summaries.audit import Audit
from ..summaries.covariance import Covariance, RotatedCovariance
from ..summaries.least_squares import GappyLeastSquares, LeastSquares
from ..summaries.low_rank import LowRank
from ..summaries.moments import Moments, Variances
from ..summaries.product import Product
from ..summaries.rounding import RoundingAudit
from ..summaries.statistics import Statistics
from . import krylov
from .gram_folds import Columns, Presence


def _fields(stored: str, **renamed: str) -> dict[str, str]:
    """Each stored name's attribute, which has that name too unless it is `renamed`."""
    return {name: renamed.get(name, name) for name in stored.split()}


SCHEMA: Schema = {
    "Moments": Record(
        Moments, _fields("shift remainder weight mean_weight"), {"mean_weight": math.nan}
    ),
    "Variances": Record(Variances, _fields("moments squares")),
    "Covariance": Record(
        Covariance,
        _fields("moments squares scatter audit rounding"),
        {"audit": None, "rounding": None},
    ),
    "RoundingAudit": Record(RoundingAudit, _fields("largest total surplus")),
    "Audit": Record(Audit, _fields("error probe_scale")),
    "LowRank": Record(
        LowRank,
        _fields("moments squares size multiplier factor dropped"),
        {"size": None, "multiplier": None},
    ),
    "Accumulator": Record(
        Accumulator,
        _fields("summary missing present ragged rows empty_rows dropped_rows fit totals"),
        {"fit": None, "totals": None},
    ),
    "LeastSquares": Record(
        LeastSquares, _fields("levels shift weights means factor squares"), {"levels": None}
    ),
    "Effects": Record(
        Effects, _fields("levels shift offsets origin slopes explained"), {"levels": None}
    ),
    # Only checkpoints have the rest.
    "Partial": Record(Partial, _fields("fold reached absent_chunks")),
    "RotatedCovariance": Record(
        RotatedCovariance, _fields("moments squares shift remainder basis rotated")
    ),
    "GappyLeastSquares": Record(
        GappyLeastSquares, _fields("levels origin basis design products"), {"levels": None}
    ),
    "Product": Record(Product, _fields("moments squares basis count product")),
    "Statistics": Record(Statistics, _fields("variances low high nonzero missing rows")),
    "Subspace": Record(Subspace, _fields("basis projected outside size noise")),
    "State": Record(krylov.State, _fields("subspace block step single fresh")),
    "Columns": Record(
        Columns,
        _fields("gram pieces loadings product unseen"),
        {"gram": None, "product": None, "unseen": None},
    ),
    "Totals": Record(Totals, _fields("room dropped keys weights")),
    "Presence": Record(Presence, _fields("pieces")),
}
