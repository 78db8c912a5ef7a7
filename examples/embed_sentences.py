"""Embed sentences with MiniLM, and print how alike each is to the first.

pip install huggingface_hub "tokenizers>=1"
python examples/embed_sentences.py ["A sentence." "Another one." ...]
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import qnn

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "A kitten naps on the couch."]


class Embedder:
    def __init__(self, file: str = "onnx/model.onnx") -> None:
        """`onnx/model_quantized.onnx` is the int8 model."""
        self.model = qnn.compile(hf_hub_download(REPOSITORY, file))
        vocabulary = hf_hub_download(REPOSITORY, "tokenizer.json")
        self.tokenizer = Tokenizer.from_file(vocabulary).compile()

    def __call__(self, sentences: list[str]) -> np.ndarray:
        """One unit vector for each sentence: the mean over its tokens."""
        # Each new shape is compiled once, so rounding the length up saves compiles.
        batch = self.tokenizer.encode_batch(sentences, padding=Padding(pad_to_multiple_of=16))
        ids = np.array([each.ids for each in batch])
        mask = np.array([each.attention_mask for each in batch])
        tokens = self.model(ids, mask, np.zeros_like(ids))
        sums = (tokens * mask[..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


if __name__ == "__main__":
    sentences = sys.argv[1:] or SENTENCES
    vectors = Embedder()(sentences)
    for sentence, similarity in zip(sentences, vectors @ vectors[0], strict=True):
        print(f"{similarity:.3f}  {sentence}")
