"""Language models from GGUF files and Hugging Face folders. This needs the `llm` extra."""

from importlib.util import find_spec

from qnn.errors import UnsupportedError

if missing := [name for name in ("gguf", "huggingface_hub", "jinja2") if not find_spec(name)]:
    raise UnsupportedError(
        f"language models need {', '.join(missing)}; install qnn with its llm extra, "
        "as in: pip install '.[llm]'"
    )

from qnn.llm.generation import Generation
from qnn.llm.model import LanguageModel, load
from qnn.llm.quantization.comparison import Comparison, compare
from qnn.llm.quantization.conversion import quantize
from qnn.llm.session import Session

__all__ = ["Comparison", "Generation", "LanguageModel", "Session", "compare", "load", "quantize"]
