"""A tokenizer for random weights. Text is encoded byte by byte, and every other id decodes to a made-up word."""

import json
from collections.abc import Mapping
from itertools import chain, islice, product
from string import ascii_lowercase
from typing import Any

END_OF_TURN = 256
"""The first id after the bytes'."""
_END = "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def documents(vocabulary: int, end_of_turn: int = END_OF_TURN, special: Mapping[int, str] = {}) -> dict[str, Any]:
    """Return its JSON files, by name. ``special`` gives further tokens by their ids."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ("\u0120" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))  # U+0120 is the space.
    tokens = list(islice(chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), vocabulary))
    special = {end_of_turn: _END, **special}
    for index, token in special.items():
        tokens[index] = token
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END},
    }
