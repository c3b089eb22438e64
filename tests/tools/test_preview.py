import sys

import pytest
from PIL import Image

import feedline as fl
from feedline.tools.preview import run_preview
from support import python

PRELUDE = """
import numpy as np, feedline as fl
colours = np.array([(255, 0, 0), (0, 0, 255), (255, 255, 0)], "u1")
images = np.broadcast_to(colours[:, None, None], (3, 16, 16, 3)).copy()
"""


@pytest.fixture
def preview(tmp_path, capsys, monkeypatch):
    """`preview(expression)` is what the command prints, and the colours in its picture."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(expression, output="out.png", count=None, step=0):
        (tmp_path / "train.py").write_text(f"{PRELUDE}\ndata = {expression}")
        run_preview(f"{tmp_path}/train.py:data", str(tmp_path / output), count, step, 0, 0, None)
        if not (tmp_path / output).exists():
            return capsys.readouterr().out, None
        with Image.open(tmp_path / output) as picture:
            return capsys.readouterr().out, {colour for _, colour in picture.getcolors(2**24)}

    return run


@pytest.mark.parametrize(
    "expression",
    [
        "fl.arrays({'image': images, 'label': np.arange(3)}).batch(3)",
        "fl.arrays((images, np.arange(3)))",
        "fl.arrays({'x': images.transpose(0, 3, 1, 2) / np.float32(50) - 2}).batch(3)",
        "fl.arrays({'x': images}).map(lambda s: {'a': {'b': s['x']}}).batch(4, remainder='pad')",
        "fl.arrays({'x': images}).batch(3, collate=list)",
        "fl.arrays({'x': images}).batch(3, collate=lambda _: [images, np.arange(3)])",
    ],
)
def test_images_of_any_layout_are_drawn_in_their_own_colours(preview, expression):
    assert preview(expression)[1] >= {(255, 0, 0), (0, 0, 255), (255, 255, 0)}


def test_views_lie_side_by_side(preview, tmp_path):
    views = "{'a': [[lambda image: image.point(lambda v: v // 2)]], 'b': [[], []]}"
    colours = preview(f"fl.arrays({{'x': images[:1]}}).decode_image('x', views={views})")[1]
    with Image.open(tmp_path / "out.png") as picture:
        row = [picture.getpixel((x, 50)) for x in (70, 200, 330)]
    assert row == [(127, 0, 0), (255, 0, 0), (255, 0, 0)] and (0, 0, 255) not in colours


def test_step_and_count_choose_the_samples(preview):
    output, colours = preview("fl.arrays({'x': images}).repeat(2).batch(2)", count=1, step=1)
    assert "uint8 (2, 16, 16, 3)  0 to 255" in output and "Drew 1 of them" in output
    assert (255, 255, 0) in colours and (255, 0, 0) not in colours


def test_masks_and_boxes_are_drawn(preview):
    fields = (
        "'x': images, 'mask': np.ones((3, 16, 16), 'u1'), 'boxes': np.array([[[2, 2, 9, 9]]] * 3)"
    )
    assert preview(f"fl.arrays({{{fields}}}).batch(3)")[1] >= {(97, 57, 173), (0, 255, 80)}


def test_objects_masks_and_soft_labels_are_drawn(preview):
    masks = "np.repeat(np.eye(2, dtype='u1'), 8, 1)[None, :, :, None].repeat(16, 3).repeat(3, 0)"
    data = f"fl.arrays({{'image': images, 'masks': {masks}, 'label': np.arange(3)}}).batch(3)"
    assert preview(f"{data}.map(fl.image.mixup(100))")[1] >= {(97, 57, 173), (194, 114, 90)}


def test_boxes_are_drawn_in_one_place_whatever_their_format(preview, tmp_path):
    sheets = set()
    for format, box in [("xyxy", [2, 4, 10, 6]), ("cxcywh_fraction", [0.375, 0.625, 0.5, 0.25])]:
        source = f"fl.source([{{'boxes': [{box}], 'x': images[0, :8]}}])"
        _, colours = preview(f"{source}.decode_image('x', boxes='boxes', box_format={format!r})")
        assert (0, 255, 80) in colours
        sheets.add((tmp_path / "out.png").read_bytes())
    assert len(sheets) == 1


@pytest.mark.parametrize("axis", [-1, {"wave": 1}])
def test_rows_lose_their_padding_on_the_axis_of_their_length(preview, axis):
    waves = "fl.source([{'wave': np.full((2, n), n)} for n in (1, 3)])"
    output, _ = preview(f"{waves}.batch(2, pad={{'wave': 0}}, length_axis={axis})")
    assert "[1 1]" in output and "[3 3 3 3 3 3]" in output


def test_images_that_are_still_encoded_are_drawn(preview, shared_data):
    output, colours = preview(f"fl.image_folder('{shared_data}/imagenet/images')", count=3)
    assert "bytes: JPEG" in output and len(colours) > 1000


def test_text_comes_as_rows_that_cannot_command_the_terminal(preview, tmp_path):
    (tmp_path / "a.txt").write_text("one small step\n\x1b[2Jfor a loader\n")
    output, colours = preview(f"fl.text_lines('{tmp_path}/a.txt').batch(2)")
    assert "0  text  'one small step'\n1  text  '\\x1b[2Jfor a loader'" in output
    assert colours is None


def test_labels_that_the_font_lacks_are_told_apart(preview, tmp_path):
    sheets = set()
    for label in ("猫", "犬", "\x1b[2J", "w" * 9999):
        preview(f"fl.source([{{'x': images[0], 'label': {label!r}}}])")
        sheets.add((tmp_path / "out.png").read_bytes())
    assert len(sheets) == 4


def test_a_step_past_the_end_is_told_from_a_pipeline_with_none(preview):
    with pytest.raises(fl.FeedlineError, match="An epoch has 2 steps"):
        preview("fl.arrays({'x': images}).batch(2)", step=2)
    with pytest.raises(fl.FeedlineError, match=r"gives nothing\. Check its take"):
        preview("fl.arrays({'x': images}).take(0).batch(2)")


def test_bytes_are_read_as_text_and_tokens_are_not(preview):
    text = "np.frombuffer(b'plain words here', 'u1')[None]"
    output, _ = preview(f"fl.arrays({{'a': {text}, 'b': np.arange(40, 80)[None]}}).batch(1)")
    assert "as text: 'plain words here'" in output
    assert "[40 41 42" in output and "(40 in all)" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "a.txt"}, "picture.s suffix"),
        ({"output": "absent/a.png"}, "Cannot write"),
        ({"step": 9}, "nothing at step 9"),
    ],
)
def test_mistakes_are_explained(preview, options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        preview("fl.arrays({'x': images})", **options)


def test_the_command_writes_its_picture_in_the_working_folder(tmp_path):
    (tmp_path / "train.py").write_text(f"{PRELUDE}\ndata = fl.arrays({{'x': images}}).batch(3)")
    command = python("-m", "feedline", "preview", "train.py:data", cwd=tmp_path)
    assert "Drew 3 of them in preview.png" in command.communicate()[0]
    assert command.returncode == 0 and (tmp_path / "preview.png").exists()


def test_a_warning_cannot_command_the_terminal(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    (tmp_path / "\x1b[2J.txt").write_text("")
    (tmp_path / "train.py").write_text(f"{PRELUDE}\ndata = fl.text_lines('*.txt')")
    output = python("-m", "feedline", "preview", "train.py:data", cwd=tmp_path).communicate()[0]
    assert "no samples in" in output and "\\x1b[2J.txt" in output and "\x1b" not in output


TALK = [{"role": role, "content": role[::-1]} for role in ("system", "user", "assistant")]
CHAT = f"fl.source({[{'text': TALK}] * 2}).tokenize('HuggingFaceTB/SmolLM2-135M-Instruct')"


@pytest.mark.parametrize(
    "rest",
    [
        ".pack('tokens', 64).batch(1)",
        ".pack('tokens', 64).batch(1).map(fl.text.causal_lm())",
        ".pack('tokens', 64).batch(1).map(fl.text.causal_lm(shift=True))",
        ".batch(2, pad={'tokens': 0, 'labels': -100}, pad_side='left', pad_multiple=64)",
    ],
)
def test_rows_of_tokens_show_their_documents_and_what_is_learnt(preview, rest):
    said = " ".join(preview(CHAT + rest)[0].split())
    assert said.count("learnt 'tnatsissa<|im_end|>'") == said.count("learnt") == 2
    assert said.count(r"ignored '<|im_start|>system\nmetsys") == 2
    assert ("document 2" in said) == ("pack" in rest)
    assert "padding" in said


def test_packed_rows_with_no_tokenizer_show_their_numbers(preview):
    said, _ = preview("fl.source([{'tokens': [1, 2]}, {'tokens': [3]}]).pack('tokens', 4)")
    assert "document 1 0:2 [1 2] document 2 2:3 [3] padding 3:4" in " ".join(said.split())
    assert "--tokenizer" in said


def test_a_batchs_lone_values_are_shown(preview):
    data = "fl.arrays({'x': np.arange(3)}).batch(3).map(lambda b: {**b, 'most': 7, 'flag': False})"
    lines = [line.split() for line in preview(data)[0].splitlines()]
    assert ["most", "int", "7"] in lines and ["flag", "bool", "False"] in lines
