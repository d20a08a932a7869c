"""How a fitted model reads other data."""

from ..options import ModelOptions, ReadOptions, RunOptions
from ..sources.batches import Batches
from ..sources.designs import DesignColumns
from ..sources.scans import RowScan
from ..sources.source import Source
from .fitting import Fitted


class Scans:
    """Gives the scan of a source, or of each batch in turn, whose blocks have the used features."""

    def __init__(
        self,
        fitted: Fitted,
        options: ModelOptions,
        data: Source | Batches,
        reading: ReadOptions,
        run: RunOptions,
    ) -> None:
        assert fitted.model is not None
        self.model, self.features, self.options = fitted.model, fitted.features, options
        self.absent, self.columns, self.effects = reading.absent, None, None
        if effects := self.model.effects:
            self.effects = effects.changed(lambda values: values[..., self.model.used])
            first = data.head if isinstance(data, Batches) else data
            self.columns = DesignColumns(
                run, reading, first, first is data, fitted.design, effects.levels, fitting=False
            )

    def __call__(self, source: Source) -> RowScan:
        model, used, missing = self.model, self.model.used, self.options.missing
        steps = self.features.steps(source, self.options, model.used_numbers, self.absent)
        steps.effects = self.effects
        if self.absent == "mean":
            absent = self.features.absent_in(source, model.used_numbers)
            steps.stand_ins = (absent, model.mean[used][absent]) if len(absent) else None
        steps.fill = model.mean[used] if missing == "mean" else None
        steps.bounds = None if model.bounds is None else model.bounds[:, used]
        scan = RowScan(source, steps, {}, missing == "drop_samples")
        return self.columns.attach(scan) if self.columns else scan

    def finish(self) -> None:
        if self.columns:
            self.columns.finish()
