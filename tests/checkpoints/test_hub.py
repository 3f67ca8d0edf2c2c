"""Hub names and downloads, through the hub's own client, against a mock on this machine."""

import json
import re
import shutil
import time
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import constants, hf_api, hf_hub_download, scan_cache_dir
from typer.testing import CliRunner

import fusewright as fw
from fusewright.checkpoints import hub_requests, layout
from fusewright.checkpoints.find import find
from fusewright.cli import app
from tests.support import containers, tiny
from tests.support.checkpoints import LLAMA_3, network
from tests.support.mock_hub import NAME, Hub, commit_of

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 269060552\n"


@cache
def saying(word="ok"):
    return tiny.scripted(tiny.byte_level(), "Go:", word)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "main") as server:
        server.waits, server.cache = [], tmp_path / "cache"
        settings = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(server.cache)}
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {f"HF_HUB_DISABLE_{x}": True for x in ("IMPLICIT_TOKEN", "TELEMETRY", "XET")}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(time, "sleep", server.waits.append)
        monkeypatch.setenv("no_proxy", "*")
        yield server
        server.shutdown()


def go_offline():
    constants.HF_HUB_OFFLINE = True  # The fixture puts it back.


def command(*args, stdin=""):
    args = [*map(str, args), "--target=cpu", "--threads=1"]
    return CliRunner().invoke(app, args, stdin, catch_exceptions=False).stdout


