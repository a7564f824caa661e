"""A quick digest of a model's folder, which tells when other weights have taken its place."""

import hashlib
from pathlib import Path

# Named, since a trainer's logs or this run's output may be in the folder too.
FILES = ("config.json", "generation_config.json", "tokenizer*", "chat_template.*", "*.safetensors", "weights/**/*")
SAMPLES, SAMPLE_BYTES = 256, 4096


def digest_model(folder: Path) -> str:
    """Large files are sampled: training changes whole matrices, and reading them all would take as long as a load."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in FILES for path in folder.glob(pattern) if path.is_file()}):
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for offset in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]
