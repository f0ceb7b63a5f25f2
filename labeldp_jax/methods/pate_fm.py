"""PATE-FM (Malek et al., 2021): PATE, with teachers and a student that learn by FixMatch."""

from labeldp_jax import augment, mechanisms, training
from labeldp_jax.accounting.guarantee import Unit
from labeldp_jax.methods.pate import PateMethod, pate
from labeldp_jax.training import members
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
    weak: Augment = augment.weak_view,
    strong: Augment = augment.strong_view,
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
      weak: Maps a key and a batch of images to a view of each.
      strong: The same, for the strong view.
    """

    def member(
        model: training.Model | training.Member,
        given: training.FixMatch | None,
        steps: int,
    ) -> training.Member:
        if isinstance(model, training.Member):
            return model
        chosen = given or training.FixMatch(steps=steps, warm_ema=True)
        return members.fixmatch(model, chosen, weak=weak, strong=strong)

    return pate(
        member(teacher, teacher_recipe, 200),
        member(student, recipe, 3000),
        aggregator,
        num_teachers=num_teachers,
        num_classes=num_classes,
        epsilon=epsilon,
        delta=delta,
        protect=protect,
    )
