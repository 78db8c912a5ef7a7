"""SentencePiece's BPE, which has a score for each token where other BPEs list their merges."""

from qnn.frontend.gguf import Metadata
from qnn.llm.text.merging import merged

_SPACE = "▁"


class SentencePieces:
    adds_bos = True

    def __init__(self, metadata: Metadata, ids: dict[str, int], count: int) -> None:
        self.adds_space = metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
        self._ids = ids
        self._scores = metadata.numbers("tokenizer.ggml.scores", count, 0).tolist()
        unknown = metadata.get("tokenizer.ggml.unknown_token_id", int, 0) % count
        self._byte_ids = [ids.get(f"<0x{byte:02X}>", unknown) for byte in range(256)]

    def encode(self, text: str) -> list[int]:
        tokens = []
        for piece in merged((" " * self.adds_space + text).replace(" ", _SPACE), self._rank):
            known = piece in self._ids
            tokens += [self._ids[piece]] if known else [self._byte_ids[b] for b in piece.encode()]
        return tokens

    def bytes_of(self, token: str) -> bytes:
        return token.replace(_SPACE, " ").encode(errors="replace")

    def _rank(self, left: str, right: str) -> float | None:
        index = self._ids.get(left + right)
        return None if index is None else -self._scores[index]
