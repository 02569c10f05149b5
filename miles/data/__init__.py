"""Prompt files, and the order in which a run reads them."""

from miles.data.loading import load_prompts
from miles.data.order import PromptOrder
from miles.data.prompts import PromptSet
from miles.data.tokenizer import Tokenizer, load_tokenizer, reply_text

__all__ = ["PromptOrder", "PromptSet", "Tokenizer", "load_prompts", "load_tokenizer", "reply_text"]
