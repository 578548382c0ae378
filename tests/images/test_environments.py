"""Images in an environment's rows, observations and tool results."""

import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

from rollstream.config.loading import load_recipe
from rollstream.data import training_tasks
from rollstream.images.files import digest_of, from_data_url, picture
from rollstream.images.markers import EDGE, marker
from rollstream.planning.checks.user_code import check_agents
from rollstream.producers.chat_clients.endpoint import Endpoint, http_session
from rollstream.producers.environments.episode import Environment
from rollstream.producers.environments.image_parts import as_json
from rollstream.producers.environments.inline_images import (
    as_taken_by,
    as_text,
    inlined,
    shortened,
    without_images,
)
from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.offline.examples import Examples
from rollstream.schemas.errors import InputError
from tests.support.cli import rollstream, tail
from tests.support.episodes import provider
from tests.support.library_pythons import library_python
from tests.support.vision import png, url

RED, IMAGES = png("red"), "model.images=true"
BASE64 = url("red").partition(",")[2]
FRAME = np.full((40, 32, 3), (255, 0, 0), np.uint8)
COLOURS = {(255, 0, 0): "red", (0, 0, 255): "blue", (0, 128, 0): "green"}


@dataclass
class Page:
    shot: bytes


def described(content):
    """A message's content with each image as its colour, such as `[red]`."""

    def words(part):
        if part["type"] == "text":
            return part["text"]
        image = picture(from_data_url(part["image_url"]["url"]))
        return f"[{COLOURS.get(image.getpixel((0, image.height - 1)), 'other')}]"

    return content if isinstance(content, str) else "".join(map(words, content))


def crossed(value, images=True):
    """The worker's text for what the user's code returned."""
    data = json.loads(json.dumps(as_json(value, images, lambda each: each.tolist())))
    return as_text(inlined(data, images))


