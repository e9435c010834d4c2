"""One model's part in an `extract`: what it lacks, and copying or computing that."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from featstore.extraction.decoders import Decoders, Item, decoding_processes, load
from featstore.extraction.pipeline import SAMPLE, Finished, Pipeline, Trial
from featstore.extraction.specs import Spec, parse_model
from featstore.images.container import Container
from featstore.images.folder import FolderContainer
from featstore.operations.extract_tasks import (
    NOT_FINITE,
    Assignment,
    Outcome,
    Portions,
    WriteChunks,
    store_planes,
)
from featstore.operations.options import ExtractOptions
from featstore.operations.reuse import copy_features, lenders, model_difference
from featstore.runtime.cluster import Workers
from featstore.runtime.errors import FeatstoreError, counted, some
from featstore.runtime.progress import notice, progress
from featstore.runtime.tasks import batched, collector_paused, free_device_memory
from featstore.store.format import DIGEST, Manifest, Model
from featstore.store.pieces import adopt, inbox
from featstore.store.reader import Store
from featstore.store.writer import Transaction, transaction

if TYPE_CHECKING:
    from featstore.extraction.extractor import Extractor, Wanted

_WORTH_SPREADING = 8192  # images; one GPU does fewer in about the time that processes take to start
_CANDIDATES = 768  # images sent to a worker for a trial


def items_of(table: pd.DataFrame, rows: np.ndarray) -> Iterator[Item]:
    chosen = table.iloc[rows]
    return map(Item, map(int, rows), chosen["path"], chosen[DIGEST])


class ModelRun:
    """`plan` changes nothing; `register` and then `fill` carry the plan out."""

    def __init__(
        self,
        argument: str,
        manifest: Manifest,
        options: ExtractOptions,
        donor: Store | None,
        extractors: dict[str, "Extractor"],
        workers: Workers,
    ) -> None:
        self._workers = workers
        self.options, self.donor, self._extractors = options, donor, extractors
        if argument in manifest.models and not Path(argument, "config.json").exists():
            self.name, text = argument, manifest.models[argument].info.get("spec", "")
        else:
            self.name, text = parse_model(argument)
        self.stored = manifest.models.get(self.name)
        info = self.stored.info if self.stored else {}
        if self.stored and "spec" not in info:
            raise self._refusal("holds imported features, which cannot be extended")
        size = info.get("size") if options.size is None else options.size
        self.spec = Spec(text, size, info.get("crop") if options.crop is None else options.crop)
        self.dtype = self.stored.dtype if self.stored else options.dtype or "float32"
        if options.dtype not in (None, self.dtype):
            raise self._refusal(f"is stored as {self.dtype}, not {options.dtype}")
        if self.stored and options.compress and not self.stored.compressed:
            raise self._refusal(
                "is stored uncompressed (`featstore export` makes a compressed copy)"
            )
        if options.precision == "float32" and info.get("precision") == "mixed":
            raise self._refusal("was computed in mixed precision, not float32")
        self.todo = np.empty(0, np.int64)
        self.counts: dict[str, float] = {"extracted": 0, "reused": 0, "seconds": 0.0}

    def _refusal(self, problem: str) -> FeatstoreError:
        return FeatstoreError(
            f"The store's model {self.name!r} {problem}. To keep both, store the new features "
            "under another name: --model NAME=MODEL."
        )

    @cached_property
    def extractor(self) -> "Extractor":
        if self.spec.local and not self.spec.local.exists():
            raise FeatstoreError(
                f"The checkpoint of {self.name} is no longer at {self.spec.local}. "
                f"Say where it is now: --model {self.name}=MODEL."
            )
        if self.name not in self._extractors:
            with collector_paused():
                from featstore.extraction.extractor import Extractor

                # With a cluster, this copy only says what the model is.
                device = "cpu" if self._workers.is_remote else self.options.device
                self._extractors[self.name] = Extractor(self.spec, device)
        extractor = self._extractors[self.name]
        if self.stored and (difference := model_difference(self.stored.info, extractor.info)):
            raise self._refusal(f"was made with other {difference}")
        return extractor

    @property
    def loaded(self) -> bool:
        return "extractor" in vars(self)

    def plan(
        self,
        container: Container,
        table: pd.DataFrame,
        listed: np.ndarray,
        changed: np.ndarray,
        *,
        needs_constants: bool,
    ) -> None:
        """Find the rows to do among `listed`, and load the model only if there is a reason to."""
        stored, options = self.stored, self.options
        depth = stored.info["depth"] if stored else self.extractor.depth
        layers = sorted(options.layers) or range(1, depth + 1)
        self.layers = list(dict.fromkeys([*(stored.layers if stored else []), *layers]))
        first = list(stored.tokens) if stored else ["cls"] * self.extractor.backbone.has_cls
        self.tokens = list(dict.fromkeys([*first, *options.tokens])) or ["cls"]
        grows = not stored or (self.layers, self.tokens) != (stored.layers, list(stored.tokens))
        if stored and not options.layers and self.layers != stored.layers:
            notice(
                f"Without --layer, every layer of {self.name} is extracted; it had only "
                f"{some(sorted(stored.layers), 64)}."
            )
        lacking = np.ones(len(table), bool) if not stored or grows else ~stored.complete(len(table))
        for row, reason in stored.failed.items() if stored else []:
            # Only a file that can be read now, and could not before, deserves another try.
            lacking[int(row)] = False
            if not reason.startswith(NOT_FINITE) and int(row) in listed:
                [item] = items_of(table, np.array([int(row)]))
                lacking[item.row] = not isinstance(load(container, item), str)
        lacking[changed] = True
        self.todo = np.sort(listed[lacking[listed]])
        vanished = self.spec.local and not self.spec.local.exists()
        same = stored and (vanished or self.spec.record().items() <= stored.info.items())
        if len(self.todo) or grows or needs_constants or not same:
            self.extractor.check(self.tokens, self.layers)
            self._choose_precision(container, table, listed)

    def _choose_precision(
        self, container: Container, table: pd.DataFrame, listed: np.ndarray
    ) -> None:
        """The sample depends on the source alone, so a resumed run chooses as the first did."""
        from featstore.extraction.extractor import Wanted

        spaced = listed[np.linspace(0, len(listed) - 1, SAMPLE).astype(int)]
        order = table[DIGEST].iloc[np.concatenate([spaced, listed])].drop_duplicates().index
        asked = self.stored.info["precision"] if self.stored else self.options.precision
        hoped = "mixed" if asked != "float32" and len(self.todo) else "float32"
        wanted = Wanted(self.tokens, self.layers, hoped)
        self._sample, failures, precision = self._trial(
            container, items_of(table, order.to_numpy()), wanted
        )
        if not self._sample:
            raise FeatstoreError(f"None of the images could be decoded: {some(failures, 3)}.")
        self.wanted = replace(wanted, precision=precision)
        if asked == "auto":
            lent = lenders(self.donor, self.extractor.info, "mixed", self.dtype)
            asked = (
                "mixed" if any(m.info["precision"] == "mixed" for m in lent.values()) else precision
            )
        self.info = self.extractor.info | {"precision": asked}
        if self.donor and len(self.todo) and not lenders(self.donor, self.info, asked, self.dtype):
            notice(
                f"{self.donor.path} has nothing for {self.name} to reuse: no model there has the "
                "same weights and preprocessing, at this precision or better."
            )

    def _trial(self, container: Container, items: Iterator[Item], wanted: "Wanted") -> Trial:
        if not self._workers.is_remote:
            return Pipeline(container, self.extractor).trial(items, wanted)
        failures: list[str] = []
        for candidates in batched(items, _CANDIDATES):
            trial = self._workers.call(self._assignment(container, wanted).trial, candidates)
            failures += trial.failures
            if trial.sample:
                break
        return trial._replace(failures=failures)

    def _assignment(self, container: Container, wanted: "Wanted") -> Assignment:
        is_folder = isinstance(container, FolderContainer)
        return Assignment(self.spec, self.extractor.info, container.location, is_folder, wanted)

    def _spreads(self, count: int) -> bool:
        return self._workers.is_remote or (count >= _WORTH_SPREADING and self._workers.count > 1)

    def new_bytes(self) -> int:
        """The size of the features that the store does not have yet."""
        if not len(self.todo):
            return 0
        values = len(self.todo) * len(self.layers) * sum(map(self.extractor.width, self.tokens))
        for token in self.stored.tokens.values() if self.stored else []:
            for plane in token.planes:
                values -= token.width * int(plane.mask(self.todo[-1] + 1)[self.todo].sum())
        return values * np.dtype(self.dtype).itemsize

    def seconds(self, container: Container, table: pd.DataFrame) -> float:
        """An estimate of the time `fill` will take, from running a few batches."""
        if not len(self.todo):
            return 0.0
        items = list(items_of(table, self.todo[:_CANDIDATES]))
        if self._workers.is_remote:
            pace = self._workers.call(self._assignment(container, self.wanted).pace, items)
        else:
            pace = Pipeline(container, self.extractor).pace(items, self.wanted)
        sharing = max(1, self._workers.count) if self._spreads(len(self.todo)) else 1
        return pace * len(self.todo) / sharing

    def register(self, change: Transaction) -> None:
        """Give the store this model's arrays and record."""
        if not self.loaded:
            return
        if self.stored:
            change.describe(self.name, self.spec.record())
        else:
            change.add_model(self.name, Model(self.info, self.dtype, self.options.compress))
        widths = {token: self.extractor.width(token) for token in self.tokens}
        change.add_planes(self.name, widths, self.layers)
        gram = {"gram_projection": self.extractor.gram_projection} if "gram" in widths else {}
        for name, array in (self.extractor.constants | gram).items():
            change.put_constant(self.name, name, array)

    def fill(self, root: Path, container: Container, table: pd.DataFrame, todo: np.ndarray) -> None:
        """Copy what an image with the same bytes already has, and compute the rest."""
        if not len(todo):
            return
        self._root, self._table = root, table

        def lacking() -> np.ndarray:
            return todo[~Store(root).done(self.name)[todo]]

        digests = table[DIGEST]
        if self.donor:
            self.counts["reused"] += copy_features(root, self.name, self.donor, digests.iloc[todo])
        self.counts["reused"] += copy_features(
            root, self.name, Store(root), digests.iloc[lacking()]
        )
        rows = lacking()
        twins = (digests.iloc[rows].duplicated() & (digests.iloc[rows] != "")).to_numpy()
        with progress(self.name, int((~twins).sum()), "images") as advance:
            self._compute(container, rows[~twins], advance)
        if twins.any():
            copied = copy_features(root, self.name, Store(root), digests.iloc[rows[twins]])
            self.counts["reused"] += copied
            # What is left are copies of images that failed, and they need their own record.
            self._compute(container, np.intersect1d(lacking(), rows[twins]), lambda _: None)
        del self.extractor, self._extractors[self.name]
        free_device_memory()

    def _compute(
        self, container: Container, rows: np.ndarray, advance: Callable[[int], object]
    ) -> None:
        tokens = Store(self._root).manifest.models[self.name].tokens
        sizes = {name: token.chunk_rows for name, token in tokens.items()}
        if self._spreads(len(rows)):
            self._compute_on_workers(container, rows, sizes, advance)
            return
        processes = decoding_processes(self.extractor.device.type, len(rows))
        with closing(Decoders(processes)) as decoders:
            items = items_of(self._table, rows)
            pipeline = Pipeline(container, self.extractor, decoders)
            pipeline.run(items, self.wanted, self._save, advance, chunk_rows=max(sizes.values()))

    def _save(self, finished: Finished) -> None:
        if items := [*finished.items, *finished.failed]:
            with self._committing(items) as (change, outcomes):
                outcomes += [
                    store_planes(finished, self.name, self.layers, self.dtype, change.fill)
                ]

    def _compute_on_workers(
        self,
        container: Container,
        rows: np.ndarray,
        sizes: dict[str, int],
        advance: Callable[[int], object],
    ) -> None:
        count, assignment = max(1, self._workers.count), self._assignment(container, self.wanted)
        portions = Portions(rows, max(sizes.values()), count)
        tasks = (list(items_of(self._table, portion)) for portion in portions)
        with inbox(self._root, self.name) as folder:
            each = len(rows) // count
            task = WriteChunks(assignment, self._sample, self.name, self.dtype, sizes, folder, each)
            for items, delivery in self._workers.map(task, tasks):
                with self._committing(items) as (change, outcomes):
                    for piece in delivery.pieces:
                        adopt(change, piece)
                        piece.file.unlink(missing_ok=True)
                    outcomes += delivery.outcomes
                portions.learn(len(items), delivery.seconds)
                advance(len(items))

    @contextmanager
    def _committing(self, items: list[Item]) -> Iterator[tuple[Transaction, list[Outcome]]]:
        """A transaction for the items' features, and a list for what became of them."""
        outcomes: list[Outcome] = []
        with transaction(self._root) as change:
            change.expect([item.row for item in items], [item.digest for item in items])
            yield change, outcomes
            for rows, failed in outcomes:
                change.forgive(self.name, rows)
                change.manifest.models[self.name].failed |= {
                    str(row): reason for row, reason in failed.items()
                }
        self.counts["extracted"] += sum(len(outcome.rows) for outcome in outcomes)

    def report(self, store: Store, listed: np.ndarray) -> dict[str, int]:
        """Name the rows that failed or are still to do; fail if the source gave no features."""
        model, done = store.manifest.models[self.name], store.done(self.name)
        paths = store.row_table["path"] if model.failed else pd.Series()
        reasons = some(f"{paths.iat[int(row)]} ({why})" for row, why in model.failed.items())
        if not done[listed].any():
            raise FeatstoreError(f"{self.name} gave features for none of the images: {reasons}.")
        if model.failed:
            notice(
                f"{self.name} has no features for {counted(len(model.failed), 'image')}: {reasons}."
            )
        if waiting := int((~done).sum()) - len(model.failed):
            notice(
                f"{self.name} still lacks {counted(waiting, 'row')} that this source does not "
                "list. Run `featstore extract` on their images."
            )
        return {"rows": len(store), "done": int(done.sum()), "failed": len(model.failed)}
