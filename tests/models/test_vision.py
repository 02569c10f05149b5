"""An image's pixels and tokens are those that Pillow and the model's own processor give."""

import functools
import json

import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoImageProcessor

from miles.engine.launch import EngineSpec, argument_problems
from miles.errors import ConfigError
from miles.image import BadImage, Image, as_image
from miles.models import read_model_spec
from miles.models.hf_config import portable_config, text_only_config
from miles.models.vision.forward import TowerModule
from miles.models.vision.reading import with_tower
from tests.support.reference import processed
from tests.support.vision import file_bytes, image, noise, tower_of, write_seeing_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda family: write_seeing_model(tmp_path_factory.mktemp(family) / "model", family))


def assert_same_pixels(folder, data):
    tower, theirs = tower_of(folder), processed(folder, [data])["pixel_values"]
    pixels = torch.from_numpy(tower.sizing.pixels(Image(data)))
    if theirs.ndim == 2:
        ours = TowerModule(tower, torch.float32)._patches(pixels)[0]
    else:
        ours = (pixels.permute(0, 3, 1, 2)[None] / 255 - 0.5) / 0.5
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    assert tower.sizing.grid(Image(data).size).tokens == pixels[..., 0].numel() // tower.sizing.cell**2


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
@settings(max_examples=40)
@given(width=st.integers(1, 120), height=st.integers(1, 120))
def test_an_image_of_any_size_has_the_processors_pixels(model, family, width, height):
    assert_same_pixels(model(family), file_bytes(noise(0, width, height)))


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_so_has_one_of_any_mode_format_and_rotation(model, family):
    picture, exif = noise(1, 40, 22), PIL.Image.Exif()
    translucent = picture.copy()
    translucent.putalpha(noise(2, 40, 22).convert("L"))
    files = [file_bytes(picture.convert(mode)) for mode in ("1", "L", "LA", "P")]
    files += [file_bytes(translucent), file_bytes(picture.convert("L").convert("I;16"))]
    files += [file_bytes(picture.convert("CMYK"), "JPEG"), file_bytes(picture, "GIF"), file_bytes(picture, "BMP")]
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        files += [file_bytes(picture, kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP", "TIFF")]
    for data in files:
        assert Image(data).size == Image(data).open().size
        assert_same_pixels(model(family), data)


def test_an_image_from_pillow_keeps_its_rotation():
    (exif := PIL.Image.Exif())[0x0112] = 6
    turned = Image(file_bytes(noise(1, 40, 22), "JPEG", exif=exif))
    with turned._opened() as file:
        assert as_image(file).open().tobytes() == turned.open().tobytes()


def test_the_limit_on_pixels_is_the_processors_own_setting(model):
    folder, large = model("qwen3_vl"), image(0, 200, 90)
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    [[_, rows, columns]] = processor([large.open()], size={"shortest_edge": 256, "longest_edge": 1024}).image_grid_thw
    assert tower_of(folder, 1024).sizing.grid(large.size) == (1, rows // 2, columns // 2)
    assert tower_of(model("idefics3"), 256).sizing.grid(large.size).tiles == 1
    with pytest.raises(BadImage, match="200 times"):
        tower_of(folder).sizing.grid((402, 2))


def test_qwen_2_5_vl_reads_alike_as_it_is_published_with_its_text_model_at_the_top(model, tmp_path):
    folder = write_seeing_model(tmp_path / "flat", "qwen2_5_vl")
    nested = json.loads((folder / "config.json").read_text())
    text = nested.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}, "rope_theta": 1e3}
    (folder / "config.json").write_text(json.dumps(flat := text | nested | scaling))
    assert read_model_spec(folder).layers == read_model_spec(model("qwen2_5_vl")).layers
    assert tower_of(folder) == tower_of(model("qwen2_5_vl"))
    served = text_only_config(portable_config(flat, "float32"), tower_of(folder))
    assert rope.items() <= served["rope_parameters"].items()
    assert (served["model_type"], "text_config" in portable_config(flat, "float32")) == ("qwen2", False)


@pytest.mark.parametrize(
    ("processor", "complaint"), [({"do_resize": False}, "turns do_resize off"), ({"patch_size": 8}, "size of a patch")]
)
def test_a_processor_that_is_not_followed_is_refused(tmp_path, processor, complaint):
    folder = write_seeing_model(tmp_path / "model", "qwen3_vl", processor)
    with pytest.raises(ConfigError, match=complaint):
        tower_of(folder)
    assert with_tower(read_model_spec(folder), "none", 2**20).tower is None


def test_an_engine_that_would_drop_an_images_positions_is_refused(model):
    seeing = with_tower(read_model_spec(model("qwen3_vl")), "frozen", 2**20)
    spec = EngineSpec(seeing, "float32", "cpu", 1, 64, 64, 1, 1.0, args={"rl-on-policy-target": "fsdp"})
    assert ["image's positions" in each for each in argument_problems(spec)] == [True]
