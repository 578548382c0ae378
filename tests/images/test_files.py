"""Images as users bring them: the files, the rows that name them, and the run's image store."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from rollstream.cli.commands import trying
from rollstream.data import prompt_messages, training_tasks
from rollstream.data.media import images_of, with_image_parts, with_markers, with_stored_images
from rollstream.images import files
from rollstream.images.markers import EDGE, around_markers, marker
from rollstream.images.store import ImageStore
from rollstream.planning.checks.user_code import require_what_rows_need
from rollstream.schemas.errors import InputError
from tests.support.cli import write_task
from tests.support.records import recipe
from tests.support.vision import png, url

RED, BLUE = png("red"), png("blue")


def recipe_in(folder, name="tasks.jsonl", **sections):
    model, data = {"path": "m", "images": True}, {"train": str(folder / name)}
    run, reward = {"name": "test", "dir": folder / "run"}, {"function": "r.py:r"}
    return recipe(run=run, model=model, data=data, reward=reward, **sections)


def load(folder, row):
    (folder / "red.png").write_bytes(RED)
    (folder / "tasks.jsonl").write_text(json.dumps(row))
    return training_tasks(recipe_in(folder))[0]


def parts(*content):
    return [{"role": "user", "content": list(content)}]


TEXT = {"type": "text", "text": "what"}


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"prompt": "what", "image": "red.png"}, ["", "what"]),
        ({"prompt": "what", "Image": "red.png"}, ["", "what"]),
        ({"prompt": "is <image> red", "images": ["red.png"]}, ["is ", " red"]),
        ({"prompt": "what", "images": [{"path": "red.png", "bytes": None}]}, ["", "what"]),
        ({"prompt": "what", "images": [url("red")]}, ["", "what"]),
        ({"prompt": parts(TEXT, {"type": "image"}), "images": ["red.png"]}, ["what", ""]),
        ({"messages": parts({"type": "image", "image": "red.png"}, TEXT)}, ["", "what"]),
        ({"prompt": parts({"type": "image_url", "image_url": {"url": url("red")}})}, ["", ""]),
    ],
)
def test_the_layouts_of_a_row_with_an_image(tmp_path, row, texts):
    task, settings = load(tmp_path, row), recipe_in(tmp_path)
    image_store, digest = ImageStore(settings), files.digest_of(RED)
    ticket = with_stored_images(task, image_store)
    assert "data:" not in json.dumps(ticket.row)
    assert images_of(task, image_store) == images_of(ticket, image_store) == [RED]
    (message,) = with_markers(prompt_messages(ticket, settings.data), [digest])
    assert around_markers(message["content"]) == (texts, [digest])


def test_parquet_as_the_hub_stores_images(tmp_path):
    rows = [{"prompt": "a", "images": [{"bytes": each, "path": None} for each in (RED, BLUE)]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "tasks.parquet")
    settings = recipe_in(tmp_path, "tasks.parquet")
    assert images_of(training_tasks(settings)[0], ImageStore(settings)) == [RED, BLUE]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "absent.png"}, "absent.png is no file"),
        ({"image": "tasks.jsonl"}, "none of PNG, JPEG"),
        ({"image": "https://example.invalid/a.png"}, "addresses are not fetched"),
        ({"image": "data:image/png;base64,a"}, "not valid base64"),
        ({"image": 4}, "must be a path"),
        ({"image": "red.png", "prompt": "<image><image>"}, "2 <image>, and the row 1"),
        ({"prompt": "<image>"}, "1 <image>, and the row 0"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"tasks.jsonl:1: .*{cause}"):
        load(tmp_path, {"prompt": "what"} | row)


def test_a_rows_pixels_are_limited_in_all(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PROMPT_PIXELS", 16 * 16)
    with pytest.raises(InputError, match=r"tasks\.jsonl:1: .*pixels in all"):
        load(tmp_path, {"prompt": "what", "images": ["red.png", url("red")]})


def test_only_a_benchmark_refuses_the_images_that_it_would_not_show(tmp_path):
    task = load(tmp_path, {"prompt": "what", "image": "red.png"})
    require_what_rows_need(recipe_in(tmp_path, environment={"function": "e.py:e"}), [task])
    benchmark = {"environment": {"tau2": {"python": "tau2"}}, "user": {"script": "u.py:u"}}
    with pytest.raises(InputError, match=r"tasks\.jsonl:1: .*τ²-bench can have no images"):
        require_what_rows_need(recipe_in(tmp_path, **benchmark), [task])


def test_text_cannot_pass_for_an_image():
    (shown,) = with_markers([{"role": "user", "content": marker("a" * 64)}], [])
    assert EDGE not in shown["content"]


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (png((0, 0, 0, 0), mode="RGBA"), (255, 255, 255)),
        (png(32768, mode="I;16"), (128, 128, 128)),
        (png((0, 255, 255, 0), mode="CMYK", format="JPEG"), (255, 0, 0)),
        (png("red", format="GIF"), (255, 0, 0)),
        (png("red", format="WEBP", lossless=True), (255, 0, 0)),
    ],
    ids=["transparent", "16 bits", "cmyk", "gif", "webp"],
)
def test_a_picture_is_what_a_viewer_shows(data, colour):
    assert files.picture(data).getpixel((3, 3)) == pytest.approx(colour, abs=2)


def test_a_photo_is_turned_upright():
    (exif := Image.Exif())[0x0112] = 6
    assert files.picture(png("red", (8, 4), format="JPEG", exif=exif)).size == (4, 8)


def test_an_image_that_is_cut_short_or_huge_is_refused():
    with pytest.raises(InputError, match="cut short"):
        files.picture(RED[:50])
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    with pytest.raises(InputError, match="64 million pixels"):
        files.pixels_in(huge.getvalue())
    with pytest.raises(InputError, match="larger than 32 MB"):
        files.from_data_url("data:;base64," + "A" * 44_000_000)


@pytest.mark.parametrize("in_store", [False, True])
def test_the_shelf_holds_each_image_once_and_mends_a_damaged_one(tmp_path, in_store):
    settings = recipe_in(tmp_path, store={"uri": str(tmp_path)} if in_store else {})
    (tmp_path / "rollstream-store.json").write_text("{}")
    (digest,) = {ImageStore(settings).put(RED) for _ in range(2)}
    (file,) = (tmp_path / ("test" if in_store else "run") / "images/1").iterdir()
    file.write_bytes(BLUE)
    with pytest.raises(InputError, match=r"missing from .*, or damaged"):
        ImageStore(settings).get(digest)
    assert ImageStore(settings).get(ImageStore(settings).put(RED)) == RED
    ImageStore(settings).delete(digest)
    assert not file.exists()


def test_a_conversations_images_come_out_as_a_row_takes_them(tmp_path):
    image_store = ImageStore(recipe_in(tmp_path))
    message = {
        "role": "user",
        "content": f"is {marker(image_store.put(RED))}{marker(image_store.put(BLUE))}",
    }
    task = load(tmp_path, {"messages": [with_image_parts(message, image_store)]})
    assert images_of(task, image_store) == [RED, BLUE]
    assert task.row["messages"][0]["content"] == "is <image><image>"


@pytest.fixture
def checked(tmp_path, vision_model, monkeypatch, capsys):
    monkeypatch.chdir(write_task(tmp_path, vision_model))
    load(tmp_path, {"prompt": "what", "Image": "red.png"})

    def checked(*overrides):
        trying.check(tmp_path / "tiny.yaml", list(overrides))
        return "".join(capsys.readouterr())

    return checked


@pytest.mark.integration
def test_an_image_option_may_be_a_size(checked):
    small = "model.image_options={size: {shortest_edge: 64, longest_edge: 64}}"
    counts = [checked("model.images=true", *own).count("image_pad") for own in ([], [small])]
    assert counts == [4, 1]
    with pytest.raises(InputError, match=r"size\.a takes one plain value"):
        checked("model.images=true", "model.image_options={size: {a: {b: 1}}}")


@pytest.mark.integration
def test_check_says_when_model_images_is_missing(checked, tiny_model):
    with pytest.raises(InputError, match=r"needs model\.images=true"):
        checked("data.columns.unused_image=Image")
    with pytest.raises(InputError, match=r"not get the image in 'Image'.*model\.images=true"):
        checked(f"model.path={tiny_model}")
    assert "what" in checked(f"model.path={tiny_model}", "data.columns.unused_image=Image")
