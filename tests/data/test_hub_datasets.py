"""hf://datasets addresses, against a Hub that is served on the loopback address."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

import snugfit
from snugfit.data.hub_layout import choose_files
from tests import tiny

REPO = "hf://datasets/me/pets"
SHARDS = ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"]
VALID, TEST = (f"data/{split}-00000-of-00001.parquet" for split in ("validation", "test"))
OTHERS = [".gitattributes", "README.md", "dataset_infos.json", "pets.py"]
LANGUAGES = [f"{code}/{split}.csv" for code in ("de", "en") for split in ("train", "test")]


def config(name, default=False, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "data_files": files, "default": default}


def chosen(names, path="", use="train", configs=None):
    return choose_files(REPO, path, [*OTHERS, *names], configs, use)


@pytest.mark.parametrize(
    ("names", "path", "use", "expected"),
    [
        ([*SHARDS, VALID, TEST], "", "train", SHARDS),
        ([*SHARDS, VALID, TEST], "data", "validation", [VALID]),
        ([*SHARDS, VALID, TEST], "data/test-*", None, [TEST]),
        ([*SHARDS, VALID, TEST], TEST, "train", [TEST]),
        (LANGUAGES, "en", "train", ["en/train.csv"]),
        (["reviews.jsonl.gz"], "", None, ["reviews.jsonl.gz"]),
        (["a_train.tsv", "aTest.tsv", "labels.txt"], "", "train", ["a_train.tsv"]),
        (["train/a.json", "train/b.json", "dev/a.json"], "", "train", slice(2)),
        (["x/test/0000.parquet", "x/test/0001.parquet", "x/train/0.csv"], "x/test", None, slice(2)),
        (["part_1.csv", "part_2.csv"], "", "train", slice(2)),
        (["train-00000-of-00002-ab1.csv", "train-00001-of-00002-c2d.csv"], "", "train", slice(2)),
        (["test/a.csv", "train/a.csv"], "test", "train", slice(1)),
    ],
)
def test_the_usual_layouts(names, path, use, expected):
    assert chosen(names, path, use) == (names[expected] if type(expected) is slice else expected)


@pytest.mark.parametrize(
    ("names", "path", "use", "choices"),
    [
        (LANGUAGES, "", "train", 2),
        ([*SHARDS, VALID, TEST], "", None, 3),
        ([*SHARDS, TEST], "", "validation", 2),
        ([*SHARDS, TEST], "data/*.parquet", "train", 2),
        ([*SHARDS, TEST], "dta", "train", 2),
        ([TEST], "", "train", 1),
        ([VALID, TEST], "data/*", "train", 2),
        (["train_fold_1.csv", "train_fold_2.csv"], "", "train", 2),
        (["all.csv", "test.csv"], "", "train", 2),
        (["train.csv", "train.parquet"], "", "train", 2),
        (["train_100.csv", "train_1000.csv"], "", "train", 2),
        (["train_v1.csv", "train_v2.csv"], "", "train", 2),
        (["train-v1.1.json", "train-v1.2.json"], "", "train", 2),
        (["train/train.csv", "train/dev.csv"], "", "train", 2),
        (["en/train.txt", "de/train.txt"], "", "train", 2),
        (["sample.jsonl", "all.jsonl.zst"], "", "train", 2),
    ],
)
def test_what_is_ambiguous_is_refused_with_addresses_that_share_out_the_files(
    names, path, use, choices
):
    with pytest.raises(snugfit.InputError, match="Name the files to read") as refusal:
        chosen(names, path, use)
    offered = re.findall(f'"{REPO}/(.*)"', str(refusal.value))
    files = [file for one in offered if "zst" not in one for file in chosen(names, one, None)]
    assert len(offered) == choices and len(files) == len(set(files)) > 0


def test_the_card_says_which_files_are_which():
    names = ["a.csv", "b.csv", "big/c.csv", "big/d.csv"]
    configs = [config("small", train="a.csv", test="b.csv"), config("large", train=["big/*"])]
    assert chosen(names, "small", configs=configs) == ["a.csv"]
    assert chosen(names, "big", configs=configs) == names[2:]
    assert chosen(names, configs=[configs[0], configs[1] | {"default": True}]) == names[2:]
    assert chosen(LANGUAGES, configs=[{"config_name": "x", "data_dir": "de"}]) == LANGUAGES[:1]
    with pytest.raises(snugfit.InputError, match=r'a\.csv"\n.*big/\*"'):
        chosen(names, configs=configs)
    with pytest.raises(snugfit.InputError, match="only test rows"):
        chosen(["a.csv"], configs=[config("default", test="a.csv")])


def test_scripts_and_archives_are_refused_before_any_download():
    with pytest.raises(snugfit.InputError, match=r"pets\.py, and snugfit never runs.*refs/convert"):
        chosen([])
    with pytest.raises(snugfit.InputError, match=r"train\.zip cannot be read"):
        chosen(["train.zip"])


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.downloads = {}, {}, []
        self.card, self.is_gated, self.is_down = None, False, False

    def push(self, files, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = dict.fromkeys(OTHERS, b"raise SystemExit") | files
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, pattern = self.server, r"(/api)?/datasets/me/pets/(\w+)/([^/]+)/?(.*)"
        if hub.is_down:
            return None
        if not (found := re.fullmatch(pattern, urlsplit(self.path).path)):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        _, action, revision, name = (unquote(part or "") for part in found.groups())
        if (files := hub.commits.get(commit := hub.branches.get(revision, revision))) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if action != "resolve":
            tree = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
            about = {"id": "me/pets", "sha": commit, "cardData": hub.card}
            return self.answer(200, {}, json.dumps(tree if action == "tree" else about).encode())
        if hub.is_gated:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        hub.downloads += [name] * (self.command == "GET")
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}
        return self.answer(200, headers, files[name])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *given):
        pass


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def splits(*sizes):
    rows = (tiny.records(size, seed, longest=9) for seed, size in enumerate(sizes))
    return dict(zip([*SHARDS, VALID, TEST], map(parquet, rows), strict=True))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """huggingface_hub reads HF_ENDPOINT and the others as it is imported, into these constants."""
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        server.push(splits(12, 9, 6, 3))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_the_splits_that_are_read_are_downloaded(hub, command):
    found = json.loads(command("check", REPO, "--valid", REPO, "--json").out)
    assert found["rows"] == 21 and hub.downloads == [*SHARDS, VALID]
    assert snugfit.check(Path(f"{REPO}/{TEST}")).rows == 3


def test_revisions_cards_and_folders_of_classes(hub):
    first = hub.branches["main"]
    hub.push(splits(3, 3, 3, 3), "refs/convert/parquet")
    hub.push({f"texts/{c}/{n}.txt": b"a text" for c in "ab" for n in range(2)})
    assert snugfit.check(f"{REPO}/texts").labels == {"a": 2, "b": 2}
    for revision, rows in {
        first: 21,
        "refs/convert/parquet": 6,
        "refs%2Fconvert%2Fparquet": 6,
    }.items():
        assert snugfit.check(f"{REPO}@{revision}/data").rows == rows
    hub.card = {"configs": [config("default", train=SHARDS[0])]}
    hub.push(splits(5, 3, 3, 3))
    assert snugfit.check(REPO).rows == 5


def test_failures_name_their_cause(hub, monkeypatch):
    def refusal(address):
        with pytest.raises(snugfit.InputError) as caught:
            snugfit.check(address)
        assert address in str(caught.value)
        return str(caught.value)

    assert "Write it as hf://datasets/OWNER/NAME" in refusal("hf://me/pets")
    assert "no such data set" in refusal("hf://datasets/me/pests")
    assert "no such branch" in refusal(f"{REPO}@v9")
    hub.is_down = True
    assert "Check the network" in refusal(REPO)
    hub.is_down, hub.is_gated = False, True
    assert "is gated" in refusal(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal(REPO)


def test_an_address_that_was_read_before_works_without_the_hub(hub):
    assert snugfit.check(REPO).rows == 21
    hub.is_down = True
    assert snugfit.check(REPO).rows == 21


@pytest.mark.parametrize("again", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_run_resumes_with_its_commit_after_the_branch_has_moved(
    hub, command, model_folder, monkeypatch, tmp_path, again
):
    out, first = tmp_path / "out", hub.branches["main"]
    job = [REPO, "--valid", REPO, "--model", model_folder(), "--max-steps", 2]
    assert command("train", *job, "--out", out, "--time-limit", "0s").status == 4
    hub.push(splits(30, 30, 30, 30))
    if not again:
        # As on another machine.
        monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "other"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other hub"))
    assert command("train", *job * again, "--out", out).status == 0
    record = json.loads((out / "run.json").read_text())
    assert (record["rows"]["train"], record["rows"]["valid"]) == (21, 6)
    assert (record["data"], record["hub_commits"]) == ([REPO], {"me/pets@main": first})
    assert hub.downloads == [*SHARDS, VALID] * (1 if again else 2)


@pytest.mark.exhaustive
def test_every_command_takes_an_address(hub, command, model_folder, write_csv, tmp_path):
    out, test, local = tmp_path / "out", f"{REPO}/data/test-*", write_csv(tiny.records(9))
    job = [REPO, local, "--mix", "1,1", "--model", model_folder(), "--max-steps", 2]
    planned = json.loads(command("plan", *job, "--valid-size", 0, "--json").out)
    assert [(one["source"], one["rows"]) for one in planned["mix"]] == [(REPO, 21), ("rows.csv", 9)]
    assert command("train", *job, "--folds", 2, "--out", out, "--time-limit", "0s").status == 4
    hub.push(splits(30, 30, 30, 4))
    assert command("train", "--out", out).status == 0
    assert len((out / "out_of_fold.jsonl").read_text().splitlines()) == 30
    assert json.loads(command("evaluate", out / "fold-1", test, "--json").out)["rows"] == 4
    assert command("predict", out / "fold-1", test, "--out", tmp_path / "a.csv").status == 0
    assert len(snugfit.load(out / "fold-1").predict(test)) == 4
    assert "several sets of files" in command("evaluate", out / "fold-1", REPO).err
