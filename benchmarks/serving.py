"""Serve requests of ever new sizes on one thread, beside ONNX Runtime.

    python -m benchmarks.serving FOLDER... [--only NAME...] [--requests N] [--cpu-time]

The folders hold the files that `SUITES` names, and any that they lack is left out. Each engine gets
one first call, from an empty cache, and then the two take turns on each request. A ratio above 1
means that qnn is faster. "Binaries" counts what qnn compiled. Speech needs espeak-ng, and
Kokoro fetches its table of phonemes from the Hugging Face Hub.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import qnn
from benchmarks.support import speech
from qnn.cli.output import table

SENTENCE = (
    "The weather was cold this morning, so we stayed at home and read a book about the history of "
    "music. In the afternoon the sun came out, and the children went to play in the garden."
)
#: Whisper's tokens for the start, English, transcription and no timestamps, and for the end.
PROMPT, END = (50258, 50259, 50359, 50363), 50257
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
ENGINES = ("qnn", "onnxruntime")


def session(path, **config):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for key, value in config.items():
        options.add_session_config_entry(f"session.{key}", value)
    return onnxruntime.InferenceSession(path, options)


class Pair:
    """One file in both engines, and the time of every call to each."""

    def __init__(self, path, clock):
        self.path, self._clock = path, clock
        self.model, self._session = qnn.compile(path, threads=1), session(path)
        self.times = {engine: [] for engine in ENGINES}
        self._binaries = set()

    def run(self, engine, feeds):
        start = self._clock()
        if engine == "qnn":
            outputs = list(self.model.run(feeds).values())
        else:
            outputs = self._session.run(None, feeds)
        self.times[engine].append(self._clock() - start)
        if engine == "qnn":
            self._binaries.add(self.model._dispatcher.latest().executable.binary)
        return outputs

    def both(self, feeds):
        """The first output of each."""
        return [self.run(engine, feeds)[0] for engine in ENGINES]

    def row(self, note):
        ours, theirs = (np.array(self.times[engine][1:]) * 1e3 for engine in ENGINES)
        figures = (np.sum, np.median, lambda times: np.percentile(times, 99))
        cells = [f"{figure(ours):.5g} / {figure(theirs):.5g}" for figure in figures]
        first, ratio = f"{self.times['qnn'][0]:.1f}", f"{theirs.sum() / ours.sum():.2f}"
        return [
            self.path.stem,
            str(len(ours)),
            *cells,
            ratio,
            first,
            str(len(self._binaries)),
            note,
        ]


def decibels(ours, theirs):
    if ours.shape != theirs.shape:
        return -np.inf
    error = np.sum(np.square(ours - theirs, dtype=np.float64))
    return 10 * np.log10(np.sum(np.square(theirs, dtype=np.float64)) / max(error, 1e-30))


def text(pair, args):
    rng, found = np.random.default_rng(0), []
    # By default, ONNX Runtime's 8-bit sums saturate on CPUs without VNNI.
    unsaturated = session(pair.path, x64quantprecision="1")
    for request in range(args.requests + 1):
        shape = (rng.integers(1, 5), rng.integers(3, 257))
        given = {
            "input_ids": rng.integers(1000, 20_000, shape),
            "attention_mask": np.ones(shape, np.int64),
            "token_type_ids": np.zeros(shape, np.int64),
        }
        feeds = {value.name: given[value.name] for value in pair.model.inputs}
        ours, _ = pair.both(feeds)
        if request % 20 == 0:
            found.append((ours, unsaturated.run(None, feeds)[0]))
    cached = sum(each.stat().st_size for each in args.cache.rglob("*") if each.is_file())
    closeness = decibels(*map(np.concatenate, zip(*found, strict=True)))
    return f"{closeness:.0f} dB; the cache is {cached / pair.path.stat().st_size:.2f} of the file"


def whisper(pair, args):
    encoder = pair.path.with_name("whisper_encoder_float.onnx")
    mel = {"mel": speech.log_mel(speech.spoken(SENTENCE))}
    crossed = {
        "qnn": list(qnn.compile(encoder, threads=1).run(mel).values()),
        "onnxruntime": session(encoder).run(None, mel),
    }
    caches = dict.fromkeys(ENGINES, (np.zeros((1, 6, 0, 64), np.float32),) * 8)
    transcripts = {engine: list(PROMPT) for engine in ENGINES}
    for position in range(448):
        going = [engine for engine in ENGINES if transcripts[engine][-1] != END]
        for engine in going:
            tokens = transcripts[engine]
            feeds = {"token": np.array([[tokens[position]]]), "position": np.array([position])}
            feeds |= {f"past{at}": each for at, each in enumerate(caches[engine])}
            feeds |= {f"cross{at}": each for at, each in enumerate(crossed[engine])}
            logits, *caches[engine] = pair.run(engine, feeds)
            if position == len(tokens) - 1:
                tokens.append(int(logits.argmax()))
    ours, theirs = transcripts.values()
    return f"{len(ours)} tokens, {'the same' if ours == theirs else 'which differ'}"


def wav2vec2(pair, args):
    clip, worst = speech.spoken(SENTENCE), np.inf
    for length in (16_000, 400, 719, 720, 5001, 33_333, 64_000, len(clip)):
        worst = min(worst, decibels(*pair.both({"audio": clip[None, :length]})))
    return f"400 to {len(clip):,} samples; {worst:.0f} dB at worst"


def piper(pair, args):
    rng, worst = np.random.default_rng(0), np.inf
    for length in (60, 5, 20, 47, 80, 121, 33):
        feeds = {"input": rng.integers(1, 100, (1, length)), "input_lengths": np.array([length])}
        worst = min(worst, decibels(*pair.both(feeds | {"scales": np.float32([0, 1, 0])})))
    return f"without noise; {worst:.0f} dB at worst"


def kokoro(pair, args):
    vocabulary = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text())
    ids = vocabulary["model"]["vocab"]
    worst, no_voice = np.inf, np.zeros((1, 256), np.float32)
    for words in ("Good morning", "Hello", "The sun came out", "We stayed at home and read a book"):
        tokens = [0, *(ids[sound] for sound in speech.phonemes(words) if sound in ids), 0]
        feeds = {"input_ids": np.array([tokens]), "style": no_voice}
        ours, theirs = pair.both(feeds | {"speed": np.float32([1])})
        worst = min(worst, decibels(_spectrum(ours), _spectrum(theirs)))
    return f"{worst:.0f} dB at worst between the spectra"


def _spectrum(samples):
    """Magnitudes alone, since a vocoder's phase drifts with the last bit of its pitch."""
    frames = np.lib.stride_tricks.sliding_window_view(samples.ravel(), 512)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(512)))