def sent(text):
    return as_taken_by(Endpoint(None, "", None, {}), [{"content": text}])[0]["content"]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (Image.new("RGB", (8, 8), "red"), "[red]"),
        (Image.new("RGB", (8, 8), "red").convert("CMYK"), "[red]"),
        (RED, "[red]"),
        (png("white", format="JPEG"), "[other]"),
        (FRAME, "[red]"),
        (np.full((40, 32, 4), (0, 0, 255, 255), np.uint8)[::-1], "[blue]"),
        (("Look:", FRAME, "Well?", "Go."), "Look:[red]Well?\nGo."),
        ({"frame": FRAME, "lives": 3}, '{"frame": "[red]", "lives": 3}'),
        (Page(RED), '{"shot": "[red]"}'),
        ([{"type": "text", "text": "a"}, {"type": "image", "image": FRAME}], "a[red]"),
        ({"type": "image_url", "image_url": {"url": url("red")}}, "[red]"),
        ({"type": "image", "data": BASE64, "mimeType": "image/png"}, "[red]"),
        ({"type": "image", "source": {"media_type": "image/png", "data": BASE64}}, "[red]"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_each_form_of_an_image_is_shown_or_names_the_key(value, shown):
    assert described(sent(crossed(value))) == shown
    with pytest.raises(InputError, match=r"returned an image.*model\.images=true"):
        crossed(value, images=False)


def test_files_and_pixels_arrive_unchanged():
    noise = np.random.default_rng(0).integers(0, 256, (33, 47, 3), np.uint8)
    values = [jpeg := png("red", format="JPEG"), noise, noise[:, :, 0], noise[:, :, :1]]
    file, *frames = (from_data_url(each["image_url"]["url"]) for each in sent(crossed(values)))
    assert file == jpeg
    for frame, pixels in zip(frames, (noise, *[noise[:, :, :1]] * 2), strict=True):
        assert (np.array(picture(frame)) == pixels).all()


@pytest.mark.parametrize("images", [False, True])
def test_text_and_other_data_never_become_an_image(images, tmp_path):
    (path := tmp_path / "red.png").write_bytes(RED)
    part = json.dumps({"type": "image_url", "image_url": {"url": url("red")}})
    for text in (str(path), url("red"), part, "<image>", marker(digest_of(RED)), EDGE * 2):
        assert sent(crossed(text, images)) == text
    found = {"type": "image", "image": str(path), "title": "Red"}
    for data in (["a", "b"], [found], {"image": url("red")}):
        assert json.loads(sent(crossed(data, images))) == data
    for board in (np.eye(8, dtype=np.uint8), FRAME.astype(int)):
        assert json.loads(sent(crossed(board, images))) == board.tolist()


def test_a_small_array_stays_data_for_a_model_that_reads_text():
    assert json.loads(crossed(FRAME[:7, :7], images=False)) == FRAME[:7, :7].tolist()
    assert described(sent(crossed(FRAME[:7, :7]))) == "[red]"


@pytest.mark.parametrize(
    "pixels", [FRAME / 255, FRAME.transpose(2, 0, 1), torch.tensor(FRAME)], ids=range(3)
)
def test_pixels_in_another_form_are_not_shown_as_numbers(pixels):
    with pytest.raises(InputError, match=r"returned an array of \S+ with the shape .*uint8"):
        crossed(["Look:", pixels])
    assert json.loads(crossed(pixels.tolist())) == pixels.tolist()


def test_a_bad_image_is_refused_and_no_path_is_read(tmp_path, monkeypatch):
    (path := tmp_path / "red.png").write_bytes(RED)
    with pytest.raises(InputError, match=r"bad image.*no base64 data URL"):
        crossed({"type": "image", "image": str(path)})
    with pytest.raises(InputError, match=r"bad image.*damaged"):
        crossed(RED[:10])
    monkeypatch.setattr("rollstream.images.files.MAX_IMAGE_BYTES", 10)
    with pytest.raises(InputError, match=r"bad image.*larger than"):
        crossed(FRAME)


def test_a_long_result_loses_the_middle_of_its_text_and_keeps_its_images():
    draw, image = random.Random(0), crossed(RED)
    for _ in range(200):
        texts = ["".join(draw.choices("abc", k=draw.choice([0, 5, 10, 17]))) for _ in range(4)]
        whole, short = "".join(texts), shortened(image.join(texts), 20)
        cut = f"{whole[:10]}\n[{len(whole) - 20} characters left out]\n{whole[-10:]}"
        assert without_images(short).replace("<image>", "") == (cut if len(whole) > 20 else whole)
        assert short.count(image) == 3


async def episodes(recipe, *replies):
    """For each task, the episode and the last request's messages. Replies are text or a call."""

    def answer(body):
        turn = sum(each["role"] == "assistant" for each in body["messages"])
        reply = replies[min(turn, len(replies) - 1)]
        return reply if isinstance(reply, str) else {"tool_calls": [reply]}

    played = []
    async with (
        provider(answer) as (address, requests),
        http_session() as http,
        Environment.open(recipe) as environment,
    ):
        for task in training_tasks(recipe)[:3]:
            episode = await environment.play(task, Endpoint(http, address, None, {}))
            given = (each for each in requests[-1]["messages"] if each["role"] != "assistant")
            played.append((episode, [described(each["content"]) for each in given]))
    return played


OWN = """
import numpy as np
from PIL import Image

class Viewer:
    def __init__(self, task):
        self.task, self.tools = task, [self.zoom]

    def zoom(self):
        return "Not <image> but:", Image.open(self.task["images"][0]).crop((0, 0, 8, 8))

    def check(self, transcript):
        return float(transcript[2]["content"] == "Not <image> but:<image>")

def customer(task, messages):
    if len(messages) < 2:
        return "My <image>"
    return "###STOP###" if len(messages) > 2 else messages[0]["content"]

class Game:
    def reset(self, task):
        return Image.open(task["images"][0]) if task.get("opens") else "Go."

    def step(self, action):
        return np.random.randint(0, 256, (64, 64, 3), np.uint8), 1, False

class Board:
    players, player = ["a", "b"], "a"

    def reset(self):
        return [{"role": "user", "content": ["Move.", Image.new("RGB", (8, 8), "blue")]}]

    def step(self, action):
        self.player, done = "b", self.player == "b"
        return self.reset(), 0, done
"""
SERVER = """
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("camera")

@server.tool(structured_output=False)
def shoot():
    return ["Here:", Image(path="red.png")]

server.run()
"""


@pytest.fixture
def own(bench):
    bench.write("own.py", OWN)
    (bench.folder / "red.png").write_bytes(RED)
    return bench


async def test_a_rows_images_and_a_tools_reach_the_model(own):
    parts = [{"type": "text", "text": "See"}, {"type": "image", "image": "red.png"}]
    rows = [
        {"prompt": "Is <image> red?", "images": ["red.png"]},
        {"prompt": [{"role": "user", "content": parts}]},
    ]
    recipe = own.recipe(rows, "environment.function=own.py:Viewer", IMAGES)
    played = await episodes(recipe, {"name": "zoom"}, "Yes.")
    result = "Not <image> but:[red]"
    assert [seen for _, seen in played] == [["Is [red] red?", result], ["See[red]", result]]
    assert [episode.score.total for episode, _ in played] == [1, 1]


@pytest.mark.slow
async def test_a_scenarios_images_come_with_the_users_first_words(own):
    settings = "environment.function=own.py:Viewer", "user.script=own.py:customer", IMAGES
    recipe = own.recipe([{"user_scenario": "Ask.", "image": "red.png"}], *settings)
    ((_, seen),) = await episodes(recipe, "Yes?")
    assert seen == ["[red]My <image>", "<image>My <image>"]


def test_a_row_needs_an_image_for_each_place(own):
    row = {"prompt": "<image><image>", "image": "red.png"}
    with pytest.raises(InputError, match=r"tasks\.jsonl:1: the prompt has 2 <image>"):
        training_tasks(own.recipe([row], "environment.function=own.py:Viewer", IMAGES))


async def test_an_episode_ends_once_its_frames_fill_a_request(own):
    rows = [{"image": "red.png"} | each for each in ({}, {"opens": True}, {"prompt": "Play."})]
    settings = "environment.function=own.py:Game", "gateway.max_body_mb=0.04", IMAGES
    played = await episodes(own.recipe(rows, *settings), "left")
    assert [seen[0] for _, seen in played] == ["[red]\n\nGo.", "[red]", "[red]Play.\n\nGo."]
    for episode, seen in played:
        assert seen[1:] == ["[other]"] * 2
        assert (episode.overflow, episode.score.total) == ("gateway.max_body_mb (0.04)", 3)


@pytest.mark.slow
async def test_an_opponent_on_a_server_sees_the_board(own):
    async with provider(lambda body: "mine") as (address, requests):
        user = f"user.url={address}", "user.model=m", "environment.self_play=false"
        recipe = own.recipe([{"seed": 0}], "environment.function=own.py:Board", IMAGES, *user)
        await episodes(recipe, "move")
    assert [described(each["content"]) for each in requests[0]["messages"]] == ["Move.[blue]"]


@pytest.mark.slow
async def test_check_names_the_key_that_a_first_frame_needs(own):
    with pytest.raises(InputError, match=r"reset returned an image.*model\.images=true"):
        await check_agents(own.recipe([{"seed": 0}], "environment.function=own.py:Board"))


@pytest.mark.slow
@pytest.mark.parametrize(("images", "shown"), [(True, "Here:[red]"), (False, "Here:\n[image]")])
async def test_an_mcp_tools_image(own, images, shown):
    own.write("server.py", SERVER)
    settings = "environment.mcp=python server.py", f"model.images={images}"
    ((_, seen),) = await episodes(own.recipe([{"prompt": "Hi"}], *settings), {"name": "shoot"}, ".")
    assert seen == ["Hi", shown]


BROWSER = f"""
from openenv.core.env_server import Action, Environment, Observation, State, create_app

class Typed(Action):
    text: str

class Page(Observation):
    text: str = ""
    screenshot: str | list[list[list[int]]]

class Browser(Environment):
    state = State()

    def reset(self):
        return Page(screenshot=[[[0, 0, 0]] * 32] * 39 + [[[0, 0, 255]] * 32])

    def step(self, action):
        return Page(text=action.text, screenshot="{BASE64}", done=action.text == "bye")

app = create_app(Browser, Typed, Page)
"""
CAMERA = f"""
import base64
from fastmcp import FastMCP
from fastmcp.utilities.types import Image
from openenv.core.env_server import Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

class Camera(MCPEnvironment):
    state = State()

    def __init__(self):
        mcp = FastMCP("camera")

        @mcp.tool
        def shoot() -> Image:
            return Image(data=base64.b64decode("{BASE64}"))

        super().__init__(mcp)

    def reset(self):
        return Observation(metadata={{"task": "Shoot."}})

    def _step_impl(self, action, **options):
        raise NotImplementedError

app = create_app(Camera, CallToolAction, CallToolObservation)
"""
TASKSET = f"""
import verifiers.v1 as vf

__all__ = ["Colours"]

class Colour(vf.Task):
    @vf.reward
    async def right(self, trace):
        return float(trace.last_reply == "red")

class Colours(vf.Taskset[Colour, vf.TasksetConfig]):
    def load(self):
        image = {{"type": "image_url", "image_url": {{"url": "{url("red")}"}}}}
        parts = [{{"type": "text", "text": "Which?"}}, image]
        return [Colour(vf.TaskData(prompt=[{{"role": "user", "content": parts}}]))]
"""


@pytest.mark.slow
async def test_an_openenv_screenshot_as_pixels_or_in_base64(bench, bubblewrap):
    bench.write("browser.py", BROWSER)
    settings = "environment.openenv=browser.py", library_python("openenv")
    ((_, seen),) = await episodes(bench.recipe([{"seed": 0}], *settings, IMAGES), BASE64, "bye")
    assert seen[1:] == ["[blue]", f'{{"text": "{BASE64}", "screenshot": "[red]"}}']
    with pytest.raises(InputError, match=r"model\.images=true"):
        await check_agents(bench.recipe([{"seed": 0}], *settings))


@pytest.mark.slow
async def test_an_openenv_tools_image(bench, bubblewrap):
    bench.write("camera.py", CAMERA)
    settings = "environment.openenv=camera.py", library_python("openenv"), IMAGES
    ((_, seen),) = await episodes(bench.recipe([{"seed": 0}], *settings), {"name": "shoot"}, ".")
    assert seen == ["Shoot.", "[red]"]


@pytest.mark.slow
async def test_a_verifiers_task_with_an_image(bench, bubblewrap):
    bench.write("colours.py", TASKSET)
    settings = "environment.verifiers=colours.py", library_python("verifiers")
    ((episode, seen),) = await episodes(bench.without_data(*settings, IMAGES), "red")
    assert (seen, episode.score.total) == (["Which?[red]"], 1)
    with pytest.raises(RolloutFailed, match=r"model\.images=true"):
        await episodes(bench.without_data(*settings), "red")


LIGHTS = """
import gymnasium, numpy as np

class Lights(gymnasium.Env):
    def reset(self, seed):
        self.turn = 0
        return ["say", np.full((16, 16, 3), (0, 128, 0), np.uint8)], {}

    def step(self, action):
        self.turn += 1
        frame = np.full((8 * self.turn, 32, 3), 100 * self.turn % 256, np.uint8)
        return frame, sum(map(str.isdigit, action)), self.turn == 3, False, {}
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_trains_on_a_new_frame_at_each_turn(vision_model, tmp_path, on_cluster):
    (tmp_path / "lights.py").write_text(LIGHTS)
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "see<image>", "image": "red.png"}')
    model = {"path": str(vision_model), "images": True, "device": "cpu"}
    sections = {
        "model": model,
        "data": {"train": "tasks.jsonl"},
        "environment": {"function": "lights.py:Lights"},
        "gateway": {"port": 0},
        "rollout": {"max_new_tokens": 4, "group_size": 4},
        "masker": {"spot_check": False},
        "rejection_sampling": {"metric": "binary_kl", "upper": 1e9},
        "staleness": {"run_ahead": 0},
        "advantage": {"drop_no_signal": False},
        "train": {"steps": 2, "groups_per_step": 1},
    }
    (tmp_path / "lights.yaml").write_text(json.dumps(sections))
    tried = rollstream("try", "lights.yaml", "--groups", 1, cwd=tmp_path).stdout
    assert "see<image>" in tried and tried.count("<image>") == 4 and EDGE not in tried
    rollstream("up", "lights.yaml", *on_cluster, cwd=tmp_path)

    stored = {file.name for file in (tmp_path / "run/images/1").iterdir()}
    assert len(stored) == 4 and digest_of(RED) in stored
    trajectories = tail("trajectories", "run", cwd=tmp_path)
    assert len(trajectories) >= 8
    for segments in (each["segments"] for each in trajectories):
        assert all(each.get("parent") in (None, n - 1) for n, each in enumerate(segments))
        shown = [[image["digest"] for image in each.get("images") or ()] for each in segments]
        assert [len(each) for each in shown if each] == [2, 1, 1]
        assert {digest for each in shown for digest in each} == stored
    first = tail("samples", "run", cwd=tmp_path)[0]
    segments = (each for own in first["trajectories"] for each in own["segments"])
    sampled = [value for each in segments for value in each.get("logprobs") or ()]
    assert first["scored_version"] == 0
    assert first["scored_logprobs"] == pytest.approx(sampled, abs=1e-4)
    turns = rollstream("tail", "run", "turns", "--from-start", "--no-follow", cwd=tmp_path).stdout
    assert "user: see<image>" in turns and "user: <image>" in turns
    assert tail("weights", "run", cwd=tmp_path)[0]["metrics"]["logprob_gap_max"] < 1e-4

    best = rollstream("best", "run", "--top", 2, cwd=tmp_path).stdout
    (tmp_path / "best.jsonl").write_text(best)
    sft = {"algorithm": "sft", "model": model, "data": {"train": "best.jsonl"}}
    (tmp_path / "sft.yaml").write_text(json.dumps(sft))
    task = training_tasks(recipe := load_recipe(tmp_path / "sft.yaml", []))[0]
    (example,) = (examples := Examples(recipe)).group(task)
    assert {image.digest for each in example.segments for image in each.images or ()} == stored
    one_more = task.row | {"images": [*task.row["images"], url("blue")]}
    with pytest.raises(InputError, match=r"5 image\(s\) need"):
        examples.group(task.model_copy(update={"row": one_more}))
