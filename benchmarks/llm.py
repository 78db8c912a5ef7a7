"""Language models beside llama.cpp, which `pip install llama-cpp-python` builds for this CPU.

python -m benchmarks.llm speed MODEL.gguf... [--threads 1 2] [--rounds 5]
python -m benchmarks.llm start MODEL.gguf...
python -m benchmarks.llm bits MODEL.gguf...
python -m benchmarks.llm agreement [MODEL.gguf...] --text TEXT
python -m benchmarks.llm quality FLOAT.gguf QUANTIZED.gguf... --text TEXT
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp
import numpy as np

import qnn
from benchmarks.support import method
from qnn.cli.output import table
from qnn.codegen.target import host
from qnn.llm.sources import read_checkpoint
from tests.support import language_models
from tests.support.language_models import kl_divergence, log_softmax
from tests.support.native import TARGETS

PROMPT, DEPTH, GENERATED = 128, 1024, 8
WINDOW = 512
START = """
import json, sys, qnn
from qnn.cli.timing import peak_memory
answer = qnn.llm.load(sys.argv[1], context=512).generate(" the" * 480, max_tokens=8, seed=0)
list(answer)
print(json.dumps(peak_memory()))
"""
FIRST_TOKEN = """
import sys, qnn
list(qnn.llm.load(sys.argv[1], context=512).generate("Once upon a time", max_tokens=1))
"""


class Peer:
    """llama.cpp with the calls of a qnn session. `flash` picks its other attention kernel."""

    def __init__(self, path, threads, context, *, all_logits=False, flash=False):
        self.model = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            logits_all=all_logits,
            flash_attn=flash,
            verbose=False,
        )

    def resume(self, tokens, path):
        """Read these tokens, or take their state from a file that an earlier call wrote."""
        if path.exists():
            self.model.load_state(pickle.loads(path.read_bytes()))
            return
        self.feed(tokens)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(self.model.save_state()))

    def rewind(self, length):
        self.model.n_tokens = length

    def feed(self, tokens, all_logits=False):
        start = self.model.n_tokens
        self.model.eval(list(tokens))
        return self.model.scores[start : self.model.n_tokens].copy() if all_logits else None


def random_tokens(model, count):
    return np.random.default_rng(0).integers(model.vocabulary, size=count).tolist()


def bandwidth(threads):
    """The most bytes a second that so many threads read, over one stream each or four."""
    words = np.ones(2**26, np.int64)
    x = qnn.input("x", (4, words.size // threads // 4), "int64")
    b = qnn.Builder()
    rows = [b.slice(x, 0, at, 1) for at in range(4)]
    sums = [b.reduce("sum", each, [1]) for each in (x, rows[0] + rows[1] + rows[2] + rows[3])]
    readers = [qnn.compile(qnn.Graph([x], [each]), threads=1) for each in sums]
    parts = words.reshape(threads, 4, -1)
    with ThreadPoolExecutor(threads) as pool:
        best = min(method.timed(lambda r: list(pool.map(r, parts)), r)[1] for r in readers * 5)
    return words.nbytes / best * 1e3


def bytes_per_token(path):
    tensors = dict(read_checkpoint(path).tensors)
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]
    return sum(each.nbytes for each in tensors.values())


def rates(sessions, kept, calls, rounds):
    """For each session, the tokens a second of each round."""
    found = [[] for _ in sessions]
    for _ in range(rounds + 1):
        for session, each in zip(sessions, found, strict=True):
            session.rewind(kept)
            time.sleep(method.PAUSE_SECONDS)
            start = time.perf_counter()
            for tokens in calls:
                session.feed(tokens)
            each.append(sum(map(len, calls)) / (time.perf_counter() - start))
    return np.array(found)[:, 1:]


def speed(args):
    rows, reach = [], {threads: bandwidth(threads) for threads in args.threads}
    for path in args.models:
        ratios, deep = [], None
        for threads in sorted(args.threads, reverse=True):
            model = qnn.llm.load(path, threads=threads, context=DEPTH + WINDOW)
            peers = [Peer(path, threads, model.context, flash=each) for each in (False, True)]
            sessions, tokens = [model.session(), *peers], random_tokens(model, DEPTH)
            singles = [[token] for token in tokens[:GENERATED]]
            # Reading so long a prompt would be most of the run, so each engine does it only once.
            if deep is None:
                sessions[0].feed(tokens)
                deep = sessions[0]._decoder._dispatcher.snapshot()
            sessions[0]._decoder._dispatcher.restore(deep)
            sessions[0]._tokens = list(tokens)
            for index, peer in enumerate(peers):
                peer.resume(tokens, args.states / f"{path.stem}.{index}.state")
            at_depth = rates(sessions, DEPTH, singles, args.rounds)
            prompt = rates(sessions, 0, [tokens[:PROMPT]], max(args.rounds // 2, 1))
            generation = rates(sessions, 0, singles, args.rounds)
            cells = []
            for ours, *theirs in (prompt, generation, at_depth):
                best = max(theirs, key=np.median)
                ratios.append(np.median(ours / best))
                cells.append(f"{np.median(ours):.1f} / {np.median(best):.1f} = {ratios[-1]:.2f}")
            share = np.median(generation[0]) * bytes_per_token(path) / reach[threads]
            rows.append([path.stem, threads, *cells, f"{share:.0%}", ""])
        rows[-1][-1] = f"{method.geometric_mean(ratios):.2f}"
    print(f"{host.cpu_name()}; tokens a second of qnn / llama.cpp {llama_cpp.__version__}")
    print(", ".join(f"{rate / 1e9:.1f} GB/s to {n} threads" for n, rate in reach.items()))
    header = ["model", "threads", "prompt", "generation", "at depth", "of bandwidth", "mean"]
    print(table(header, rows))


def start(args):
    """In new processes: the time to a first token, and the peak memory with a full context."""

    def run(code, path, cache):
        environment = os.environ | {"QNN_CACHE_DIR": cache}
        command = [sys.executable, "-c", code, path]
        return method.timed(lambda: subprocess.check_output(command, env=environment))

    rows = []
    for path in args.models:
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            seconds = [run(FIRST_TOKEN, path, one)[1] / 1e3 for _ in range(2)]
            peaks = [json.loads(run(START, path, other)[0]) for _ in range(2)]
        size = path.stat().st_size
        extra = [f"{(peak - size) / 2**20:.0f}" for peak in peaks]
        rows.append([path.stem, size >> 20, *(f"{each:.2f}" for each in seconds), *extra])
    header = ["model", "MiB", "first start, s", "cached, s", "first peak over it", "cached"]
    print(table(header, rows))


def bits(args):
    def logits(path, size, **options):
        model = qnn.llm.load(path, context=WINDOW, **options)
        session, tokens = model.session(), random_tokens(model, 140)
        chunks = [tokens[at : at + size] for at in range(0, len(tokens), size)]
        return np.concatenate([session.feed(each, all_logits=True) for each in chunks]).tobytes()

    for path in args.models:
        expected = logits(path, 1, threads=1)
        for size, threads in [(1, 2), (7, 1), (7, 2), (128, 1), (128, 2)]:
            same = logits(path, size, threads=threads) == expected
            print(f"{path.stem}: chunks of {size} on {threads} threads: {same}", flush=True)
        for name, target in TARGETS.items():
            real = name in qnn.targets()
            same = logits(path, 128, target=target if real else target.twin()) == expected
            print(f"{path.stem}: {name}{'' if real else ' (twin)'}: {same}", flush=True)


def agreement(args):
    """Without models: a random one for each type, and for each architecture."""
    text, rows = args.text.read_text(), []
    cases = [("llama", kind) for kind in language_models.KINDS]
    cases += [(name, kind) for name in ("qwen2", "qwen3") for kind in ("F16", "Q4_0", "Q4_K")]
    with tempfile.TemporaryDirectory() as folder:
        paths = args.models or [
            language_models.write_model(
                Path(folder, f"{name}.{kind}.gguf"),
                name,
                kind,
                width=256,
                hidden=512,
                rope_factors=name == "llama",
            )
            for name, kind in cases
        ]
        for path in paths:
            model, peer = qnn.llm.load(path, context=256), Peer(path, 2, 256, all_logits=True)
            tokens = model.tokenize(text)
            same = tokens == peer.model.tokenize(text.encode(), add_bos=False)
            both = (each.feed(tokens[:256], all_logits=True) for each in (peer, model.session()))
            rows.append([path.stem, f"{kl_divergence(*both):.5f}", same])
    print(table(["model", "KL from llama.cpp", "same ids"], rows))


def quality(args):
    """Every model is run by llama.cpp, and is compared with the first."""
    peers = [Peer(path, args.threads[-1], WINDOW, all_logits=True) for path in args.models]
    tokens = peers[0].model.tokenize(args.text.read_bytes(), add_bos=False)[: args.tokens]
    scores = []
    for window in np.array_split(tokens, -(-len(tokens) // WINDOW)):
        for peer in peers:
            peer.rewind(0)
        every = [peer.feed(window[:-1].tolist(), all_logits=True) for peer in peers]
        true = (np.arange(len(window) - 1), window[1:])
        scores.append([(log_softmax(x)[true].mean(), kl_divergence(every[0], x)) for x in every])
    rows = [
        [path.name, path.stat().st_size, f"{np.exp(-likelihood):.2f}", f"{divergence:.4f}"]
        for path, (likelihood, divergence) in zip(args.models, np.mean(scores, 0), strict=True)
    ]
    print(table(["model", "bytes", "perplexity", "KL"], rows))


def main():
    jobs = {job.__name__: job for job in (speed, start, bits, agreement, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--states", type=Path, default=Path("build/states"))
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md")
    parser.add_argument("--tokens", type=int, default=2048, help="how much of the text to take")
    args = parser.parse_args()
    jobs[args.job](args)


if __name__ == "__main__":
    main()
