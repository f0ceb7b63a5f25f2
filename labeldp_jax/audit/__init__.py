"""Audits privacy empirically, by attacking a mechanism or a training procedure.

An audit reads true labels, so all that it finds is private.
"""

from labeldp_jax.audit.bounds import epsilon_lower_bound
from labeldp_jax.audit.diversity import token_metrics
from labeldp_jax.audit.isolated import mechanism
from labeldp_jax.audit.label_canaries import canaries
from labeldp_jax.audit.membership_inference import MembershipAudit, membership
from labeldp_jax.audit.published import guesses_by_threshold, published_interval
from labeldp_jax.audit.verdict import EpsilonAudit

__all__ = [
    "EpsilonAudit",
    "MembershipAudit",
    "canaries",
    "epsilon_lower_bound",
    "guesses_by_threshold",
    "mechanism",
    "membership",
    "published_interval",
    "token_metrics",
]