def other_gguf(path, architecture="llama", kind="model"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.add_tensor("x", np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_only_what_the_readers_use_is_downloaded_and_only_once(hub):
    tiny.save(hub.main, saying())
    used = {x.name for x in hub.main.iterdir()}
    extras = {"added_tokens.json": "{}", "generation_config.json": "{ }"}
    extras |= {"special_tokens_map.json": "{  }", "additional_chat_templates/default.jinja": "own"}
    unused = "pytorch_model.bin", "model.fp16.safetensors", "onnx/config.json", "m.gguf"
    for name, text in (extras | dict.fromkeys(unused, "x")).items():
        (hub.main / name).parent.mkdir(exist_ok=True)
        (hub.main / name).write_text(text)
    assert find(NAME).template.source == "own"
    assert sorted(hub.downloads) == sorted({*used, *extras})
    hub.requests.clear()
    assert find(NAME).files and not hub.requests
    found = scan_cache_dir(hub.cache)
    assert not found.warnings and [*next(iter(found.repos)).refs] == ["main"]


def test_every_file_that_a_reader_names_is_known_to_the_download():
    source = "".join(x.read_text() for x in Path(layout.__file__).parent.glob("*.py"))
    named = {*re.findall(r'"(\w[\w/-]*\.(?:json|jinja))"', source)}
    assert named - {*layout.settings_among(named - {"tokenizer.json"}), *layout.SETTINGS} == {
        "tensor-cache.json",
        "ndarray-cache.json",
    }


def test_the_index_says_which_shards_are_downloaded(hub):
    tiny.save(hub.main, saying())
    (hub.main / "model.safetensors").rename(hub.main / "part[1].safetensors")
    (hub.main / "model-00001-of-00009.safetensors").write_text("stale")
    index = {"weight_map": dict.fromkeys(saying().state_dict(), "part[1].safetensors")}
    (hub.main / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [x.name for x in find(NAME).files] == ["part[1].safetensors"]
    assert "model-00001-of-00009.safetensors" not in hub.downloads


def test_an_mlc_repository(hub):
    tiny.save_mlc(hub.main, tiny.network("Qwen2"))
    assert find(NAME).files[1].read_bytes() == (hub.main / "params_shard_0.bin").read_bytes()


@pytest.mark.parametrize("lacking", ["tokenizer_config.json", "model.safetensors", "config.json"])
def test_a_snapshot_that_another_program_left_partial_is_completed(hub, lacking):
    for file in tiny.save(hub.main, saying()).iterdir():
        if file.name != lacking:
            hf_hub_download(NAME, file.name, cache_dir=hub.cache)
    hub.downloads.clear()
    assert command("chat", NAME, stdin="hi\n") == "ok\n"
    assert hub.downloads == [lacking]


def test_offline_a_snapshot_that_is_known_to_be_partial_is_refused(hub):
    tiny.save(hub.main, saying())
    (find(NAME).path / "tokenizer_config.json").resolve().unlink()
    go_offline()
    with pytest.raises(fw.Error, match=r"lacks tokenizer_config\.json\nand HF_HUB_OFFLINE"):
        find(NAME)


def test_another_programs_snapshot_serves_offline_or_with_the_hub_down(hub):
    for file in tiny.save(hub.main, saying()).iterdir():
        hf_hub_download(NAME, file.name, cache_dir=hub.cache)
    hub.faults["."] = [503] * 99
    assert find(NAME).template
    go_offline()
    (find(NAME).path / "tokenizer_config.json").unlink()
    with pytest.warns(fw.SourceWarning, match="may be partial"):
        find(NAME)


def downloaded_by_another(hub, without=""):
    for file in tiny.save(hub.main, saying()).iterdir():
        if file.name != without:
            folder = Path(hf_hub_download(NAME, file.name, cache_dir=hub.cache)).parent
    hub.requests.clear()
    hub.downloads.clear()
    return folder


@pytest.mark.parametrize(("fault", "tries"), [(503, 3), (429, 1), ("hang", 1)])
def test_a_model_that_seems_whole_does_not_wait_long_for_the_hub(hub, monkeypatch, fault, tries):
    folder = downloaded_by_another(hub)
    if fault == "hang":
        monkeypatch.setattr("fusewright.checkpoints.hub.CHECK_SECONDS", 0.2)
    hub.faults["."] = [fault] * 99
    assert find(NAME).path == folder
    assert len(hub.requests) <= tries


def test_a_model_that_seems_whole_is_completed_at_its_own_commit(hub, tmp_path):
    (hub.main / "generation_config.json").write_text('{"eos_token_id": 7}')
    folder = downloaded_by_another(hub, without="generation_config.json")
    hub.revisions = {"v1": hub.main, "main": tiny.save(tmp_path / "new", saying("no"))}
    assert (find(NAME).path, find(NAME).end_tokens) == (folder, {7})
    assert hub.downloads == ["generation_config.json"] and len(hub.waits) == 0


def test_a_commit_that_the_hub_has_lost_gives_way_to_the_latest(hub, tmp_path):
    downloaded_by_another(hub)
    hub.revisions["main"] = new = tiny.save(tmp_path / "new", saying("no"))
    assert find(NAME).path.name == commit_of(new)


@pytest.mark.parametrize("name", [NAME, f"{NAME}:F32"])
def test_one_gguf_file_among_its_companions_online_and_offline(hub, name):
    tiny.save_gguf(hub.main / "tiny-F32.gguf", saying())
    for companion in "mmproj-tiny-F32.gguf", "imatrix.gguf":
        (hub.main / companion).write_bytes(b"GGUF")
    for other in "config.json", "training_args.bin":
        (hub.main / other).write_text("{}")
    other_gguf(hub.main / "eyes-F32.gguf", "clip")
    other_gguf(hub.main / "tuned-F32.gguf", kind="adapter")
    assert find(hub.main).path.name == find(name).path.name == "tiny-F32.gguf"
    assert hub.downloads == ["tiny-F32.gguf"]
    go_offline()
    assert command("generate", name, "Go:") == "ok\n"
    with pytest.raises(fw.Error, match=r"mmproj-tiny-F32\.gguf goes with a model"):
        find(f"{NAME}/mmproj-tiny-F32.gguf")
    with pytest.raises(fw.Error, match="is a multimodal projector, not a model"):
        find(hub.main / "eyes-F32.gguf")


def test_a_choice_among_whole_and_split_gguf_files(hub):
    (hub.main / "Q8_0").mkdir()
    model = network(num_hidden_layers=1)
    containers.gguf_file(hub.main / "m-Q4_0-imatrix.gguf", model)
    containers.gguf_file(hub.main / "m-Q4_0.gguf", model)
    containers.gguf_file(hub.main / "Q8_0/m.gguf", model, split_max_tensors=7)
    for name in (f"{NAME}:q4_0", f"{NAME}:Q4_0", f"{NAME}/m-Q4_0.gguf"):
        assert find(name).path.name == "m-Q4_0.gguf"
    assert hub.downloads == ["m-Q4_0.gguf"]
    find(f"{NAME}:Q8_0").files[1].unlink()
    assert len(find(f"{hub.url}/{NAME}/blob/main/Q8_0/m-00002-of-00002.gguf").files) == 2
    for _ in "online", "offline":
        assert len(find(f"{NAME}:Q8_0").files) == 2
        for name in (NAME, f"{NAME}:Q5_0"):
            with pytest.raises(fw.Error, match=r"one of Q8_0/m-00001-\S+, m-Q4_0-imatrix\.gguf, m"):
                find(name)
        go_offline()


def test_a_clone_in_which_one_file_was_pulled(tmp_path):
    for name in "m-Q4_0.gguf", "m-Q8_0.gguf":
        (tmp_path / name).write_text(POINTER)
    with pytest.raises(fw.Error, match="git-lfs pointer"):
        find(tmp_path)
    tiny.save_gguf(tmp_path / "m-Q8_0.gguf", saying())
    assert find(tmp_path).path.name == "m-Q8_0.gguf"


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "unheard_of"}, {}, "unheard_of"),
        ({"hidden_act": "unheard_of"}, {}, "unheard_of"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "hqq"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}},
         {"quantization": "Q8_0"}, "quantized already"),
        ({}, {"max_seq_len": 4096}, "max_position_embeddings is 2048"),
    ],
)  # fmt: skip
def test_a_refusal_comes_before_the_weights(hub, config, options, message):
    tiny.save(hub.main, saying(), config=config)
    with pytest.raises(fw.Error, match=message):
        tiny.load(NAME, **options)
    assert "model.safetensors" not in hub.downloads


