"""What slime's plug-ins use for images."""

from typing import Any

from slime_bridge.dialect.helpers import load_tokenizer, model_source
from slime_bridge.run.images import pad_token, read_images
from slime_bridge.run.route import ROUTE

_SETTINGS = ("preprocessor_config.json", "processor_config.json")


class Processor:
    """Stands for the model's processor. It makes the ids that the run makes, under `data.max_image_pixels` too.

    It makes no pixels: the engine and the trainer do that from the images.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.image_token = tokenizer, pad_token(tokenizer)
        self.apply_chat_template, self.decode = tokenizer.apply_chat_template, tokenizer.decode

    def __call__(
        self,
        images: Any = None,
        text: str | list[str] = "",
        videos: Any = None,
        *,
        return_tensors: str | None = None,
        padding: Any = False,
        add_special_tokens: bool = False,
    ) -> Any:
        from transformers import BatchEncoding

        texts = [text] if isinstance(text, str) else text
        if videos or len(texts) != 1 or not isinstance(texts[0], str):
            raise ValueError("The processor takes one text, already in the chat template's form, and no video.")
        if shown := read_images(images):
            ids = ROUTE.image_tokens.encode(self.tokenizer, texts[0], shown)
        else:
            ids = self.tokenizer.encode(texts[0], add_special_tokens=add_special_tokens)
        return BatchEncoding({"input_ids": [ids], "attention_mask": [[1] * len(ids)]}, tensor_type=return_tensors)


def load_processor(path: str, **kwargs: Any) -> Processor | None:
    """None for a model of text alone."""
    folder = model_source(path)
    return Processor(load_tokenizer(path, **kwargs)) if any((folder / name).exists() for name in _SETTINGS) else None


def build_processor_kwargs(multimodal_inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    return dict(multimodal_inputs or {})


def encode_image_for_rollout_engine(image: Any) -> str:
    """A data URL for `image_data`."""
    return read_images([image])[0].url
