"""Uploads an export to the Hugging Face hub."""

import contextlib
import fnmatch
import json
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from mpt.checkpoint.export import ADAPTER_FOLDER
from mpt.checkpoint.model_card import CARD, hub_model
from mpt.config.export import HubConfig
from mpt.errors import UsageError, require
from mpt.files.ownership import MODEL_FILES, Receipt
from mpt.models.peft_format import CONFIG_FILE

_ADAPTER_CONFIG = f"{ADAPTER_FOLDER}/{CONFIG_FILE}"
_STALE_FILES = (*MODEL_FILES, f"{ADAPTER_FOLDER}/*")


class HubRepository:
    """The constructor checks the name and the access, so that a mistake shows before a long export."""

    def __init__(self, config: HubConfig) -> None:
        self._api = HfApi()
        self._name = str(config.repo)
        self._is_private = config.private
        with self._explaining_errors():
            self._api.whoami()
            with contextlib.suppress(RepositoryNotFoundError):
                self._existing_files()

    def push(self, folder: Path) -> str:
        """Uploads the export's own files and its README in one commit. Returns the repository's address."""
        names = {*Receipt.read(folder).files, *([CARD] if (folder / CARD).is_file() else [])}
        with self._explaining_errors():
            address = self._api.create_repo(self._name, private=self._is_private, exist_ok=True)
            # A loader would take an earlier model's files for a part of this one.
            stale = [name for name in self._existing_files() if name not in names and _is_model_file(name)]
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in stale),
                *(CommitOperationAdd(name, _content(folder, name)) for name in sorted(names)),
            ]
            self._api.create_commit(self._name, operations, commit_message="Upload the model with mpt export")
        return str(address)

    def _existing_files(self) -> list[str]:
        """Creating a repository that exists leaves it public, so that is checked here."""
        info = self._api.model_info(self._name)
        require(
            info.private or not self._is_private,
            f"hub.repo={self._name} exists and is public. Choose another name, or set hub.private=false to publish.",
        )
        return [file.rfilename for file in info.siblings or ()]

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            # A failed connection raises the types of whichever HTTP library this release of the client uses.
            is_network = type(error).__module__.startswith(("httpx", "httpcore"))
            if not (is_network or isinstance(error, HfHubHTTPError | OSError | ValueError)):
                raise
            advice = "Check the name and the connection, and log in with `hf auth login` and a token that may write."
            raise UsageError(f"Cannot push to hub.repo={self._name}: {error} {advice}") from None


def _is_model_file(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _STALE_FILES)


def _content(folder: Path, name: str) -> Path | bytes:
    """An adapter names its base model, and that name is left out if it is a path on this machine."""
    if name != _ADAPTER_CONFIG:
        return folder / name
    fields = json.loads((folder / name).read_bytes())
    fields["base_model_name_or_path"] = hub_model(fields["base_model_name_or_path"])
    return json.dumps(fields, indent=2).encode()