def test_a_command_that_needs_text_refuses_before_the_weights(hub):
    tiny.save(hub.main, saying(), chat_template=None)
    with pytest.raises(fw.Error, match="no chat template"):
        command("chat", NAME)
    (hub.main / "tokenizer.json").unlink()
    shutil.rmtree(hub.cache)
    with pytest.raises(fw.Error, match=r"no tokenizer\.json"):
        command("generate", NAME, "Go:")
    assert "model.safetensors" not in hub.downloads


def test_a_gguf_file_is_refused_from_its_header(hub):
    other_gguf(hub.main / "m-F32.gguf", "unheard_of")
    data = tiny.save_gguf(hub.main / "m-Q8_K.gguf", saying()).read_bytes()
    entry = re.search(rb"(ffn_up\.weight\x02\0{3}.{16})\0", data, re.S)
    (hub.main / "m-Q8_K.gguf").write_bytes(data.replace(entry[0], entry[1] + bytes([15])))
    for choice, message in {"F32": "unheard_of", "Q8_K": "has the type Q8_K"}.items():
        with pytest.raises(fw.Error, match=rf"^me/tiny/m-{choice}\.gguf: .*{message}"):
            tiny.load(f"{NAME}:{choice}")
    assert not hub.downloads


def test_a_long_header_and_ropes_divisors_pass_the_preview(hub, monkeypatch):
    monkeypatch.setattr("fusewright.checkpoints.hub.FIRST_PIECE", 64)
    file = containers.gguf_file(
        hub.main / "m.gguf", network(num_hidden_layers=1, rope_parameters=LLAMA_3)
    )
    seen = []
    assert find(NAME, vet=seen.append).config.values == find(file).config.values
    assert len(seen[0].config.values["rope_divisors"]) > 1


def test_addresses_and_final_slashes(hub):
    tiny.save(hub.main / "inner", saying())
    tiny.save(hub.main, saying())
    want, page = find(NAME).path, f"{hub.url}/{NAME}"
    ends = "", "/", ".git", "?x=1#y", "/tree/main", "/blob/main/config.json"
    names = [page + x for x in (*ends, "/resolve/main/model.safetensors?download=true")]
    # The public hub's addresses stand for names, which go to the endpoint that is set.
    for name in *names, f"{NAME}/", f"hf.co/{NAME}", f"https://huggingface.co/{NAME}":
        assert find(name).path == want, name
    assert find(f"{page}/tree/main/inner/").path == find(f"{NAME}/inner").path == want / "inner"
    hub.requests.clear()
    for name, message in {
        f"{hub.url}/datasets/{NAME}": "not the address of a model",
        f"{hub.url.replace('http', 'ftp')}/{NAME}": "no address on the hub",
    }.items():
        with pytest.raises(fw.Error, match=message):
            find(name)
    assert not hub.requests


