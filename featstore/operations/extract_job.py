"""One attempt at an `extract`. All that can be refused is found before the store is touched."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from featstore.operations.listing import Listing
from featstore.operations.model_run import ModelRun
from featstore.operations.options import ExtractOptions, free_space
from featstore.operations.reconcile import reconcile, report
from featstore.runtime.cluster import Workers
from featstore.runtime.errors import FeatstoreError, counted, some
from featstore.runtime.progress import notice
from featstore.store.format import DIGEST, Manifest, check_names
from featstore.store.integrity import SUSPECT, Damage, find_damage
from featstore.store.reader import Store
from featstore.store.rows import label_names, no_rows
from featstore.store.writer import transaction


@dataclass(frozen=True)
class Shared:
    """What the user asked for, and the models loaded so far."""

    models: list[str]
    options: ExtractOptions
    donor: Store | None
    prune: bool
    workers: Workers
    loaded: dict[str, Any] = field(default_factory=dict)


class _Outdated(Exception):
    """The store is no longer the one that was planned for."""


class Job:
    def __init__(self, existing: Store | None, shared: Shared) -> None:
        self.existing, self.prune = existing, shared.prune
        self.manifest = manifest = existing.manifest.copy() if existing else Manifest()
        extractable = [name for name, stored in manifest.models.items() if "spec" in stored.info]
        self.runs = [
            ModelRun(
                argument, manifest, shared.options, shared.donor, shared.loaded, shared.workers
            )
            for argument in shared.models or extractable or ["supervised"]
        ]
        self.names = [run.name for run in self.runs]
        if len(set(self.names)) < len(self.names):
            raise FeatstoreError("Two models would share a name. Name one with --model NAME=MODEL.")
        # Pruning renumbers the rows under every model's writer.
        self.models_written = self.names + list(manifest.models) * self.prune

    def plan(self, listing: Listing) -> None:
        existing, manifest, self.listing = self.existing, self.manifest, listing
        self._plan_repairs(find_damage(existing, quick=True) if existing else Damage())
        old = existing.row_table if existing else no_rows()
        self.rows = plan = reconcile(old, manifest.sources, listing)
        self.listed = plan.listed
        check_names(list({*manifest.models, *self.names}), label_names(plan.rows))
        for run in self.runs:
            lost = any(model == run.name for model, _ in self.damage.constants)
            run.plan(listing.container, plan.rows, plan.listed, plan.changed, needs_constants=lost)
        report(plan, listing, prune=self.prune)
        self.pruned = plan.gone if self.prune else plan.gone[:0]
        loaded = any(run.loaded for run in self.runs)
        repairs = bool(self.repairs or self.damage.mirror)
        self.has_work = plan.differs or repairs or len(self.pruned) > 0 or loaded

    def _plan_repairs(self, damage: Damage) -> None:
        """Only a model that is being run can have its features made again."""
        self.damage = damage
        self.repairs = [chunk for chunk in damage.chunks if chunk.slot.model in self.names]
        for chunk in self.repairs:
            self.manifest.forget_chunk(chunk.slot, chunk.chunk)
        models = [chunk.slot.model for chunk in damage.chunks] + [m for m, _ in damage.constants]
        if count := sum(model in self.names for model in models) + len(damage.mirror):
            notice(f"Repairing {counted(count, 'damaged file')}.")
        self.left_damaged = sorted(set(models) - set(self.names))
        if self.left_damaged:
            notice(f"Damaged, but not part of this run: {some(self.left_damaged)}.")

    def new_bytes(self) -> int:
        """Pruning writes the store again; any commit holds two copies of its last chunks."""
        features = sum(run.new_bytes() for run in self.runs)
        spare = min(2 * features + 20_000_000, 1_000_000_000)
        return features + spare + self.manifest.stored_bytes() * bool(len(self.pruned))

    def estimate(self, path: Path, needed: int) -> pd.DataFrame:
        if needed > free_space(path):
            notice(f"The run would be refused: its disk has {free_space(path) / 1e6:,.0f} MB free.")
        return pd.DataFrame(
            {
                "model": run.name,
                "rows": len(self.rows.rows) - len(self.pruned),
                "to_extract": len(run.todo),
                "disk_bytes": run.new_bytes(),
                "seconds": round(run.seconds(self.listing.container, self.rows.rows), 1),
            }
            for run in self.runs
        )

    def _assumed(self, manifest: Manifest) -> object:
        """The part of a store that the plan rests on."""
        planes = [(s, manifest.plane(s).done) for s in manifest.slots() if s.model in self.names]
        return manifest.n_rows and manifest.rows, planes

    def commit(self, root: Path) -> bool:
        """Give the store its new rows and models; False, and no change, if the plan is outdated."""
        plan, kept = self.rows, ~np.isin(np.arange(len(self.rows.rows)), self.pruned)
        try:
            with transaction(root) as change:
                for chunk in self.repairs:
                    change.drop_chunk(chunk.slot, chunk.chunk)
                if self._assumed(change.manifest) != self._assumed(self.manifest):
                    raise _Outdated
                if self.damage.mirror:
                    change.write_mirror_again()
                change.clear(plan.changed)
                if plan.differs:
                    change.manifest.sources = plan.sources
                    change.set_rows(plan.rows)
                if len(self.pruned):
                    change.keep(kept)
                for run in self.runs:
                    run.register(change)
                self._table = change.rows[["path", DIGEST]]
        except _Outdated:
            return False
        if self.left_damaged:
            (root / SUSPECT).touch()
        else:
            (root / SUSPECT).unlink(missing_ok=True)
        self.listing.forget_digests()
        self._renumbered = np.cumsum(kept) - 1
        self.listed = self._renumbered[plan.listed]
        return True

    def fill(self, root: Path) -> None:
        for run in self.runs:
            started = time.monotonic()
            run.fill(root, self.listing.container, self._table, self._renumbered[run.todo])
            run.counts["seconds"] = round(time.monotonic() - started, 1)

    def summary(self, store: Store) -> pd.DataFrame:
        return pd.DataFrame(
            {"model": run.name} | run.report(store, self.listed) | run.counts for run in self.runs
        )
