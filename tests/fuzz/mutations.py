"""Ways to damage a file. Most keep its framing, so that the damage gets past the parser."""

import copy
import io
import json
import math
import re
import struct
import zipfile

INTEGERS = (0, 1, 2, 3, 4, 5, 7, 9, 16, 127, 255, 256, 65536, -1, -2, -129, 2**31 - 1, -(2**31))
WIDE_INTEGERS = (*INTEGERS, 2**32, 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e-45, 1e-30, 1e10, 3e38, math.inf, -math.inf, math.nan)
STRANGERS = (None, True, "", "x", [], {}, [[]], 1.5, 10**30, 1e308, 5e-324)


def damage_bytes(data, random):
    data = bytearray(data)
    at = random.randrange(len(data))
    match random.randrange(4):
        case 0:
            del data[max(at, 1) :]
        case 1:
            data[at] ^= 1 << random.randrange(8)
        case 2:
            data[at] = random.randrange(256)
        case 3:
            data[at : at + random.randrange(8)] = random.randbytes(random.randrange(1, 8))
    return bytes(data)


def damage_flatbuffer(data, random):
    """Change one word: by preference a small one, which is a size, an index or an option."""
    words = list(struct.unpack_from(f"<{len(data) // 4}i", data))
    small = [at for at, word in enumerate(words) if -2 <= word < 1024]
    at = random.choice(small) if random.random() < 0.7 else random.randrange(len(words))
    word = struct.pack("<i", words[at])
    match random.randrange(6):
        case 0 | 1:
            word = struct.pack("<i", random.choice(INTEGERS))
        case 2:
            word = struct.pack("<I", (words[at] + random.choice([-4, -1, 1, 4])) % 2**32)
        case 3:
            word = struct.pack("<f", random.choice(FLOATS))
        case 4:
            word = struct.pack("<i", random.choice(words))
        case 5:
            index = random.randrange(4)
            word = word[:index] + bytes([random.choice([*range(20), 255])]) + word[index + 1 :]
    return data[: 4 * at] + word + data[4 * at + 4 :]


def damage_json(data, random):
    document = json.loads(data)
    slots, pending = [], [document]
    while pending:
        holder = pending.pop()
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        # A histogram's bins would crowd out everything else.
        for key in keys if len(keys) < 20 else random.sample(keys, 8):
            slots.append((holder, key))
            if isinstance(holder[key], dict | list):
                pending.append(holder[key])
    holder, key = random.choice(slots)
    old, others = holder[key], [each[at] for each, at in slots]
    match random.randrange(8):
        case 0:
            del holder[key]
        case 1:
            holder[key] = random.choice(STRANGERS)
        case 2 if isinstance(holder, list):
            holder.insert(key, copy.deepcopy(old))
        case 3 | 4 | 5 if type(old) is int:
            holder[key] = random.choice([*WIDE_INTEGERS, old + 1, old - 1])
        case 3 | 4 | 5 if type(old) is float:
            holder[key] = random.choice([*FLOATS, 1e308, 5e-324])
        case _:
            holder[key] = copy.deepcopy(random.choice([v for v in others if type(v) is type(old)]))
    return json.dumps(document).encode()


def damage_archive(data, random):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file, "w") as result:
        document, arrays = source.read("graph.json"), source.read("arrays.bin")
        if arrays and random.random() < 0.05:
            arrays = damage_bytes(arrays, random)
        else:
            document = damage_json(document, random)
        result.writestr(zipfile.ZipInfo("graph.json"), document)
        result.writestr(zipfile.ZipInfo("arrays.bin"), arrays)
    return file.getvalue()


def damage_protobuf(data, random):
    import onnx

    model = onnx.ModelProto.FromString(data)
    slots, words, pending = [], ["", "x"], [model]
    while pending:
        message = pending.pop()
        for field, value in message.ListFields():
            slots.append((message, field))
            items = list(value) if field.is_repeated else [value]
            if field.type == field.TYPE_MESSAGE:
                pending += items
            elif field.type == field.TYPE_STRING:
                words += items
    message, field = random.choice(slots)
    value = getattr(message, field.name)
    if not field.is_repeated:
        if field.type == field.TYPE_MESSAGE or random.random() < 0.1:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, _other_scalar(field, value, words, random))
        return model.SerializeToString()
    at = random.randrange(len(value))
    if field.type != field.TYPE_MESSAGE and random.random() < 0.7:
        value[at] = _other_scalar(field, value[at], words, random)
    elif random.random() < 0.5:
        del value[at]
    else:
        value.append(value[at])
    return model.SerializeToString()


def _other_scalar(field, old, words, random):
    if isinstance(old, str):
        return random.choice(words)
    if isinstance(old, float):
        return random.choice(FLOATS)
    if isinstance(old, bytes):
        if len(old) < 4:
            return random.randbytes(random.randrange(3))
        at = 4 * random.randrange(len(old) // 4)
        number = random.choice([("<i", random.choice(INTEGERS)), ("<f", random.choice(FLOATS))])
        return old[:at] + struct.pack(*number) + old[at + 4 :]
    if field.type == field.TYPE_ENUM:
        return random.choice(field.enum_type.values).number
    if field.type == field.TYPE_INT64:
        return random.choice(WIDE_INTEGERS)
    return random.choice(range(20) if field.type != field.TYPE_INT32 else [*range(20), *INTEGERS])


def damage_gguf(data, random):
    """Change a word after a name: a type, a count, a size or an offset. Or else a weight's."""
    names = [found.end() for found in re.finditer(rb"[a-z]+\.[a-z_.\d]{4,}", data)]
    at = random.choice(names) + 4 * random.randrange(8)
    if random.random() < 0.1:
        at = 4 * random.randrange(len(data) // 4)
    word = random.choice(
        [
            struct.pack("<i", random.choice([*INTEGERS, *range(40)])),
            struct.pack("<q", random.choice(WIDE_INTEGERS)),
            struct.pack("<f", random.choice(FLOATS)),
        ]
    )
    return data[:at] + word + data[at + len(word) :]


STRUCTURED = {
    "gguf": damage_gguf,
    "tflite": damage_flatbuffer,
    "onnx": damage_protobuf,
    "qnn": damage_archive,
    "profile": damage_json,
}


def mutate(kind, data, random):
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        data = STRUCTURED[kind](data, random)
    return damage_bytes(data, random) if random.random() < 0.12 else data
