"""`qnn.llm.quantize`."""

import collections
import math
from collections.abc import Iterator, Mapping

import numpy as np
from gguf.constants import GGML_QUANT_VERSION, LlamaFileType
from tqdm import tqdm

from qnn import files
from qnn.dtypes import Array
from qnn.errors import InputError
from qnn.export.gguf import write_gguf
from qnn.frontend.gguf import Checkpoint
from qnn.frontend.gguf.architecture import Architecture
from qnn.llm.quantization.calibration import Calibration
from qnn.llm.quantization.formats import FORMATS, tensor_types
from qnn.llm.quantization.rounding import finite, rounded
from qnn.llm.sources import naming, read_checkpoint
from qnn.llm.text.tokenizer import Tokenizer

_SEQUENCE_LENGTH = 512
_MOST_SEQUENCES = 64
#: Fewer tokens than this would make the rounding worse than it is without any.
_LEAST_TOKENS = 32
#: So many weights are rounded at a time, to stay in the CPU's cache.
_SLAB = 2**17


def quantize(
    source: files.PathLike,
    output: files.PathLike,
    format: str = "q4_0",
    text: str | None = None,
    *,
    progress: bool = False,
) -> dict[str, int]:
    """Write a model as a GGUF file in the format "q8_0", "q4_0" or "q4_k_m".

    With a `text`, weights are rounded so as to keep the model's results on it close. The result
    is the number of tensors of each type.
    """
    if not isinstance(format, str) or format.lower() not in FORMATS:
        raise InputError(f"the format is {format!r}; expected one of {', '.join(FORMATS)}")
    files.require_folder_of(output)
    checkpoint = read_checkpoint(source)
    with naming(source):
        sizes = Architecture.of(checkpoint)
        kinds = tensor_types(checkpoint, sizes.layers, format.lower())
        calibration = None
        if text is not None:
            calibration = Calibration(checkpoint, sizes, kinds, _sequences(checkpoint, sizes, text))
        metadata = {
            **checkpoint.metadata.entries,
            "general.file_type": np.uint32(LlamaFileType[f"MOSTLY_{format.upper()}"]),
            "general.quantization_version": np.uint32(GGML_QUANT_VERSION),
        }
        listing = {name: (kind, checkpoint.tensors[name].shape) for name, kind in kinds.items()}
        contents = _contents(checkpoint, sizes, kinds, calibration)
        shown = tqdm(contents, total=len(kinds), unit="tensor", disable=None if progress else True)
        write_gguf(output, metadata, listing, shown)
    return dict(collections.Counter(kinds.values()).most_common())


def _sequences(checkpoint: Checkpoint, sizes: Architecture, text: str) -> Array:
    """Runs of tokens of one length, spread evenly over the text."""
    tokenizer = Tokenizer(checkpoint.metadata, sizes.vocabulary)
    tokens = tokenizer.encode(text)
    if len(tokens) < _LEAST_TOKENS:
        raise InputError(f"the text has {len(tokens)} tokens; expected thousands")
    length = min(_SEQUENCE_LENGTH - len(tokenizer.opening), sizes.context, len(tokens))
    count = min(round(len(tokens) / length), _MOST_SEQUENCES)
    starts = np.linspace(0, len(tokens) - length, count).astype(int)
    return np.array([tokenizer.opening + tokens[start : start + length] for start in starts])


def _contents(
    checkpoint: Checkpoint,
    sizes: Architecture,
    kinds: Mapping[str, str],
    calibration: Calibration | None,
) -> Iterator[tuple[str, Array]]:
    pending = dict(checkpoint.tensors)
    for index in range(sizes.layers):
        for name, data in calibration.layer(index) if calibration else ():
            del pending[name]
            yield name, data
    for name, tensor in pending.items():
        rows, step = math.prod(tensor.shape[:-1]), max(_SLAB // tensor.shape[-1], 1)
        slabs = (finite(name, tensor.real(slice(at, at + step))) for at in range(0, rows, step))
        if tensor.kind == kinds[name]:
            yield name, tensor.bytes()
        else:
            yield name, np.concatenate([rounded(kinds[name], slab) for slab in slabs])