def test_revisions(hub, tmp_path):
    tiny.save(hub.main, saying())
    old = hub.revisions["v1"] = hub.revisions["refs/pr/1"] = tiny.save(tmp_path / "a", saying("no"))
    assert command("generate", NAME, "Go:", "--revision=v1") == "no\n"
    first, wanted = find(NAME).path, find(NAME, "v1").path
    assert first != wanted == find(f"{hub.url}/{NAME}/tree/refs%2Fpr%2F1").path
    hub.revisions["main"] = old
    assert find(NAME).path == first
    assert find(NAME, "main").path == wanted == find(NAME).path
    go_offline()
    assert {find(NAME, x).path for x in ("v1", "refs/pr/1", commit_of(old))} == {wanted}
    for model, revision, message in [
        (NAME, "v2", "me/tiny at v2 cannot be downloaded"),
        (NAME, "../x", "must name a branch"),
        (NAME, 1, "must name a branch"),
        (f"{hub.url}/{NAME}/tree/main", "v1", "the address says 'main'"),
        (hub.main, "v1", "only for a model on the hub"),
    ]:
        with pytest.raises(fw.Error, match=message):
            tiny.load(model, revision=revision)


def test_what_is_gated_private_or_missing_says_so_at_once(hub):
    tiny.save(hub.main, saying())
    hub.revisions["gguf"] = hub.main / "gguf"
    hub.revisions["gguf"].mkdir()
    other_gguf(hub.main / "gguf/m.gguf")
    hub.is_gated = True
    for name, revision, message in [
        (NAME, None, "is gated"),
        (NAME, "gguf", "is gated"),
        (NAME, "v9", "has no revision 'v9'"),
        ("me/other", None, "does not exist, or is private"),
    ]:
        with pytest.raises(fw.Error, match=message):
            find(name, revision)
    assert not hub.waits


@pytest.mark.parametrize("request_", ["/api/", "HEAD.*safetensors", "GET.*safetensors"])
def test_failures_that_pass_are_tried_again(hub, request_):
    tiny.save(hub.main, saying())
    hub.faults[request_] = [503, 429, "drop", 500, *["cut"] * ("HEAD" not in request_)]
    assert find(NAME).files[0].read_bytes() == (hub.main / "model.safetensors").read_bytes()
    assert not hub.faults[request_] and max(hub.waits) >= 7


def test_a_hub_that_stays_down_is_named(hub):
    hub.faults["."] = [503] * 99
    with pytest.raises(fw.Error, match=r"answered 503 .*\nhint: try again later"):
        find(NAME)
    assert hub.waits == [*hub_requests.WAITS]


def test_a_cache_that_cannot_be_written_is_named(hub):
    tiny.save(hub.main, saying())
    hub.cache.touch()
    with pytest.raises(fw.Error, match="set HF_HUB_CACHE"):
        find(NAME)


def test_no_output_goes_into_the_hubs_cache(hub, tmp_path):
    tiny.save(hub.main, saying())
    before = (file := find(NAME).path / "tokenizer.json").read_bytes()
    (tmp_path / "hard").hardlink_to(file.resolve())
    for output in file, file.resolve(), file.with_name("new.txt"), tmp_path / "hard":
        with pytest.raises(fw.Error, match="cannot write"):
            command("generate", NAME, "Go:", "-o", output)
    assert file.read_bytes() == before


def test_a_gguf_file_still_loads_offline_once_another_has_moved_the_branch(hub, tmp_path):
    tiny.save_gguf(hub.main / "m-F32.gguf", saying())
    first = find(f"{NAME}:F32").path
    for name in "b", "c":
        hub.revisions["main"] = shutil.copytree(hub.revisions["main"], tmp_path / name)
        tiny.save_gguf(tmp_path / name / f"m-{name}.gguf", saying("no"))
        assert find(f"{NAME}:{name}").path.parent.name == commit_of(tmp_path / name)
    go_offline()
    assert find(f"{NAME}:F32").path == first
    with pytest.raises(fw.Error, match=r"lacks m-F32\.gguf"):
        find(f"{NAME}:F32", commit_of(tmp_path / "c"))


def test_weights_under_another_name_are_downloaded_only_if_they_would_be_read(hub):
    (tiny.save(hub.main, saying()) / "model.safetensors").rename(hub.main / "other.safetensors")
    with pytest.raises(fw.Error, match=r"has no model\.safetensors"):
        find(NAME)
    assert "other.safetensors" not in hub.downloads
    (hub.main / "quantize_config.json").write_text('{"bits": 4}')
    assert find(NAME).files[0].name == "other.safetensors"
