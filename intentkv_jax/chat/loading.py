"""Reading a tokenizer from a model's folder."""

import json
from pathlib import Path
from typing import Any

from intentkv_jax.api.errors import ModelError


def load_tokenizer(folder: Path) -> Any:
    """Use tokenizer.json as it stands, or else the class that the tokenizer's config names.

    `AutoTokenizer` spends seconds importing torch if it is installed, and can replace the file's
    pre-tokenizer with its class's own: SmolLM2 then splits the whitespace before a digit differently.
    """
    import transformers

    try:
        kind = transformers.PreTrainedTokenizerFast
        if not (folder / "tokenizer.json").is_file():
            name = json.loads((folder / "tokenizer_config.json").read_bytes())["tokenizer_class"]
            named = getattr(transformers, name.removesuffix("Fast"), None)
            if not (isinstance(named, type) and issubclass(named, kind)):
                raise ValueError(f"there is no tokenizer.json, and transformers has no fast {name}")
            kind = named
            # Without its files, a tokenizer class silently builds an empty vocabulary.
            if not (folder / kind.vocab_files_names["vocab_file"]).is_file():
                raise ValueError(f"there is no tokenizer.json and no {kind.vocab_files_names['vocab_file']}")
        return kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain Exception for a damaged file.
        raise ModelError(f"Cannot read the tokenizer in {folder}: {error}") from error
