"""Runs each page's examples in order, in an empty folder, and follows its links."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from text_models import SMOLLM2, write_stand_in

from recir.cli import main
from recir.runtime.dumps import KERNEL_NAMES, STAGE_NAMES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = {
    "audio.md": ["onnx", "onnxruntime", "soundfile"],
    "export.md": ["torch"],
    "onnx.md": ["onnx", "soundfile", "torch", "silero_vad"],
    "sequence-graphs.md": ["onnx", "soundfile", "torch"],
    "language-models.md": ["tokenizers", "jinja2"],
    "compression.md": ["tokenizers"],
    "from-pytorch-to-c.md": ["onnx", "torch"],
    "training.md": ["torch"],
    "dask.md": ["dask.array", "distributed"],
}


def bring_silero_and_a_recording():
    import silero_vad
    import soundfile

    shutil.copy(Path(silero_vad.__file__).parent / "data" / "silero_vad.onnx", ".")
    soundfile.write("speech.wav", [(k % 90) / 200 for k in range(8000)], 16000)


@pytest.mark.filterwarnings("ignore::recir.RecirWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    for module in EXTRAS.get(page.name, []):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    if page.name == "audio.md":
        from denoisers import write_stand_ins

        write_stand_ins()
    if page.name == "onnx.md":
        bring_silero_and_a_recording()
    if page.name in ("language-models.md", "compression.md"):
        write_stand_in(tmp_path / SMOLLM2)  # a folder comes before a hub name
    blocks = re.findall(
        r"^```(python|sh|c)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S
    )
    assert blocks
    namespace = {"__name__": "example"}
    for language, text in blocks:
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
            continue
        if language == "c":  # a whole file names itself in its first line
            if named := re.match(r"/\* (\w+\.\w+) \*/", text):
                Path(named[1]).write_text(text, encoding="utf-8")
            continue
        for line in text.replace("\\\n", " ").splitlines():
            if line.startswith(("cc ", "./")):
                if not shutil.which("cc"):
                    pytest.skip("needs cc")
                subprocess.run(line, shell=True, check=True)
            if line.startswith("recir "):
                if "--plot" in line:
                    pytest.importorskip("matplotlib")
                assert main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(
        r"^```.*?^```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.M | re.S
    )
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_architecture_names_every_pass_and_kernel():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert {*STAGE_NAMES, *KERNEL_NAMES} - {*re.findall(r"`(\w+)`", page)} == {"kernel"}
