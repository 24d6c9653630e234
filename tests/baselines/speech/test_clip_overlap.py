"""A speech baseline does not train on a clip whose audio is also in a scored split."""

import json
import shutil

from lexkiln import api
from lexkiln.training.run_directory import RunDirectory
from support import sounds
from support.toys import write_text_file


def test_speech_baseline_drops_renamed_copy_of_dev_clip(tmp_path):
    data = tmp_path / "data"
    sounds.write_speech_corpus(data, 4)
    manifest = data / "clips.csv"
    header, *rows = manifest.read_text().splitlines()
    cells = dict(zip(header.split(","), rows[0].split(","), strict=True))
    shutil.copy(data / cells["path"], data / "copy.wav")
    dev_file = write_text_file(data / "copy.csv", f"path,text\ncopy.wav,{cells['text']}\n")
    overrides = ["train.steps=1", "train.device=cpu", "model.hidden=8", "model.layers=1", f"dev_file={dev_file}"]
    result = api.baseline("ctc", data=manifest, out=tmp_path / "run", set=overrides)
    assert result["dropped"] == {"in_scored_split": 1}
    splits = RunDirectory(tmp_path / "run").read_provenance()["data"]
    assert {"name": "train", "examples": len(rows) - 1} in splits
    assert json.loads((tmp_path / "run/result.json").read_text())["dropped"] == result["dropped"]
