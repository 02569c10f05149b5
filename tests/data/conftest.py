import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from miles.config.inputs import DataConfig
from miles.data import load_prompts, load_tokenizer

CHATML = (
    "<s>{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if terse %}Briefly: {% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """A byte-level BPE that adds a BOS, with a chat template that writes one too."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["what is the answer to the question\n\n    asked by the user assistant"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    folder = tmp_path_factory.mktemp("tokenizer")
    special = {"bos_token": "<s>", "eos_token": "<|end|>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML, **special).save_pretrained(folder)
    return load_tokenizer(folder)


@pytest.fixture
def write(tmp_path):
    """Saves text, bytes or a list of records, and returns the path."""

    def write(content, name="prompts.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


@pytest.fixture
def load(tokenizer, write):
    """Loads a path or, given `records`, a new file of them. Other keywords are `data` options."""

    def load(path=None, *, records=None, limit=1000, vocab_size=None, supervised=False, check=None, **options):
        config = DataConfig(path=path if records is None else write(records), **options)
        sizes = {"max_prompt_tokens": limit, "vocab_size": vocab_size or len(tokenizer)}
        return load_prompts(config, tokenizer, supervised=supervised, check=check, **sizes)

    return load
