import hashlib
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.errors import AlignError
from alignment.run.jobs import job_of
from alignment.spec.job import IGNORED_LABEL, Job


def job_in(folder, *overrides, case="glm52_fp32"):
    plan = make_plan(load_case(case, overrides))
    plan.write_inputs(folder)
    return job_of(plan, "torch", folder, folder / "dump", "cpu")


@pytest.fixture
def checkpoint(tmp_path):
    """A user's checkpoint in two shards."""
    job = job_in(tmp_path / "source")
    folder, tensors = tmp_path / "mine", load_file(f"{job.checkpoint}/model.safetensors")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(job.config()))

    def write(changes):
        kept = {name: value for name, value in (tensors | changes).items() if value is not None}
        files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(kept)}
        for file in set(files.values()):
            save_file({name: kept[name] for name in kept if files[name] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return folder

    return write


def test_tiny_weights_and_batches_are_the_same_on_every_machine(tmp_path):
    job, state = job_in(tmp_path), hashlib.sha256()
    for _, values in sorted(load_file(f"{job.checkpoint}/model.safetensors").items()):
        state.update(values.tobytes())
    state.update(np.array(job.step_batches(3, 1)).tobytes())
    assert state.hexdigest()[:16] == "26378c8ca5b8baf6"


def test_batches_have_masked_prompts_unequal_rows_and_a_stable_prefix(tmp_path):
    short, long = job_in(tmp_path / "a", "train.steps=2"), job_in(tmp_path / "b", "train.steps=9")
    assert np.array_equal(short.step_batches(2, 1), long.step_batches(2, 1))
    batches = short.step_batches(1, 4)
    assert len({int((batch.labels != IGNORED_LABEL).sum()) for batch in batches}) == 2
    for batch in batches:
        full, shorter = batch.attention_mask.sum(axis=1)
        assert batch.input_ids.shape == (2, 60) and full == 57 > shorter
        assert (batch.labels[:, 0] == IGNORED_LABEL).all()
        assert (batch.labels[batch.attention_mask == 0] == IGNORED_LABEL).all()
        assert np.array_equal(batch.labels[0, 30:56], batch.input_ids[0, 31:57])


def test_a_job_survives_its_file(tmp_path):
    job = job_in(tmp_path)
    (tmp_path / "job.json").write_text(job.to_file())
    assert Job.load(tmp_path / "job.json") == job


def test_a_users_checkpoint_is_linked_and_never_written(tmp_path, checkpoint):
    folder = checkpoint({"model.layers.9.enorm.weight": np.ones(3, np.float32)})
    before = {path: path.read_bytes() for path in folder.iterdir()}
    job = job_in(tmp_path / "run", f"model.path={folder}", "sides.torch.model.rms_norm_eps=1e-6")
    assert job.config()["rms_norm_eps"] == 1e-6
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({"model.norm.weight": np.ones(3, np.float32)}, r"model.norm.weight is \[3\], but the config needs \[64\]"),
        ({"model.norm.bias": np.ones(64, np.float32)}, "no place for the checkpoint's tensor model.norm.bias"),
    ],
)
def test_a_checkpoint_must_fill_the_model_exactly(tmp_path, checkpoint, changes, message):
    with pytest.raises(AlignError, match=message):
        job_in(tmp_path / "run", f"model.path={checkpoint(changes)}")


def test_a_chat_trains_on_the_assistants_turns_and_text_on_everything(tmp_path):
    chat = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ça va"}]}
    (tmp_path / "d.jsonl").write_bytes(f'\ufeff{json.dumps(chat)}\r\n\r\n{{"text": "plain"}}\r\n'.encode())
    labels = job_in(tmp_path / "run", f"data.path={tmp_path}/d.jsonl").step_batches(1, 1)[0].labels
    assert [bytes(row[row != IGNORED_LABEL].tolist()).decode() for row in labels] == ["ça va\n", "lain"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "no samples"), ('{"text": "ok"}\n{"txt": 1}', "line 2: expected"), ("{", "line 1: not valid JSON"),
     ('{"text": "x"}', "line 1: nothing to train on")],
)  # fmt: skip
def test_bad_data_names_its_line(tmp_path, content, message):
    (tmp_path / "d.jsonl").write_text(content)
    with pytest.raises(AlignError, match=f"d.jsonl.*{message}"):
        job_in(tmp_path / "run", f"data.path={tmp_path}/d.jsonl")
