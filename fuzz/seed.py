"""Fills each target's corpus from the bytes that Spark recorded, and from inputs that failed in the past."""

import hashlib
import json
from pathlib import Path
from typing import Any

FUZZ_DIRECTORY = Path(__file__).resolve().parent
VECTORS = FUZZ_DIRECTORY.parent / "tests" / "vectors"
MAX_LEN = 4096
# The payload of a record in the service's state file.
REGISTRATION = b"\1\0\0\0\3app\0\0\0\1e\0\0\0\x40\0\0\0\1\0\0\0\4/a/b\0\0\0\1"
# The fields of a merge request after its application id, a registration's JSON, and the payload of a state file.
MERGE_INPUTS = [
    b"\xff\xff\xff\xff" + bytes(20),
    b"\xff\xff\xff\xff" + bytes(8),
    b"\0\0\0\1e" + bytes(8) + b"\0\0\0\1\0\0\0\0" + b"\0\0\0\1\0\0\0\1\0\0\0\0",
    b'{"mergeDir":"merge","attemptId":"1"}}}',
    b"\0\0\0\3app\0\0\0\1\0\0\0\1\0\0\0\1\0\0\0\2/a\0\0\0\0\0\0\0\1" + bytes(9),
]


def load_cases(name: str) -> list[dict[str, Any]]:
    return list(json.loads((VECTORS / name).read_text(encoding="utf-8")))


def load_messages(layer: str) -> list[bytes]:
    return [bytes.fromhex(case["hex"]) for case in load_cases("messages.json") if case["layer"] == layer]


def read_files(pattern: str) -> list[bytes]:
    return [path.read_bytes() for path in VECTORS.glob(pattern)]


def load_handshakes() -> list[bytes]:
    auth = load_cases("auth.json")
    rounds = [entry for case in auth for entry in case.get("rounds", [])]
    keys = ("challenge", "response", "request", "reply")
    bodies = [entry[key] for entry in auth + rounds for key in keys if key in entry]
    tokens = [entry["requestToken"].encode() for entry in rounds]
    # The nonce of a server whose random bytes are all zero.
    tokens.append(b'nonce="' + b"A" * 40 + b'",cnonce="c",response=0,qop=auth')
    return [bytes.fromhex(body) for body in bodies] + tokens + load_messages("transport")


def main() -> None:
    names = [case["name"].encode() for case in load_cases("paths.json")]
    seeds = {
        "frames": [*load_messages("transport"), b"host:7337", b"[::1]:7337"],
        "messages": [*load_messages("block"), *names, b"shuffle_1_2_3_4", b"7_0"],
        "merges": [*MERGE_INPUTS, *read_files("merged/*.index"), *read_files("merged/*.meta")],
        "extensions": [],
        "connections": [path.read_bytes() for path in FUZZ_DIRECTORY.glob("inputs/extensions/*")]
        + load_messages("transport"),
        "handshakes": load_handshakes(),
        "ciphers": [bytes([0xC0, 200, 200]) + (40_000).to_bytes(4) * 3],
        "codecs": read_files("compression/*") + read_files("io-encryption/*"),
        "files": read_files("*/*.index") + read_files("*/*.checksum.*") + [REGISTRATION],
    }
    for target, inputs in seeds.items():
        corpus = FUZZ_DIRECTORY / "corpus" / target
        corpus.mkdir(parents=True, exist_ok=True)
        saved_inputs = [path.read_bytes() for path in FUZZ_DIRECTORY.glob(f"inputs/{target}/*")]
        for seed in [sample[:MAX_LEN] for sample in inputs] + saved_inputs:
            (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


if __name__ == "__main__":
    main()
