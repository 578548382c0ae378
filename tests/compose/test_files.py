"""What the compose files promise, read from their expansion by the real `docker-compose`."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from rollstream.cli.compose import parse
from rollstream.config.loading import load_recipe, override_recipe
from rollstream.engines.vllm.requirements import FLAGS
from rollstream.log.jars import KAFKA_VERSION
from rollstream.log.login import find_password, read_properties
from rollstream.planning.checks.preflight import read_inputs
from rollstream.planning.memory.machine import Machine
from rollstream.roles import ROLES, process_counts
from rollstream.runtime.compose import logins
from rollstream.runtime.compose.gpus import assigned_gpus, fitted_to_containers
from rollstream.runtime.compose.servers import describe_servers, server_admin_key
from rollstream.runtime.server_install import VERSIONS
from rollstream.schemas.recipe.keys import KEYS
from tests.support.compose.dockerfile import ROOT, copy_context, final_image
from tests.support.compose.model import GPU, VLLM, copy_checkout, expand
from tests.support.large import SHAPES

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def cpu(checkout):
    return expand(checkout, COMPOSE_PROFILES="ui")["services"]


@pytest.fixture(scope="module")
def gpu(checkout):
    return expand(checkout, GPU, COMPOSE_PROFILES="ui")["services"]


@pytest.fixture(scope="module")
def vllm(checkout):
    arguments = "--tensor-parallel-size 2 --chat-template 'a b'"
    return expand(checkout, VLLM, COMPOSE_PROFILES="ui", VLLM_ARGS=arguments)["services"]


@pytest.fixture(params=["cpu", "gpu", "vllm"])
def services(request):
    return request.getfixturevalue(request.param)


def commands(services):
    return {name: parse(each["command"]) for name, each in services.items() if "build" in each}


def recipe_of(services, checkout):
    prepare = commands(services)["prepare"]
    return load_recipe(checkout / prepare["path"], prepare["overrides"])


def mounts(service):
    return {each["target"]: each["source"] for each in service["volumes"]}


def test_images_are_pinned(gpu, vllm):
    images = [each["image"] for each in (gpu | vllm).values() if "build" not in each]
    assert f"vllm/vllm-openai:v{VERSIONS['vllm']}" in images
    assert f"apache/kafka:{KAFKA_VERSION}" in images
    for image in [*images, final_image().base]:
        assert re.search(r":v?\d+\.\d+\.\d+", image)


def test_nothing_runs_as_root_or_as_process_one(services):
    for each in services.values():
        user = each.get("user", final_image().user) if "build" in each else each["user"]
        assert user.partition(":")[0] not in ("", "0", "root")
        assert each["init"] and each["cap_drop"] == ["ALL"] and "privileged" not in each


def test_four_ports_are_published_and_on_loopback(services):
    ports = {
        (name, port["host_ip"], port["published"])
        for name, each in services.items()
        for port in each.get("ports", [])
    }
    expected = {"kafka": "9092", "kafka-ui-proxy": "8080", "gateway": "8400", "dashboard": "8500"}
    assert ports == {(name, "127.0.0.1", port) for name, port in expected.items()}
    assert not any("network_mode" in each for each in services.values())


def test_lasting_services_are_checked_and_restarted_and_a_finished_role_stays_down(services):
    assert services["prepare"]["restart"] == services["logins"]["restart"] == "no"
    for name in services.keys() - {"prepare", "logins"}:
        assert services[name]["healthcheck"]["test"][0] in ("CMD", "CMD-SHELL")
        stays = name in ("kafka", "kafka-ui", "kafka-ui-proxy", "cli", "dashboard")
        assert services[name]["restart"].startswith("unless-stopped" if stays else "on-failure")


def test_state_is_in_named_volumes_and_the_checkout_is_only_read(services):
    kafka = services["kafka"]
    data = kafka["environment"]["KAFKA_LOG_DIRS"]
    assert mounts(kafka) == {data: "kafka", "/mnt/shared/config": "logins"}
    shared = mounts(services["prepare"])
    for name in services.keys() - {"kafka", "kafka-ui"}:
        is_server = name.startswith(("sglang", "vllm"))
        assert mounts(services[name]) | ({"/logins": "logins"} if is_server else {}) == shared
        for volume in services[name]["volumes"]:
            assert volume["type"] == "volume" or volume["read_only"]
    assert mounts(services["prepare"])[final_image().env["HF_HOME"]] == "models"


def test_workers_can_be_scaled(services):
    assert not {"ports", "container_name", "hostname"} & services["rollout"].keys()


def test_the_ui_only_reads_and_asks_for_no_updates(cpu):
    env = cpu["kafka-ui"]["environment"]
    assert (env["KAFKA_CLUSTERS_0_READONLY"], env["GITHUB_RELEASE_INFO_ENABLED"]) == (
        "true",
        "false",
    )
    advertised = cpu["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert f"://{env['KAFKA_CLUSTERS_0_BOOTSTRAPSERVERS']}," in advertised


@pytest.fixture
def written(cpu, tmp_path):
    """Runs the service `logins`, and reads a file of its volume by a container's path."""
    arguments = commands(cpu)["logins"]

    def read(path):
        logins.write_logins(tmp_path, arguments["services"], arguments["host"])
        assert Path(path).parent == arguments["folder"]
        return read_properties(tmp_path / Path(path).name)

    return read


