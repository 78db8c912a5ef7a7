"""32-bit Arm application processors."""

from qnn.codegen.target.isa import Isa
from qnn.target import Target, define_target

define_target(
    Target(
        name="generic",
        triples=("armv7-linux-gnueabihf", "armv7-linux-musleabihf"),
        isa=Isa,
        features=("vfp3d16",),
        # Its NEON flushes tiny floats to zero, which would change results.
        options=("-neon", "-d32"),
        pointer_bytes=4,
    )
)