def silero(pair, args):
    worst = 0
    for rate, chunk in ((16_000, 512), (8000, 256)):
        clip, context = speech.spoken(SENTENCE, rate), chunk // 8
        states = dict.fromkeys(ENGINES, np.zeros((2, 1, 128), np.float32))
        for start in range(0, len(clip) - chunk - context, chunk):
            feeds = {"input": clip[None, start : start + chunk + context], "sr": np.array(rate)}
            chances = []
            for engine in ENGINES:
                chance, states[engine] = pair.run(engine, feeds | {"state": states[engine]})
                chances.append(chance.item())
            worst = max(worst, abs(chances[0] - chances[1]))
    return f"at both rates; chances differ by {worst:.1e} at most"


SUITES = {
    "distilbert_dynamic_int8": text,
    "reranker_dynamic_int8": text,
    "whisper_decoder_float": whisper,
    "wav2vec2_float": wav2vec2,
    "piper_float": piper,
    "kokoro_float": kokoro,
    "silero_vad": silero,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    args = parser.parse_args()
    rows = []
    for name, serve in SUITES.items():
        paths = [path for folder in args.folders for path in folder.glob(f"{name}.onnx")]
        if paths and name.startswith(tuple(args.only)):
            with tempfile.TemporaryDirectory() as cache:
                args.cache, os.environ["QNN_CACHE_DIR"] = Path(cache), cache
                pair = Pair(paths[0], time.process_time if args.cpu_time else time.perf_counter)
                rows.append(pair.row(serve(pair, args)))
                print(*rows[-1], sep=" | ", file=sys.stderr)
    times = ["total ms", "median", "99th percentile"]
    print("Times are qnn's / ONNX Runtime's.")
    print(table(["model", "calls", *times, "ratio", "first call s", "binaries", "results"], rows))


if __name__ == "__main__":
    main()