def test_each_listener_asks_for_a_password_that_is_made_once(cpu, written, tmp_path):
    server, env = written("/logins/server.properties"), cpu["kafka"]["environment"]
    names = [each.partition(":")[0] for each in env["KAFKA_LISTENERS"].split(",")]
    protocols = server["listener.security.protocol.map"]
    assert protocols == ",".join(f"{name}:SASL_PLAINTEXT" for name in names)
    assert "KAFKA_LISTENER_SECURITY_PROTOCOL_MAP" not in env
    inside = written(cpu["trainer"]["environment"]["ROLLSTREAM_KAFKA_PROPERTIES"])
    outside = written("/logins/client.properties")
    advertised = f"SERVICES://{inside['bootstrap.servers']},HOST://{outside['bootstrap.servers']}"
    assert env["KAFKA_ADVERTISED_LISTENERS"] == advertised
    assert inside["sasl.password"] == find_password("127.0.0.1:9092", tmp_path)
    assert f'"{inside["sasl.password"]}"' in server["listener.name.host.plain.sasl.jaas.config"]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    assert [
        n
        for n, s in cpu.items()
        for v in s["volumes"]
        if v["source"] == "logins" and not v.get("read_only")
    ] == ["logins"]


def test_the_ui_needs_its_profile_and_a_generated_password(cpu, checkout, written, tmp_path):
    assert cpu.keys() - expand(checkout)["services"].keys() == {"kafka-ui", "kafka-ui-proxy"}
    env = cpu["kafka-ui"]["environment"]
    assert env["AUTH_TYPE"] == "LOGIN_FORM"
    ui = written(path := env["SPRING_CONFIG_ADDITIONAL_LOCATION"].removeprefix("file:"))
    jaas = ui[env["KAFKA_CLUSTERS_0_PROPERTIES_SASL_JAAS_CONFIG"].strip("${}")]
    assert find_password("127.0.0.1:9092", tmp_path) in jaas
    assert ui["spring.security.user.password"] not in jaas and written(path) == ui
    (tmp_path / "ui.properties").unlink()
    assert written(path)["spring.security.user.password"] != ui["spring.security.user.password"]


def test_every_command_parses_and_every_role_of_its_recipe_has_a_service(services, checkout):
    recipe = recipe_of(services, checkout)
    assert recipe.warnings() == []
    assert str(recipe.run.folder) == f"/data/runs/{recipe.run.name}"
    runs = [each for each in commands(services).values() if each["command"] == "run"]
    assert {"gateway", *process_counts(recipe)} <= {each["role"] for each in runs}
    for each in runs:
        assert all(KEYS[override.partition("=")[0]].per_host for override in each["overrides"])
        override_recipe(recipe, each["overrides"])


