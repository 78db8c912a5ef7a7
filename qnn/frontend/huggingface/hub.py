"""Fetches the files of a model from the Hugging Face Hub, through its client's cache."""

import contextlib
from pathlib import Path

from qnn.errors import ModelError, QnnError
from qnn.frontend.gguf.architecture import require_architecture
from qnn.frontend.huggingface import safetensors
from qnn.frontend.huggingface.documents import read_document

_OPTIONAL = (
    *("tokenizer.json", "tokenizer_config.json", "generation_config.json"),
    *("chat_template.jinja", safetensors.SINGLE),
)


def download(repository: str) -> Path:
    """Return the folder that holds the model. Its weights are fetched only if qnn can run it."""
    from huggingface_hub import errors, hf_hub_download

    try:
        folder = Path(hf_hub_download(repository, "config.json")).parent
        require_architecture(read_document(folder / "config.json").get("model_type", str))
        for name in _OPTIONAL:
            with contextlib.suppress(errors.EntryNotFoundError):
                hf_hub_download(repository, name, revision=folder.name)
        if not (folder / safetensors.SINGLE).exists():
            hf_hub_download(repository, safetensors.INDEX, revision=folder.name)
            for name in safetensors.file_names(folder):
                hf_hub_download(repository, name, revision=folder.name)
    except QnnError:
        raise
    except Exception as error:  # the client passes on those of its HTTP library
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"there is no such file or folder, and the Hub says: {reason}") from None
    return folder
