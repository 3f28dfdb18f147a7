"""The texts behind the token ids that LangChain sends for OpenAI's embedding models.

They are in the vocabulary cl100k_base. A client on this machine has downloaded that to encode them,
so it is read from tiktoken's cache. The server downloads nothing.
"""

import base64
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from simdrt.tokenizer.codec import checked_ids

MODELS = "text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large"
FILE_NAME = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"  # tiktoken's hash of its address
FILE_BYTES = 1_681_126
SHA256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"


def texts_of(given: list[Any]) -> list[str]:
    """From one list of ids, or several. A long text may have been split inside a character."""
    pieces, lists = _pieces(), given if isinstance(given[0], list) else [given]
    texts = (b"".join(pieces[id] for id in checked_ids(ids, len(pieces))) for ids in lists)
    return [text.decode(errors="ignore") for text in texts]


@functools.cache
def _pieces() -> list[bytes]:
    folder = os.environ.get("TIKTOKEN_CACHE_DIR") or os.environ.get("DATA_GYM_CACHE_DIR")
    path = Path(folder or os.path.join(tempfile.gettempdir(), "data-gym-cache"), FILE_NAME)
    is_there = os.access(path, os.R_OK) and path.is_file() and path.stat().st_size == FILE_BYTES
    if not is_there or hashlib.sha256(table := path.read_bytes()).hexdigest() != SHA256:
        raise ValueError(
            "these are OpenAI's token ids, and tiktoken's cache on the server lacks them. "
            "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
        )
    return [base64.b64decode(line.split()[0]) for line in table.splitlines()]
