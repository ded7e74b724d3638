"""`load_tokenizer`: from a model's name to a `Tokenizer`."""

import os

from jax_nvfp4.models import _source
from jax_nvfp4.models._extras import require
from jax_nvfp4.models._text.tokenizer import Tokenizer


def load_tokenizer(path: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Loads a model's tokenizer, with its chat template and its end tokens.

    Args:
      path: whatever `load` takes, or a `tokenizer.json` with its settings beside it.
      revision: a branch, a tag or a commit, for a Hugging Face id.
    """
    require("tokenizers", "reading text")
    file = _source.find_tokenizer(path, revision)
    if file.suffix == ".gguf" or _source.is_gguf(file):
        require("gguf", "reading a GGUF file")
        from jax_nvfp4.models._text import from_gguf

        return from_gguf.read(file)
    from jax_nvfp4.models._text import from_folder

    return from_folder.read(file, str(path))
