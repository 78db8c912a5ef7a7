"""The `.qnn` archive: any graph, as an uncompressed zip of one JSON document and its arrays.

Reading one runs no code from the file and imports nothing that it names. Every node passes its
op's type rule again. docs/archive.md describes the format.
"""

import io
import json
import zipfile

from qnn.errors import GraphError, ModelError, QnnError
from qnn.export.archive.reader import Reader
from qnn.export.archive.writer import Writer
from qnn.ir import Graph

__all__ = ["from_bytes", "is_archive", "to_bytes"]

#: Version 2 adds narrow and blocked types. A graph without them is written as version 1.
VERSIONS = (1, 2)
DOCUMENT = "graph.json"
ARRAYS = "arrays.bin"


def is_archive(data: bytes) -> bool:
    """Whether `data` begins as an archive does."""
    return data[:4] == b"PK\x03\x04"


def to_bytes(graph: Graph) -> bytes:
    """Serialize `graph`. Equal graphs give equal bytes."""
    writer = Writer()
    body = writer.document(graph)
    document = {"version": writer.version, **body}
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(DOCUMENT), json.dumps(document, allow_nan=False))
        with archive.open(zipfile.ZipInfo(ARRAYS), "w", force_zip64=True) as member:
            for chunk in writer.chunks():
                member.write(chunk)
    return file.getvalue()


def from_bytes(data: bytes) -> Graph:
    """Rebuild and validate the graph that `to_bytes` wrote."""
    text, arrays = _members(data)
    try:
        document = json.loads(text)
        if document["version"] not in VERSIONS:
            raise ModelError(
                f"the .qnn archive has version {document['version']!r}; "
                f"this qnn reads versions 1 to {VERSIONS[-1]}"
            )
        return Reader(document, arrays).graph(document["graph"])
    except GraphError as error:
        raise ModelError(f"the .qnn archive holds an invalid graph: {error}") from None
    except QnnError:
        raise
    except KeyError as error:
        raise ModelError(f"the .qnn archive is damaged: the field {error} is missing") from None
    # The document is free to put any value anywhere, so a wrong one can fail in many ways.
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"the .qnn archive is damaged: {error}") from None
    except RecursionError:
        raise ModelError("the .qnn archive is nested too deeply") from None


def _members(data: bytes) -> tuple[bytes, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = archive.namelist()
            if DOCUMENT not in names or ARRAYS not in names:
                raise ModelError(
                    f"the zip file holds {', '.join(names[:5]) or 'nothing'}; "
                    f"expected a .qnn archive, with {DOCUMENT} and {ARRAYS}"
                )
            # Without compression, a file never takes more memory than its own size.
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ModelError("the .qnn archive is compressed; expected stored entries")
            return archive.read(DOCUMENT), archive.read(ARRAYS)
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, OverflowError) as error:
        raise ModelError(f"the .qnn archive is truncated or damaged: {error}") from None
