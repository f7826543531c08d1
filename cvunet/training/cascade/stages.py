"""Resumable training of a cascade in one budget: screening, mining, localization and the cutoff."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from cvunet.core.console import create_progress_bar, log
from cvunet.core.plans import Configuration
from cvunet.core.storage import read_json, write_json
from cvunet.dataloading.candidate_cache import CandidateCase, log_candidate_recall
from cvunet.dataloading.voi_sampling import VoiSampler, is_far_from_lesions
from cvunet.evaluation.matching import CaseOutcome, LabelRoles, drop_unlabeled_findings, match_case
from cvunet.inference.detection.detector import CascadeDetector
from cvunet.inference.detection.screening import screen_centers
from cvunet.inference.model_directory import get_checkpoint_path
from cvunet.io.findings import DetectionResult
from cvunet.io.label_maps import read_labels
from cvunet.networks.cascade import CascadeNetwork
from cvunet.runtime.checkpoints import extract_network_weights, read_tensors
from cvunet.training.cascade.cutoff import choose_cutoff
from cvunet.training.cascade.voi_task import VoiTask
from cvunet.training.loop import LoopSettings, TrainingLoop
from cvunet.training.run import RunContext
from cvunet.training.run_directory import read_last_state
from cvunet.training.state import RunState, find_resumable_checkpoint, save_checkpoint

# Fractions of the fold's time budget.
MAX_MINING_FRACTION, MIN_LOCALIZATION_FRACTION = 0.06, 0.2
# Mining keeps more VOIs per scan than prediction, to prevent overfitting to a few.
MAX_MINED_COUNT, MIN_MINED_SCORE = 300, 0.002
FALSE_POSITIVE_MARGIN_MM = 3.0
REPORT_SECONDS = 4.0
SCREENED_FILE = "screened.json"


class CascadeTraining:
    """The training of one fold of a cascade. Every rank runs it."""

    def __init__(
        self,
        run: RunContext,
        network: CascadeNetwork,
        training: Sequence[CandidateCase],
        validation: Sequence[CandidateCase],
    ) -> None:
        self._run, self._distributed, self._network = run, run.distributed, network
        self._training, self._validation = training, validation
        self._trainer = run.description.make_trainer()
        self._configuration = self._trainer.configuration
        assert self._configuration.cascade
        self._cascade = self._configuration.cascade

    def run(self, write_report: Callable[[dict[str, DetectionResult]], None]) -> None:
        """Train both stages and set the cutoff. `write_report` receives the findings by case."""
        run, network, cascade, state = self._run, self._network, self._cascade, self._run.state
        log_candidate_recall([*self._training, *self._validation])
        jitters = cascade.jitter_voxels or (None, None)
        screening = self._configuration.copy_with(**cascade.screening.get_stage_settings())
        has_ignored = run.description.labels.ignore_value is not None
        make_sampler = partial(VoiSampler, self._training, has_ignored=has_ignored)
        sampler = make_sampler(screening, jitters[0], (state.seed, 0))
        # The initial weights are saved as "latest", since they may be pretrained.
        if latest := find_resumable_checkpoint(run.directory):
            _load_weights(network, latest)
        network.cutoff.fill_(np.nan)
        self._distributed.barrier()
        self._save_checkpoint("latest")

        minutes = state.minutes and state.minutes * cascade.screening.time_share
        first = self._train_stage("screening", screening, sampler, minutes, run.start_time)
        mined, elapsed_seconds = self._ensure_mined_centers(first.seconds)

        start_time = time.monotonic()
        if shares_weights := cascade.screening.network == "dense":
            network.localisation.load_state_dict(network.screening.state_dict())
        hard_negatives = {}
        for case in self._training:
            if len(centers := mined.get(name := case.cached.case.name, np.zeros(0))):
                is_far = [
                    is_far_from_lesions(case, row, FALSE_POSITIVE_MARGIN_MM) for row in centers
                ]
                hard_negatives[name] = centers[is_far]
        sampler = make_sampler(self._configuration, jitters[1], (state.seed, 1), hard_negatives)
        minutes = state.minutes and max(
            state.minutes - (elapsed_seconds + self._estimate_validation_seconds()) / 60,
            MIN_LOCALIZATION_FRACTION * state.minutes,
        )
        second = self._train_stage(
            "localisation", self._configuration, sampler, minutes, start_time
        )

        start_time = time.monotonic()
        if shares_weights:
            # The first stage was trained without mined negatives, and ranks many lesions too low.
            network.screening.load_state_dict(network.localisation.state_dict())
        cutoff, results = self._tune_cutoff()
        network.cutoff.fill_(cutoff)
        state.step = first.step + second.step
        state.seconds = elapsed_seconds + second.seconds + time.monotonic() - start_time
        if self._distributed.is_main_process and results:
            write_report(results)
        self._save_checkpoint("final")

    def _save_checkpoint(self, checkpoint: str) -> None:
        if self._distributed.is_main_process:
            path = get_checkpoint_path(self._run.directory, checkpoint)
            save_checkpoint(path, self._run.state, self._network)

    def _train_stage(
        self,
        stage: str,
        configuration: Configuration,
        sampler: VoiSampler,
        minutes: float | None,
        start_time: float,
    ) -> RunState:
        """Train the submodule `stage` unless finished, and load its final weights on every rank."""
        run, distributed, directory = self._run, self._distributed, self._run.directory / stage
        network = self._network.get_submodule(stage)
        trainer = replace(self._trainer, configuration=configuration)
        settings = LoopSettings.from_trainer(trainer, len(self._training), distributed, run.workers)
        epoch_ratio = configuration.schedule.epochs / self._configuration.schedule.epochs
        state = read_last_state(directory) or RunState(
            seed=run.state.seed,
            epochs=run.state.epochs and max(round(run.state.epochs * epoch_ratio), 1),
            minutes=minutes,
            batch_size=settings.batch_size,
            data_digest=run.state.data_digest,
        )
        final_path = get_checkpoint_path(directory, "final")
        if not all(distributed.all_gather(final_path.is_file())):
            log.info("Stage: %s, %d VOIs per step.", stage, settings.batch_size)
            task = VoiTask(network, sampler, configuration.loss, distributed)
            loop = TrainingLoop(task, settings, state, directory, run.device_context, distributed)
            loop.run(start_time)
            distributed.barrier()
        _load_weights(network, final_path)
        return state

    def _ensure_mined_centers(self, elapsed_seconds: float) -> tuple[dict[str, np.ndarray], float]:
        """Return the stored or newly mined VOI centers by case, and the seconds spent so far."""
        path, start_time = self._run.directory / "screening" / SCREENED_FILE, time.monotonic()
        if not all(self._distributed.all_gather(path.is_file())):
            centers = self._gather_dicts(self._mine_centers())
            if self._distributed.is_main_process:
                seconds = elapsed_seconds + time.monotonic() - start_time
                write_json(path, {"seconds": seconds, "kept": centers})
            self._distributed.barrier()
        stored = read_json(path)
        mined = {name: np.array(rows, int).reshape(-1, 3) for name, rows in stored["kept"].items()}
        return mined, stored["seconds"]

    def _mine_centers(self) -> dict[str, list[list[int]]]:
        """Screen this rank's training cases at a low threshold, until the time limit."""
        if not self._configuration.sampling.lookalike_share:
            return {}
        settings = self._cascade.screening.copy_with(
            most_kept=MAX_MINED_COUNT, cutoff=MIN_MINED_SCORE
        )
        screener, size = self._make_detector().screener, np.array(self._configuration.patch_size)
        deadline = time.monotonic() + MAX_MINING_FRACTION * 60 * (self._run.state.minutes or np.inf)
        cases, mined = self._shard_cases(_interleave_patients(self._training)), {}
        for case in create_progress_bar(cases, "Hard negatives", unit="case"):
            if time.monotonic() < deadline:
                image = case.cached.load_preprocessed().image
                centers = screen_centers(screener, image, case.centers, size, settings)
                mined[case.cached.case.name] = centers.tolist()
        return mined

    def _shard_cases(self, cases: Sequence[CandidateCase]) -> Sequence[CandidateCase]:
        return cases[self._distributed.rank :: self._distributed.size]

    def _gather_dicts[Value](self, local: dict[str, Value]) -> dict[str, Value]:
        shards = self._distributed.all_gather(local)
        return {key: value for shard in shards for key, value in shard.items()}

    def _make_detector(self) -> CascadeDetector:
        """Return a detector with the current weights that reports every candidate."""
        return CascadeDetector([self._network], self._trainer, self._run.device_context, cutoff=0)

    def _estimate_validation_seconds(self) -> float:
        """Estimate the validation time by timing the case with the most candidates."""
        cases, start_time = self._shard_cases(self._validation), time.monotonic()
        if cases:
            self._evaluate_case(max(cases, key=lambda case: len(case.centers)))
        seconds = (time.monotonic() - start_time) * len(cases)
        return self._distributed.all_reduce_max(seconds) + REPORT_SECONDS

    def _evaluate_case(self, case: CandidateCase) -> tuple[DetectionResult, CaseOutcome]:
        """Detect exactly as prediction does, and match the candidates with the reference."""
        label_path, prepared = case.cached.case.label, case.cached.load_preprocessed()
        assert label_path
        result = self._make_detector().detect(prepared, case.centers)
        labels = self._run.description.labels
        reference = read_labels(label_path, labels, prepared.source_grid)
        roles = LabelRoles.from_labels(labels, labels.expand_values(self._cascade.labels))
        scored = drop_unlabeled_findings(result, reference, roles.unlabeled)
        lesions, treated = roles.find_lesions(reference), roles.find_treated_lesions(reference)
        return result, match_case(scored, lesions, ignored=treated)

    def _tune_cutoff(self) -> tuple[float, dict[str, DetectionResult]]:
        """Return the cutoff, and the findings of each validation case that has a vessel tree."""
        cases = self._shard_cases([case for case in self._validation if len(case.tree)])
        local = {case.cached.case.name: self._evaluate_case(case) for case in cases}
        evaluations = self._gather_dicts(local)
        if (cutoff := self._cascade.cutoff) is None:
            outcomes = [outcome for _, outcome in evaluations.values()]
            if not any(outcome.lesions for outcome in outcomes):
                log.warning("No validation case has an aneurysm, so the cutoff cannot be tuned.")
            cutoff = choose_cutoff(outcomes)
        log.info("Cutoff: %.3f", cutoff)
        return cutoff, {
            name: DetectionResult.from_candidates(result.findings, cutoff, result.searched)
            for name, (result, _) in evaluations.items()
        }


def _load_weights(network: nn.Module, path: Path) -> None:
    network.load_state_dict(extract_network_weights(read_tensors(path)[0]))


def _interleave_patients(cases: Sequence[CandidateCase]) -> list[CandidateCase]:
    """Order each patient's first scan before all second scans, so a timeout omits few patients."""
    scan_counts, scan_indices = Counter[str](), {}
    for case in cases:
        scan_counts[case.cached.case.patient] += 1
        scan_indices[case] = scan_counts[case.cached.case.patient]
    return sorted(cases, key=scan_indices.__getitem__)
