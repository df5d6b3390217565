"""Turns finished windows into points, findings and the summary, and sends them to the outputs."""

import os

from torch.utils.tensorboard import SummaryWriter

from interference_monitor.diagnosis.alarms import is_time_to_look, new_findings
from interference_monitor.diagnosis.divergence import divergence_in
from interference_monitor.evaluation.changes import Measurements
from interference_monitor.results.outputs import HostLogger, Outputs
from interference_monitor.results.windows import Window
from interference_monitor.run import Run


class Reporter:
    """For one stretch of training. A `step` is a timestep or an update, as windows count."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.outputs = Outputs(run.history, run.settings.name)
        self._preview: Window | None = None

    def write_to(
        self,
        folder: str | os.PathLike[str] | None,
        writer: SummaryWriter | None,
        logger: HostLogger | None,
    ) -> None:
        self.publish()
        folder = folder or (writer.get_logdir() if writer else None)
        self.outputs = Outputs(self._run.history, self._run.settings.name, folder, writer, logger)

    def write_start(self, step: int, measured: Measurements) -> None:
        window = self._run.windows.add_start(step, measured)
        self.outputs.record_window(window)
        self.outputs.draw_window(window)

    def write_window(self, step: int) -> None:
        """Close the open one."""
        if window := self._run.windows.close(self._run.progress.updates_in_window):
            self._record(window, step)
            self.outputs.draw_window(window)

    def record_preview(self, step: int) -> None:
        """Of the open window. TensorBoard cannot take a point back, so it is drawn apart."""
        if preview := self._run.windows.preview(step, self._run.progress.updates_in_window):
            self._record(preview, step)
            self._preview = preview

    def draw_preview(self) -> None:
        if self._preview:
            self.outputs.draw_window(self._preview)
            self._run.windows.keep_preview()
            self._preview = None

    def write_summary(self, step: int) -> None:
        self.publish()
        self.outputs.write_summary(self._run.summary, step)

    def raise_findings(self, step: int, has_ended: bool = False) -> None:
        for finding in new_findings(self._run.history, self._run.greedy, has_ended):
            self.outputs.announce_finding(finding.kind, str(finding), step)

    def publish(self) -> None:
        """Bring the history's totals up to date."""
        progress = self._run.progress
        self._run.history.describe(
            timestep=progress.timestep,
            updates=progress.updates,
            longest_iteration=progress.longest_so_far(),
            monitor_seconds=progress.monitor_seconds + progress.hook_seconds,
            total_seconds=progress.monitor_seconds + progress.training_seconds,
        )

    def _record(self, window: Window, step: int) -> None:
        self.publish()
        self.outputs.record_window(window)
        is_diverging = not self._run.history.info.diverged and divergence_in(window.columns)
        if is_diverging or is_time_to_look(self._run.history):
            self.raise_findings(step)
