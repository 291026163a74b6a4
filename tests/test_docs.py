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
    "dask.md": ["dask.array", "distributed"],
    "export.md": ["torch"],
    "from-pytorch-to-c.md": ["onnx", "torch"],
    "onnx.md": ["onnx"],
    "sequence-graphs.md": ["onnx", "soundfile", "torch"],
    "ship-an-audio-model.md": ["onnx", "onnxruntime", "soundfile"],
    "stream-an-onnx-model.md": ["onnx", "soundfile", "silero_vad"],
    "train-a-cell.md": ["torch"],
    "training.md": ["torch"],
}
WITHOUT_EXAMPLES = {"contributing.md", "language-models.md", "performance.md"}


def stand_in_for_downloads(text):
    """Writes small files in place of those that the reader of this example is told to fetch."""
    if SMOLLM2 in text and not Path(SMOLLM2).exists():
        pytest.importorskip("tokenizers")
        pytest.importorskip("jinja2")
        write_stand_in(Path(SMOLLM2).absolute())  # a folder comes before a hub name
    if "gtcrn.onnx" in text:
        from denoisers import write_stand_ins

        write_stand_ins()
    if '"speech.wav"' in text:
        import soundfile

        soundfile.write("speech.wav", [(k % 90) / 200 for k in range(8000)], 16000)


@pytest.mark.filterwarnings("ignore::recir.RecirWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    for module in EXTRAS.get(page.name, []):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(
        r"^```(python|sh|c)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S
    )
    assert bool(blocks) != (page.name in WITHOUT_EXAMPLES)
    namespace = {"__name__": "example"}
    for language, text in blocks:
        stand_in_for_downloads(text)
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


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_a_page_is_named_after_its_title_and_listed_in_the_readme(page):
    title = page.read_text(encoding="utf-8").partition("\n")[0]
    assert page.stem in "-".join(re.findall(r"\w+", title.lower()))
    assert f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")


def test_the_architecture_names_every_pass_and_kernel():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert {*STAGE_NAMES, *KERNEL_NAMES} - {*re.findall(r"`(\w+)`", page)} == {"kernel"}
