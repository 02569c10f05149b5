import json

from miles.files import write_parts
from miles.rundir.journal import write_images
from miles.rundir.sample_file import sample_lines
from miles.sample import Group, Sample
from miles.tracking.report.samples import read_samples
from tests.support.vision import image


def test_a_page_has_each_image_once_and_only_those_that_fit_its_budget(tmp_path):
    pictures, seen_later = [image(seed, 400, 300) for seed in range(20)], image(99)
    groups = [
        Group(row, [Sample(f"{each.mark}?", row=row, index=i, images=[each, seen_later][: i + 1]) for i in range(2)])
        for row, each in enumerate(pictures)
    ]
    assert len(list(write_images(tmp_path, groups + groups))) == 21
    write_parts(path := tmp_path / "step_1.jsonl", sample_lines(groups))
    whole, small = (read_samples(tmp_path, path, budget) for budget in (2_000_000, 60_000))
    first = whole["groups"][0]
    assert (first["prompt"], first["images"]) == ("[image]?", [pictures[0].file_name])
    assert [each["images"] for each in first["attempts"].values()] == [[], [seen_later.file_name]]
    assert len(whole["images"]) == 21 > len(small["images"]) > 1
    assert len(json.dumps(small)) < 60_000