def test_there_is_a_service_for_every_role(gpu, vllm):
    every = [*commands(gpu).values(), *commands(vllm).values()]
    assert {each.get("role") for each in every} == {None, *ROLES}
    assert gpu.keys() - vllm.keys() == {"sglang", "sglang-evaluator"}
    assert vllm["follower"]["depends_on"].keys() == {"vllm"}


def test_dot_env_picks_the_recipe_and_reaches_the_roles_alone(tmp_path, cpu):
    (copy_checkout(tmp_path) / ".env").write_text(
        "RECIPE=examples/online.yaml\n"
        "ARGS=\"run.name=mine 'data.system=Be brief.' run.dir=/elsewhere\"\n"
        "HF_TOKEN=secret\n"
    )
    services = expand(tmp_path, COMPOSE_PROFILES="ui")["services"]
    recipe = recipe_of(services, tmp_path)
    assert (recipe.online, recipe.data.system) == (True, "Be brief.")
    assert str(recipe.run.folder) == "/data/runs/mine"
    assert services["kafka"] == cpu["kafka"] and services["kafka-ui"] == cpu["kafka-ui"]
    for name in commands(services):
        assert services[name]["environment"]["HF_TOKEN"] == "secret"
        assert services[name]["labels"] != cpu[name]["labels"]


def test_the_overlay_gives_each_rank_a_gpu_and_a_torch_that_can_use_it(gpu, checkout):
    recipe = recipe_of(gpu, checkout)
    assert recipe.rollout.engine == "sglang"
    devices = gpu["trainer"]["environment"]["CUDA_VISIBLE_DEVICES"].split(",")
    assert len(devices) == recipe.train.ranks > 1
    ours = ("prepare", "trainer", "masker", "evaluator", "rollout")
    for name in (*ours, "sglang"):
        assert gpu[name]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert {gpu[name]["build"]["args"]["TORCH_BACKEND"] for name in ours} == {""}


def test_settings_for_one_gpu_send_no_container_to_a_second(checkout):
    services = expand(checkout, GPU, TRAINER_GPUS="0", MASKER_GPU="0")["services"]
    own = (each.get("environment", {}) for each in services.values())
    assert {each.get("CUDA_VISIBLE_DEVICES") for each in own} == {None, "0"}
    places = services["prepare"]["environment"]["ROLLSTREAM_COMPOSE_GPUS"].split()
    assert {each.partition("=")[2] for each in places} == {"0"}


@pytest.fixture
def prepared(request, checkout, chat_model, tmp_path, monkeypatch):
    """An overlay's recipe with an evaluator, as `prepare` fits it to two GPUs of 80 GB."""
    gpu = request.getfixturevalue(getattr(request, "param", "gpu"))
    model = shutil.copytree(chat_model, tmp_path / "it's a model")
    SHAPES["Qwen/Qwen2.5-1.5B-Instruct"].save_pretrained(model)
    (rows := tmp_path / "rows.jsonl").write_text('{"question": "1 + 1?", "answer": "#### 2"}')
    for name, value in gpu["prepare"]["environment"].items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ROLLSTREAM_CURRENT_RUN", str(tmp_path / "current"))
    monkeypatch.setattr(Machine, "here", lambda _: Machine(1e12, 80e9, gpu_taken={"0": 30e9}))
    prepare = commands(gpu)["prepare"]
    own = [f"model.path={model}", f"data.train={rows}", f"data.eval={rows}", "data.subset=null"]
    recipe = load_recipe(checkout / prepare["path"], [*prepare["overrides"], *own])
    return fitted_to_containers(recipe, read_inputs(recipe, print, trains=False), print)


def test_prepare_divides_the_gpus_that_the_containers_see(gpu, prepared):
    seen = {name: gpu[name]["environment"]["CUDA_VISIBLE_DEVICES"] for name in assigned_gpus()}
    assert {name: ",".join(gpus) for name, gpus in assigned_gpus().items()} == seen
    shares = prepared.gpus
    assert 0.9 < shares.trainer + max(shares.sglang, shares.masker + shares.evaluator) < 1
    assert prepared.rollout.max_batch > 64 and prepared.sglang.urls


