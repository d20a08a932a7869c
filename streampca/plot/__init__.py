"""Pictures of a model and its scores. Each function returns the matplotlib figure that it drew in.

Arguments count components from 0, as `components_` does; labels count them from 1.
"""

from ..errors import needing

with needing("matplotlib", "pictures need matplotlib"):
    from .components import loadings, modes
    from .scatter import scores
    from .variances import scree

__all__ = ["loadings", "modes", "scores", "scree"]
