"""A dataset's directory of plans, splits and caches."""

from dataclasses import dataclass
from pathlib import Path

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.paths import get_preprocessed_root, get_raw_root
from cvunet.core.plans import Plans
from cvunet.core.storage import compute_digest, compute_file_digest, write_bytes, write_text
from cvunet.datasets.dataset import DatasetName, RawDataset, open_dataset
from cvunet.datasets.manifest import Claim, claim_outputs


@dataclass(frozen=True)
class Workspace:
    """A raw dataset with its directory under `cvunet_preprocessed`."""

    dataset: RawDataset
    directory: Path

    @classmethod
    def open(cls, dataset: DatasetName, *, check_contents: bool = False) -> "Workspace":
        """Open `dataset`. `check_contents` is passed to `open_dataset`."""
        raw_dataset = open_dataset(dataset, check_contents=check_contents)
        workspace = cls(raw_dataset, get_preprocessed_root().resolve() / raw_dataset.name)
        workspace._check_name_collision()
        return workspace

    def _check_name_collision(self) -> None:
        """Raise `CVUNetError` if the directory belongs to another dataset of the same name.

        For a dataset in the raw directory, source.txt contains its name, so that the directories
        can be moved. Otherwise it contains digests of the path, which may identify a patient, and
        of the file sizes and modification times, which a move preserves.
        """
        source_path, raw_directory = self.directory / "source.txt", self.dataset.directory
        digests = [compute_digest(str(raw_directory.resolve())), self._compute_state_digest()]
        is_in_raw_root = raw_directory.parent.resolve() == get_raw_root().resolve()
        source = raw_directory.name if is_in_raw_root else ":".join(["digests", *digests])
        stored = source_path.read_text("utf-8") if source_path.is_file() else source
        if stored.startswith("digests:"):
            is_collision = set(digests).isdisjoint(stored.split(":"))
        else:
            other = get_raw_root() / stored
            is_collision = (other / "dataset.json").is_file() and not other.samefile(raw_directory)
        if is_collision:
            raise CVUNetError(
                f"{self.directory} belongs to another dataset of the same name. Rename one, or, "
                f"if this dataset is a copy or a replacement of the other, delete {source_path}."
            )
        if source != stored or not source_path.is_file():
            write_text(source_path, source)

    def _compute_state_digest(self) -> str:
        states = {case.name: case.images[0].stat() for case in self.dataset.listed_training}
        summary = [(name, state.st_size, int(state.st_mtime)) for name, state in states.items()]
        return compute_digest(summary)

    def get_plans_path(self, name: str) -> Path:
        """Resolve `name`: a path to a .json file, or a name in the workspace directory."""
        if name.endswith(".json") and Path(name).is_file():
            return Path(name)
        return self.directory / f"{get_plans_name(name)}.json"

    def load_plans(self, name: str) -> Plans:
        """Load the plans `name`. Raise `CVUNetError` if they are missing or for other labels."""
        path = self.get_plans_path(name)
        if not path.is_file():
            known = {file.stem for file in self.directory.glob("*.json")}
            others = ", ".join(sorted(known - {"fingerprint", "splits_final"})) or "none"
            raise CVUNetError(
                f"There are no plans at {path} (plans there: {others}). Run "
                f"cvunet_plan_and_preprocess -d {self.dataset.name} first."
            )
        plans = Plans.load(path)
        if (plans.channels, plans.labels) != (self.dataset.channels, self.dataset.labels):
            raise CVUNetError(
                f"{path} was made for other channels or labels than dataset.json lists now. Run "
                f"cvunet_plan_and_preprocess -d {self.dataset.name} --overwrite."
            )
        return plans

    def save_plans(self, name: str, plans: Plans, *, overwrite: bool = False) -> bool:
        """Write `plans` and return True, unless that would replace an edited file.

        With `overwrite`, an edited file is replaced too, and a copy is kept in earlier_plans.
        """
        path = self.get_plans_path(name)
        claim = Claim([path.name], get_plans_name(name))
        with claim_outputs(self.directory, "plans", [claim], overwrite=True) as outputs:
            plans.save(outputs.staging / path.name)
            digest = compute_file_digest(path) if path.is_file() else None
            if digest not in (None, compute_file_digest(outputs.staging / path.name)):
                if not (overwrite or outputs.is_unmodified(path.name)):
                    return False
                backup = self.directory / "earlier_plans" / f"{path.stem}-{digest}.json"
                write_bytes(backup, path.read_bytes())
                log.info("The plans have changed. The previous file is saved as %s", backup)
            outputs.commit(claim)
        return True


def get_plans_name(name: str) -> str:
    """Return `name` without its directory and .json extension."""
    return Path(name).name.removesuffix(".json")
