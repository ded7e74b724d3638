"""Seeded damage to the fixtures. Each load ends soon, in little memory, with a result or a named error."""

import random
import shutil
import time
import tracemalloc

import gguf
import pytest
from checkpoints import DATA

from jax_nvfp4 import load_weights

TRIALS = 120
PARTS = [f"llama_Q5_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]


def damaged(content, header_bytes, rng):
    content = bytearray(content)
    at = rng.randrange(header_bytes)
    match rng.randrange(7):
        case 0:
            del content[rng.choice([at, rng.randrange(len(content))]) :]
        case 1:
            content[at] ^= 1 << rng.randrange(8)
        case 2:
            content[at : at + 8] = rng.choice([0, 2**20, 2**31, 2**40, 2**63, 2**64 - 1]).to_bytes(8, "little")
        case 3:
            del content[at : at + rng.randrange(1, 9)]
        case 4:  # leaves JSON valid, with other numbers in it
            digits = [place for place in range(header_bytes) if content[place] in b"0123456789"]
            content[rng.choice(digits)] = rng.choice(b"0123456789")
        case 5:  # leaves the structure valid, with another name in it
            letters = [place for place in range(header_bytes) if bytes([content[place]]).islower()]
            content[rng.choice(letters)] = ord("x")
        case 6:
            at = rng.randrange(header_bytes, len(content))
            content[at : at + 64] = rng.randbytes(64)[: len(content) - at]
    return content


@pytest.mark.parametrize("name", ["modelopt_layers.safetensors", "ct_layers.safetensors", "blocks.gguf", *PARTS])
def test_damage_ends_in_a_result_or_a_named_error(tmp_path, name):
    for each in {name, *PARTS}:
        shutil.copy(DATA / each, tmp_path)
    file, content = tmp_path / name, (DATA / name).read_bytes()
    if name.endswith(".gguf"):
        header_bytes = int(gguf.GGUFReader(DATA / name).data_offset)
    else:
        header_bytes = 8 + int.from_bytes(content[:8], "little")
    load_weights(file)  # so that no trial pays for imports
    rng, refusals = random.Random(name), 0
    trials = TRIALS // 4 if name in PARTS else TRIALS
    for trial in range(trials):
        file.write_bytes(damaged(content, header_bytes, rng))
        start = time.process_time()
        tracemalloc.start()
        try:
            load_weights(file)
        except ValueError as error:
            assert str(tmp_path) in str(error), trial
            refusals += 1
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 64 << 20, trial
        assert time.process_time() - start < 20, trial
    assert 0 < refusals < trials
