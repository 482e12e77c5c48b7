"""The files of one commit of a repository on the Hugging Face hub."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from portakern._checkpoints import optional_import

INDEX = "model.safetensors.index.json"
WEIGHTS = ("model.safetensors", INDEX)
# A cache that has one of each holds the whole model, whichever program downloaded it.
_PARTS = (("config.json",), WEIGHTS, ("tokenizer_config.json",), ("tokenizer.json",))
# Every repository has it, and only a download of the whole one fetches it.
_OF_A_SNAPSHOT = ".gitattributes"


class Repository:
    """Stays at the commit that the cache has for `revision`, or else at its first download's.

    Attributes:
      not_fetched: the optional files that may exist, but were out of reach.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._client = optional_import("huggingface_hub")
        self.name, self.revision = name, revision
        self._notes: Path | None = None  # of the commit's files that were not found
        found = [self.first_cached(names) for names in _PARTS]
        self._is_whole, self._is_out_of_reach = all(found), False
        self.not_fetched: set[str] = set()

    def first_cached(self, names: Sequence[str]) -> Path | None:
        for name in names:
            if isinstance(found := self._look_up(name), str):
                return self._pinned(found, name)
        return None

    def find(self, name: str) -> Path | None:
        """None only if the hub says, or has said before, that there is no such file."""
        found = self._look_up(name) or self._download(name)
        return self._pinned(found, name) if isinstance(found, str) else None

    def find_optional(self, name: str, beside: Sequence[str], *, is_likely: bool) -> Path | None:
        """As `find`, but one of the files `beside` is not kept from loading if it is cached."""
        if self._look_up(name) is not None or not self.first_cached(beside):
            return self.find(name)
        if self._is_whole and not is_likely:
            return None
        if not self._is_out_of_reach:
            with contextlib.suppress(ConnectionError, PermissionError):
                return self.find(name)
        self._is_out_of_reach = True
        is_absent = self._notes is not None and (self._notes / name).exists()
        if not is_absent and not self.first_cached([_OF_A_SNAPSHOT]):
            self.not_fetched.add(name)
        return None

    def _look_up(self, name: str) -> object:
        """A path, a mark that the file does not exist, or None if the cache cannot tell."""
        return self._client.try_to_load_from_cache(self.name, name, revision=self.revision)

    def _pinned(self, found: str, name: str) -> Path:
        snapshot = Path(found).parents[len(Path(name).parts) - 1]
        self.revision = snapshot.name
        self._notes = snapshot.parent.with_name(".portakern_not_found") / snapshot.name
        return Path(found)

    def _note_absent(self, name: str) -> None:
        """A mirror's answer names no commit, so the client forgets it. Ours serves only offline."""
        if self._notes is not None and self._look_up(name) is None:
            with contextlib.suppress(OSError):  # The cache may be read-only.
                (self._notes / name).parent.mkdir(parents=True, exist_ok=True)
                (self._notes / name).touch()

    def _download(self, name: str) -> str | None:
        errors = self._client.errors
        try:
            return str(self._client.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # The client raises its HTTP library's errors too.
            # It wraps every answer that it did not expect in advice to check the connection.
            is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
            cause = error.__cause__ or error if is_wrapped else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            kind: type[OSError] = OSError
            if status in (401, 403):
                kind = PermissionError
                reason = (
                    f"the hub refused access ({status}). Check the name, and for a gated or "
                    "private model, get access and run `hf auth login`."
                )
            elif isinstance(cause, errors.RevisionNotFoundError):
                kind, reason = FileNotFoundError, f"the hub has no revision {self.revision}."
            elif isinstance(cause, errors.RepositoryNotFoundError):
                kind, reason = FileNotFoundError, "the hub has no such repository."
            elif status == 404:
                self._note_absent(name)
                return None
            elif status is not None:
                reason = f"the hub answered with status {status}. Try again later."
            elif is_wrapped:
                kind, reason = ConnectionError, f"the hub cannot be reached. {cause}"
            else:
                reason = str(error)
            raise kind(
                f"{self.name} is not a folder, and its {name} could not be downloaded: {reason}"
            ) from error
