"""A starting model is identified by its content, and a run resumes without it."""

import shutil

import pytest

from lexkiln import api
from lexkiln.errors import UserError
from support.runs import assert_same_training, make_pretrain_kwargs
from support.tasks import FP32_CPU_OVERRIDES, SHORT_RUN_OVERRIDES, write_task_datasets

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path, trained):
    """A directory with task datasets in tasks/, and an exported model in model/."""
    write_task_datasets(tmp_path / "project/tasks")
    api.export(trained("bert-tiny"), out=tmp_path / "project/model")
    return tmp_path / "project"


def finetune(project, task="classify", model="model", out="run", **options):
    overrides = [*FP32_CPU_OVERRIDES, *SHORT_RUN_OVERRIDES]
    data = project / "tasks" / task
    return api.finetune(task, model=project / model, data=data, out=project / out, set=overrides, **options)


@pytest.mark.parametrize("stop_at", [None, 2])
def test_finetune_rejects_other_weights_at_same_path(stop_at, project, trained):
    finetune(project, stop_at=stop_at)
    shutil.rmtree(project / "model")
    api.export(trained("bert-tiny", "train.seed=1"), out=project / "model")
    with pytest.raises(UserError, match="has other weights"):
        finetune(project)


def test_finetune_resumes_after_project_and_model_are_renamed(project):
    finetune(project, stop_at=2)
    expected = finetune(project, out="uninterrupted")
    moved = project.rename(project.with_name("moved"))
    (moved / "model").rename(moved / "base")
    assert finetune(moved, model="base")["metrics"] == expected["metrics"]
    assert_same_training(moved / "run", moved / "uninterrupted", tolerance=0)


@pytest.mark.parametrize("task", ["classify", "stsb", "ner", "squad2"])
@pytest.mark.parametrize("recipe", ["bert-tiny", "gpt-tiny"])
def test_finetune_resumes_without_starting_model(task, recipe, project, trained):
    shutil.copytree(trained(recipe), project / "base")
    finetune(project, task, "base", stop_at=2)
    expected = finetune(project, task, "base", out="uninterrupted")
    shutil.rmtree(project / "base")
    with pytest.raises(UserError, match="is another model"):
        finetune(project, task, "mistyped")
    assert finetune(project, task, "base")["metrics"] == expected["metrics"]
    assert_same_training(project / "run", project / "uninterrupted", tolerance=0)


@pytest.mark.parametrize(("parent_recipe", "recipe"), [("gpt-tiny", "gpt-tiny"), ("mae-tiny", "vit-tiny")])
def test_pretrain_resumes_after_parent_run_advances(parent_recipe, recipe, data_for, tmp_path):
    parent = make_pretrain_kwargs(parent_recipe, data_for(recipe), tmp_path / "parent")
    child = make_pretrain_kwargs(recipe, data_for(recipe), tmp_path / "child", init=parent["out"])
    api.pretrain(**parent, stop_at=3)
    api.pretrain(**child, stop_at=2)
    api.pretrain(**child | {"out": tmp_path / "uninterrupted"})
    api.pretrain(**parent)
    api.pretrain(**child)
    assert_same_training(child["out"], tmp_path / "uninterrupted", tolerance=0)
    with pytest.raises(UserError, match="was then at step 3 and is now at step 6"):
        api.pretrain(**child)


@pytest.mark.parametrize("starts_with_init", [False, True])
def test_pretrain_rejects_added_or_omitted_init(starts_with_init, trained, data_for, tmp_path):
    job = make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path)
    api.pretrain(**job, init=trained("gpt-tiny") if starts_with_init else None, stop_at=1)
    with pytest.raises(UserError, match="--init fingerprint differs"):
        api.pretrain(**job, init=None if starts_with_init else trained("gpt-tiny"))


def test_teacher_is_identified_by_content(project, trained, data_for):
    def distill(teacher, **options):
        arguments = make_pretrain_kwargs(
            "distilbert-tiny", data_for("bert"), project / "run", f"objective.teacher={project / teacher}"
        )
        return api.pretrain(**arguments, **options)

    distill("model", stop_at=2)
    (project / "model").rename(project / "moved")
    api.export(trained("bert-tiny", "train.seed=1"), out=project / "model")
    with pytest.raises(UserError, match=r"objective\.teacher fingerprint differs"):
        distill("model")
    assert distill("moved")["steps"] == 6