def started(service, folder, *variables):
    """These variables and the arguments that the service's server would get, each before a |."""
    shown = " ".join(f'"${name}"' for name in variables)
    for name in ("python3", "vllm"):
        (folder / name).write_text(f'#!/bin/sh\nprintf "%s|" {shown} "$@"')
        (folder / name).chmod(0o755)
    words = [word.replace("/data", str(folder)) for word in service["entrypoint"]]
    env = {"PATH": f"{folder}:/usr/bin:/bin"}
    return subprocess.check_output(words + service["command"], env=env, text=True)


@pytest.mark.parametrize("prepared", ["vllm"], indirect=True)
def test_vllm_gets_its_extension_its_keys_and_its_share(vllm, prepared, tmp_path):
    describe_servers(prepared, model := Path(prepared.model.path))
    (admin,) = server_admin_key("vllm").values()
    describe_servers(prepared, model)
    key = (prepared.run.folder / "vllm.key").read_text().strip()
    endings = {"vllm": "--tensor-parallel-size|2|", "evaluator": ""}
    for name, role in (("vllm", "vllm"), ("vllm-evaluator", "evaluator")):
        output = started(vllm[name], tmp_path, "PYTHONPATH", "VLLM_ADMIN_API_KEY", "VLLM_API_KEY")
        path, _, rest = output.partition("|")
        assert (ROOT / Path(path).relative_to("/project") / "rollstream_guard.py").exists()
        assert rest.startswith("|".join([admin, key, "serve", str(model), *FLAGS]))
        assert f"|--gpu-memory-utilization|{prepared.gpus.shares[role]}|" in rest
        assert rest.endswith(f"|--port|8000|{endings[role]}--chat-template|a b|")
    describe_servers(override_recipe(prepared, ["data.eval=null"]), model)
    assert "needs no server" in started(vllm["vllm-evaluator"], tmp_path)


def test_sglang_is_started_for_the_recipes_adapter(prepared, tmp_path):
    with_lora = override_recipe(prepared, ["lora.rank=8"])
    describe_servers(with_lora, Path(prepared.model.path))
    assert re.search("--enable-lora .* --max-lora-rank 8", (tmp_path / "sglang.env").read_text())


def test_sglang_gets_the_recipes_model_and_the_followers_key(gpu, prepared, tmp_path):
    describe_servers(prepared, model := Path(prepared.model.path))
    (key,) = server_admin_key("sglang").values()
    describe_servers(prepared, model)
    config = tmp_path / "sglang.yaml"
    for file in (tmp_path / "sglang.env", config):
        assert file.stat().st_mode & 0o777 == 0o600
    api_key = (prepared.run.folder / "sglang.key").read_text().strip()
    assert config.read_text() == f'{{"api-key": "{api_key}"}}\n'

    output = started(gpu["sglang"], tmp_path, "SGLANG_ADMIN_API_KEY")
    start, _, end = output.partition("|--max-total-tokens|")
    own = started(gpu["sglang-evaluator"], tmp_path, "SGLANG_ADMIN_API_KEY")
    assert own.startswith(start) and own != output
    assert start == (
        f"{key}|-m|sglang.launch_server|--model-path|{model}|--config|{config}|--dtype|float16|"
        f"--max-running-requests|{prepared.rollout.max_batch}"
    )
    assert end.endswith(
        "|--host|0.0.0.0|--port|30000|--grammar-backend|llguidance|--incremental-streaming-output|"
    )


def test_the_build_context_has_the_whole_package(tmp_path):
    copy_context(tmp_path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (tmp_path / project["readme"]).exists()
    links = [each for each in (tmp_path / "rollstream").iterdir() if each.is_symlink()]
    assert links and all(each.resolve(strict=True).is_relative_to(tmp_path) for each in links)
