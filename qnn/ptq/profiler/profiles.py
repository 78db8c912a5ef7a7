"""The profile of a float model: what each of its tensors held."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from qnn import files
from qnn.errors import InputError, ModelError
from qnn.ptq.profiler import profile_format
from qnn.ptq.profiler.channels import Channels
from qnn.ptq.profiler.histogram import Histogram


@attrs.frozen(repr=False)
class Profile:
    """Statistics by tensor name. It holds no scales, so it serves every way of quantizing."""

    tensors: Mapping[str, Histogram]
    #: For the input of each layer, and for the groups of each grouped convolution.
    channels: Mapping[str, Channels]
    #: Of each layer's weights. They tell this model from another of the same shape.
    checksums: Mapping[str, int]
    samples: int

    def merge(self, other: Profile) -> Profile:
        """The profile of both data sets together. The order of merging makes no difference."""
        if not isinstance(other, Profile):
            raise InputError(f"cannot merge a profile with a {type(other).__name__}")
        self.require_weights(other.checksums)
        if lone := sorted(self._layout(other) ^ other._layout(self)):
            raise InputError(
                f"cannot merge the profiles: they disagree on the tensor {lone[0][0]!r}; "
                "they must be of one model, with the same do_not_lower"
            )
        # A tensor that was always empty has no channels.
        channels = {**self.channels, **other.channels}
        for name in self.channels.keys() & other.channels.keys():
            channels[name] = self.channels[name].merge(other.channels[name])
        return Profile(
            {name: each.merge(other.tensors[name]) for name, each in self.tensors.items()},
            channels,
            self.checksums,
            self.samples + other.samples,
        )

    def _layout(self, other: Profile) -> set[tuple[str, int]]:
        widths = {(n, len(each.sums)) for n, each in self.channels.items() if n in other.channels}
        return widths | {(name, 0) for name in self.tensors}

    def require_weights(self, checksums: Mapping[str, int]) -> None:
        """Refuse unless this is a profile of the model whose layers have these checksums."""
        for name in (*checksums, *self.checksums):
            if name not in self.checksums:
                raise InputError(f"the profile is of another model: it lacks the layer {name!r}")
            if name not in checksums:
                raise InputError(f"the profile is of another model, which has a layer {name!r}")
            if checksums[name] != self.checksums[name]:
                raise InputError(f"the profile is of another model: the weights of {name!r} differ")

    def histogram(self, name: str) -> Histogram:
        if name not in self.tensors:
            raise _lacking(f"the tensor {name!r}")
        return self.tensors[name]

    def by_channel(self, name: str, width: int) -> Channels:
        if name not in self.channels or len(self.channels[name].sums) != width:
            raise _lacking(f"the {width} channels of {name!r}")
        return self.channels[name]

    def save(self, path: files.PathLike) -> None:
        """Write versioned JSON, atomically."""
        files.write_file(path, profile_format.encode(*attrs.astuple(self, recurse=False)))

    @classmethod
    def load(cls, path: files.PathLike) -> Profile:
        """Read a file that `save` wrote."""
        data = files.read_file(path)
        try:
            return cls(*profile_format.decode(data))
        except ModelError as error:
            raise ModelError(f"{path} is not a usable profile: {error}") from None

    def __repr__(self) -> str:
        return f"<Profile of {len(self.tensors)} tensors over {self.samples} samples>"


def _lacking(what: str) -> InputError:
    return InputError(
        f"the profile lacks {what}: it is of another model, or its do_not_lower left that op whole"
    )
