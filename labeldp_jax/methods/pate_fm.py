"""PATE-FM (Malek et al., 2021): PATE, with teachers and a student that learn by FixMatch."""

import dataclasses

from labeldp_jax import augment, errors, mechanisms, training
from labeldp_jax.accounting.guarantee import Unit
from labeldp_jax.methods.pate import PateMethod, pate, refuse_beside_members
from labeldp_jax.training import members, parallel
from labeldp_jax.training.trainer import Augment


def pate_fm(
    teacher: training.Model | training.Member,
    student: training.Model | training.Member,
    aggregator: mechanisms.Aggregator,
    *,
    num_teachers: int,
    num_classes: int,
    epsilon: float,
    delta: float = 0.0,
    protect: Unit = "label",
    teacher_recipe: training.FixMatch | None = None,
    recipe: training.FixMatch | None = None,
    weak: Augment | None = None,
    strong: Augment | None = None,
    axis_name: parallel.AxisName = None,
) -> PateMethod:
    """Builds PATE-FM, in which PATE's teachers and student learn by FixMatch.

    PATE is Private Aggregation of Teacher Ensembles, and FixMatch is a semi-supervised
    method that also learns from unlabelled images (Malek et al., 2021).

    Rows are images of uint8, which a model gets divided by 255. Every teacher sees the
    whole pool without labels, and so does the student: pass it to each `step`.
    The arguments up to `protect` are those of `pate`.

    Args:
      teacher_recipe: The teachers' FixMatch settings; by default, 200 steps with a
        moving average that warms up.
      recipe: The student's settings; by default, 3,000 such steps.
      weak: Maps a key and a batch of images to a view of each; by default, `weak_view`.
      strong: The same, for the strong view; by default, `strong_view`.
      axis_name: As for `pate`. Give every device the whole pool.
    """
    refuse_beside_members("the teachers", (teacher,), teacher_recipe=teacher_recipe)
    refuse_beside_members("the student", (student,), recipe=recipe, axis_name=axis_name)
    refuse_beside_members("either model", (teacher, student), weak=weak, strong=strong)
    teacher_recipe = teacher_recipe or training.FixMatch(steps=200, warm_ema=True)
    recipe = recipe or training.FixMatch(steps=3000, warm_ema=True)
    if teacher_recipe.axis_name is not None:
        raise errors.SettingsError(
            "init spreads the teachers over the devices itself. Give their recipe no "
            "axis_name."
        )
    if axis_name is not None:
        if recipe.axis_name not in (None, axis_name):
            raise errors.SettingsError("The recipe has another axis_name; give one.")
        recipe = dataclasses.replace(recipe, axis_name=axis_name)

    def member(
        model: training.Model | training.Member, recipe: training.FixMatch
    ) -> training.Member:
        if isinstance(model, training.Member):
            return model
        return members.fixmatch(
            model,
            recipe,
            weak=weak or augment.weak_view,
            strong=strong or augment.strong_view,
        )

    return pate(
        member(teacher, teacher_recipe),
        member(student, recipe),
        aggregator,
        num_teachers=num_teachers,
        num_classes=num_classes,
        epsilon=epsilon,
        delta=delta,
        protect=protect,
    )
