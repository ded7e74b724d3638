"""Downloads SmolLM2-135M-Instruct, quantizes its linears to NVFP4, and answers a question."""

import argparse
import sys
from pathlib import Path

import huggingface_hub
import jax
import tokenizers
from tokenizers.decoders import DecodeStream

import decoder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = "<|im_end|>"


def download() -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=files))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--max-new-tokens", type=int, default=64, metavar="N")
    args = parser.parse_args(arguments)
    if args.max_new_tokens < 1:
        parser.error(f"--max-new-tokens is {args.max_new_tokens}; it must be at least 1")

    folder = download()
    print(f"Quantizing {MODEL} on {jax.devices()[0].device_kind}", file=sys.stderr)
    model = decoder.load(folder, quantize=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(f"<|im_start|>user\n{args.question}{END_OF_TURN}\n<|im_start|>assistant\n").ids

    print(f"> {args.question}", flush=True)
    stream = DecodeStream(skip_special_tokens=True)
    for token in decoder.generate(model, prompt, args.max_new_tokens, tokenizer.encode(END_OF_TURN).ids):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
