"""The split of K decides every result's last bits, so it may never change. These are the splits of release 0.1.0."""

import hashlib

import oracle
import pytest
from test_plans import H100, native

# The number of segments, for every pair of these counts of blocks and of chunks.
COUNTS = sorted({round(2 ** (i / 4)) for i in range(49)})
DIGESTS = {
    "nvfp4": "eb5311ebcd92a8cd",
    "fp8": "f316845cefb95dd2",
    "bf16": "318c4b2f6f2eca0e",
    "f16": "318c4b2f6f2eca0e",
    "MXFP4": "14602d13bec6f82a",
    "Q4_0": "eb5311ebcd92a8cd",
    "Q5_0": "f74bace87d947143",
    "Q8_0": "58140c74cbb537d7",
    "IQ4_NL": "eb5311ebcd92a8cd",
    "IQ4_XS": "9eba6200ffd8312d",
    "Q4_1": "5b5757f44296fb63",
    "Q5_1": "f19ef103055e6db4",
    "Q4_K": "62abc5707c34d087",
    "Q5_K": "d05d15e588e54e1f",
    "Q6_K": "c66fa8fd56ae33eb",
    # The same rule, for the formats that came later.
    "Q2_K": "8df26c1a35fbaeff",
    "Q3_K": "8acd54ee3c724b03",
    "fp8_block": "1da2fd3853708a6f",
}


def segments(format, n, k):
    return native.plan(format, "bfloat16", 1, n, k, H100)["segments"]


@pytest.mark.parametrize(
    ("n", "k", "of_nvfp4", "of_fp8", "of_bf16"),
    [
        (6144, 4096, 4, 2, 1),
        (4096, 4096, 4, 2, 2),
        (24576, 4096, 1, 1, 1),
        (4096, 12288, 6, 4, 2),
        (8192, 28672, 4, 4, 4),
        (248320, 2048, 1, 1, 1),
        (2048, 2816, 6, 6, 3),
        (70, 140_000, 16, 16, 16),
    ],
)
def test_some_splits(n, k, of_nvfp4, of_fp8, of_bf16):
    assert [segments(format, n, k) for format in ("nvfp4", "fp8", "bf16")] == [of_nvfp4, of_fp8, of_bf16]


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_splits_over_all_sizes(format):
    splits = bytes(segments(format, 64 * n, 128 * k) for n in COUNTS for k in COUNTS if k <= 2048)
    assert hashlib.sha256(splits).hexdigest()[:16] == DIGESTS[format]
