"""What a study has left to compute, and how long that should take on this machine."""

from collections import Counter
from dataclasses import replace
from time import perf_counter as now
from typing import Any

import numpy as np

from featstore.operations.experiment import Experiment
from featstore.retrieval.ranks import Metrics
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.task import Task
from featstore.store.format import Slot
from featstore.studies.jobs import OfProbes, RawScores
from featstore.studies.plan import StudyJob

_TRIAL_STEPS, _TRIAL_QUERIES, _TRIAL_GALLERY = 8, 1000, 20_000


class Cost:
    """Counts each missing probe and score once, whichever analyses share it.

    Times come from a few steps and queries on random features of the same shape.
    """

    def __init__(self, saved: list[str], device: str | None) -> None:
        self._have, self._device = set(saved), device
        self._seconds: dict[tuple[Any, ...], float] = {}

    def of(self, jobs: list[StudyJob]) -> dict[str, float]:
        total = Counter(dict.fromkeys(["probes", "rankings", "megabytes", "minutes"], 0))
        for job in jobs:
            for slot in job.slots:
                total.update(self._job(job, slot))
        return dict(total)

    def _job(self, job: StudyJob, slot: Slot) -> dict[str, Any]:
        asked = job.experiment if isinstance(job, OfProbes) else job
        scorer, question, task = asked.scorer, asked.question, asked.task
        width = scorer.store.manifest.token(slot).width
        ids = asked.ids(slot) if isinstance(asked, Experiment) else {}
        dims = [dim for dim, name in ids.items() if self._is_new(f"{name}.safetensors")]
        seconds, rankings = 0.0, 0
        if dims and asked.steps and not isinstance(asked, RawScores):
            seconds = asked.steps * self._step(asked, width, dims)
        kind, labels, times, raw = "score", (), 1, True
        if isinstance(job, OfProbes):
            kind, labels, times, raw = job.kind, job.labels, job.rankings, job.with_raw  # type: ignore
        for dim, probe in [(width, None)] * raw + list(ids.items()):
            own = [scorer.inputs(slot, question)] if probe else []
            if self._is_new(scorer.file(kind, slot, question, task, probe, own, labels)[0]):
                rankings += times
                seconds += times * self._ranking(task, dim)
        size = sum(4 * dim * width + 8 * len(task.gallery) for dim in dims)
        cost = {"probes": len(dims), "rankings": rankings}
        return cost | {"megabytes": size / 1e6, "minutes": seconds / 60}

    def _is_new(self, name: str) -> bool:
        new = name not in self._have
        self._have.add(name)
        return new

    def _step(self, experiment: Experiment, width: int, dims: list[int]) -> float:
        from featstore.probes.training import train
        from featstore.runtime.devices import choose_device

        classes = experiment.task.classes[experiment.train]
        key = experiment.question, width, *dims
        if key not in self._seconds:
            features = np.random.default_rng(0).standard_normal((1024, width), np.float32)
            rows, times = np.arange(len(classes)) % 1024, []
            recipe = replace(experiment.recipe, steps=_TRIAL_STEPS)
            arguments = [features], rows, classes, dims, recipe, 0, choose_device(self._device)
            train(*arguments, lambda _: times.append(now()))
            self._seconds[key] = float(np.median(np.diff(times)))
        return self._seconds[key]

    def _ranking(self, task: Task, width: int) -> float:
        n_gallery = min(len(task.gallery), _TRIAL_GALLERY)
        n_queries = min(len(task.queries), _TRIAL_QUERIES, n_gallery)
        n_classes = len(np.unique(task.classes[task.gallery]))
        key = n_queries, n_gallery, n_classes, width
        if key not in self._seconds:
            features = np.random.default_rng(0).standard_normal((n_gallery, width), np.float32)
            rows, started = np.arange(n_gallery), now()
            classes = rows % min(n_classes, n_gallery // 2)
            task_like = Task(classes, rows[:n_queries], rows)
            score_queries(features, task_like, Metrics(), device=self._device)
            self._seconds[key] = (now() - started) / (n_queries * n_gallery)
        return self._seconds[key] * len(task.queries) * len(task.gallery)
