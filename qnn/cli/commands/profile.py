"""Record what each tensor of a float model holds on some data.

One profile serves every schema, precision and batch size of `qnn quantize`.
"""

import argparse
import contextlib
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor

import qnn
from qnn import files
from qnn.cli import arguments, output
from qnn.cli.data import DataOptions, Dataset, add_data_options

_CONNECT_SECONDS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("data", nargs="+", metavar="DATA", help="arrays, images or folders")
    parser.add_argument("-o", "--output", required=True, metavar="P.json", help="the profile")
    parser.add_argument(
        "--merge", action="append", default=[], metavar="P.json", help="add an earlier profile"
    )
    add_profiling_options(parser)
    add_data_options(parser)


def add_profiling_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("profiling")
    arguments.add_list(group, "--do-not-lower", "KIND", "op kinds whose components are not wanted")
    group.add_argument("--interpret", action="store_true", help="profile in NumPy")
    group.add_argument(
        "--carry-state",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="take the samples of a model with state as one stream",
    )
    arguments.add_list(group, "--feed-back", "INPUT=OUTPUT", "inputs that the last outputs become")
    where = group.add_mutually_exclusive_group()
    where.add_argument(
        "--processes", type=arguments.positive, metavar="N", help="profile in N processes"
    )
    where.add_argument("--scheduler", metavar="ADDRESS", help="profile on this Dask cluster")


def record(graph: qnn.Graph, data: Dataset, args: argparse.Namespace) -> qnn.ptq.Profile:
    engine = "interpreter" if args.interpret else "native"
    loops = dict(pair.partition("=")[::2] for pair in args.feed_back or ())
    with _executor(args) as executor:
        return qnn.ptq.profile(
            graph,
            data,
            args.do_not_lower,
            executor,
            engine=engine,
            carry_state=args.carry_state,
            feed_back=loops,
        )


@contextlib.contextmanager
def _executor(args: argparse.Namespace) -> Iterator[Executor | None]:
    if args.processes:
        with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
            yield pool
    elif args.scheduler:
        try:
            from distributed import Client
        except ImportError:
            raise qnn.InputError("--scheduler needs Dask: pip install distributed") from None
        try:
            client = Client(args.scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise qnn.InputError(f"no Dask scheduler at {args.scheduler}: {error}") from None
        with client:
            if not client.nthreads():
                raise qnn.InputError(f"the Dask cluster at {args.scheduler} has no workers")
            yield client.get_executor(pure=False)
    else:
        yield None


def run(args: argparse.Namespace) -> None:
    graph = arguments.load_model(args)
    files.require_folder_of(args.output)
    earlier = [qnn.ptq.Profile.load(path) for path in args.merge]
    profile = record(graph, Dataset(graph, args.data, DataOptions.of(args)), args)
    for other in earlier:
        profile = profile.merge(other)
    profile.save(args.output)
    tensors, samples = len(profile.tensors), profile.samples
    if args.json:
        output.show_json({"saved": args.output, "tensors": tensors, "samples": samples})
    else:
        output.show(f"Recorded {tensors} tensors over {samples} samples in {args.output}")
