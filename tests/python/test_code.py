"""A model is tied to its plugin's code, and a folder from elsewhere runs none unasked."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from conftest import run

import gradhive
from gradhive import _code

NET = """import torch
from parts import activation

class Model(torch.nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.out = torch.nn.Linear(setup.schema.dense_width, 1)

    def forward(self, batch, cx):
        return self.out(activation.apply(cx.dense()))

if __name__ == "__main__":
    print("a script")
"""
TRAIN = ["gradhive", "train", "--model-def=net.Model", "--training-data=data.csv", "--job-dir=job"]
EVALUATE = ["gradhive", "evaluate", "--validation-data=data.csv"]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def edit(file, old, new):
    assert old in (text := Path(file).read_text())
    Path(file).write_text(text.replace(old, new))


@pytest.fixture
def trained():
    rows = "".join(f"{n / 7},{n % 2}\n" for n in range(40))
    write({"data.csv": f"x,label\n{rows}", "zoo/net.py": NET, "zoo/notes.py": ""})
    write({"zoo/parts/activation.py": "import torch\napply = torch.relu\n"})
    run(*TRAIN, "--model-zoo=zoo")


def test_a_changed_helper_is_another_job_and_scores_only_with_a_flag(trained):
    # Neither of these is the model's code, and a zoo may move.
    write({"zoo/notes.py": "changed = True"})
    edit("zoo/net.py", "a script", "another script")
    shutil.copytree("zoo", "moved")
    assert "already succeeded" in run(*TRAIN, "--model-zoo=moved").stderr

    Path("moved/parts/activation.py").unlink()
    assert "parts/activation.py is gone" in run(*TRAIN, "--model-zoo=moved", code=2).stderr

    edit("zoo/parts/activation.py", "relu", "cos")
    for command in [[*TRAIN, "--model-zoo=zoo"], [*EVALUATE, "--model=job"]]:
        assert "parts/activation.py changed" in run(*command, code=2).stderr
    shutil.copytree("job/model", "export")
    with pytest.raises(gradhive.Error, match="--allow-changed-code"):
        gradhive.load("export", model_zoo="zoo").predict("data.csv")
    shutil.move("job", "archived")
    assert len(gradhive.load("archived").predict("data.csv", allow_changed_code=True)) == 40


def test_a_folder_from_elsewhere_runs_its_code_only_when_the_user_says_so(trained):
    shutil.move("job", "download")
    shutil.copytree("zoo", "beside")
    # Python runs this on the way to the model's helper, and no digest covers it.
    write({"beside/parts/__init__.py": f"open({str(Path('ran').absolute())!r}, 'w').close()"})
    shutil.copytree("beside", "download/inside")
    settings = Path("download/job.toml").read_text()
    own = [line for line in settings.splitlines() if not line.startswith(("model_zoo", "job_dir"))]
    for zoo in ["inside", "../beside", Path("beside").absolute()]:
        write({"download/job.toml": "\n".join([f'model_zoo = "{zoo}"', 'job_dir = "."', *own])})
        for command in [
            [*EVALUATE, "--model=download"],
            [*EVALUATE, "--model=download/checkpoints"],
            [*EVALUATE, "--follow=download"],
            ["gradhive", "train", "download/job.toml", "--job-dir=again"],
        ]:
            assert "no record that you trained" in run(*command, code=2).stderr
        with pytest.raises(gradhive.Error, match="--trust-code"):
            gradhive.load("download").predict("data.csv")

    # Naming a zoo allows no function outside it.
    manifest = json.loads((file := Path("download/model/model.json")).read_text())
    manifest["plugin"]["data_reader"] = "os.remove"
    file.write_text(json.dumps(manifest))
    assert "`os.remove`" in run(*EVALUATE, "--model=download", "--model-zoo=zoo", code=2).stderr
    assert Path("data.csv").exists() and not Path("ran").exists()

    run(*EVALUATE, "--model=download", "--data-reader=", "--trust-code")
    assert Path("ran").exists()


def test_a_job_that_recorded_no_code_scores_where_it_was_trained(trained):
    shutil.rmtree(".state")
    Path("job/code.json").unlink()
    manifest = json.loads((file := Path("job/model/model.json")).read_text())
    del manifest["plugin"]["code"]
    file.write_text(json.dumps(manifest))
    run(*EVALUATE, "--model=job")
    shutil.move("job", "moved")
    assert "--model-zoo" in run(*EVALUATE, "--model=moved", code=2).stderr


def test_an_older_job_that_is_unpacked_at_its_own_path_is_from_elsewhere(trained):
    shutil.rmtree(".state")
    events = [json.loads(line) for line in Path("job/events.jsonl").read_text().splitlines()]
    earlier = [json.dumps({**event, "time": event["time"] - 3600}) + "\n" for event in events]
    Path("job/events.jsonl").write_text("".join(earlier))
    shutil.make_archive("download", "tar", base_dir="job")
    shutil.rmtree("job")
    run("tar", "xf", "download.tar")
    assert "no record that you trained" in run(*EVALUATE, "--model=job", code=2).stderr


def test_a_plugins_code_is_what_it_imports_apart_from_libraries(monkeypatch):
    model = (
        "import json, numpy, shared_tools\nfrom . import near\ndef late():\n from ..util import f"
    )
    write({"zoo/pkg/nets/big.py": model + "\nif __name__ == '__main__':\n import pkg.unused"})
    others = ["__init__", "nets/near", "util", "unused", "by_name", "reader"]
    write({f"zoo/pkg/{name}.py": "" for name in others} | {"common/shared_tools.py": ""})
    for folder in ["zoo", "common"]:
        monkeypatch.syspath_prepend(Path(folder).absolute())
    monkeypatch.setitem(sys.modules, "pkg.by_name", sys)
    found = _code.files(Path("zoo").absolute(), ["pkg.nets.big.Model", "pkg.reader.read"])
    own = ["__init__", "by_name", "nets/big", "nets/near", "reader", "util"]
    assert [name for name, _ in found] == [*(f"pkg/{name}.py" for name in own), "shared_tools.py"]
