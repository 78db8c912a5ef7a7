"""Real and worst-case inputs for any model, since a guarded product's time depends on its data.

An input that looks like an image gets a photo, and `input_ids` a passage. Others stay random.
"""

import io
from pathlib import Path

import attrs
import numpy as np

KINDS = ("real", "random", "worst")
START, END = 101, 102
#: Far enough into a book to be past its title.
_FIRST_TOKEN = 1000
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def tokens_of(tokenizer, text):
    from tokenizers import Tokenizer

    lines = Tokenizer.from_file(str(tokenizer)).compile().encode_batch(text.read_text().split("\n"))
    return [token for line in lines for token in line.ids if token not in (0, START, END)]


@attrs.frozen
class Sources:
    #: An image file, or an .npz of JPEG files, end to end in `jpeg` at their `offsets`.
    photos: Path | None = None
    #: A BERT vocabulary's tokenizer.json, and a text.
    text: tuple[Path, Path] | None = None

    def real(self, feeds):
        """The feeds with real data where there is some for them, and None if there is none."""
        found = {name: self._real(name, like) for name, like in feeds.items()}
        if all(each is None for each in found.values()):
            return None
        if "token_type_ids" in feeds:
            found["token_type_ids"] = np.zeros_like(feeds["token_type_ids"])
        return feeds | {name: each for name, each in found.items() if each is not None}

    def _real(self, name, like):
        if name == "input_ids" and self.text:
            tokens = tokens_of(*self.text)[_FIRST_TOKEN:]
            passages = np.resize(tokens, like.shape).astype(like.dtype)
            passages[..., 0], passages[..., -1] = START, END
            return passages
        if self.photos and like.ndim == 4 and 3 in (like.shape[1], like.shape[3]):
            return np.stack([self._photo(at, each) for at, each in enumerate(like)])
        return None

    def _photo(self, index, like):
        from PIL import Image

        source = self.photos
        if source.suffix == ".npz":
            with np.load(source) as data:
                files = np.split(data["jpeg"], data["offsets"][1:-1])
            source = io.BytesIO(files[(len(files) // 4 + index) % len(files)].tobytes())
        planar = like.shape[-1] != 3
        height, width = like.shape[1:] if planar else like.shape[:2]
        x = np.asarray(Image.open(source).convert("RGB").resize((width, height)), np.float32)
        if like.dtype.kind == "f":
            # What PyTorch's models expect, and most of TensorFlow's.
            x = (x / 255 - _IMAGENET_MEAN) / _IMAGENET_STD if planar else x / 127.5 - 1
        elif like.dtype.kind == "i":
            x -= 128
        return np.ascontiguousarray(x.transpose(2, 0, 1) if planar else x, like.dtype)


def add_sources(parser):
    add = parser.add_argument
    add("--photos", type=Path, metavar="IMAGE", help="an image file, or an .npz of JPEG files")
    add("--text", nargs=2, type=Path, metavar=("TOKENIZER.json", "TEXT"), help="for BERT models")


def worst(feeds):
    """Noise at the two ends of each input's range, which drives activations far from zero.

    Indices and masks stay as they are, and None is returned if there is nothing else.
    """
    random, found = np.random.default_rng(0), {}
    for name, like in feeds.items():
        if like.dtype.kind == "f":
            found[name] = random.choice([-8, 8], like.shape).astype(like.dtype)
        elif like.dtype.kind in "iu" and like.dtype.itemsize <= 2:
            limits = np.iinfo(like.dtype)
            found[name] = random.choice([limits.min, limits.max], like.shape).astype(like.dtype)
    return feeds | found if found else None
