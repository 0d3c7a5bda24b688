"""Finding a checkpoint, on disk or on the Hugging Face Hub."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from mmref.errors import UserError
from mmref.families import family_of

FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]  # no code, and no pickles


def find_checkpoint(model: str) -> Path:
    """The model's folder. Its config is checked first, so that no weights are downloaded in vain."""
    if (folder := Path(model).expanduser()).is_dir():
        _check_config(folder / "config.json")
        return folder.resolve()
    try:
        _check_config(Path(hf_hub_download(model, "config.json")))
        return Path(snapshot_download(model, allow_patterns=FILES, ignore_patterns=["*/*"]))
    except GatedRepoError:
        raise UserError(f"{model} is gated: accept its terms on huggingface.co, then run `hf auth login`") from None
    except (HFValidationError, HfHubHTTPError, LocalEntryNotFoundError):
        raise UserError(f"{model!r} is neither a folder nor a model that can be had from huggingface.co") from None
    except OSError as error:
        raise UserError(f"cannot download {model}: {error}") from None


def _check_config(path: Path) -> None:
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    family_of(config.get("model_type"))
